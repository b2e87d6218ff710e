"""One training run, from files to a published version."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console

from dcn import store
from dcn.cpus import available_cpus
from dcn.manifest import Manifest
from dcn.rollout import Rollout
from dcn_training import gate
from dcn_training.calibration import CALIBRATION_ROWS, calibrate
from dcn_training.fingerprints import Seen
from dcn_training.learning import Learned, Workplace, learn
from dcn_training.plan import Plan, check_warm_start, make_plan
from dcn_training.progress import Progress
from dcn_training.ranks import joined_ranks
from dcn_training.recipe import device_named
from dcn_training.release import Release
from dcn_training.settings import DataSettings, Settings
from dcn_training.source import Source
from dcn_training.weights import Model

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
CHECKPOINT = ".checkpoint-"


@dataclass(frozen=True)
class Result:
    path: Path
    manifest: Manifest
    staged: bool
    reasons: tuple[str, ...]  # why the gate staged it
    seconds: dict[str, float]  # of each phase

    @property
    def version(self) -> int:
        return int(self.path.name)


def paths_of(files: Files) -> list[Path]:
    return [Path(files)] if isinstance(files, str | os.PathLike) else [Path(file) for file in files]


def train(
    files: Files,
    *,
    out: str | os.PathLike[str],
    label: str | None = None,
    valid: Files = (),
    settings: Settings | None = None,
    warm_start: bool = False,
    stage: bool = False,
    reinfer: bool = False,
    device: str = "cpu",
    console: Console | None = None,
) -> Result | None:
    """Train on a log and publish the next version of the model in `out`, as `dcn train` does.

    Progress goes to `console`, if there is one. Under `torchrun`, all ranks but the first return None.
    """
    folder, progress, chosen_device = Path(out), Progress(console), device_named(device)
    changes = settings or Settings()
    if label is not None:
        changes = changes.overruled_by(Settings(data=DataSettings(label=label)))
    with joined_ranks() as ranks:
        progress = progress if ranks.leads else Progress(None)
        plan = make_plan(paths_of(files), paths_of(valid), folder, changes, reinfer, progress)
        share = max(1, available_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        torch.set_num_threads(plan.settings.training.threads or share)
        checkpoint = folder / (CHECKPOINT + plan.signature(warm_start, ranks.size))
        with store.drafting(folder) as scratch, torch.random.fork_rng([]):
            place = Workplace(scratch, ranks, chosen_device, progress)
            source, judged, final = _learn(plan, warm_start, place, checkpoint)
            ranks.gather(0)  # every rank got this far
            if not ranks.leads:
                return None
            result = _publish(source, judged, final, folder, place, warm_start, stage)
    for finished in folder.glob(CHECKPOINT + "*"):
        finished.unlink(missing_ok=True)
    _announce(result, progress)
    return result


def _learn(
    plan: Plan, warm_start: bool, place: Workplace, checkpoint: Path
) -> tuple[Source, Learned, Learned]:
    """The model that the validation rows judge, and the one to publish, which may have learned from them."""
    start, seen, features = None, Seen(), plan.features
    if warm_start:
        parent = check_warm_start(plan)
        start, seen = Model.load(parent.path, parent.manifest), Seen(gate.seen_by(parent))
        by_name = {feature.name: feature for feature in features}
        features = tuple(by_name[feature.name] for feature in start.schema.features)  # the weights' order
    source = Source.of(plan, features, place.progress)
    judged = learn(source, start, seen, place, checkpoint)
    if source.cut is None:
        return source, judged, judged
    place.progress.say("Learning from the latest rows too.")
    return source, judged, learn(source.latest(), judged.model, judged.seen, place, None)


def _calibrate(source: Source, judged: Learned, final: Learned) -> list[str]:
    rows = judged.rows
    if not (source.plan.settings.export.calibrate and rows.valid.rows):
        return []
    shares = rows.class_shares if source.is_random else None
    note = calibrate(judged.model, rows.valid.sample(CALIBRATION_ROWS), shares)
    if final is not judged:  # it has now learned those rows, so they can set its level but not its confidence
        latest = final.rows.train.sample(CALIBRATION_ROWS)
        latest.weights[latest.labels == 0] /= source.plan.kept
        calibrate(final.model, latest, final.rows.class_shares, rescale=False)
    return [note] if note else []


def _publish(
    source: Source,
    judged: Learned,
    final: Learned,
    folder: Path,
    place: Workplace,
    warm_start: bool,
    stage: bool,
) -> Result:
    plan, progress, held_out = source.plan, place.progress, judged.rows.valid.rows > 0
    with store.drafting(folder) as draft:
        with progress.timed("export"):
            notes = _calibrate(source, judged, final)
            first = draft if final is judged else Path(tempfile.mkdtemp(dir=place.scratch))
            measured = released = Release(
                plan, judged, judged.rows.valid if held_out else judged.rows.train, first, place.scratch
            )
            if final is not judged:
                final.rows.rates = judged.rows.rates
                released = Release(plan, final, final.rows.train, draft, place.scratch)
                notes.append("The metrics date from before the model also learned from the latest rows.")
            if not held_out:
                notes.append("No rows could be held out, so the metrics are those of the training rows.")
            final.model.save(draft, {"seen": final.seen.prints()})
        with progress.timed("report"):
            leaks = measured.leaks()
            for name, strength in leaks.items():
                progress.say(
                    f"Warning: {name!r} alone nearly predicts the label ({strength:.3f}). Is it a leak?"
                )
            history = measured.manifest.history.model_copy(
                update={
                    "leaks": tuple(leaks),
                    "notes": (*released.manifest.history.notes, *notes),
                    "parent": int(plan.active.path.name) if warm_start and plan.active else None,
                }
            )
            update = {"metrics": measured.manifest.metrics, "history": history, "checks": released.checks()}
            manifest = released.manifest.model_copy(update=update)
            measured.write_report(draft, manifest)
        with progress.timed("publish"):
            verdict = gate.Verdict()
            if plan.active:
                scores = measured.raw_scores() if held_out else None
                verdict = gate.judge(manifest, plan.active, scores, judged.seen, judged.rows.raw)
            staged = stage or bool(verdict.reasons)
            path = store.publish(folder, draft, manifest, staged=staged)
    for note in (*history.notes, *verdict.notes):
        progress.say(note)
    return Result(path, Manifest.read(path), staged, tuple(verdict.reasons), dict(progress.seconds))


def _announce(result: Result, progress: Progress) -> None:
    folder, version = result.path.parent, result.version
    if result.staged:
        progress.say(f"Version {version} is staged, not live" + (", because:" if result.reasons else "."))
        for reason in result.reasons:
            progress.say(f"  - {reason}")
        progress.say(f"To let it serve: dcn rollout {folder} --promote {version}")
    elif pinned := Rollout.read(folder).pinned:
        progress.say(
            f"Version {pinned} is pinned, so {version} is not live. To let it: dcn rollout {folder} --unpin"
        )
