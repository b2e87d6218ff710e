"""`dcn train`: flags to settings, and the result to the terminal."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from dcn.errors import SettingsError
from dcn_cli import output

GATE_STATUS = 3


def _columns(text: str) -> Any:
    return Option(metavar="A,B", help=text, rich_help_panel="Columns")


def _pairs(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Columns")


def train(
    files: Annotated[list[Path], Argument(help="CSV, TSV, JSON Lines or Parquet files, or folders of them.")],
    out: Annotated[Path | None, Option(metavar="MODEL", help="The model's folder.")] = None,
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column to predict.")] = None,
    valid: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Validate on this, not on held-out rows.")
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="Settings. Flags win.")] = None,
    preset: Annotated[
        str | None, Option(metavar="criteo|avazu", help="Column names, kinds and label.")
    ] = None,
    task: Annotated[str | None, Option(metavar="binary|multiclass", help="Inferred from the label.")] = None,
    categorical: Annotated[list[str] | None, _columns("Ids, codes and other categories.")] = None,
    numeric: Annotated[list[str] | None, _columns("Quantities.")] = None,
    multi: Annotated[list[str] | None, _columns("Lists of categories.")] = None,
    timestamp: Annotated[list[str] | None, _columns("Times, used as hour and weekday.")] = None,
    ignore: Annotated[list[str] | None, _columns("Columns to leave out.")] = None,
    context: Annotated[list[str] | None, _columns("Features that a request's candidates share.")] = None,
    separator: Annotated[
        list[str] | None, _pairs("COLUMN=CHAR", "A list that is written as one text.")
    ] = None,
    hashed: Annotated[list[str] | None, _pairs("COLUMN=BUCKETS", "Hash ids, with no vocabulary.")] = None,
    fixed: Annotated[
        list[str] | None, _pairs("COLUMN=VALUE", "Learn from it, and serve with this value.")
    ] = None,
    weight: Annotated[str | None, _pairs("COLUMN", "Each row's weight.")] = None,
    time: Annotated[
        str | None, _pairs("COLUMN", "Validate on the latest rows, then learn from them.")
    ] = None,
    negatives_kept: Annotated[
        float | None, Option(metavar="SHARE", help="The log kept this share of negatives.")
    ] = None,
    sample_negatives: Annotated[
        float | None, Option(metavar="SHARE", help="Train on this share of negatives.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The same seed gives the same model.")] = None,
    device: Annotated[str, Option(metavar="cpu|cuda")] = "cpu",
    warm_start: Annotated[bool, Option("--warm-start", help="Continue from the active version.")] = False,
    reinfer: Annotated[
        bool, Option("--reinfer", help="Forget the active version's columns and kinds.")
    ] = False,
    stage: Annotated[bool, Option("--stage", help="Publish without going live.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the settings as TOML, and stop.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Train on a click log, and publish the model's next version. Exits with 3 if the gate holds it back."""
    import dcn_training
    from dcn_training import Settings

    lists = {
        "categorical": categorical,
        "numeric": numeric,
        "multi": multi,
        "timestamp": timestamp,
        "ignore": ignore,
        "context": context,
    }
    pairs = {"separators": separator, "hashed": hashed, "fixed": fixed}
    data: dict[str, object] = {"label": label, "preset": preset, "task": task, "weight": weight, "time": time}
    data |= {"negatives_kept": negatives_kept}
    data |= {key: _split_names(given) for key, given in lists.items() if given}
    data |= {key: dict(map(_split_pair, given)) for key, given in pairs.items() if given}
    tables: dict[str, dict[str, object]] = {
        "data": data,
        "training": {"seed": seed, "sample_negatives": sample_negatives},
    }
    flags = {name: {k: v for k, v in table.items() if v is not None} for name, table in tables.items()}
    settings = (Settings.read(config) if config else Settings()).overruled_by(Settings.parse(flags, "flags"))

    if dry_run:
        from dcn_training.plan import make_plan
        from dcn_training.progress import Progress

        plan = make_plan(files, valid or [], out, settings, reinfer, Progress(output.messages))
        print(plan.settings.to_toml(), end="")
        return
    run = dcn_training.train  # says what to install, before any other complaint
    if out is None:
        raise SettingsError("name the model's folder with --out, such as --out models/ads")
    result = run(
        files,
        out=out,
        valid=valid or [],
        settings=settings,
        warm_start=warm_start,
        stage=stage,
        reinfer=reinfer,
        device=device,
        console=output.messages,
    )
    if result is None:
        return
    manifest = result.manifest
    if as_json:
        output.print_json(
            {
                "version": result.version,
                "path": result.path,
                "staged": result.staged,
                "reasons": result.reasons,
                "precision": manifest.precision,
                "metrics": manifest.metrics,
                "train_rows": manifest.history.rows,
                "embedding_rows": sum(feature.size for feature in (*manifest.features, *manifest.fixed)),
                "epochs": [epoch.model_dump() for epoch in manifest.history.epochs],
                "notes": manifest.history.notes,
                "seconds": result.seconds,
            }
        )
    else:
        output.print_metrics(manifest.metrics)
        output.results.print(output.plain(f"Published {result.path} ({manifest.precision})"), soft_wrap=True)
    if result.reasons:
        raise typer.Exit(GATE_STATUS)


def _split_names(given: list[str]) -> list[str]:
    return [name.strip() for names in given for name in names.split(",") if name.strip()]


def _split_pair(given: str) -> tuple[str, str]:
    name, equals, value = given.partition("=")
    if not equals:
        raise SettingsError(f"{given!r} should have the form COLUMN=VALUE")
    return name.strip(), value
