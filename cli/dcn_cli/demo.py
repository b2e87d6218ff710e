"""`dcn demo`."""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from dcn.errors import SettingsError
from dcn_cli import output
from dcn_cli.serve import serve as run_service

REQUEST = {
    "context": {
        "user_id": "u42",
        "age": 31,
        "country": "US",
        "device": "phone",
        "site": "news",
        "holiday": True,
    },
    "instances": [
        {"ad_id": 1001, "position": 1, "price": 2.5, "tags": ["food", "holiday"]},
        {"ad_id": 1002, "position": 2},
    ],
}

# Small enough to commit, and so small that a second thread would only wait for the first.
_SMALL = {"model": {"embedding_dim": 8, "deep": [64, 32]}, "training": {"epochs": 5, "threads": 1}}


def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the model in this folder.")] = None,
    log: Annotated[
        Path | None, typer.Option(help="Keep the synthetic log in this new CSV or Parquet file.")
    ] = None,
    serve: Annotated[bool, typer.Option(help="Serve the model once it is trained.")] = True,
    port: Annotated[int | None, typer.Option(min=1, show_default="8000")] = None,
    rows: Annotated[int, typer.Option(min=1000, help="Of the synthetic log.")] = 100_000,
) -> None:
    """Generate a synthetic click log, train on it, serve the model and print a request to try."""
    if not serve and out is None:
        raise SettingsError("With --no-serve, give --out MODEL, or nothing would be left of the model.")
    with tempfile.TemporaryDirectory(prefix="dcn-demo-") as folder:
        model, log = out or Path(folder, "demo"), log or Path(folder, "synthetic.parquet")
        if serve:
            _train_and_serve(model, log, rows, port)
        else:
            _train(model, log, rows)


def _train_and_serve(model: Path, log: Path, rows: int, port: int | None) -> None:
    from dcn_service.ports import listen
    from dcn_service.settings import ServiceSettings

    settings = ServiceSettings.from_env(model=model, port=port)
    listen("127.0.0.1", settings.port).close()  # a port in use should not wait for the training
    # The service forks its workers, which must not inherit PyTorch's threads and memory.
    command = [sys.executable, "-P", "-m", "dcn_cli", "demo", "--no-serve"]
    if status := subprocess.call([*command, f"--out={model}", f"--log={log}", f"--rows={rows}"]):
        raise typer.Exit(status)
    url = f"http://127.0.0.1:{settings.port}"
    key = ' -H "Authorization: Bearer $DCN_API_KEY"' if settings.api_key else ""
    output.say(f"\nServing until Ctrl-C. Open {url}/docs, or in another terminal try:\n", "bold")
    body = shlex.quote(json.dumps(REQUEST))
    output.show(f"curl {url}/predict -H 'Content-Type: application/json'{key} -d {body}\n")
    run_service(model, host="127.0.0.1", port=settings.port, workers=1)


def _train(model: Path, log: Path, rows: int) -> None:
    from dcn import Predictor
    from dcn.evaluation import metrics_of
    from dcn_training import synthetic, train
    from dcn_training.settings import Settings

    if log.exists() or not log.name.endswith((".csv", ".csv.gz", ".parquet")):
        raise SettingsError(f"--log: {log} must be a new file whose name ends in .csv, .csv.gz or .parquet")
    try:
        synthetic.write_log(log, rows)
    except OSError as error:
        raise SettingsError(f"--log: {log} cannot be written: {error}") from None
    output.say(f"Wrote {rows:,} synthetic impressions to {log}", "bold")
    settings = Settings.parse({"data": {"context": synthetic.CONTEXT}, **_SMALL})
    result = train(
        [log], out=model, label=synthetic.LABEL, settings=settings, reinfer=True, console=output.messages
    )
    assert result is not None  # only a rank that follows gets none

    fresh = synthetic.click_log(20_000, seed=1)
    clicks, truth = fresh[synthetic.LABEL].to_numpy(), fresh[synthetic.TRUTH].to_numpy()
    scores = Predictor.load(result.path).predict(fresh.drop_columns(synthetic.TRUTH))
    reached, best = metrics_of(clicks, scores)["auc"], metrics_of(clicks, truth)["auc"]
    output.say(f"On new synthetic rows its AUC is {reached:.3f}. The true probabilities reach {best:.3f}.")
