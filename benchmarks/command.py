"""Run the `dcn` command as a user would, and watch its time and memory."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import tomli_w

DCN = Path(sys.executable).with_name("dcn")
STAGED_STATUS = 3  # `dcn train` published a version, and its gate kept it from going live


def private_bytes(pid: int) -> int:
    """Memory that belongs to the process alone: mapped files and the page cache are left out."""
    found = re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def children(pid: int) -> list[int]:
    return [
        int(child)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for child in path.read_text().split()
    ]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run(command: Sequence[object]) -> tuple[str, dict]:
    """What the command prints, and its `wall_seconds` and `peak_private_bytes`."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        with subprocess.Popen([*map(str, command)], stdout=output, stderr=errors) as process:
            while process.poll() is None:
                peak = max(peak, private_bytes(process.pid))
                time.sleep(0.02)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode not in (0, STAGED_STATUS):
            raise RuntimeError(f"{' '.join(process.args)} failed:\n{errors.read()[-3000:]}")
        return output.read(), {"wall_seconds": round(seconds, 2), "peak_private_bytes": peak}


def training_flags(model: Path, settings: dict | None) -> list[object]:
    """`--out`, and `--config` with a file of `settings` written beside the model."""
    if not settings:
        return ["--out", model]
    config = model.with_name(f"{model.name}.toml")
    config.write_text(tomli_w.dumps(settings))
    return ["--out", model, "--config", config]


def train(model: Path, *arguments: object, settings: dict | None = None) -> dict:
    output, cost = run([DCN, "train", *arguments, *training_flags(model, settings), "--json"])
    summary = json.loads(output)
    # Only what the benchmarks report: the rest names folders on this machine.
    kept = ["version", "reasons", "metrics", "precision", "train_rows", "embedding_rows", "epochs", "seconds"]
    return {name: summary[name] for name in kept} | cost


def evaluate(model: Path, file: Path) -> dict[str, float]:
    scores = json.loads(run([DCN, "evaluate", model, file, "--json"])[0])
    return {name: scores[name] for name in ("logloss", "auc", "accuracy") if scores.get(name) is not None}
