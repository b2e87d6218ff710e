"""The `dcn` command. Each subcommand imports its heavy parts only when it runs."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from dcn.errors import DcnError
from dcn_cli import output
from dcn_cli.demo import demo
from dcn_cli.evaluate import evaluate
from dcn_cli.inspect import inspect
from dcn_cli.predict import predict
from dcn_cli.rollout import prune, rollout
from dcn_cli.serve import serve
from dcn_cli.train import train

app = typer.Typer(
    help="Train a Deep & Cross Network on a click log, and serve it from raw JSON.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train, serve, predict, evaluate, inspect, rollout, prune, demo):
    app.command()(command)


def _show_release(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        typer.echo(f"dcn {metadata.version('dcn-ctr')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the release.", callback=_show_release)
    ] = False,
) -> None:
    pass


def run(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="dcn")
    except (DcnError, OSError) as error:
        output.say(f"Error: {error}", "red")
        sys.exit(1)
