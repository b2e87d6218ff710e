"""`dcn train` on logs as they really are."""

import tomllib

import numpy as np
import pyarrow.parquet as pq
import pytest

from colours import COLOURS, RATES, colour_log, colour_rates, save
from commands import dcn
from dcn import DataError, Predictor
from dcn_training import Settings, synthetic, train
from trained import fit

TRUE_RATES = list(RATES.values())


def scores(model, instances):
    return Predictor.load(model).predict(instances)


def test_the_seed_decides_the_model(tmp_path):
    synthetic.write_log(log := tmp_path / "log.csv", 3000)
    files = [
        fit(log, tmp_path / str(at), training={"seed": seed}).manifest.files
        for at, seed in enumerate((1, 1, 2))
    ]
    for name in ("model.onnx", "tables.bin", "weights.safetensors"):
        assert files[0][name] == files[1][name] != files[2][name]


def test_only_training_rows_shape_the_features(tmp_path):
    valid = colour_log(300, 1) | {"colour": ["purple"] * 300, "size": np.full(300, 1e6)}
    result = fit(
        save(tmp_path / "a.parquet", colour_log(500)),
        tmp_path / "m",
        valid=save(tmp_path / "b.parquet", valid),
    )
    assert sorted(pq.read_table(result.path / "vocabulary.parquet")["value"].to_pylist()) == sorted(RATES)
    colour, size = result.manifest.features
    assert size.scaling.high < 1
    assert (colour.rates.unknown, size.rates.out_of_range) == (1, 1)


def test_unknown_and_missing_values_get_a_fitted_middling_score(tmp_path):
    fit(save(tmp_path / "log.parquet", colour_log(20_000)), tmp_path / "m", training={"epochs": 4})
    assert colour_rates(tmp_path / "m") == pytest.approx(TRUE_RATES, abs=0.025)
    unknown, missing = scores(tmp_path / "m", [{"colour": "purple", "size": 0.5}, {"size": 0.5}])
    assert unknown != missing
    assert (unknown, missing) == pytest.approx((0.25, 0.25), abs=0.1)


@pytest.mark.parametrize("cross", ["none", "vector", "matrix"])
def test_a_cross_with_no_single_effect_is_learned(tmp_path, cross):
    a, b = np.random.default_rng(0).integers(0, 2, (2, 3000))
    log = save(
        tmp_path / "log.parquet", {"a": np.where(a, "x", "y"), "b": np.where(b, "x", "y"), "click": a ^ b}
    )
    model = {"cross": cross, "deep": [16] if cross == "none" else []}
    assert fit(log, tmp_path / "m", model=model, training={"epochs": 8}).manifest.metrics["auc"] > 0.99


@pytest.mark.parametrize("numeric", ["scalar", "quantile"])
@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1), (-3, 10), (0, 1e300), (0, 1e-12)])
def test_numbers_of_any_size_are_learned(tmp_path, numeric, offset, unit):
    x = np.random.default_rng(0).random(2000)
    log = save(tmp_path / "log.parquet", {"x": offset + unit * x, "click": x > 0.6})
    result = fit(log, tmp_path / "m", data={"numeric": ["x"]}, features={"numeric": numeric})
    assert result.manifest.metrics["auc"] > 0.98
    extremes = scores(tmp_path / "m", [{"x": -1e308}, {"x": 1e308}])
    assert 0 < extremes[0] < extremes[1] < 1


def colour_scores(tmp_path, rows, **training):
    """Of the default network, where only blue is clicked. A small one is erratic on so few steps."""
    columns = {"colour": ["red", "blue"] * 72, "click": [0, 1] * 72}
    settings = Settings.parse(
        {"data": {"label": "click"}, "training": {"threads": 1, "epochs": 30} | training}
    )
    train(
        save(tmp_path / "log.parquet", columns, slice(rows)),
        out=tmp_path / "m",
        settings=settings,
    )
    return scores(tmp_path / "m", [{"colour": "red"}, {"colour": "blue"}])


@pytest.mark.parametrize("rows", [4, 20, 129, 144])
def test_any_number_of_rows_trains(tmp_path, rows):
    red, blue = colour_scores(tmp_path, rows, batch_size=128, patience=30)
    assert blue - red > (0.5 if rows > 4 else 0.05)


