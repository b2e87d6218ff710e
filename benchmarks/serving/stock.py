"""A trained version as the peers get it: a PyTorch module, its stock export and its vocabularies."""

import json
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import nn

from benchmarks.serving.peers.encoding import Encoding
from dcn.features import STEPS, fields_of
from dcn.manifest import VALUES_FILE, Manifest
from dcn_training.weights import load_network


class Stock(nn.Module):
    def __init__(self, version: Path) -> None:
        super().__init__()
        self.network, tables = load_network(version)
        self.embeddings = nn.ModuleList(nn.Embedding.from_pretrained(torch.tensor(table)) for table in tables)
        self.eval()

    def forward(self, ids: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        embedded = torch.cat([embedding(ids[at]) for at, embedding in enumerate(self.embeddings)], dim=1)
        return torch.sigmoid(self.network(embedded, numbers))[:, 0]


def running_products(x: torch.Tensor, axis: int) -> torch.Tensor:
    """In place of `torch.cumprod`, which the stock exporter cannot translate."""
    return torch.cat(list(accumulate(x.split(1, axis), torch.mul)), axis)


@patch("torch.cumprod", running_products)
def export(version: Path, folder: Path) -> None:
    """Write `model.onnx` and `features.json`."""
    features = Manifest.read(version).features
    known = pq.read_table(version / VALUES_FILE)
    stored = {
        "steps": STEPS,
        "fields": [field.name for field in fields_of(features)],
        "scalings": {feature.name: feature.scaling.model_dump() for feature in features if feature.scaling},
        "vocabularies": {
            feature.name: known.filter(pc.field("feature") == feature.name)["value"].to_pylist()
            for feature in features
            if feature.has_vocabulary
        },
    }
    (folder / "features.json").write_text(json.dumps(stored))
    rows = torch.export.Dim("rows")
    torch.onnx.export(
        Stock(version),
        (torch.zeros(len(stored["fields"]), 8, dtype=torch.int64), torch.zeros(8, len(stored["scalings"]))),
        folder / "model.onnx",
        input_names=["ids", "numbers"],
        dynamic_shapes=({1: rows}, {0: rows}),
        verbose=False,
    )


def true_scores(version: Path, folder: Path, requests: Sequence[dict]) -> np.ndarray:
    """PyTorch's scores behind the peers' encoder, so that dcn's encoder and export are both checked."""
    module, encoding = Stock(version), Encoding(folder)
    inputs = [encoding.tensors(request).values() for request in requests]
    with torch.no_grad():
        return np.concatenate([module(*map(torch.from_numpy, tensors)).numpy() for tensors in inputs])
