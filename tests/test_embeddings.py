"""The sparse optimiser against a dense one that visits every row at every step."""

import numpy as np
import pytest
import torch

from dcn.encoder import Encoded, Ragged
from dcn.features import Feature, Scaling, fields_of
from dcn_training import sparse
from dcn_training.blocks import Block
from dcn_training.embeddings import Embeddings
from dcn_training.settings import ModelSettings
from dcn_training.statistics import describe, tally
from dcn_training.tables import Table, embed

FEATURES = [
    Feature(name="id", kind="categorical", size=9),
    Feature(
        name="price", kind="numeric", scaling=Scaling(low=0, high=9, centre=1, spread=1, knots=(0, 1, 4, 9))
    ),
    Feature(name="tags", kind="multi", size=5),
]
FIELDS = fields_of(FEATURES)
CLOCK = sparse.Clock(step=1, rate=0.01, prior=0.05, memory=3.0, forgetting=0.05)


@pytest.mark.parametrize(("prior", "width"), [(0.05, 3), (0.0, 16), (5.0, 37)])
def test_skipped_steps_are_made_up_exactly(prior, width):
    random, rows = np.random.default_rng(0), 40
    weights, state = (
        np.zeros((rows, 2, width), np.float32),
        np.zeros((rows, sparse.STATE_COLUMNS), np.float32),
    )
    dense, average = np.zeros((2, rows, width))
    square, shrink = np.zeros((2, rows, 1))
    for step in range(1, 200):
        clock = CLOCK._replace(step=step, prior=prior)
        touched = np.unique(random.zipf(1.5, 4) % rows).astype(np.int32)
        gradients = random.normal(0, 0.01, (len(touched), width)).astype(np.float32)
        sparse.catch_up(weights, state, touched, step - 1, clock.forgetting)
        sparse.update(weights, state, touched, gradients, clock)

        square *= 0.999
        square[touched] += 0.001 * np.square(gradients).mean(1, keepdims=True)
        rate = 1 / (np.sqrt(square[touched] / (1 - 0.999**step)) / clock.rate + prior * clock.memory)
        shrink[touched] = rate * prior
        dense *= np.exp(-shrink)
        dense[touched] -= gradients * (-np.expm1(-rate * prior) / prior if prior else rate)
        average += -np.expm1(-clock.forgetting) * (dense - average)
    doubled = np.empty((rows, width), np.float32)
    sparse.catch_up_all(weights, state, 199, CLOCK.forgetting, 2.0, doubled)
    np.testing.assert_array_equal(doubled, 2 * weights[:, 1])
    assert np.abs(average).max() > 1e-5
    np.testing.assert_allclose(weights[:, 0], dense, atol=1e-4 * np.abs(dense).max(), rtol=2e-3)
    np.testing.assert_allclose(weights[:, 1], average, atol=1e-4 * np.abs(dense).max(), rtol=2e-3)


def test_statistics_follow_their_formulas():
    counts = np.array([0, 0.01, 1, 7, 3e4, 2e9], np.float32)
    clicks = counts * np.array([0, 1, 0, 0.5, 1, 0.001], np.float32)
    n, k = counts.astype(float), clicks.astype(float)
    lifts = [np.log((k * 0.8 + prior) / ((n - k) * 0.2 + prior)) for prior in (0.5, 4, 32)]
    expected = [0.2 * np.log1p(n), 0.5 * n / (n + 2), *lifts]
    np.testing.assert_allclose(describe(counts, clicks, 0.2), expected, rtol=1e-6, atol=1e-8)


@pytest.fixture(params=[5, 16, 21])
def case(request):
    """Random tables, and a batch that the tallies include."""
    random, rows = np.random.default_rng(1), 30
    settings = ModelSettings(embedding_dim=request.param)
    tables = [Table.blank(field, FEATURES[field.feature], settings) for field in FIELDS]
    for table in tables:
        table.weights = random.normal(size=table.weights.shape).astype(np.float32)
        if len(table.tallies):
            table.tallies[:] = random.integers([10, 0], [50, 10], table.tallies.shape)

    def draw(field, size):
        return (field.first_row + random.integers(0, field.rows, size)).astype(np.int32)

    offsets = np.cumsum([0, *random.integers(1, 4, rows)])
    ids = np.stack([draw(FIELDS[0], rows), draw(FIELDS[1], rows)], 1)
    encoded = Encoded(ids, np.zeros((rows, 1), np.float32), [Ragged(draw(FIELDS[2], offsets[-1]), offsets)])
    block = Block(encoded, random.integers(0, 2, rows).astype(np.int32), np.ones(rows, np.float32))
    before, clicks = [table.vectors(0.2) for table in tables], block.labels.astype(np.float32)
    tally(tables[0].tallies, ids[:, 0].copy(), np.arange(rows + 1), 0, clicks, block.weights)
    tally(tables[2].tallies, encoded.lists[0].ids, offsets, FIELDS[2].first_row, clicks, block.weights)
    return tables, block, before


def forward(tables, block, dtype=torch.float32):
    embeddings = Embeddings(tables, 0.2, warm=True)
    swaps = np.zeros((3, len(block)), np.uint8)
    return embeddings, embeddings.forward(block, block.labels.astype(np.float32), swaps, CLOCK, dtype)


def test_training_sees_the_vectors_of_a_log_without_this_batch(case):
    tables, block, before = case
    np.testing.assert_allclose(forward(tables, block)[1], embed(FIELDS, before, block.encoded), atol=1e-5)


def test_bfloat16_is_rounded_as_pytorch_rounds_it(case):
    tables, block, _ = case
    (embeddings, exact), (_, rounded) = forward(tables, block), forward(tables, block, torch.bfloat16)
    assert torch.equal(rounded, exact.bfloat16())
    for (_, first), (_, second) in zip(*map(embeddings.backward, (rounded, rounded.float())), strict=True):
        np.testing.assert_array_equal(first, second)


def test_gradients_are_those_of_the_forward_pass(case):
    tables, block, _ = case
    embeddings, embedded = forward(tables, block)
    random = np.random.default_rng(2)
    upstream = torch.randn(len(block), embedded.shape[1] + 3, generator=torch.manual_seed(2))[:, :-3]
    for table, (touched, gradients) in zip(tables, embeddings.backward(upstream), strict=True):
        nudge = random.normal(size=table.weights.shape).astype(np.float32)
        table.weights += nudge  # the forward pass is linear in the weights, so any size of nudge is exact
        change = ((forward(tables, block)[1] - embedded) * upstream).sum().item()
        table.weights -= nudge
        assert change == pytest.approx((gradients * nudge[touched]).sum(), rel=1e-3)
