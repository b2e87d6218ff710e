"""dcn on the public data sets, through its command line and measured on the exported model."""

import json
import tempfile
import time
import tomllib
from pathlib import Path

from benchmarks import command
from benchmarks.accuracy.contestants import SEEDS
from benchmarks.accuracy.datasets import Dataset
from benchmarks.results import write_result
from dcn import Predictor

VARIANTS = {"dcn": "dcn", "deep": "dcn, deep network alone"}
REQUEST_ROWS = 100


def settings_for(variant: str, dataset: Dataset) -> dict:
    """Defaults, unless the data set has a settings file in this folder."""
    file = Path(__file__).with_name(f"{dataset.name}.toml")
    settings = tomllib.loads(file.read_text()) if file.exists() else {}
    if variant == "deep":
        settings["model"] = settings.get("model", {}) | {"cross": "none"}
    return settings


def scoring_rate(model: Path, requests: list[list[dict]]) -> int:
    """Rows a second through `Predictor`, from raw values: the best of three passes."""
    predictor = Predictor.load(model)
    passes = []
    for _ in range(3):
        started = time.perf_counter()
        rows = sum(len(predictor.predict(request)) for request in requests)
        passes.append(rows / (time.perf_counter() - started))
    return round(max(passes))


def measure_dcn(
    variant: str, dataset: Dataset, data: Path, results: Path, seeds: tuple[int, ...] = SEEDS
) -> None:
    files, settings = dataset.files(data), settings_for(variant, dataset)
    columns = ["--preset", dataset.name] if dataset.header else ["--label", dataset.label]
    sample = dataset.read_file(files["test"]).drop(columns=dataset.label).head(100 * REQUEST_ROWS)
    rows = json.loads(sample.to_json(orient="records"))
    requests = [rows[start : start + REQUEST_ROWS] for start in range(0, len(rows), REQUEST_ROWS)]
    runs = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "model"
            trained = command.train(
                model, files["train"], "--valid", files["valid"], *columns, "--seed", seed, settings=settings
            )
            cost = {
                "valid_logloss": trained["metrics"]["logloss"],
                "epochs": len(trained["epochs"]),
                "wall_seconds": trained["wall_seconds"],
                "precision": trained["precision"],
                "scored_rows_per_second": scoring_rate(model, requests),
            }
            runs.append(command.evaluate(model, files["test"]) | cost)
    result = {"settings": settings, "runs": runs}
    write_result(
        f"accuracy/{dataset.name}-{variant}", result, seeds=seeds, data=files.values(), folder=results
    )
