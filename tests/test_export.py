"""Real ONNX files against PyTorch, for every kind of network."""

import numpy as np
import onnx
import pytest
import torch

from dcn import ModelError, Predictor
from dcn.encoder import Encoder
from dcn.manifest import Manifest
from dcn.predictor import probabilities_of
from dcn.tables import table_batches
from dcn_training import precision, release, synthetic
from dcn_training.weights import Model
from trained import fit

FRESH = synthetic.click_log(1000, seed=9).drop_columns(["click", synthetic.TRUTH])
CROSSES = ["vector", "matrix", "low-rank", "mixture", "gated", "none"]
SHAPES = [
    *({"cross": cross, "structure": structure} for cross in CROSSES for structure in ("parallel", "stacked")),
    *({"cross": cross, "deep": []} for cross in CROSSES),
    {"embedding_dim": "paper"},
    {"one_hot": 12, "batch_norm": False},
    {"cross_layers": 1, "deep": [8]},
]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "log.parquet"
    synthetic.write_log(path, 1500)
    return path


def pytorch_scores(version, table):
    manifest = Manifest.read(version)
    model = Model.load(version, manifest)
    (batch,) = table_batches(table, manifest.names, (), None)
    return probabilities_of(model.logits(Encoder(model.schema.features, model.schema.index).encode(batch)))[
        :, 0
    ]


def assert_placement_is_irrelevant(predictor, tolerance):
    rows = FRESH[:300].to_pylist()
    for shared in (synthetic.CONTEXT, ["country", "tags", "price"]):
        context = {name: rows[0][name] for name in shared}
        inline = predictor.predict([row | context for row in rows])
        apart = [{name: value for name, value in row.items() if name not in shared} for row in rows]
        np.testing.assert_allclose(predictor.predict(apart, context), inline, atol=tolerance, rtol=0)
    alone = [predictor.predict([row])[0] for row in rows[:20]]
    np.testing.assert_allclose(alone, predictor.predict(rows)[:20], atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape.values())))
def test_onnx_matches_pytorch_at_any_batch_size(log, tmp_path, shape):
    model = {"rank": 3, "experts": 2} | shape
    result = fit(log, tmp_path, data={"context": synthetic.CONTEXT}, model=model, training={"epochs": 1})
    predictor, expected = Predictor.load(tmp_path), pytorch_scores(result.path, FRESH)
    assert result.manifest.precision == "float32"
    assert expected.std() > 1e-3
    for rows in (1, 7, 1000):
        scores = predictor.predict(FRESH[:rows])
        assert scores.shape == (rows,)
        np.testing.assert_allclose(scores, expected[:rows], atol=2e-6)
    assert_placement_is_irrelevant(predictor, 1e-6)


@pytest.mark.parametrize(
    "shape", [{}, {"structure": "stacked"}, {"cross": "matrix", "embedding_dim": "paper"}]
)
def test_int8_is_close_to_pytorch_and_blind_to_neighbours(log, tmp_path, shape):
    result = fit(
        log, tmp_path, data={"context": synthetic.CONTEXT}, model=shape, export={"precision": "int8"}
    )
    predictor = Predictor.load(tmp_path)
    assert result.manifest.precision == "int8"
    gaps = np.abs(predictor.predict(FRESH) - pytorch_scores(result.path, FRESH))
    assert 0 < gaps.mean() < 1e-3
    assert_placement_is_irrelevant(predictor, 1e-6)


def test_graph_has_one_external_table_no_batch_norm_and_weights_that_cannot_saturate(log, tmp_path):
    result = fit(log, tmp_path, data={"ignore": ["tags"]}, export={"precision": "int8"})
    onnx.checker.check_model(result.path / "model.onnx")
    graph = onnx.load(result.path / "model.onnx", load_external_data=False).graph
    operators = [node.op_type for node in graph.node]
    assert operators.count("Gather") == 1
    assert operators.count("Gemm") == 3  # two for the whole cross network, and the deep one's head
    assert "BatchNormalization" not in operators
    assert sum(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in graph.initializer) == 1
    integers = [
        onnx.numpy_helper.to_array(t) for t in graph.initializer if t.data_type == onnx.TensorProto.INT8
    ]
    assert max(np.abs(array).max() for array in integers) == 63


def test_an_export_that_differs_from_pytorch_is_not_published(log, tmp_path, monkeypatch):
    real = release.export

    def export_with_a_slip(model, folder, sample=None):
        real(model, folder, sample)
        model.network.adjust_logits(1.0, torch.tensor([0.01]))

    monkeypatch.setattr(release, "export", export_with_a_slip)
    with pytest.raises(ModelError, match="differs from PyTorch"):
        fit(log, tmp_path)
    assert not list(tmp_path.glob("[0-9]*"))


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        (lambda logits, labels: logits + 0.002, None),
        (lambda logits, labels: logits + 0.01 * (1 - 2 * labels), "log loss"),
        (lambda logits, labels: logits + 0.007, "mean prediction"),
        (lambda logits, labels: logits + 0.06 * (np.arange(len(logits))[:, None] % 50 == 0), "logits"),
    ],
)
def test_each_limit_on_int8(change, objection):
    random = np.random.default_rng(0)
    logits = random.normal(-2, 1, (50_000, 1)).astype(np.float32)
    labels = (random.random(len(logits)) < probabilities_of(logits)[:, 0]).astype(np.int32)
    exact, weights = logits, np.ones(len(logits), np.float32)
    rounded = change(logits, labels[:, None]).astype(np.float32)
    found = precision.objection_to_int8(*(precision.Scored(z, labels, weights) for z in (exact, rounded)))
    assert found is None if objection is None else objection in found


def test_extreme_logits_stay_strictly_between_zero_and_one():
    scores = probabilities_of(np.array([[-1e30], [-18], [17], [1e30]], np.float32))[:, 0]
    assert 0 < scores[0] < scores[1] < scores[2] < scores[3] < 1
    assert scores[1] == pytest.approx(np.exp(-18), rel=1e-6)
    classes = probabilities_of(np.array([[1e30, 0, -1e30]], np.float32))
    assert (classes > 0).all() and classes.sum() == pytest.approx(1)
