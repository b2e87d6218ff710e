"""The pieces of a CPU's training step against plain PyTorch in double precision."""

import copy

import numpy as np
import pytest
import torch

from dcn_training import hiding
from dcn_training.activation import normed_relu
from dcn_training.network import Network, dropout_mask
from dcn_training.optimiser import row_losses
from dcn_training.products import product
from dcn_training.settings import ModelSettings
from dcn_training.shortcut import Shortcut, has_shortcut
from dcn_training.team import DONE, check_done, each, next_job, threads_for


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "width", "dropout"), [(3, 1, 0), (7, 16, 0.5), (2001, 53, 0), (2001, 64, 0.1)]
)
def test_the_fused_norms_outputs_gradients_and_running_statistics(threads, dtype, rows, width, dropout):
    torch.manual_seed(rows)
    # Far from zero, where a variance taken from plain squares would be lost.
    inputs = (torch.randn(rows, width) + (200 if dtype == torch.float32 else 2)).to(dtype)
    upstream = torch.randn(rows, width).to(dtype)
    mask = (torch.rand(rows, width) > dropout).to(dtype) * 2 if dropout else None
    norm = torch.nn.BatchNorm1d(width, momentum=0.3)
    norm.weight.data.normal_()
    norm.bias.data.normal_()
    plain, exact = copy.deepcopy(norm).double(), inputs.double().requires_grad_()
    normed = plain(exact)
    upstream[normed.abs() < 1e-3] = 0  # where rounding decides which side of the ReLU it is
    expected = normed.relu() * (1 if mask is None else mask)

    outputs = normed_relu(inputs.requires_grad_(), norm, mask)
    found = [outputs, *torch.autograd.grad(outputs, [inputs, *norm.parameters()], upstream)]
    wanted = [expected, *torch.autograd.grad(expected, [exact, *plain.parameters()], upstream.double())]
    found, wanted = (
        [*found, norm.running_mean, norm.running_var],
        [*wanted, plain.running_mean, plain.running_var],
    )
    for ours, theirs in zip(found, wanted, strict=True):
        rounding = 2**-8 if ours.dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(
            ours.double(), theirs, rtol=rounding, atol=3e-4 * theirs.abs().max().item()
        )


@pytest.mark.parametrize(
    ("rows", "width", "units"),
    [(1024, 1, 1), (1025, 2, 17), (1031, 33, 40), (2049, 64, 64), (3333, 429, 404), (1100, 81, 95)],
)
def test_bfloat16_products_and_their_gradients(threads, rows, width, units):
    torch.manual_seed(rows)
    # What follows the last row in memory must not reach the result.
    inputs = torch.cat([torch.randn(rows, width), torch.full((1, width), torch.nan)]).bfloat16()[:rows]
    weight, bias, upstream = (
        torch.randn(units, width),
        torch.zeros(units),
        torch.randn(rows, units).bfloat16(),
    )
    with torch.autocast("cpu", torch.bfloat16):
        outputs = product(inputs.requires_grad_(), weight.requires_grad_(), bias if units == 17 else None)
    found = [outputs, *torch.autograd.grad(outputs, [inputs, weight], upstream)]
    x, w, given = inputs.double(), weight.bfloat16().double(), upstream.double()
    for ours, exact in zip(found, [x @ w.T, given @ w, given.T @ x], strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=2**-8, atol=1e-3)


def plain_logits(network, x0):
    """And the rows in which rounding may decide which side of a ReLU a unit is."""
    crossed, unsure = network.cross(x0), torch.zeros(len(x0), dtype=torch.bool)
    hidden = crossed if network.stacked else x0
    for layer in network.deep:
        hidden = (layer.norm or torch.nn.Identity())(layer.linear(hidden))
        hidden, unsure = hidden.relu(), unsure | (hidden.abs() < 1e-4).any(1)
    parts = [part for part, head in zip((crossed, hidden), network.heads(), strict=True) if head is not None]
    return network.combination(torch.cat(parts, 1)), unsure


# In bfloat16 about one unit in a hundred lands on the other side of its ReLU.
PRECISIONS = pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-3), (torch.bfloat16, 0.25)])


def random_case(rows, numbers, dtype, **settings):
    """A network, its inputs, and the same in double precision."""
    torch.manual_seed(0)
    network = Network(50, numbers, 1, ModelSettings(**{"deep": (40, 33, 21), "dropout": 0} | settings))
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    embedded, numbers = torch.randn(rows, 50).to(dtype), torch.randn(rows, numbers)
    numbers[numbers > 1] = torch.nan
    plain, exact = copy.deepcopy(network).double(), embedded.double().requires_grad_()
    logits, unsure = plain_logits(plain, plain.stack(exact, numbers.double()))
    return network, embedded, numbers, logits, unsure, [exact, *plain.parameters()]


