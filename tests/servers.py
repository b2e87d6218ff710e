"""Run `dcn serve` as a real process, on a free port of the loopback address."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

DCN = Path(sys.executable).with_name("dcn")


def eventually(
    condition: Callable[[], object], seconds: float = 30, what: str = "the condition", pause: float = 0.01
) -> object:
    """The first true result. The limit only keeps a failing test from hanging."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(pause)
    return result


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    port: int = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def logs(self) -> list[dict]:
        lines = self.log_path.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    def workers(self) -> list[int]:
        pid = self.process.pid
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def get(self, path: str) -> httpx.Response:
        """On a new connection."""
        return httpx.get(self.url + path, verify=False, trust_env=False, timeout=30)

    def samples(self, name: str, **labels: str) -> list[float]:
        """The values of the metrics that have that name and those labels."""
        return [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def metric(self, name: str, **labels: str) -> float:
        return sum(self.samples(name, **labels))


@contextmanager
def running_server(
    model: Path, *flags: object, env: Mapping[str, str] | None = None, ready: bool = True
) -> Iterator[Server]:
    """One worker, unless a flag or variable says otherwise. `ready=False` expects no version to serve."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DCN_")}
    environment = inherited | {"DCN_WORKERS": "1", "DCN_POLL_SECONDS": "0.05"} | dict(env or {})
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        command = [DCN, "serve", model, "--port", 0, *flags]
        process = subprocess.Popen(
            [*map(str, command)], env=environment, stdout=log, stderr=log, start_new_session=True
        )
        server = Server(process, Path(log.name))

        def announcements() -> list[dict]:
            assert process.poll() is None, server.log_path.read_text()
            return [line for line in server.logs() if "port" in line]

        try:
            server.port = eventually(announcements, 180, "the server to start")[0]["port"]
            assert not ready or server.get("/health/ready").is_success, server.log_path.read_text()
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the group holds only this server
            process.wait()
