"""The pieces of a CPU's training step against plain PyTorch in double precision."""

import copy

import numpy as np
import pytest
import torch

from dcn_training import hiding
from dcn_training.activation import normed_relu
from dcn_training.network import Network
from dcn_training.products import product
from dcn_training.settings import ModelSettings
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

    outputs = normed_relu(inputs.requires_grad_(), norm, mask)[0]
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


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"deep": (19,)},
        {"deep": ()},
        {"batch_norm": False},
        {"structure": "stacked"},
        {"cross": "low-rank"},
    ],
)
def test_the_networks_gradients(threads, settings, dtype, error, outputs):
    torch.manual_seed(0)
    network = Network(50, 19, outputs, ModelSettings(**{"deep": (40, 33, 21), "dropout": 0} | settings))
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    embedded, numbers = torch.randn(1501, 69).to(dtype), torch.randn(1501, 19)
    numbers[numbers > 1] = torch.nan
    upstream, plain = torch.randn(1501, outputs), copy.deepcopy(network).double()
    exact = embedded[:, :50].double().requires_grad_()
    expected, unsure = plain_logits(plain, plain.stack(exact, numbers.double()))
    upstream[unsure] = 0
    wanted = [expected, *torch.autograd.grad(expected, [exact, *plain.parameters()], upstream.double())]

    x0 = hiding.stack_in_place(embedded.requires_grad_(), numbers.numpy(), network.fill)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        logits = network.logits(x0).float()
    first, *rest = torch.autograd.grad(logits, [embedded, *network.parameters()], upstream)
    floor = np.median([part.norm().item() for part in wanted])  # a norm cancels the biases before it
    for ours, theirs in zip([logits, first[:, :50], *rest], wanted, strict=True):
        assert (ours - theirs).norm() <= error * max(theirs.norm(), floor)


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
