"""`dcn evaluate`."""

from typing import Annotated, Any

import typer

from dcn_cli import output
from dcn_cli.options import AsJson, Files, Model

_SHOWN_SLICES = 40
_SHORT_NAMES = {
    "normalized_entropy": "entropy",
    "predicted_over_observed": "pred/obs",
    "calibration_error": "cal_error",
}


def _column(meaning: str) -> Any:
    return typer.Option(metavar="COLUMN", help=meaning)


def evaluate(
    model: Model,
    files: Files,
    by: Annotated[str | None, _column("Also give the metrics for each value of this column.")] = None,
    group: Annotated[str | None, _column("Also give the mean AUC within groups, such as users.")] = None,
    weight: Annotated[str | None, _column("Row weights. By default, those that training used.")] = None,
    negatives_kept: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The share of negatives that these files kept.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the exported model on labelled files."""
    from dcn.assessment import assess
    from dcn.bulk import Job
    from dcn.predictor import Predictor

    predictor = Predictor.load(model)
    with output.progress_bar("Scoring") as on_progress:
        job = Job(predictor, files, on_progress)
        found = assess(job, weight=weight, group=group, by=by, negatives_kept=negatives_kept)
    for warning in found.warnings:
        output.warn(warning)
    if as_json:
        slices = [{"value": value, **metrics} for value, metrics in found.slices]
        output.print_json(found.metrics | ({"by": by, "slices": slices} if slices else {}))
        return
    output.print_metrics(found.metrics)
    if found.slices:
        shown = found.slices[:_SHOWN_SLICES]
        rows = ([value or "(missing)", *map(metrics.get, found.metrics)] for value, metrics in shown)
        header = [str(by), *(_SHORT_NAMES.get(name, name) for name in found.metrics)]
        output.print_table(header, rows, title=f"By {by}")
        if len(found.slices) > len(shown):
            output.say(
                f"These are the largest {len(shown)} of {len(found.slices):,} slices. --json gives all."
            )
