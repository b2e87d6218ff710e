"""A table that is prefetched is the same table."""

import numpy as np
import pytest

from callers import candidates
from dcn import Predictor, graph
from dcn_training import synthetic
from trained import fit


@pytest.mark.parametrize(("width", "is_prefetched"), [(9, True), ("paper", False)])
def test_scores_are_the_same_bits(tmp_path, monkeypatch, width, is_prefetched):
    fit(synthetic.write_log(tmp_path / "log.parquet", 600), tmp_path / "ads", model={"embedding_dim": width})
    rows, predictors = candidates(300), []
    for limit in (2**40, 0):
        monkeypatch.setattr(graph, "CACHED_BYTES", limit)
        predictors.append(Predictor.load(tmp_path / "ads"))
    assert [each._graph._table is not None for each in predictors] == [False, is_prefetched]
    np.testing.assert_array_equal(*(each.predict(rows) for each in predictors))
