"""Counting and shuffling when the log is larger than the memory set aside for them."""

from collections import Counter

import numpy as np
import pytest

from dcn import packing, values
from dcn.encoder import Encoded, Ragged
from dcn_training import cache, counting
from dcn_training.blocks import Block, offsets_of


def counted(folder, columns, min_count=2, most=10**6, known=None, expire_after=2):
    counter = counting.ValueCounter(folder)
    for feature, column in enumerate(columns):
        for first in range(0, len(column), 700):
            part = column[first : first + 700]
            found = values.categories(packing.from_columns(["a"], [part], len(part)), 0, salt=feature)
            counter.add(feature, found, np.ones(len(part), bool))
    return counter.finish(min_count, most, expire_after, known)


def test_spilled_counts_are_exact_and_ordered_alike(tmp_path, monkeypatch):
    columns = [np.random.default_rng(seed).zipf(1.2, 6000).tolist() for seed in range(2)]
    in_memory = counted(tmp_path, columns)
    monkeypatch.setattr(counting, "RUN_VALUES", 256)
    spilled = counted(tmp_path, [column[::-1] for column in columns])
    assert spilled.equals(in_memory)
    expected = {
        (feature, str(value)): count
        for feature, column in enumerate(columns)
        for value, count in Counter(column).items()
        if count >= 2
    }
    assert {(row["feature"], row["value"]): row["count"] for row in spilled.to_pylist()} == expected
    assert not list(tmp_path.iterdir())


def test_the_cap_keeps_each_features_commonest_values(tmp_path):
    table = counted(tmp_path, [list("aaabbbbcc"), list("xxyyyzzzz")], most=2)
    assert table["value"].to_pylist() == list("bazy")


def test_values_expire_only_when_unseen_for_long_enough(tmp_path):
    table = counted(tmp_path, [list("aabb")])
    table = counted(tmp_path, [list("acc")], known=table)
    assert dict(zip(*table.select(["value", "count"]).to_pydict().values(), strict=True)) == {
        "a": 3,
        "b": 2,
        "c": 2,
    }
    assert sorted(counted(tmp_path, [list("d")], known=table)["value"].to_pylist()) == ["a", "c"]


def test_a_sorted_log_comes_out_shuffled_whole_and_with_its_lists(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "BUCKET_VALUES", 8000)
    rows = 20_000
    stored = cache.Cache(tmp_path / "cache", 6 * rows, seed=0)
    for numbers in np.arange(rows, dtype=np.int32).reshape(40, -1):
        sizes = 1 + numbers % 3
        lists = [Ragged(np.repeat(numbers, sizes), offsets_of(sizes))]
        encoded = Encoded(numbers[:, None], np.empty((len(numbers), 0), np.float32), lists)
        stored.add(Block(encoded, (numbers >= rows // 2).astype(np.int32), np.ones(len(numbers), np.float32)))
    stored.flush()
    assert len(list((tmp_path / "cache").iterdir())) > 10
    blocks = list(stored.shuffled(33, np.random.default_rng(0)))
    assert len(blocks) == 33 and {len(block) for block in blocks} == {606, 607}
    assert sorted(np.concatenate([block.encoded.ids[:, 0] for block in blocks])) == list(range(rows))
    for block in blocks:
        ids = block.encoded.ids[:, 0]
        assert block.labels.mean() == pytest.approx(0.5, abs=0.09)
        assert block.encoded.lists[0].ids.tolist() == np.repeat(ids, 1 + ids % 3).tolist()
