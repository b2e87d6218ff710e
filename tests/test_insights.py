"""The leak check, and what shuffling tells about a model whose formula is known."""

import numpy as np
import pytest

from dcn.encoder import Encoded, Ragged
from dcn.features import Feature
from dcn_training.insights import Sample, likely_leaks, reliance_of

FEATURES = [
    Feature(name="id", kind="categorical", size=50_000),
    Feature(name="seconds", kind="numeric"),
    Feature(name="price", kind="numeric"),
    Feature(name="tags", kind="multi", size=10),
]


def sample_of(labels, ids=None, seconds=None, tags=None):
    """Every feature that is not given is noise, and every row has an id of its own."""
    random, rows = np.random.default_rng(0), len(labels)
    numbers = random.standard_normal((rows, 2)).astype(np.float32)
    if seconds is not None:
        numbers[:, 0] = seconds
    lists = random.integers(5, size=(rows, 2))
    if tags is not None:
        lists[:, 1] = tags
    ragged = Ragged(lists.ravel().astype(np.int32), 2 * np.arange(rows + 1))
    encoded = Encoded(np.int32(np.arange(rows) if ids is None else ids)[:, None], numbers, [ragged])
    return Sample(encoded, labels, None, np.zeros(rows if labels.max() < 2 else (rows, labels.max() + 1)))


def test_a_leak_is_found_in_any_kind_of_feature_and_ids_are_none():
    random = np.random.default_rng(1)
    clicks = (random.random(4000) < 0.1).astype(int)
    for name, sample in [
        ("id", sample_of(clicks, ids=clicks)),
        ("seconds", sample_of(clicks, seconds=random.standard_normal(4000) - 1.5 * clicks)),
        ("seconds", sample_of(clicks, seconds=np.where(clicks, random.standard_normal(4000), np.nan))),
        ("tags", sample_of(clicks, tags=6 + clicks)),
    ]:
        assert list(likely_leaks(FEATURES, sample)) == [name]
    assert (
        likely_leaks(FEATURES, sample_of(clicks, seconds=random.standard_normal(4000) + 0.7 * clicks)) == {}
    )


def test_a_handful_of_clicks_proves_nothing_but_a_few_dozen_do():
    def leaks(count):
        clicks = (np.arange(20_000) < count).astype(int)
        return list(likely_leaks(FEATURES, sample_of(clicks, seconds=clicks)))

    assert [leaks(0), leaks(3), leaks(30)] == [[], [], ["seconds"]]


def test_a_leak_of_several_classes_tells_them_all():
    labels = np.arange(3000) // 7 % 3
    assert list(likely_leaks(FEATURES, sample_of(labels, ids=labels))) == ["id"]
    assert likely_leaks(FEATURES, sample_of(labels, ids=labels == 0)) == {}


@pytest.mark.parametrize("as_classes", [False, True])
def test_shuffling_finds_the_features_and_the_one_pair_that_a_formula_uses(as_classes):
    def score(encoded):
        first_tags = encoded.lists[0].ids[encoded.lists[0].offsets[:-1]]
        clicks = 1 / (1 + np.exp(3 - encoded.numbers[:, 0] - 0.1 * encoded.numbers[:, 1] * (first_tags - 2)))
        return np.c_[1 - clicks, clicks] if as_classes else clicks

    reliance = reliance_of(FEATURES, 4, sample_of(np.arange(2000) % 2), score)
    assert (reliance.paired[0], reliance.paired[3], reliance.importance["id"]) == ("seconds", "id", 0)
    expected = np.zeros((4, 4))
    expected[1, 2] = expected[2, 1] = 0.1 * np.sqrt(2) * np.sqrt(4)  # the spreads of the two differences
    assert reliance.pairs == pytest.approx(expected, rel=0.15, abs=1e-4)
