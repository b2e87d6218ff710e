"""The fused batch norm, ReLU and dropout against PyTorch's own, on one thread and on several."""

import copy

import pytest
import torch

from dcn_training.activation import normed_relu
from dcn_training.team import each, threads_for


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
def test_outputs_gradients_and_running_statistics(threads, dtype, rows, width, dropout):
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


def test_a_team_keeps_the_order_of_its_jobs_and_passes_errors_on(threads):
    assert threads_for(10**9) == threads
    assert each(threads, pow, range(50), [2] * 50) == [number**2 for number in range(50)]
    with pytest.raises(ZeroDivisionError):
        each(threads, lambda number: 1 / number, range(-20, 20))
