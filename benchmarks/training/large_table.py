"""Export, load and serve embedding tables above the 2 GB that one ONNX file can hold."""

import itertools
import shutil
from contextlib import closing

import numpy as np

from benchmarks.criteo_like import COLUMNS
from benchmarks.results import table
from benchmarks.serving import servers
from benchmarks.training.bench import Bench, verdict
from dcn import Predictor

ROWS, VOCABULARY = 200_000, 4_400_000
SETTINGS = {
    "features": {"min_count": 1, "numeric": "scalar"},
    "model": {"cross": "vector", "cross_layers": 1, "deep": [32], "embedding_dim": 128},
    "training": {"epochs": 1, "batch_size": 4096},
    "export": {"precision": "float32"},
}
TOLERANCE = 1e-5


def measure(bench: Bench) -> dict:
    rows, vocabulary = bench.scaled(ROWS), bench.scaled(VOCABULARY)
    model = bench.folder / "large"
    run = bench.train(model, rows, vocabulary, SETTINGS)
    served_files = [file for file in (model / "1").rglob("*") if file.suffix != ".safetensors"]
    table_bytes = max(file.stat().st_size for file in served_files)
    with bench.log(rows, vocabulary).open() as log:
        lines = [line.rstrip("\n").split("\t") for line in itertools.islice(log, 500)]
    instances = [dict(zip(COLUMNS[1:], line[1:], strict=True)) for line in lines]

    with closing(servers.Server(servers.dcn(model))) as server, server.awake():
        reply = server.client.post("/predict", json={"instances": instances}).raise_for_status().json()
        memory = server.private_bytes()
    scores = Predictor.load(model).predict(instances)
    shutil.rmtree(model)
    return {
        "training": run,
        "table_bytes": table_bytes,
        "ready_seconds": server.start_seconds,
        "server_private_bytes": memory,
        "scores": len(scores),
        "distinct_scores": len(set(reply["predictions"])),
        "largest_difference": float(np.abs(scores - reply["predictions"]).max()),
    }


def markdown(result: dict) -> str:
    rows = [
        ["Embedding rows", f"{result['training']['embedding_rows']:,}"],
        ["Largest file that the server maps, GB", f"{result['table_bytes'] / 1e9:.2f}"],
        ["Seconds to train and publish", f"{result['training']['wall_seconds']:.0f}"],
        ["Seconds from `dcn serve` to ready", f"{result['ready_seconds']:.1f}"],
        ["The server's private memory, GB", f"{result['server_private_bytes'] / 1e9:.2f}"],
        ["Distinct scores in a request", f"{result['distinct_scores']} of {result['scores']}"],
        ["Largest difference from `Predictor`", f"{result['largest_difference']:.1e}"],
    ]
    served = result["largest_difference"] <= TOLERANCE and result["distinct_scores"] > result["scores"] / 2
    met = verdict("export, load and serve above 2 GiB", served and result["table_bytes"] > 2**31)
    return f"## A table above 2 GB\n\n{table(['Measure', 'Value'], rows)}\n{met}"