def test_a_sorted_log_of_rare_clicks_trains(tmp_path):
    columns = colour_log(20_000)
    columns["click"] &= np.random.default_rng(5).random(20_000) < 0.02  # most batches have no click
    result = fit(save(tmp_path / "log.parquet", columns, np.argsort(columns["click"])), tmp_path / "m")
    assert result.manifest.history.mean_scores[1] == pytest.approx(columns["click"].mean(), rel=0.03)


def test_early_stopping_publishes_the_best_epoch(tmp_path):
    columns = colour_log(600) | {"noise": np.random.default_rng(1).random(600)}
    training = {"epochs": 200, "patience": 2}
    result = fit(
        save(tmp_path / "log.parquet", columns),
        tmp_path / "m",
        training=training,
        export={"calibrate": False},
    )
    losses = [epoch.valid_loss for epoch in result.manifest.history.epochs]
    assert len(losses) < 200
    assert result.manifest.metrics["logloss"] == pytest.approx(min(losses), abs=2e-3)


def test_weights_count_as_repeats(tmp_path):
    columns = colour_log(20_000)
    log = save(tmp_path / "log.parquet", columns | {"w": np.where(columns["click"], 3000.0, 1000.0)})
    result = fit(log, tmp_path / "m", data={"weight": "w"}, training={"epochs": 4})
    assert "w" not in result.manifest.names
    assert colour_rates(tmp_path / "m") == pytest.approx([3 * p / (1 + 2 * p) for p in TRUE_RATES], abs=0.035)


@pytest.mark.parametrize("before", [True, False])
def test_sampled_negatives_are_corrected_for(tmp_path, before):
    columns = colour_log(40_000)
    kept = (columns["click"] == 1) | (np.random.default_rng(1).random(40_000) < 0.2)
    log = save(tmp_path / "log.parquet", columns, kept if before else slice(None))
    settings = {"data": {"negatives_kept": 0.2}} if before else {"training": {"sample_negatives": 0.2}}
    result = fit(log, tmp_path / "m", **settings, export={"calibrate": False})
    assert result.manifest.history.rows == pytest.approx(0.9 * kept.sum(), rel=0.03)
    assert colour_rates(tmp_path / "m") == pytest.approx(TRUE_RATES, abs=0.04)


def test_calibration_follows_validation_rows_that_clearly_differ(tmp_path):
    valid = colour_log(8000, 1)
    valid["click"] &= np.arange(8000) % 2
    log, valid = save(tmp_path / "a.parquet", colour_log(8000)), save(tmp_path / "b.parquet", valid)
    for calibrate, ratio in ((True, 1), (False, 2)):
        result = fit(log, tmp_path / str(calibrate), valid=valid, export={"calibrate": calibrate})
        assert result.manifest.metrics["predicted_over_observed"] == pytest.approx(ratio, rel=0.1)


def test_the_latest_rows_validate_and_are_then_learned(tmp_path):
    columns = colour_log(20_000) | {"day": np.random.default_rng(1).integers(0, 10, 20_000)}
    new = (columns["day"] == 9) & (np.arange(20_000) % 2 == 0)
    columns["colour"], columns["click"] = np.where(new, "gold", columns["colour"]), columns["click"] | new
    result = fit(
        save(tmp_path / "log.parquet", columns), tmp_path / "m", data={"time": "day", "valid_share": 0.08}
    )
    assert result.manifest.metrics["rows"] == (columns["day"] == 9).sum()
    assert result.manifest.names == ["colour", "size"]
    assert any("date from before" in note for note in result.manifest.history.notes)
    gold, purple = scores(
        tmp_path / "m", [{"colour": "gold", "size": 0.5}, {"colour": "purple", "size": 0.5}]
    )
    assert gold > purple + 0.2


@pytest.mark.parametrize("kind", ["categorical", "numeric"])
def test_a_fixed_feature_is_learned_from_and_then_held_still(tmp_path, kind):
    columns = colour_log(20_000)
    position = np.random.default_rng(1).integers(1, 4, 20_000)
    columns = {"position": position} | columns | {"click": columns["click"] * (position == 1)}
    data = {kind: ["position"], "fixed": {"position": 1}}
    result = fit(save(tmp_path / "log.parquet", columns), tmp_path / "m", data=data, training={"epochs": 5})
    assert "position" not in result.manifest.names
    assert colour_rates(tmp_path / "m") == pytest.approx(TRUE_RATES, abs=0.07)
    assert (
        scores(tmp_path / "m", [row | {"position": 3} for row in COLOURS]).tolist()
        == scores(tmp_path / "m", COLOURS).tolist()
    )


