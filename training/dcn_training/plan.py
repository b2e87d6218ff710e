"""What a run will do: the active version's settings, the user's changes, and a kind for every column."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from dcn import store
from dcn.errors import DataError, ModelError, SettingsError
from dcn.features import Feature, Kind
from dcn.files import Log
from dcn.manifest import Manifest, Reading
from dcn.names import unknown_name
from dcn_training import presets
from dcn_training.inference import infer_columns
from dcn_training.presets import ROLES
from dcn_training.progress import Progress
from dcn_training.settings import DataSettings, Settings

KINDS: tuple[Kind, ...] = ("categorical", "numeric", "multi", "timestamp")


@dataclass(frozen=True)
class Version:
    path: Path
    manifest: Manifest

    @property
    def settings(self) -> Settings:
        return Settings.parse(self.manifest.settings, str(self.path))


@dataclass(frozen=True)
class Plan:
    settings: Settings
    log: Log
    valid_log: Log | None
    features: tuple[Feature, ...]  # not yet fitted; those fixed for serving come last
    label: str
    active: Version | None
    accepted: tuple[str, ...]

    @property
    def kept(self) -> float:
        """The share of the world's negatives that training sees."""
        return self.settings.data.negatives_kept * self.settings.training.sample_negatives

    @property
    def reading(self) -> Reading:
        data = self.settings.data
        return Reading(columns=presets.columns_of(data), weight=data.weight, time=data.time)

    def signature(self, *more: object) -> str:
        """Equal only for a repeat of this run, on unchanged files."""
        files = [*self.log.files, *(self.valid_log.files if self.valid_log else ())]
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        parent = self.active and self.active.manifest.created
        return hashlib.sha256(repr((self.settings, stamps, parent, more)).encode()).hexdigest()[:16]


def make_plan(
    files: Sequence[Path],
    valid: Sequence[Path],
    out: Path | None,
    changes: Settings,
    reinfer: bool,
    progress: Progress,
) -> Plan:
    active = None
    if out and (number := store.active_version(out)):
        active = Version(out / str(number), Manifest.read(out / str(number)))
    settings = (_inherited(active.settings, changes.data, reinfer) if active else Settings()).overruled_by(
        changes
    )
    data = presets.with_preset(settings.data)
    if data.label is None:
        raise SettingsError("name the column to predict with --label, or give a --preset")
    columns = presets.columns_of(data)
    log = Log(files, columns=columns, anchors=[data.label])
    valid_log = Log(valid, columns=columns, anchors=[data.label]) if valid else None

    # A mistyped name must not let a leaking column in. Names that a model already accepts may be gone.
    for name in changes.data.ignore:
        if log.find(name) is None and not (
            active and name in (*active.manifest.names, *active.manifest.accepted)
        ):
            raise SettingsError(f"ignore: {unknown_name(name, log.names, 'column')}")
    new: list[str] = []
    if active and not reinfer:
        named = [
            data.label,
            data.weight,
            data.time,
            *data.separators,
            *data.hashed,
            *data.fixed,
            *data.context,
        ]
        named += [name for role in ROLES for name in getattr(data, role)]
        known = {log.find(name) for name in named if name}
        new = [name for name in log.names if name not in known]
        data = data.model_copy(update={"ignore": (*data.ignore, *new)})
    with progress.bar("read", "Inferring kinds") as advance:
        data, reasons = infer_columns(log, data, lambda rows: advance(rows, log.progress))
    if valid_log:
        valid_log.split = log.split
    reasons |= dict.fromkeys(new, "new since the active version; name its kind, or give --reinfer")
    features = _features(log.names, data)
    progress.show(_table(log.names, data, features, reasons))
    if all(feature.name in data.fixed for feature in features):
        raise DataError("no column is left to predict from")
    assert data.label is not None
    names = {*log.names, *data.ignore, *(_earlier_names(out, active) if out else ())}
    accepted = sorted(names - {feature.name for feature in features if feature.name not in data.fixed})
    return Plan(
        settings.model_copy(update={"data": data}),
        log,
        valid_log,
        features,
        data.label,
        active,
        tuple(accepted),
    )


def _inherited(old: Settings, changes: DataSettings, reinfer: bool) -> Settings:
    """The active version's settings, less the kinds that no longer hold."""
    data, taken = old.data, (changes.label, changes.weight)
    update: dict[str, object] = {
        role: () if reinfer else tuple(name for name in getattr(data, role) if name not in taken)
        for role in ROLES
    }
    update["context"] = tuple(name for name in data.context if name not in (*changes.ignore, *taken))
    update["fixed"] = {name: value for name, value in data.fixed.items() if name not in changes.ignore}
    return old.model_copy(update={"data": data.model_copy(update=update)})


def _features(order: Sequence[str], data: DataSettings) -> tuple[Feature, ...]:
    kinds = {name: kind for kind in KINDS for name in getattr(data, kind)}
    for option in ("context", "fixed", "hashed"):
        for name in getattr(data, option):
            if name not in kinds or (option == "hashed" and kinds[name] in ("numeric", "timestamp")):
                raise SettingsError(f"{option} names {name!r}, which is {kinds.get(name, 'not a feature')}")
    return tuple(
        Feature(
            name=name,
            kind=kinds[name],
            context=name in data.context,
            separator=data.separators.get(name),
            hashed=name in data.hashed,
            size=data.hashed.get(name, 0),
        )
        for name in sorted((name for name in order if name in kinds), key=data.fixed.__contains__)
    )


def _earlier_names(out: Path, active: Version | None) -> set[str]:
    """Every name that callers may be sending today, so that a retrain never breaks them."""
    manifests = [active.manifest] if active else []
    for number in store.versions(out)[-1:]:
        try:
            manifests.append(Manifest.read(out / str(number)))
        except ModelError:
            continue  # a damaged version has no callers
    return {name for manifest in manifests for name in (*manifest.names, *manifest.accepted)}


def _table(
    names: Sequence[str], data: DataSettings, features: Sequence[Feature], reasons: dict[str, str]
) -> Table:
    roles: dict[str | None, str] = {data.time: "time", data.weight: "weight", data.label: "label"}
    for feature in features:
        marks = {"hashed": feature.hashed, "context": feature.context, "fixed": feature.name in data.fixed}
        roles[feature.name] = ", ".join([feature.kind, *(mark for mark, holds in marks.items() if holds)])
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        shown = name if name.isprintable() else repr(name)
        groups.setdefault((roles.get(name, "left out"), reasons.get(name, "")), []).append(shown)
    table = Table("kind", "columns", "why", box=box.SIMPLE_HEAD, pad_edge=False)
    for (role, reason), members in sorted(groups.items()):
        table.add_row(role, Text(", ".join(members)), Text(reason))
    return table


def check_warm_start(plan: Plan) -> Version:
    """The version to continue from, if the plan leaves its weights their meaning."""
    if plan.active is None:
        raise SettingsError("--warm-start needs an active version in the model's folder to continue from")

    def shape(settings: Settings) -> dict[str, object]:
        data = settings.data
        return (
            settings.model.model_dump(exclude={"dropout"})
            | settings.features.model_dump(include={"numeric", "quantiles"})
            | {kind: set(getattr(data, kind)) for kind in KINDS}
            | {"label": data.label, "hashed": data.hashed, "fixed": set(data.fixed)}
            | {"the share of negatives": data.negatives_kept * settings.training.sample_negatives}
        )

    before, now = shape(plan.active.settings), shape(plan.settings)
    if changed := [name for name in now if now[name] != before[name]]:
        raise SettingsError(f"a warm start cannot change {', '.join(changed)}; train without --warm-start")
    return plan.active
