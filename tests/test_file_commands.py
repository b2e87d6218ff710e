"""`dcn predict`, `evaluate` and `inspect`, on real models and files."""

import csv
import datetime
import decimal
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics as reference

from commands import dcn
from dcn import Predictor
from dcn.manifest import Manifest
from dcn_training.synthetic import TRUTH, click_log, write_table

ROWS = 40_000  # several batches


@pytest.fixture(scope="module")
def log():
    return click_log(ROWS, seed=5).drop_columns(TRUTH)


@pytest.fixture(scope="module")
def scores(demo_model, log):
    return Predictor.load(demo_model).predict(log)


@pytest.fixture(scope="module")
def log_file(log, tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("log") / "log.parquet", log)


def refusal(*arguments):
    return dcn(*arguments, status=1).err


def with_columns(table, **columns):
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


@pytest.mark.parametrize("name", ["scores.csv", "scores.csv.gz", "scores.parquet"])
def test_predict_writes_the_scores_of_every_file_in_order(demo_model, log, log_file, scores, tmp_path, name):
    first = write_table(tmp_path / "first.parquet", log.slice(7, 3).drop_columns("click"))
    done = dcn("predict", demo_model, first, log_file, "--out", tmp_path / name, "--keep", "User_ID,ad_id")
    written = (pd.read_parquet if name.endswith("parquet") else pd.read_csv)(tmp_path / name)
    rows = np.r_[7:10, :ROWS]
    assert list(written) == ["user_id", "ad_id", "prediction"]
    assert np.abs(written["prediction"] - scores[rows]).max() < 1e-5
    assert written["user_id"].tolist() == log["user_id"].take(rows).to_pylist()
    assert written["ad_id"].tolist() == log["ad_id"].take(rows).to_pylist()
    assert done.out == "" and "Warning" not in done.err


def test_kept_columns_keep_their_values_and_types_in_parquet(demo_model, log, tmp_path):
    kept = {
        "user_id": pa.array([" u1 ", "cafe\u0301", None]),  # a feature, which the encoder tidies
        "big": pa.array([2**64 - 1, 2**53 + 1, None], pa.uint64()),
        "single": pa.array([0.1, 1e30, None], pa.float32()),
        "price": pa.array([1 / 3, 2.0, None]),
        "flag": pa.array([True, False, None]),
        "when": pa.array([1_700_000_000_123, 0, None], pa.timestamp("ms", "Asia/Tokyo")),
        "day": pa.array([datetime.date(2024, 2, 29), None, None]),
        "bid": pa.array([decimal.Decimal("1.50"), None, None]),
        "seen": pa.array([[1, 2], [], [3]]),
        "formula": pa.array(["=1+1", "", "007"]),
    }
    table = with_columns(log.slice(0, 3), **kept)
    path, out = write_table(tmp_path / "in.parquet", table), tmp_path / "out.parquet"
    dcn("predict", demo_model, path, "--out", out, "--keep", ",".join(kept))
    assert pq.read_table(out).drop_columns("prediction") == pq.read_table(path).select(list(kept))


