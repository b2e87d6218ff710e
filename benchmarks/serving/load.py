"""One timed run of wrk, over loopback, from a core of its own."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

CONNECTIONS = 4
CORES = sorted(os.sched_getaffinity(0))
LOAD_CORE, SERVER_CORE = CORES[0], CORES[-1]


def pinned(command: Sequence[object], core: int = SERVER_CORE) -> list[str]:
    return ["taskset", "--cpu-list", str(core), *map(str, command)]


@contextmanager
def on_server_core() -> Iterator[None]:
    """For what is timed in this process."""
    os.sched_setaffinity(0, [SERVER_CORE])
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


def run_load(port: int, requests: Path, seconds: int, connections: int = CONNECTIONS) -> dict[str, float]:
    """Requests a second and latency. A run with any lost or refused request has no result."""
    script = Path(__file__).with_name("load.lua")
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s", "-s", script]
    command = pinned(["wrk", *options, f"http://127.0.0.1:{port}", "--", requests], LOAD_CORE)
    run = json.loads(subprocess.check_output(command).splitlines()[-1])
    if run["failures"] or not run["replies"]:
        raise RuntimeError(
            f"{run['failures']} requests of {requests.name} failed, and {run['replies']} were answered"
        )
    return {
        "rate": round(run["replies"] / run["seconds"], 1),
        "seconds": run["seconds"],
        "p50_ms": run["p50_ms"],
        "p99_ms": run["p99_ms"],
    }
