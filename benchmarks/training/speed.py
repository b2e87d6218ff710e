"""Rows a second over a whole epoch, beside FuxiCTR and torch-rechub."""

import statistics
from collections import defaultdict

import numpy as np

from benchmarks.accuracy.datasets import DATASETS
from benchmarks.accuracy.encoding import encode
from benchmarks.peers import run_peer
from benchmarks.results import hardware, table
from benchmarks.training.bench import SEED, Bench, rate, verdict
from benchmarks.training.network import BATCH_SIZE, CROSS_LAYERS, DEEP, THREADS, WIDTH, dcn_settings

ROWS, VOCABULARY = 60 * BATCH_SIZE, 1_000_000
ROUNDS = 3
PEERS = {"fuxictr": "with_fuxictr", "torch-rechub": "with_rechub"}
TARGETS = {"bfloat16": 5, "float32": 2}


def measure(bench: Bench) -> dict:
    rows, vocabulary = bench.scaled(ROWS), bench.scaled(VOCABULARY)
    bfloat16 = any("bf16" in feature for feature in hardware()["features"])
    criteo = DATASETS["criteo"]
    splits, sizes = encode(
        criteo, {"train": criteo.read_file(bench.log(rows, vocabulary))}, min_count=1, buckets=0
    )
    train, arrays = splits["train"], bench.folder / "encoded.npz"
    np.savez(arrays, label=train.labels, **train.ids, **train.numbers)

    rounds = {library: defaultdict(list) for library in ("dcn", *PEERS)}
    table_rows = dict.fromkeys(PEERS, sum(sizes.values()))
    for number in range(ROUNDS):
        for arithmetic in TARGETS if bfloat16 else ["float32"]:
            run = bench.train(
                bench.folder / f"{arithmetic}-{number}",
                rows,
                vocabulary,
                dcn_settings(epochs=3, arithmetic=arithmetic),
            )
            rounds["dcn"][arithmetic].append(rate(run["epochs"][1:]))  # the first is the warm-up
            table_rows["dcn"] = run["embedding_rows"]
        for peer, module in PEERS.items():
            job = {"arrays": str(arrays), "sizes": sizes, "seed": SEED, "bfloat16": bfloat16}
            result = run_peer(peer, f"benchmarks.training.{module}", job, bench.folder)
            for variant, value in result["rates"].items():
                rounds[peer][variant].append(value)
            bench.versions |= {
                f"{package} ({peer})": version for package, version in result["versions"].items()
            }
    rates = {
        library: {variant: round(statistics.median(values)) for variant, values in variants.items()}
        for library, variants in rounds.items()
    }
    return {"rows": rows, "embedding_rows": table_rows, "rates": rates, "rounds": rounds}


def markdown(result: dict) -> str:
    rates = result["rates"]
    shipped = max(rates[peer]["float32"] for peer in PEERS)
    rows = [
        [library, variant, f"{result['embedding_rows'][library]:,}", f"{value:,}", f"{value / shipped:.2f}"]
        for library, variants in rates.items()
        for variant, value in variants.items()
    ]
    verdicts = []
    for arithmetic, ours in rates["dcn"].items():
        tuned = max(
            value for peer in PEERS for name, value in rates[peer].items() if name.startswith(arithmetic)
        )
        target = f"{TARGETS[arithmetic]} times the faster peer as it ships, in {arithmetic}"
        verdicts.append(
            verdict(target, ours >= TARGETS[arithmetic] * shipped)
            + f"It is {ours / shipped:.2f} times that, "
            + f"and {ours / tuned:.2f} times the fastest peer in {arithmetic}.\n"
        )
    return "\n".join(
        [
            "## Speed\n",
            f"{result['rows']:,} rows an epoch, after a warm-up: the median of {ROUNDS} interleaved rounds. "
            f"Width {WIDTH}, "
            f"{CROSS_LAYERS} vector cross layers, "
            f"{len(DEEP)} x {DEEP[0]} with batch norm, batch {BATCH_SIZE:,}, {THREADS} threads. "
            "The peers cut their batches from arrays in memory. "
            "They ship in float32; fused Adam and autocast were added here.\n",
            table(["Library", "Arithmetic", "Embedding rows", "Rows a second", "Over the faster peer"], rows),
            *verdicts,
        ]
    )
