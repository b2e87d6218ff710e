"""Start each server on loopback and one core, and keep it frozen while it is not being timed."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from benchmarks.command import DCN, children, free_port, private_bytes
from benchmarks.environments import ROOT, environment, installed_versions
from benchmarks.serving.load import pinned
from benchmarks.serving.traffic import MODEL_NAME

PEERS = "benchmarks.serving.peers"
SHARED_REQUIREMENTS = ["onnxruntime==1.32.0", "httptools==0.9.0", "uvloop==0.24.0", "orjson==3.13.0"]
REQUIREMENTS = {
    "fastapi": ["fastapi==0.170.9", "uvicorn==0.58.0"],
    "mlserver": ["mlserver==1.7.1"],
    "bentoml": ["bentoml==1.4.40"],
    "litserve": ["litserve==0.2.19"],
}
START_SECONDS = 120


@dataclass
class Launch:
    command: Sequence[object]
    ready_path: str
    variables: Mapping[str, str] = field(default_factory=dict)


# Given a port and an empty folder for the server's own files.
Launcher = Callable[[int, Path], Launch]


def python_of(peer: str) -> Path:
    return environment(peer, REQUIREMENTS[peer] + SHARED_REQUIREMENTS, installer="uv")


def peer_versions() -> dict[str, str]:
    return {peer: installed_versions(python_of(peer), [peer])[peer] for peer in REQUIREMENTS}


def dcn(model: Path, workers: int = 1, metrics: bool = True) -> Launcher:
    variables = {} if metrics else {"DCN_METRICS": "false"}
    command = [DCN, "serve", model, "--host", "127.0.0.1", "--workers", workers]
    return lambda port, _: Launch([*command, "--port", port], "/health/ready", variables)


def plain(port: int, _: Path) -> Launch:
    options = ["--host", "127.0.0.1", "--port", port, "--no-access-log", "--no-proxy-headers"]
    return Launch([python_of("fastapi"), "-m", "uvicorn", f"{PEERS}.plain:app", *options], "/docs")


def mlserver(port: int, folder: Path) -> Launch:
    addresses = {"host": "127.0.0.1", "http_port": port, "grpc_port": free_port()}
    settings = {"parallel_workers": 0, "debug": False, "metrics_endpoint": None, "gzip_enabled": False}
    model = {"name": MODEL_NAME, "implementation": f"{PEERS}.with_mlserver.Runtime"}
    (folder / "settings.json").write_text(json.dumps(addresses | settings))
    (folder / "model-settings.json").write_text(json.dumps(model))
    program = python_of("mlserver").with_name("mlserver")
    return Launch([program, "start", folder], f"/v2/models/{MODEL_NAME}/ready")


def bentoml(port: int, folder: Path) -> Launch:
    program = python_of("bentoml").with_name("bentoml")
    options = ["--host", "127.0.0.1", "--port", port, "--working-dir", ROOT]
    variables = {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(folder)}
    return Launch([program, "serve", f"{PEERS}.with_bentoml:Clicks", *options], "/readyz", variables)


def litserve(port: int, _: Path) -> Launch:
    return Launch([python_of("litserve"), "-m", f"{PEERS}.with_litserve", port], "/health")


class Server:
    """A process group that runs only inside `awake`. Closing it kills the group."""

    def __init__(self, launcher: Launcher, peer_model: Path | None = None) -> None:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.port, self._log = free_port(), folder / "log"
            launch = launcher(self.port, folder)
            # No setting of the person who runs the benchmark may reach a server, nor any exporter's address.
            inherited = {
                k: v for k, v in os.environ.items() if not k.startswith(("DCN_", "OTEL_", "MLSERVER_"))
            }
            own = {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder), "PEER_MODEL": str(peer_model)}
            started = time.perf_counter()
            self._process = subprocess.Popen(
                pinned(launch.command),
                cwd=folder,
                env={**inherited, **own, **launch.variables},
                stdout=stack.enter_context(self._log.open("wb")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(self._process.wait)
            stack.callback(self._signal, signal.SIGKILL)
            self.client = httpx.Client(
                base_url=f"http://127.0.0.1:{self.port}",
                limits=httpx.Limits(max_keepalive_connections=0),
                timeout=30,
                trust_env=False,
            )
            stack.callback(self.client.close)
            self._wait_until_ready(launch.ready_path, started + START_SECONDS)
            self.start_seconds = time.perf_counter() - started
            self._signal(signal.SIGSTOP)
            self.close = stack.pop_all().close

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        try:
            yield
        except Exception as error:
            error.add_note(f"The server's log ends:\n{self._log.read_text()[-2000:]}")
            raise
        finally:
            self._signal(signal.SIGSTOP)

    def private_bytes(self) -> int:
        return sum(map(private_bytes, self._processes()))

    def cpu_seconds(self) -> float:
        threads = (
            path for pid in self._processes() for path in Path(f"/proc/{pid}/task").glob("*/schedstat")
        )
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    def _processes(self) -> list[int]:
        processes = [self._process.pid]
        for pid in processes:
            processes += children(pid)
        return processes

    def _wait_until_ready(self, path: str, deadline: float) -> None:
        while self._process.poll() is None and time.perf_counter() < deadline:
            with suppress(httpx.TransportError):
                if self.client.get(path).status_code == 200:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"{' '.join(self._process.args)} did not start:\n{self._log.read_text()[-3000:]}")

    def _signal(self, number: int) -> None:
        for pid in self._processes():  # BentoML's worker leaves the process group
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
