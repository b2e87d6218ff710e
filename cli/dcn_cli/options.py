"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[Path, typer.Argument(help="A model's folder, for its active version, or one version's.")]
Files = Annotated[
    list[Path], typer.Argument(help="CSV, TSV, JSON Lines or Parquet files, or folders of them.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
