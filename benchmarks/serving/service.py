"""dcn on its own: its protocols, the cost of its metrics, and a vocabulary ten times the size."""

import os
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks.serving import servers
from benchmarks.serving.bench import VOCABULARY, Bench, Model
from benchmarks.serving.contest import PREDICTOR_TOLERANCE, Entry, interleave
from benchmarks.serving.load import run_load
from benchmarks.serving.servers import Server
from benchmarks.serving.traffic import COLUMNS, OIP_BINARY, OIP_JSON, TF_INPUTS, TF_INSTANCES, Layout, Traffic

PROTOCOLS = (COLUMNS, OIP_JSON, OIP_BINARY, TF_INPUTS, TF_INSTANCES)
LARGE_VOCABULARY = 10 * VOCABULARY


def serving(model: Model, workers: int = 1, metrics: bool = True) -> closing[Server]:
    return closing(Server(servers.dcn(model.path, workers, metrics)))


def checked_entry(
    name: str, server: Server, model: Model, traffic: Traffic, layout: Layout = COLUMNS
) -> Entry:
    entry = Entry(name, server, traffic, layout)
    entry.check(model.scores(traffic), PREDICTOR_TOLERANCE)
    return entry


def paired_ratio(first: Entry, second: Entry) -> float:
    """The median ratio of neighbouring runs, which a drifting machine disturbs least."""
    return median(a["rate"] / b["rate"] for a, b in zip(first.runs, second.runs, strict=True))


def measure_protocols(bench: Bench) -> dict:
    model, results = bench.model("reference"), []
    with serving(model) as server:
        for traffic in map(bench.traffic, (1, 100, 1000)):
            entries = [checked_entry("dcn", server, model, traffic, layout) for layout in PROTOCOLS]
            interleave(entries, bench.rounds(2), 1)
            results += [entry.result() for entry in entries]
    return {"model": model.describe(), "entries": results}


def measure_metrics(bench: Bench) -> dict:
    model, traffic = bench.model("reference"), bench.traffic(100)
    with serving(model) as with_metrics, serving(model, metrics=False) as without:
        on = checked_entry("metrics on", with_metrics, model, traffic)
        off = checked_entry("metrics off", without, model, traffic)
        interleave([on, off], bench.rounds(9), 1)
    return {"cost": 1 - paired_ratio(on, off), "entries": [on.result(), off.result()]}


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache, so that they are read from the disk again."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory_under_load(server: Server, traffic: Traffic) -> int:
    with server.awake():
        run_load(server.port, traffic.file(COLUMNS), 2, connections=8)
        return server.private_bytes()


def measure_vocabulary(bench: Bench) -> dict:
    small = bench.model("reference")
    # The same precision, so that only the vocabulary differs.
    large = bench.model("reference", small.precision, LARGE_VOCABULARY)
    traffic = bench.traffic(100, vocabulary=LARGE_VOCABULARY)
    evict(large.version)
    with serving(large) as large_server, serving(small) as small_server:
        entries = [
            checked_entry("large vocabulary", large_server, large, traffic),
            checked_entry("reference vocabulary", small_server, small, bench.traffic(100)),
        ]
        interleave(entries, bench.rounds(3), bench.seconds(2))
        one_worker = memory_under_load(large_server, traffic)
    with serving(large, workers=2) as server:
        checked_entry("two workers", server, large, traffic)
        two_workers = memory_under_load(server, traffic)
    return {
        "model": large.describe(),
        "throughput_share": paired_ratio(*entries),
        "cold_start_seconds": large_server.start_seconds,
        "private_bytes": {"one_worker": one_worker, "two_workers": two_workers},
        "entries": [entry.result() for entry in entries],
    }