def assert_near(found, wanted, error):
    floor = np.median([part.norm().item() for part in wanted])  # a norm cancels the biases before it
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= error * max(theirs.norm(), floor)


@PRECISIONS
@pytest.mark.parametrize("settings", [{"batch_norm": False}, {"structure": "stacked"}, {"cross": "low-rank"}])
def test_gradients_by_autograd(threads, settings, dtype, error):
    network, embedded, numbers, expected, unsure, sources = random_case(1501, 19, dtype, **settings)
    assert not has_shortcut(network)
    upstream = torch.randn(1501, 1) * ~unsure[:, None]
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        logits = network(embedded.requires_grad_(), numbers).float()
    found = torch.autograd.grad(logits, [embedded, *network.parameters()], upstream)
    assert_near(
        [logits, *found], [expected, *torch.autograd.grad(expected, sources, upstream.double())], error
    )


@PRECISIONS
@pytest.mark.parametrize(
    ("rows", "count", "settings"),
    [(1501, 19, {}), (300, 0, {"cross_layers": 1}), (1024, 3, {"deep": (19,), "cross_layers": 6})],
)
def test_gradients_by_the_shortcut(threads, rows, count, settings, dtype, error):
    network, embedded, numbers, logits, unsure, sources = random_case(rows, count, dtype, **settings)
    assert has_shortcut(network)
    labels, weights = torch.randint(2, (rows,), dtype=torch.int32), torch.rand(rows) * ~unsure
    expected = row_losses(logits + 0.7, labels) @ weights.double()
    x0 = torch.cat([embedded, torch.full((rows, count), torch.nan, dtype=dtype)], 1)
    loss, upstream, found = Shortcut(network).gradients(
        x0, numbers.numpy(), labels.numpy(), weights.numpy(), 0.7
    )
    assert loss == pytest.approx(expected.item(), rel=error / 10)
    assert_near(
        [upstream[:, :50], *map(found.get, network.parameters())],
        torch.autograd.grad(expected, sources),
        error,
    )


def test_the_shortcut_drops_the_units_that_autograd_would(threads):
    network, embedded, numbers, *_ = random_case(200, 3, torch.float32, dropout=0.3)
    mask, labels, weights = dropout_mask(torch.ones(200, 64), 0.3), torch.randint(2, (200,)), torch.rand(200)
    for layer in network.deep:
        layer.mask = lambda hidden: mask[:, : hidden.shape[1]].contiguous()
    expected = torch.autograd.grad(
        row_losses(network(embedded, numbers), labels) @ weights, [*network.parameters()]
    )
    x0 = torch.cat([embedded, numbers], 1)
    found = Shortcut(network).gradients(x0, numbers.numpy(), labels.int().numpy(), weights.numpy(), 0.0)[2]
    assert_near(map(found.get, network.parameters()), expected, 1e-3)


def test_values_are_hidden_at_their_rates_and_independently():
    missing, unknown = np.array([[0, 0.1, 0.1], [0, 0, 0.2]], np.float32)
    swaps = hiding.draw_swaps(missing, unknown, 50_001, 7)
    np.testing.assert_allclose((swaps == hiding.AS_MISSING).mean(1), missing, rtol=0.05)
    np.testing.assert_allclose((swaps == hiding.AS_UNKNOWN).mean(1), unknown, rtol=0.05)
    assert (swaps[1:] == hiding.AS_MISSING).all(0).mean() == pytest.approx(0.01, rel=0.2)
    assert not np.array_equal(swaps, hiding.draw_swaps(missing, unknown, 50_001, 8))
    numbers = np.ones((50_001, 2), np.float32)
    hiding.hide_numbers(numbers, np.array([2, 0]), swaps)
    np.testing.assert_array_equal(np.isnan(numbers).T, swaps[[2, 0]] == hiding.AS_MISSING)


def test_a_thread_takes_its_own_jobs_and_then_the_others_from_the_far_end():
    states = np.zeros(7, np.int64)
    assert next_job(states, 0, 3) == 0
    assert [next_job(states, 1, 3) for _ in range(7)] == [2, 3, 1, 6, 5, 4, -1]
    states[1:] = DONE
    with pytest.raises(MemoryError):
        check_done(states)


def test_a_team_keeps_the_order_of_its_jobs_and_passes_errors_on(threads):
    assert threads_for(10**9) == threads
    assert each(threads, pow, range(50), [2] * 50) == [number**2 for number in range(50)]
    with pytest.raises(ZeroDivisionError):
        each(threads, lambda number: 1 / number, range(-20, 20))
