"""The network against its formulas, on weights that can be checked on paper."""

import math

import pytest
import torch

from dcn.features import Feature, Scaling, fields_of
from dcn_training.cross import CrossLayer, CrossNetwork
from dcn_training.network import Network, dropout_mask
from dcn_training.settings import ModelSettings
from dcn_training.tables import Table

X0, X = torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, -1.0]])


def fill(layer, **weights):
    for name, values in weights.items():
        layer.weights[name].data = torch.tensor(values, dtype=torch.float32)
    return layer


def layer_of(cross, **weights):
    return fill(CrossLayer(2, ModelSettings(cross=cross, rank=1, experts=2)), **weights)


def plain_vector_layers(network, x0):
    x = x0
    for layer in network.layers:
        x = x0 * (x @ layer.weights["weight"])[:, None] + layer.weights["bias"] + x
    return x


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_two_vector_layers_on_paper():
    network = CrossNetwork(2, ModelSettings(cross_layers=2))
    fill(network.layers[0], weight=[1, 3], bias=[1, 0])  # x0 · w = 7, so x1 = 7 x0 + b + x0 = (9, 16)
    fill(network.layers[1], weight=[2, -1], bias=[0, 5])  # x1 · w = 2, so x2 = 2 x0 + b + x1
    assert network(X0).tolist() == [[11, 25]]
    assert network(X0, torch.tensor([[1.0], [-2.0]])).tolist() == [[-39]]


def test_matrix_layer_on_paper():
    layer = layer_of("matrix", weight=[[1, 2], [3, 4]], bias=[1, 0])  # f = (0, 2) + b
    assert layer(X0, X).tolist() == [[4, 3]]


def test_low_rank_layer_on_paper():
    layer = layer_of("low-rank", down=[[1], [2]], up=[[3, 4]], bias=[0, 1])  # f = 1 * (3, 4) + b
    assert layer(X0, X).tolist() == [[6, 9]]


def test_gated_layer_on_paper():
    gate = [[0, math.log(3) / 3], [0, 0]]  # sigmoid gives (1/2, 3/4)
    layer = layer_of("gated", weight=[[1, 2], [3, 4]], bias=[2, 2], gate=gate)  # f = (2, 4) * (1/2, 3/4)
    assert layer(X0, X)[0].tolist() == pytest.approx([4, 5])


def test_mixture_layer_is_the_gated_sum_of_its_experts():
    torch.manual_seed(0)
    layer = CrossLayer(5, ModelSettings(cross="mixture", rank=2, experts=3))
    w, (x0, x) = layer.weights, torch.randn(2, 4, 5)
    w["bias"].data.normal_()
    gates, total = torch.softmax(x @ w["gate"], 1), 0
    for expert in range(3):
        own = slice(2 * expert, 2 * expert + 2)
        inner = torch.tanh(torch.tanh(x @ w["down"][:, own]) @ w["core"][expert])
        total = total + gates[:, expert, None] * (inner @ w["up"][own] + w["bias"])
    torch.testing.assert_close(layer(x0, x), x0 * total + x)


def test_whole_network_on_paper():
    network = Network(1, 1, 1, ModelSettings(cross_layers=1, deep=(2,), batch_norm=False)).eval()
    fill(network.cross.layers[0], weight=[1, 3], bias=[1, 0])  # x1 = (9, 16)
    network.fill.data = torch.tensor([2.0])
    network.deep[0].linear.weight.data = torch.tensor([[1.0, 2.0], [3.0, -4.0]])
    network.deep[0].linear.bias.data = torch.tensor([1.0, 1.0])  # h = relu(6, -4)
    network.combination.weight.data = torch.tensor([[1.0, -1.0, 2.0, 100.0]])
    network.combination.bias.data = torch.tensor([0.5])
    for number in (2.0, math.nan):
        assert network(torch.tensor([[1.0]]), torch.tensor([[number]])).item() == 9 - 16 + 12 + 0.5


@pytest.mark.parametrize("depth", [1, 3, 6])
def test_folded_layers_equal_the_plain_formula(depth):
    torch.manual_seed(depth)
    network = CrossNetwork(7, ModelSettings(cross_layers=depth)).double()
    for layer in network.layers:
        layer.weights["bias"].data.normal_()
    x0, head = torch.randn(5, 7).double(), torch.randn(7, 3).double()
    torch.testing.assert_close(network(x0), plain_vector_layers(network, x0))
    torch.testing.assert_close(network(x0, head), plain_vector_layers(network, x0) @ head)


def test_criteo_shape_has_the_papers_width_and_parameter_counts():
    features = [Feature(name=f"C{at}", kind="categorical", size=10) for at in range(26)]
    scaling = Scaling(low=0, high=1, centre=0, spread=1)
    features += [Feature(name=f"I{at}", kind="numeric", scaling=scaling) for at in range(13)]
    settings = ModelSettings(cross_layers=6, deep=(64, 64, 64), embedding_dim=9, batch_norm=False)
    embedded = sum(
        Table.blank(field, features[field.feature], settings).width for field in fields_of(features)
    )
    network, d, m = Network(embedded, 13, 1, settings), 247, 64
    assert network.width == d
    assert count(network.cross) == 2 * d * 6
    assert count(network.deep) == d * m + m + (m * m + m) * 2
    assert count(network.combination) == d + m + 1


@pytest.mark.parametrize(("size", "width"), [(1, 6), (16, 12), (10_000, 60)])
def test_paper_width(size, width):
    feature = Feature(name="a", kind="categorical", size=size)
    assert Table.blank(fields_of([feature])[0], feature, ModelSettings(embedding_dim="paper")).width == width


def test_dropout_keeps_the_mean_and_changes_its_mask():
    torch.manual_seed(0)
    first, second = (dropout_mask(torch.ones(500, 200), 0.25) for _ in range(2))
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert first.mean().item() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.0625, abs=0.01)
