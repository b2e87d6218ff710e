"""`dcn inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcn.errors import ModelError
from dcn_cli import output
from dcn_cli.options import AsJson, Model

if TYPE_CHECKING:
    from dcn.manifest import Manifest


def inspect(model: Model, as_json: AsJson = False) -> None:
    """Show a model's versions, and the features, sizes and metrics of the active one."""
    from dcn import store
    from dcn.manifest import REPORT_FILE

    single = store.is_version(model)
    try:
        path, manifest = store.open_active(model, lambda version: (version, store.verify(version)))
    except ModelError:
        if not single and (versions := _versions(model, None)) and not as_json:
            _print_versions(versions)  # they show why none is active
        raise
    versions = [] if single else _versions(model, path)
    features = [
        {"name": feature.name, "kind": feature.kind, "values": feature.size or None}
        | {"context": feature.context, "hashed": feature.hashed, "fixed": feature in manifest.fixed}
        | feature.rates.model_dump()
        for feature in (*manifest.features, *manifest.fixed)
    ]
    summary = {
        "model": (path.resolve().parent if single else model.resolve()).name,
        "version": store.number_of(path.resolve() if single else path),
        **_facts(manifest),
        "label": manifest.label.name,
        "classes": manifest.label.classes,
        "leaks": manifest.history.leaks,
        "notes": manifest.history.notes,
        "features": features,
        "files": {name: record.size for name, record in manifest.files.items()},
        "report": str(path / REPORT_FILE) if REPORT_FILE in manifest.files else None,
        "settings": manifest.settings,
        "example": manifest.example,
        "versions": versions,
    }
    if as_json:
        output.print_json(summary)
    else:
        _print(summary)


def _facts(manifest: "Manifest") -> dict[str, Any]:
    return {
        "created": manifest.created.isoformat(timespec="seconds"),
        "training_rows": manifest.history.rows,
        "precision": manifest.precision,
        "bytes": sum(record.size for record in manifest.files.values()),
        "metrics": manifest.metrics,
    }


def _versions(model: Path, active: Path | None) -> list[dict[str, Any]]:
    from dcn import store
    from dcn.manifest import Manifest

    if not model.is_dir():
        return []
    numbers, rollout = store.survey(model)
    preferred, versions = rollout.preference(numbers), []
    for number in numbers:
        path = model / str(number)
        held = {"pinned": [rollout.pinned], "canary": [rollout.canary]}
        held |= {"staged": list(rollout.staged), "rejected": list(rollout.rejected)}
        states = ["active"] * (path == active) + [state for state in held if number in held[state]]
        # Checksums take time, so only a version that should have been active has its files looked at.
        passed_over = number in preferred[: preferred.index(int(active.name)) if active else None]
        try:
            facts = _facts(store.verify(path) if passed_over else Manifest.read(path))
        except ModelError as error:
            states, facts = [*states, "damaged"], {"error": str(error)}
        versions.append({"version": number, "states": states, **facts})
    return versions


def _print(summary: dict[str, Any]) -> None:
    from rich.filesize import decimal

    name = summary["model"] + (f", version {summary['version']}" if summary["version"] else "")
    classes = f" ({len(summary['classes'])} classes)" * (len(summary["classes"]) > 2)
    output.show(name, "bold")
    output.show(
        f"Predicts {summary['label']}{classes}. Trained {summary['created']} on "
        f"{summary['training_rows']:,} rows. {summary['precision']}, {decimal(summary['bytes'])}."
    )
    for line in (*summary["notes"], *(f"Likely leak: {leak}" for leak in summary["leaks"])):
        output.show(line)
    if summary["report"]:
        output.show(f"Report: {summary['report']}")
    if summary["versions"]:
        _print_versions(summary["versions"])
    features = (
        [
            feature["name"],
            ", ".join([feature["kind"], *(role for role in ("context", "hashed", "fixed") if feature[role])]),
            feature["values"],
            f"{feature['missing']:.1%}",
            f"{feature['unknown']:.1%}" if feature["values"] else "",
        ]
        for feature in summary["features"]
    )
    output.print_table(["name", "kind", "values", "missing", "unknown"], features, title="Features", texts=2)
    output.print_table(["metric", "value"], summary["metrics"].items(), title="On the validation rows")
    sizes = ([name, decimal(size)] for name, size in summary["files"].items())
    output.print_table(["name", "size"], sizes, title="Files")


def _print_versions(versions: list[dict[str, Any]]) -> None:
    every = {name for version in versions for name in version.get("metrics", {})}
    shown = [name for name in ("logloss", "auc", "accuracy") if name in every]
    rows = (
        [str(version["version"]), ", ".join(version["states"]), version.get("created", "")[:16]]
        + [version.get("precision"), version.get("training_rows")]
        + [version.get("metrics", {}).get(name) for name in shown]
        for version in versions
    )
    output.print_table(
        ["version", "state", "created", "precision", "rows", *shown], rows, title="Versions", texts=4
    )
