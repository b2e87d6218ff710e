"""The second night: kept settings, the gate, warm starts and interrupted runs."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from colours import COLOURS, colour_log, colour_rates, save
from commands import dcn
from dcn import Predictor, SettingsError, store
from dcn.manifest import Manifest
from dcn_training import loop, precision, synthetic, train
from dcn_training.weights import Model
from trained import fit

ROWS = 12_000


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    fit(save(folder / "log.parquet", colour_log(ROWS)), folder / "m", export={"precision": "float32"})
    return folder


@pytest.fixture
def model(first_night, tmp_path):
    return shutil.copytree(first_night / "m", tmp_path / "m")


def retrain(model, columns, *flags, status=0):
    return dcn("train", save(model.parent / "next.parquet", columns), "--out", model, *flags, status=status)


def test_a_retrain_keeps_features_and_settings_and_goes_live(model):
    columns = colour_log(ROWS, 1) | {"new": np.random.default_rng(0).choice(["a", "b"], ROWS)}
    outcome = retrain(model, columns)
    before, after = Manifest.read(model / "1"), Manifest.read(model / "2")
    assert after.names == before.names and after.settings["model"] == before.settings["model"]
    assert "new" in after.accepted and "rows that neither trained on" in outcome.err
    assert store.active_version(model) == 2
    retrain(model, columns, "--reinfer", "--ignore", "size")
    assert Manifest.read(model / "3").names == ["colour", "new"]
    assert len(Predictor.load(model).predict(COLOURS)) == 3  # callers still send `size`


def lost_clicks(columns):
    return {"click": columns["click"] & np.arange(ROWS) % 2}


def shuffled_labels(columns):
    return {"click": columns["click"][::-1]}


def lost_feature(columns):
    return {"size": np.where(np.arange(ROWS) % 2, np.nan, columns["size"])}


def leak(columns):
    return {"size": columns["size"] + columns["click"]}


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lost_clicks, "click rate is 0.12"),
        (lost_feature, "'size' is missing in 5"),
        (leak, "'size' newly looks"),
    ],
)
def test_broken_data_is_staged(model, damage, reason):
    columns = colour_log(ROWS, 1)
    assert reason in retrain(model, columns | damage(columns), status=3).err
    assert (store.versions(model), store.active_version(model)) == ([1, 2], 1)


def test_a_clearly_worse_model_is_staged_with_both_figures(model, tmp_path):
    columns, valid = colour_log(ROWS, 1), save(tmp_path / "valid.parquet", colour_log(3000, 2))
    message = retrain(model, columns | shuffled_labels(columns), "--valid", valid, status=3).err
    assert "clearly worse: log loss 0.5" in message and "against 0.4" in message


def test_rows_that_the_active_version_learned_are_no_fair_test(model, first_night, tmp_path):
    learned = save(tmp_path / "valid.parquet", colour_log(ROWS), slice(500))
    assert "No fair comparison" in retrain(model, colour_log(ROWS, 1), "--valid", learned).err


def test_losing_int8_is_staged(tmp_path, monkeypatch):
    log = save(tmp_path / "log.parquet", colour_log(25_000))
    assert fit(log, tmp_path / "m").manifest.precision == "int8"
    monkeypatch.setattr(precision, "LOGIT_MOVE", 1e-6)
    result = train(log, out=tmp_path / "m")
    assert result.staged and "float32" in result.reasons[0]
    assert "int8 moves 1% of the logits" in result.manifest.history.notes[0]


def test_stage_and_pin_are_announced(model):
    assert "--promote 2" in retrain(model, colour_log(ROWS, 1), "--stage").err
    dcn("rollout", model, "--pin", 1)
    assert "Version 1 is pinned" in retrain(model, colour_log(ROWS, 2)).err
    assert store.active_version(model) == 1


def vectors_by_value(version):
    model = Model.load(version, Manifest.read(version))
    return dict(zip(model.schema.values_of(0)["value"].to_pylist(), model.vectors[0][2:], strict=True))


def test_a_warm_start_keeps_known_values_adds_new_ones_and_expires_stale_ones(model, tmp_path):
    columns = colour_log(ROWS, 1)
    columns |= {"colour": np.char.replace(columns["colour"], "green", "gold"), "size": columns["size"] * 2}
    (config := tmp_path / "settings.toml").write_text("[features]\nexpire_after = 2")
    retrain(model, columns, "--warm-start", "--config", config)
    before, after = vectors_by_value(model / "1"), vectors_by_value(model / "2")
    assert set(after) == {*before, "gold"}
    assert np.linalg.norm(after["green"] - before["green"]) < 0.3 * np.linalg.norm(
        before["blue"] - before["red"]
    )
    first, second = Manifest.read(model / "1"), Manifest.read(model / "2")
    assert second.features[1].scaling == first.features[1].scaling and second.history.parent == 1
    found = colour_rates(model, ["red", "green", "blue", "gold"])
    assert found == pytest.approx([0.05, 0.2, 0.5, 0.2], abs=0.05)
    retrain(model, columns, "--warm-start")
    assert "green" not in pq.read_table(model / "3" / "vocabulary.parquet")["value"].to_pylist()


def test_a_warm_start_refuses_another_shape(model, first_night):
    with pytest.raises(SettingsError, match="cannot change embedding_dim"):
        fit(first_night / "log.parquet", model, warm_start=True, model={"embedding_dim": 5})


def test_the_committed_version_can_be_continued_from(demo_model, tmp_path):
    synthetic.write_log(tmp_path / "day.csv", 6000, seed=1, day=1)
    result = train(tmp_path / "day.csv", out=shutil.copytree(demo_model, tmp_path / "m"), warm_start=True)
    assert result.version == 2 and result.manifest.metrics["auc"] > 0.7


def test_an_interrupted_run_resumes_to_the_same_model(first_night, tmp_path, monkeypatch):
    log, training = first_night / "log.parquet", {"epochs": 4, "patience": 4}
    whole = fit(log, tmp_path / "whole", training=training)
    real, begun = loop.Loop._train_epoch, []

    def interrupted_once(self, rows, number):
        begun.append(number)
        if begun == [1, 2, 3]:
            raise KeyboardInterrupt
        return real(self, rows, number)

    monkeypatch.setattr(loop.Loop, "_train_epoch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        fit(log, tmp_path / "m", training=training)
    assert [path.name[:11] for path in (tmp_path / "m").iterdir()] == [".checkpoint"]  # and no cache
    resumed = fit(log, tmp_path / "m", training=training)
    assert begun == [1, 2, 3, 3, 4]
    for name in ("model.onnx", "tables.bin"):
        assert resumed.manifest.files[name] == whole.manifest.files[name]
    assert not list((tmp_path / "m").glob(".checkpoint*"))
