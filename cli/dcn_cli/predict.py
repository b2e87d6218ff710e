"""`dcn predict`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from dcn_cli import output
from dcn_cli.options import Files, Model


def predict(
    model: Model,
    files: Files,
    out: Annotated[Path, typer.Option(help="The file to write: .csv, .csv.gz or .parquet.")],
    keep: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Columns to copy beside the scores.")
    ] = None,
) -> None:
    """Score the rows of files, in their order."""
    from dcn.bulk import Job
    from dcn.predictions import write_predictions
    from dcn.predictor import Predictor

    started, predictor = time.perf_counter(), Predictor.load(model)
    with output.progress_bar("Scoring") as on_progress:
        job = Job(predictor, files, on_progress)
        write_predictions(
            job, out, [name for names in keep or () for name in names.split(",") if name.strip()]
        )
    for surprise in job.surprises():
        output.warn(surprise)
    seconds = time.perf_counter() - started
    output.say(f"Scored {job.rows:,} rows with {predictor.path} into {out}, in {seconds:.1f} s.")
