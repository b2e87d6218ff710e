import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dcn  # noqa: F401 (turns onnxruntime's telemetry off before any test imports it)
from callers import client_of
from servers import running_server

# Test processes share the cores, so PyTorch's idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def demo_model():
    """Read-only: copy it to change it."""
    return ROOT / "models" / "demo"


@pytest.fixture(scope="session")
def rich_model(tmp_path_factory):
    """Categorical, numeric, multi-valued and context features, on the synthetic log."""
    from dcn_training import synthetic
    from trained import fit

    folder = tmp_path_factory.mktemp("rich")
    synthetic.write_log(folder / "log.parquet", 6000)
    data = {"context": synthetic.CONTEXT}
    fit(folder / "log.parquet", folder / "ads", data=data, export={"precision": "int8"})
    return folder / "ads"


@pytest.fixture(scope="session")
def classes_model(tmp_path_factory):
    """`size` is small, medium or large, from `length` (numeric) and `shape` (categorical)."""
    from trained import fit

    folder, random = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    length, shape = random.uniform(0, 3, 3000), random.choice(["round", "square"], 3000)
    size = np.array(["small", "medium", "large"])[np.minimum(length + (shape == "square"), 2).astype(int)]
    pq.write_table(pa.table({"length": length, "shape": shape, "size": size}), folder / "log.parquet")
    fit(folder / "log.parquet", folder / "sizes", data={"label": "size"}, training={"epochs": 4})
    return folder / "sizes"


@pytest.fixture(scope="module")
def server(demo_model):
    with running_server(demo_model) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client
