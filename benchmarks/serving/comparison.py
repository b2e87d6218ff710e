"""dcn beside the other servers: the same network, vocabularies and raw values, on the same core."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np

from benchmarks.serving import servers
from benchmarks.serving.bench import Bench
from benchmarks.serving.contest import (
    PREDICTOR_TOLERANCE,
    PYTORCH_TOLERANCE,
    Entry,
    fastest_layouts,
    interleave,
)
from benchmarks.serving.servers import Server
from benchmarks.serving.standings import MLSERVER_INFER, PLAIN
from benchmarks.serving.traffic import BENTOML_API, COLUMNS, INSTANCES, OIP_JSON

BOTH = (COLUMNS, INSTANCES)
PEERS = {
    PLAIN: (servers.plain, BOTH),
    MLSERVER_INFER: (servers.mlserver, (OIP_JSON,)),
    "MLServer, custom endpoint": (servers.mlserver, BOTH),
    "BentoML": (servers.bentoml, (*BOTH, BENTOML_API)),
    "LitServe": (servers.litserve, BOTH),
}


def compare(
    bench: Bench, shape: str, sizes: Sequence[int], rounds: int, seconds: int, every_layout: bool
) -> dict:
    """The first round tries every layout, and the others repeat each server's fastest."""
    shipped = bench.model(shape)
    other = bench.model(shape, "float32" if shipped.precision == "int8" else "int8")
    ours = {f"dcn {model.precision}": model for model in (shipped, other)}
    peer_model, int8_gaps, cells = bench.peer_model(shape), [], []
    with ExitStack() as stack:
        running = {
            launcher: stack.enter_context(closing(Server(launcher, peer_model)))
            for launcher in dict.fromkeys(launcher for launcher, _ in PEERS.values())
        }
        contestants = {
            name: (stack.enter_context(closing(Server(servers.dcn(model.path)))), BOTH)
            for name, model in ours.items()
        } | {name: (running[launcher], layouts) for name, (launcher, layouts) in PEERS.items()}

        for candidates in sizes:
            traffic = bench.traffic(candidates, context=shape == "context")
            exact, quantised = bench.pytorch_scores(shape, traffic), ours["dcn int8"].scores(traffic)
            int8_gaps.extend(np.abs(quantised - exact))
            entries = [
                Entry(name, server, traffic, layout)
                for name, (server, layouts) in contestants.items()
                for layout in (layouts if every_layout else layouts[:1])
            ]
            for entry in entries:
                if entry.name == "dcn int8":
                    entry.check(quantised, PREDICTOR_TOLERANCE)
                else:
                    entry.check(exact, PYTORCH_TOLERANCE)
            cells.append(entries)

        for entries in cells:
            interleave(entries[::-1], 1, bench.seconds(seconds))
            fastest = fastest_layouts(entries)
            again = [entry for entry in entries if entry in fastest or has_same_bytes_target(entry, ours)]
            interleave(again, bench.rounds(rounds) - 1, bench.seconds(seconds))
    return {
        "model": shipped.describe(),
        "int8_gap": {"mean": float(np.mean(int8_gaps)), "largest": float(np.max(int8_gaps))},
        "entries": [entry.result() for entries in cells for entry in entries],
    }


def has_same_bytes_target(entry: Entry, ours: Sequence[str]) -> bool:
    traffic = entry.traffic
    return (
        entry.name in (PLAIN, *ours)
        and entry.layout is INSTANCES
        and traffic.candidates == 100
        and not traffic.context
    )


def measure_reference(bench: Bench) -> dict:
    return compare(bench, "reference", (1, 100, 1000), rounds=3, seconds=2, every_layout=True)


def measure_context(bench: Bench) -> dict:
    return compare(bench, "context", (100, 1000), rounds=3, seconds=2, every_layout=True)


def measure_default(bench: Bench) -> dict:
    return compare(bench, "default", (100,), rounds=2, seconds=1, every_layout=False)


def measure_v2(bench: Bench) -> dict:
    return compare(bench, "v2", (100,), rounds=2, seconds=1, every_layout=False)
