"""`dcn serve`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer


def _option(meaning: str, default: object) -> Any:
    """No flag has a default of its own, since an unset one leaves the choice to its variable."""
    return typer.Option(help=meaning, show_default=str(default))


def serve(
    model: Annotated[Path | None, typer.Argument(help="A model's folder, or one version's.")] = None,
    host: Annotated[str | None, _option("The address to listen on.", "127.0.0.1")] = None,
    port: Annotated[int | None, _option("0 takes any free port.", 8000)] = None,
    workers: Annotated[int | None, _option("Processes, of one thread each.", "the CPUs allowed")] = None,
    name: Annotated[str | None, _option("The model's name in replies.", "its folder's")] = None,
    extra_features: Annotated[
        str | None, _option("For names that no version knows: error or ignore.", "error")
    ] = None,
    max_candidates: Annotated[int | None, _option("In one request.", 10_000)] = None,
    max_body_bytes: Annotated[int | None, _option("In one request.", "16 MiB")] = None,
    max_list: Annotated[int | None, _option("Values in one list.", 1000)] = None,
    max_wait_ms: Annotated[float | None, _option("The longest wait for a turn, before a 503.", 100)] = None,
    request_log: Annotated[Path | None, _option("A folder for a sample of the requests.", "off")] = None,
    request_log_share: Annotated[float | None, _option("The share that is sampled.", 0.01)] = None,
    request_log_bytes: Annotated[int | None, _option("The most that the folder holds.", "1 GiB")] = None,
    log_level: Annotated[str | None, _option("debug, info, warning or error.", "info")] = None,
) -> None:
    """Serve a model over HTTP, and follow its folder for new versions.

    Each flag is also a variable, such as DCN_PORT. Set DCN_API_KEY to require a bearer key.
    """
    flags = dict(locals())
    os.environ.setdefault(
        "OPENBLAS_NUM_THREADS", "1"
    )  # NumPy would start a thread for each of the host's CPUs
    from dcn_service.settings import ServiceSettings

    settings = ServiceSettings.from_env(**flags)
    from dcn_service.workers import run

    run(settings)
