"""What the cross network adds to a deep network of the same size, on synthetic data with planted crosses.

Each value of each feature has a hidden sign. The true logit is a sum of products of two or three signs, so
the best possible log loss is known. Seven signs in ten are positive: with even signs, a third-order product
shows nothing in single features or pairs, which leaves a network little to follow.
"""

import itertools
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import log_loss

from benchmarks import command
from benchmarks.results import table
from dcn_training.weights import load_network

FEATURES, VALUES, TERMS = 10, 10, 12
WIDTH, CROSS_LAYERS, NARROWEST_DEEP = 8, 2, 64
ROWS = {"train": 60_000, "valid": 10_000, "test": 50_000}
ORDERS = (2, 3)
CROSSES = ("none", "vector", "matrix")
SEEDS = (1, 2)


def planted(order: int, rows: int, seed: int) -> tuple[pa.Table, np.ndarray]:
    """A log and its true click probabilities. The rule depends on `order` alone."""
    rule, random = np.random.default_rng(order), np.random.default_rng([order, seed])
    signs = np.tile(np.where(np.arange(VALUES) < 0.7 * VALUES, 1, -1), (FEATURES, 1))
    terms = rule.choice(list(itertools.combinations(range(FEATURES), order)), TERMS, replace=False)
    strengths = rule.uniform(0.3, 0.7, TERMS) * np.resize([1, -1], TERMS)
    values = random.integers(VALUES, size=(rows, FEATURES))
    logits = signs[np.arange(FEATURES), values][:, terms].prod(axis=2) @ strengths - 1
    truth = 1 / (1 + np.exp(-logits))
    columns = {f"f{i}": np.char.add("v", values[:, i].astype(str)) for i in range(FEATURES)}
    return pa.table(columns | {"click": (random.random(rows) < truth).astype(int)}), truth


def parameters(cross: str, deep: int) -> int:
    """Weights above the embeddings, with two deep layers of width `deep`."""
    inputs = FEATURES * WIDTH
    layer = {"none": 0, "vector": 2 * inputs, "matrix": inputs * inputs + inputs}[cross]
    return (inputs + deep + 3) * deep + 1 + (CROSS_LAYERS * layer + inputs if layer else 0)


def settings_for(cross: str) -> dict:
    """Widen the deep network until the whole has as many weights as the one with matrix layers."""
    budget = parameters("matrix", NARROWEST_DEEP)
    deep = next(width for width in itertools.count(1) if parameters(cross, width) >= budget)
    model = {"cross": cross, "cross_layers": CROSS_LAYERS, "deep": [deep, deep], "embedding_dim": WIDTH}
    return {"model": model}


def measure(scale: float) -> dict:
    lines = []
    with tempfile.TemporaryDirectory() as name:
        files = {split: Path(name) / f"{split}.parquet" for split in ROWS}
        for order in ORDERS:
            logs = {split: planted(order, int(ROWS[split] * scale), seed) for seed, split in enumerate(ROWS)}
            for split, (log, _) in logs.items():
                pq.write_table(log, files[split])
            test, truth = logs["test"]
            for cross in CROSSES:
                losses, settings = [], settings_for(cross)
                for seed in SEEDS:
                    model = Path(name) / f"{order}-{cross}-{seed}"
                    flags = ["--valid", files["valid"], "--label", "click", "--seed", seed]
                    command.train(model, files["train"], *flags, settings=settings)
                    losses.append(command.evaluate(model, files["test"])["logloss"])
                network, _ = load_network(model / "1")
                lines.append(
                    {
                        "order": order,
                        "settings": settings["model"],
                        "weights": sum(tensor.numel() for tensor in network.parameters()),
                        "true_logloss": log_loss(test["click"].to_numpy(), truth),
                        "logloss": losses,
                    }
                )
    return {"train_rows": int(ROWS["train"] * scale), "lines": lines}


def markdown(result: dict) -> str:
    rows = [
        [
            line["order"],
            line["settings"]["cross"],
            "-".join(map(str, line["settings"]["deep"])),
            f"{line['weights']:,}",
            f"{line['true_logloss']:.4f}",
            f"{mean(line['logloss']) - line['true_logloss']:.4f}",
            ", ".join(f"{loss - line['true_logloss']:.4f}" for loss in line["logloss"]),
        ]
        for line in result["lines"]
    ]
    header = [
        "Order",
        "Cross",
        "Deep",
        "Weights above the embeddings",
        "True log loss",
        "Distance from it",
        "By seed",
    ]
    return (
        f"## Planted crosses\n\n"
        f"Synthetic data: {result['train_rows']:,} training rows, whose logit is a sum of "
        f"{TERMS} products of hidden signs.\n\n{table(header, rows)}"
    )
