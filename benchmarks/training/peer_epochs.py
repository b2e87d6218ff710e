"""Time a peer's epoch over encoded rows in memory, as it ships and with speed-ups that a user could add."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from benchmarks.batches import shuffled_batches
from benchmarks.training.network import BATCH_SIZE, THREADS

Epoch = Callable[[Iterable], object]
WARM_UP_BATCHES = 3
VARIANTS = {
    "float32": {"fused": False, "bfloat16": False},
    "float32, fused Adam": {"fused": True, "bfloat16": False},
    "bfloat16 autocast, fused Adam": {"fused": True, "bfloat16": True},
}


def autocast(model: torch.nn.Module, output_layer: torch.nn.Module) -> None:
    """Run the forward pass in bfloat16, but hand float32 logits to the sigmoid and the loss."""
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    output_layer.register_forward_hook(lambda module, inputs, logits: logits.float())


def time_epochs(build: Callable[[dict[str, int], list[str], dict[str, bool]], Epoch]) -> None:
    """`build` takes the id columns' sizes, the numeric columns and a variant, and returns an `Epoch`."""
    job = json.loads(Path(sys.argv[1]).read_text())
    columns = dict(np.load(job["arrays"]))
    labels = columns.pop("label")
    torch.set_num_threads(THREADS)
    torch.set_flush_denormal(True)
    rates = {}
    for name, variant in VARIANTS.items():
        if variant["bfloat16"] and not job["bfloat16"]:
            continue
        torch.manual_seed(job["seed"])
        epoch = build(job["sizes"], [column for column in columns if column not in job["sizes"]], variant)
        epoch(itertools.islice(shuffled_batches(columns, labels, BATCH_SIZE), WARM_UP_BATCHES))
        started = time.perf_counter()
        epoch(shuffled_batches(columns, labels, BATCH_SIZE))
        rates[name] = round(len(labels) / (time.perf_counter() - started))
    Path(sys.argv[2]).write_text(json.dumps({"rates": rates}))
