"""The synthetic log is what the other tests take it for."""

import numpy as np
import pytest

from dcn.evaluation import metrics_of
from dcn_training.synthetic import TRUTH, click_log


@pytest.fixture(scope="module")
def log():
    return click_log(100_000).to_pandas()


def test_clicks_follow_the_true_probabilities(log):
    found = metrics_of(log["click"].to_numpy(), log[TRUTH].to_numpy())
    assert found["click_rate"] == pytest.approx(0.1, rel=0.03)
    assert found["calibration_error"] < 0.004
    assert click_log(50_000, click_rate=0.001)[TRUTH].to_numpy().mean() == pytest.approx(0.001, rel=0.05)


def test_the_seed_picks_rows_from_one_world_which_drifts_by_the_day(log):
    def likeness(other):
        rates = [frame.groupby("ad_id")[TRUTH].mean() for frame in (log, other)]
        common = log["ad_id"].value_counts().index[:100]
        return rates[0][common].corr(rates[1])

    assert click_log(100, seed=1).equals(click_log(100, seed=1))
    assert not click_log(100, seed=1).equals(click_log(100, seed=2))
    same, later = click_log(50_000, seed=1).to_pandas(), click_log(50_000, day=30).to_pandas()
    assert likeness(same) > 0.97 > likeness(later) > 0.5
    assert same["ad_id"].isin(log["ad_id"]).mean() > 0.999
    assert later["ad_id"].isin(log["ad_id"]).mean() == pytest.approx(0.7, abs=0.1)


def test_what_a_holiday_does_depends_on_the_country(log):
    logits = np.log(log[TRUTH] / (1 - log[TRUTH]))
    means = logits.groupby([log["country"], log["holiday"]]).mean().unstack()
    assert (means[True] - means[False]).std() > 0.5