def test_hashed_ids_delimited_lists_and_timestamps(tmp_path):
    random = np.random.default_rng(0)
    user, tag, hour = random.integers(0, 20, 4000), random.integers(0, 2, 4000), random.integers(0, 24, 4000)
    columns = {
        "user": user,
        "tags": np.where(tag, "sale;food", "food"),
        "at": [f"2026-05-04T{at:02}:15:00" for at in hour],
        "click": (user == 7) | (tag & (hour > 17)).astype(bool),
    }
    data = {"hashed": {"user": 1000}, "separators": {"tags": ";"}, "timestamp": ["at"]}
    result = fit(save(tmp_path / "log.parquet", columns), tmp_path / "m", data=data, training={"epochs": 8})
    assert sorted(pq.read_table(result.path / "vocabulary.parquet")["value"].to_pylist()) == ["food", "sale"]
    base = {"user": 1, "tags": ["food", "sale"], "at": "2026-05-11T09:00:00Z"}
    changes = [{}, {"user": "7"}, {"at": "2026-05-11T22:00:00+02:00"}, {"tags": "sale;food"}]
    morning, user_7, evening, as_text = scores(tmp_path / "m", [base | change for change in changes])
    assert morning < 0.2 and user_7 > 0.8 and evening > 0.8
    assert as_text == pytest.approx(morning, abs=1e-6)


def test_several_classes(classes_model):
    predictor = Predictor.load(classes_model)
    found = predictor.predict({"length": [0.3, 0.5, 2.7], "shape": ["round", "square", "round"]})
    assert [predictor.manifest.label.classes[at] for at in found.argmax(1)] == ["small", "medium", "large"]
    assert found.sum(1) == pytest.approx(1)


def test_clicks_only_in_the_validation_file_are_an_error(tmp_path):
    log = save(tmp_path / "a.parquet", colour_log(300) | {"click": np.zeros(300, int)})
    with pytest.raises(DataError, match="same 'click'"):
        fit(log, tmp_path / "m", valid=save(tmp_path / "b.parquet", colour_log(300)))


def test_dry_run_prints_settings_that_can_be_given_back(tmp_path):
    log = save(tmp_path / "log.parquet", colour_log(300))
    printed = dcn("train", log, "--label", "click", "--seed", 4, "--dry-run", "--out", tmp_path / "m").out
    assert tomllib.loads(printed)["data"]["numeric"] == ["size"]
    assert not (tmp_path / "m").exists()
    (config := tmp_path / "settings.toml").write_text(printed)
    again = tomllib.loads(dcn("train", log, "--config", config, "--categorical", "size", "--dry-run").out)
    assert (again["data"]["numeric"], again["training"]["seed"]) == ([], 4)


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ([], "", "--label"),
        (["--label", "clik"], "", "did you mean 'click'"),
        (["--label", "click", "--ignore", "sise"], "", "did you mean 'size'"),
        (["--label", "click", "--ignore", "size,colour"], "", "no column"),
        (["--label", "click", "--hashed", "size"], "", "COLUMN=VALUE"),
        (["--label", "click", "--fixed", "colour=rde"], "", "'rde' is not among"),
        (["--label", "click", "--warm-start"], "", "needs an active version"),
        (["--label", "click", "--device", "tpu"], "", "cpu or cuda"),
        (["--label", "click"], "[model]\ndepth = 3", "model.depth"),
        (["--label", "click"], "[model]\ncross = 'diagonal'", "model.cross"),
        (["--label", "click"], "[model", "settings.toml"),
    ],
)
def test_mistakes_name_their_cause(tmp_path, flags, config, cause):
    (tmp_path / "settings.toml").write_text(config)
    log = save(tmp_path / "log.parquet", colour_log(300))
    outcome = dcn(
        "train", log, "--out", tmp_path / "m", "--config", tmp_path / "settings.toml", *flags, status=1
    )
    assert cause in outcome.err and not outcome.out
    assert not list(tmp_path.glob("m/[0-9]*"))


def test_ids_that_a_spreadsheet_cut_are_called_out_in_a_declared_column(tmp_path):
    users = ["1.23457E+15", "1234567890123456", "E+", "1e+15"] * 25
    log = save(tmp_path / "log.parquet", {"user": users, "ad": ["E+15", "b"] * 50, "click": [0, 1] * 50})
    done = dcn("train", log, "--label", "click", "--categorical", "user,ad", "--out", tmp_path / "m")
    (warning,) = (line for line in done.err.splitlines() if "spreadsheet" in line)
    assert "'user' has values such as '1.23457E+15'" in warning
