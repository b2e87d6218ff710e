"""The metrics, held to scikit-learn and to plain loops."""

import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from dcn.evaluation import defined_metrics, metrics_by_slice, metrics_of, weights_before_sampling

ROWS = 3000
random = np.random.default_rng(0)
SMOOTH = random.beta(1, 6, ROWS)
TIED = np.round(SMOOTH, 1).clip(0.01, 0.99)
CLICKS = (random.random(ROWS) < SMOOTH * 1.2).astype(np.int32)
WEIGHTS = random.integers(0, 4, ROWS).astype(float)
GROUPS = random.integers(-(2**62), 2**62, 300)[random.integers(300, size=ROWS)]
SLICES = random.integers(4, size=ROWS)


@pytest.mark.parametrize("weights", [None, WEIGHTS * 0.37])
@pytest.mark.parametrize("scores", [SMOOTH, TIED])
def test_click_metrics_match_scikit_learn(scores, weights):
    found = metrics_of(CLICKS, scores, weights)
    rate = np.average(CLICKS, weights=weights)
    logloss = reference.log_loss(CLICKS, scores, sample_weight=weights)
    assert found["rows"] == ROWS
    assert found["logloss"] == pytest.approx(logloss)
    assert found["auc"] == pytest.approx(reference.roc_auc_score(CLICKS, scores, sample_weight=weights))
    assert found["normalized_entropy"] == pytest.approx(
        logloss / reference.log_loss(CLICKS, np.full(ROWS, rate), sample_weight=weights)
    )
    assert found["predicted_over_observed"] == pytest.approx(np.average(scores, weights=weights) / rate)


def test_calibration_error_is_the_mean_gap_of_scikit_learns_curve():
    observed, predicted = calibration_curve(CLICKS, SMOOTH, n_bins=10, strategy="quantile")
    assert metrics_of(CLICKS, SMOOTH)["calibration_error"] == pytest.approx(
        np.abs(observed - predicted).mean()
    )


def test_class_metrics_match_scikit_learn():
    draws = np.random.default_rng(1)
    scores, labels = draws.dirichlet([1, 2, 3], ROWS), draws.integers(3, size=ROWS)
    found = metrics_of(labels, scores, WEIGHTS)
    assert found["logloss"] == pytest.approx(reference.log_loss(labels, scores, sample_weight=WEIGHTS))
    assert found["accuracy"] == pytest.approx(
        reference.accuracy_score(labels, scores.argmax(axis=1), sample_weight=WEIGHTS)
    )
    assert "auc" not in found


def test_group_auc_is_the_mean_over_groups_with_both_outcomes():
    aucs, sizes = [], []
    for group in np.unique(GROUPS):
        rows = np.equal(GROUPS, group) & (WEIGHTS > 0)
        if len(set(CLICKS[rows])) == 2:
            aucs.append(reference.roc_auc_score(CLICKS[rows], TIED[rows], sample_weight=WEIGHTS[rows]))
            sizes.append(WEIGHTS[rows].sum())
    assert 0 < len(aucs) < 300
    assert metrics_of(CLICKS, TIED, WEIGHTS, GROUPS)["group_auc"] == pytest.approx(
        np.average(aucs, weights=sizes)
    )


def test_each_slice_gets_the_metrics_of_its_own_rows():
    columns = metrics_by_slice(CLICKS, TIED, SLICES, WEIGHTS, GROUPS)
    for at in range(4):
        rows = np.equal(SLICES, at)
        alone = metrics_of(CLICKS[rows], TIED[rows], WEIGHTS[rows], GROUPS[rows])
        assert defined_metrics(columns, at) == pytest.approx(alone)


def test_a_weight_counts_as_that_many_rows():
    repeated = np.repeat(np.arange(ROWS), WEIGHTS.astype(int))
    plain = metrics_of(CLICKS[repeated], SMOOTH[repeated], None, GROUPS[repeated])
    assert metrics_of(CLICKS, SMOOTH, WEIGHTS, GROUPS) == pytest.approx(plain | {"rows": ROWS})


def test_sampled_negatives_stand_for_those_that_were_dropped():
    labels = np.array([1, 0, 0])
    found = metrics_of(labels, np.full(3, 1 / 21), weights_before_sampling(labels, None, 0.1))
    assert found["predicted_over_observed"] == pytest.approx(1)


def test_what_is_undefined_is_left_out():
    no_click = metrics_of(np.zeros(2, int), np.array([0.1, 1.0]), groups=np.zeros(2, int))
    assert set(no_click) == {"rows", "logloss", "click_rate", "calibration_error"}
    assert metrics_of(np.zeros(0, int), np.zeros(0)) == {"rows": 0}
    assert metrics_of(np.array([0, 1]), np.array([0.1, 0.2]), np.zeros(2)) == {"rows": 2}