def test_kept_text_is_never_a_formula_in_csv(demo_model, log, tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+x", "-2.5", "007", 'a,"b"\nc']
    table = with_columns(log.slice(0, len(texts)), **{"=note": pa.array(texts)})
    path = write_table(tmp_path / "in.parquet", table)
    dcn("predict", demo_model, path, "--out", tmp_path / "out.csv", "--keep", "=note,tags")
    with (tmp_path / "out.csv").open(newline="") as file:
        notes, tags, _ = zip(*csv.reader(file), strict=True)
    assert notes == ("'=note", "'=1+1", "' @SUM(A1)", "'-2+3", "'+x", "-2.5", "007", 'a,"b"\nc')
    assert list(tags[1:]) == ["|".join(each) for each in table["tags"].to_pylist()]


def test_predict_never_harms_a_file(demo_model, log, tmp_path):
    prices = ["1.5"] * (ROWS - 1) + ["cheap"]
    path, out = write_table(tmp_path / "in.parquet", with_columns(log, price=prices)), tmp_path / "out.csv"
    out.write_text("earlier scores")
    (tmp_path / "link.parquet").symlink_to(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert f"row {ROWS}, 'price': 'cheap' is not a number" in refusal(
        "predict", demo_model, path, "--out", out
    )
    for same in (path, tmp_path / "link.parquet"):
        assert "one of the files to score" in refusal("predict", demo_model, path, "--out", same)
    assert "must end in" in refusal("predict", demo_model, path, "--out", tmp_path / "out.xlsx")
    assert "cannot be written" in refusal("predict", demo_model, path, "--out", out / "below.csv")
    assert "did you mean 'ad_id'" in refusal("predict", demo_model, path, "--out", out, "--keep", "adid")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_swapped_columns_are_called_out(demo_model, log, tmp_path):
    few = log.slice(0, 500)
    path = write_table(tmp_path / "in.parquet", with_columns(few, country=few["site"], site=few["country"]))
    done = dcn("predict", demo_model, path, "--out", tmp_path / "out.csv")
    assert "'country' is unknown in 100% of rows" in done.err


def test_evaluate_matches_scikit_learn_overall_and_in_each_slice(demo_model, log, scores, tmp_path):
    weights = np.random.default_rng(0).random(ROWS)
    segments = pa.array(np.arange(ROWS) % 3, mask=np.arange(ROWS) % 3 == 0)
    path = write_table(tmp_path / "log.parquet", with_columns(log, w=weights, segment=segments))
    flags = "--weight", "w", "--by", "segment", "--group", "segment"
    found = dcn("evaluate", demo_model, path, *flags, "--json").json()
    clicks = log["click"].to_numpy()
    assert found["rows"] == ROWS
    assert found["logloss"] == pytest.approx(reference.log_loss(clicks, scores, sample_weight=weights))
    aucs = [
        reference.roc_auc_score(clicks[at::3], scores[at::3], sample_weight=weights[at::3]) for at in range(3)
    ]
    assert {each["value"]: each["auc"] for each in found["slices"]} == pytest.approx(
        {None: aucs[0], "1": aucs[1], "2": aucs[2]}
    )
    # The rows with no value are in no group.
    assert found["group_auc"] == pytest.approx(
        np.average(aucs[1:], weights=[weights[1::3].sum(), weights[2::3].sum()])
    )


def test_a_sampled_file_is_noticed_and_corrected(demo_model, log, log_file, tmp_path):
    model = shutil.copytree(demo_model / "1", tmp_path / "model", copy_function=shutil.copyfile)
    manifest = Manifest.read(model)
    manifest.settings["data"]["negatives_kept"] = 0.2
    manifest.write(model)
    sampled = write_table(
        tmp_path / "sampled.parquet", log.filter(log["click"].to_numpy() | (np.arange(ROWS) % 5 == 0) > 0)
    )
    whole = dcn("evaluate", model, log_file, "--json")
    corrected = dcn("evaluate", model, sampled, "--json", "--negatives-kept", "0.2")
    assert "--negatives-kept 0.2" in dcn("evaluate", model, sampled).err
    assert "sampled" not in whole.err + corrected.err
    for name in ("logloss", "predicted_over_observed"):
        assert corrected.json()[name] == pytest.approx(whole.json()[name], rel=0.03)


def test_evaluate_prints_a_logs_text_as_text_and_names_what_it_lacks(demo_model, log, tmp_path):
    few = log.slice(0, 2)
    path = write_table(tmp_path / "log.parquet", with_columns(few, note=["[bold]a[/x]", "\x1b[2Jb"]))
    shown = dcn("evaluate", demo_model, path, "--by", "note").out
    assert "[bold]a[/x]" in shown and "\\x1b[2Jb" in shown and "\x1b" not in shown
    unlabelled = write_table(tmp_path / "unlabelled.parquet", few.drop_columns("click"))
    assert "no column 'click'" in refusal("evaluate", demo_model, unlabelled)
    assert "no rows" in refusal("evaluate", demo_model, write_table(tmp_path / "none.csv", few.slice(0, 0)))


def test_inspect_shows_each_versions_state(demo_model, tmp_path):
    model = tmp_path / "ads"
    for number in "1234":
        shutil.copytree(demo_model / "1", model / number, copy_function=shutil.copyfile)
    (model / "3" / "model.onnx").write_bytes(b"cut")
    (model / "rollout.toml").write_text("staged = [4]")
    found = dcn("inspect", model, "--json").json()
    assert (found["model"], found["version"]) == ("ads", 2)
    assert [version["states"] for version in found["versions"]] == [[], ["active"], ["damaged"], ["staged"]]
    assert {feature["name"]: feature["kind"] for feature in found["features"]}["tags"] == "multi"
    assert found["files"]["model.onnx"] == (model / "2" / "model.onnx").stat().st_size
    assert "ads, version 4" in dcn("inspect", model / "4").out
    (model / "rollout.toml").write_text("staged = [1, 2, 4]")
    done = dcn("inspect", model, status=1)
    assert "staged" in done.out and "no good version" in done.err
