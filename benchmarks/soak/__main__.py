"""Soak the service: two workers on loopback, the reference shape, 100 synthetic candidates a request.

`overload-1000` has 1,000.
"""

import argparse
import gc
import resource
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from benchmarks.environments import peers_folder
from benchmarks.results import RESULTS, read_result, table, write_markdown, write_result
from benchmarks.serving.bench import SEED, Bench
from benchmarks.soak import monitoring, pressure, publishing, reloading
from benchmarks.soak.outcome import Outcome
from benchmarks.soak.shelf import Shelf
from dcn_training.synthetic import write_log
from tests.servers import Server, running_server

PARTS = [
    "swaps",
    "faults",
    "tampering",
    "overload",
    "overload-1000",
    "sigterm",
    "publishing",
    "trainers",
    "drift",
]
STEADY_SHARE = 0.3  # of capacity: the generator and the checks of a new version run on the same cores
STORMS = 3
POLL_SECONDS = 0.25  # in place of the default 1, so that 100 swaps fit in a minute


def run(part: str, bench: Bench, folder: Path, swaps: int) -> Outcome:
    if part == "trainers":
        return publishing.trainers(folder, write_log(folder / "clicks.csv", 5000), kills=3)
    if part == "publishing":
        small = Bench(bench.folder / "small", scale=0.01)
        return publishing.every_step(folder / "ads", small.model("reference").version)
    traffic = bench.traffic(1000 if part == "overload-1000" else 100)
    requests = [traffic.request(number) for number in range(50)]
    shelf = Shelf(folder, bench.model("reference").version, requests)
    shelf.add(1)

    @contextmanager
    def serving(*flags: object) -> Iterator[Server]:
        environment = {"DCN_POLL_SECONDS": str(POLL_SECONDS)}
        with running_server(shelf.model, "--workers", 2, *flags, env=environment) as server:
            yield server

    if part == "drift":
        with serving("--extra-features", "ignore", "--request-log", folder / "requests") as server:
            return monitoring.drift(server, requests, "C2", folder / "prometheus")
    if part.startswith("overload"):
        storms = []
        for _ in range(STORMS):
            with serving() as server:
                storms.append(pressure.overload(server, shelf, seconds=9))
        return pressure.middle_of(storms)
    with serving() as server:
        if part == "sigterm":
            return pressure.termination(server, shelf, replies=5000)
        rate = STEADY_SHARE * pressure.capacity(server, shelf, seconds=2)
        if part == "swaps":
            return reloading.swaps(server, shelf, swaps, rate, quiet_seconds=swaps / 5)
        if part == "faults":
            return reloading.faults(server, shelf, rate)
        return reloading.tampering(server, shelf, rate, first=2)


def section(part: str, result: dict) -> str:
    verdicts = {
        claim: "yes" if holds else "**no**" for claim, holds in (result["checks"] | result["timed"]).items()
    }
    return f"### {part}\n\n" + table(["", "result"], (result["figures"] | verdicts).items())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--work", type=Path, default=peers_folder() / "serving")
    parser.add_argument("--results", type=Path, default=RESULTS / "soak")
    parser.add_argument("--scale", type=float, default=1, help="of the million vocabulary values")
    parser.add_argument("--swaps", type=int, default=100)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # the generator's own pauses would count as the service's latency
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    sys.setswitchinterval(0.0002)
    bench, passed = Bench(arguments.work.resolve(), arguments.scale), True
    bench.folder.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            outcome = run(part, bench, Path(folder), arguments.swaps)
        passed &= all((outcome.checks | outcome.timed).values())
        write_result(
            part, asdict(outcome) | {"scale": arguments.scale}, seeds=[SEED], folder=arguments.results
        )
        print(section(part, asdict(outcome)), flush=True)
    records = {part: record for part in PARTS if (record := read_result(part, folder=arguments.results))}
    sections = [section(part, record["result"]) for part, record in records.items()]
    write_markdown("soak", "\n".join([f"{__doc__}\n", *sections]), records.values(), folder=arguments.results)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
