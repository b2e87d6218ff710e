"""Export, load and serve embedding tables above the 2 GB that one ONNX file can hold."""

import itertools
import shutil
import subprocess
import time

import httpx
import numpy as np

from benchmarks import command
from benchmarks.criteo_like import COLUMNS
from benchmarks.results import table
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


def wait_until_ready(client: httpx.Client, server: subprocess.Popen) -> None:
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if client.get("/health/ready").is_success:
                return
        except httpx.ConnectError:
            pass
        time.sleep(0.05)
    raise RuntimeError("dcn serve did not become ready")


def measure(bench: Bench) -> dict:
    rows, vocabulary = bench.scaled(ROWS), bench.scaled(VOCABULARY)
    model, port = bench.folder / "large", command.free_port()
    run = bench.train(model, rows, vocabulary, SETTINGS)
    served_files = [file for file in (model / "1").rglob("*") if file.suffix != ".safetensors"]
    table_bytes = max(file.stat().st_size for file in served_files)
    with bench.log(rows, vocabulary).open() as log:
        lines = [line.rstrip("\n").split("\t") for line in itertools.islice(log, 500)]
    instances = [dict(zip(COLUMNS[1:], line[1:], strict=True)) for line in lines]

    started = time.perf_counter()
    serve = [command.DCN, "serve", model, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
        subprocess.Popen(serve, stdout=subprocess.DEVNULL) as server,
    ):
        try:
            wait_until_ready(client, server)
            ready_seconds = time.perf_counter() - started
            reply = client.post("/predict", json={"instances": instances}).raise_for_status().json()
            memory = sum(map(command.private_bytes, [server.pid, *command.children(server.pid)]))
        finally:
            server.terminate()
    scores = Predictor.load(model).predict(instances)
    shutil.rmtree(model)
    return {
        "training": run,
        "table_bytes": table_bytes,
        "ready_seconds": ready_seconds,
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
