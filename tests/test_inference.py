"""Kinds inferred from synthetic columns, and presets."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from dcn.errors import DcnError, SettingsError
from dcn.files import Log
from dcn_training import presets
from dcn_training.inference import infer_columns
from dcn_training.settings import DataSettings
from dcn_training.survey import Survey, draw_lots
from logs import log_of

ROWS = 20_000
random = np.random.default_rng(0)


def popular(ids):
    weights = random.lognormal(0, 1.2, len(ids))
    return random.choice(ids, ROWS, p=weights / weights.sum())


def some(*choices):
    return [choices[at] for at in random.integers(len(choices), size=ROWS)]


RANKS = np.minimum(random.zipf(1.3, ROWS), 5000)
CLICKS = (random.random(ROWS) < random.uniform(0.05, 0.6, 5001)[RANKS]).astype(int)
MOMENTS = 1_700_000_000 + np.sort(random.integers(0, 10**7, ROWS))

# Those with a number for a name give no hint.
EXPECTED = {
    "categorical": {
        "x1": popular(np.arange(3000)),
        "x2": popular(np.arange(21)),
        "x3": popular(random.integers(0, 2**31, 8000)),
        "x4": random.integers(1, 500, ROWS),
        "x5": some(1001, 1002, 1005, 1005, 1010),
        "x6": RANKS,
        "x7": popular(np.arange(300)).astype(float),
        "x8": some("00501", "90210", "10001"),
        "x9": popular([f"{value:08x}" for value in random.integers(0, 2**32, 900)]),
        "x10": some("NA", "US"),
        "x11": some("yes", None),
        "x12": [*map(str, popular(np.arange(500))[:-1]), "guest"],
        "userId": random.geometric(0.1, ROWS),
        "itemid": random.geometric(0.1, ROWS),
        "ZIP": random.normal(50_000, 300, ROWS).astype(int),
        "os_version": some("10.2", "10.3", "11.1", "11.1.1"),
    },
    "numeric": {
        "y1": random.lognormal(2, 2, ROWS).astype(int),
        "y2": random.normal(3000, 250, ROWS).astype(int),
        "y3": random.poisson(0.7, ROWS),
        "y4": random.random(ROWS),
        "y5": random.normal(1e9, 1e7, ROWS).astype(int),
        "y6": some(0, 1, None),
        "y7": some(True, False),
        "y8": some("2.5", "NA", "3", "null"),
        "y9": 100 * random.geometric(0.05, ROWS),
        "y10": random.normal(1e9, 1e7, ROWS).astype(np.float32),
        "y11": [None] * (ROWS - 50) + list(random.random(50)),
        "age": random.integers(18, 70, ROWS),
        "max_bid": some(10, 25, 99),
        "user_id_count": some(3, 9, 40),
        "num_groups": some(3, 9, 40),
    },
    "multi": {
        "m1": some(["a", "b"], ["c"], []),
        "m2": some("a|b", "c", None),
        "m3": some("['a', 'b']", "[]"),
    },
    "timestamp": {
        "t1": pd.to_datetime(MOMENTS, unit="s"),
        "t2": some("2024-03-01T10:00:00Z", "2024-03-02", None),
        "event_time": MOMENTS * 1000,
        "hour": some(14102100, 14102223),
    },
    "ignore": {
        "i1": np.arange(ROWS) * 3,
        "i2": random.permutation(ROWS),
        "i3": random.integers(0, 2**64, ROWS, np.uint64),
        "i4": [f"r{row}" for row in range(ROWS)],
        "i5": some("1", "1.0"),
        "i6": pa.nulls(ROWS, pa.string()),
        "i7": some("01/02/2024 10:00", "13/02/2024 11:00"),
        "Unnamed: 0": random.integers(0, 9, ROWS),
        "dcn_prediction": random.random(ROWS),
    },
}


def infer(log, **declared):
    return infer_columns(log, DataSettings(**{"label": "click", **declared}))


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_each_column_gets_its_kind(tmp_path, form):
    columns = {name: column for group in EXPECTED.values() for name, column in group.items()}
    table, path = pa.table({**columns, "click": CLICKS}), tmp_path / "log"
    if form == "parquet":
        parquet.write_table(table, path)
    else:
        table.to_pandas().to_csv(path, index=False)
    data, reasons = infer(Log([path]))
    found = {name: role for role in EXPECTED for name in getattr(data, role)}
    assert found == {name: role for role, group in EXPECTED.items() for name in group}
    assert data.separators == {"m2": "|", "m3": ","} | ({"m1": ","} if form == "csv" else {})
    assert [reasons[name] for name in ("i1", "i5", "i6")] == ["row id", "constant", "always missing"]


def test_a_sorted_log_is_judged_as_a_whole(tmp_path):
    rows = "US,,1,0\n" * 100_000 + "DE,2.5,1,1\nDE,3.5,a|b,1\n" * 1500
    data, _ = infer(log_of(tmp_path, "x,y,z,click\n" + rows))
    assert (data.categorical, data.numeric, data.multi) == (("x",), ("y",), ("z",))


def test_a_survey_is_bounded_and_blind_to_batches(tmp_path):
    log = log_of(tmp_path, "x,click\n" + "".join(f"{row},0\n" for row in range(60_000)))
    survey = Survey("x", 500)
    for batch in log.batches(["x"]):
        survey.add(batch, 0, draw_lots(batch.first_row, np.zeros(batch.rows, bool)))
    assert survey.sample()[0].tolist() == np.argsort(draw_lots(0, np.zeros(60_000, bool)))[:500].tolist()
    assert survey.counts.tolist() == [1] * 1024


@pytest.mark.parametrize(
    ("name", "usual", "odd", "message"),
    [
        ("x", "{}.5", "n/a", "'n/a' is not a number.*--numeric.*--categorical 'x'"),
        ("views", "{}", "lots", "'lots' is not a number"),
        ("x", "{}.5", '"1,234.5"', "a number with a comma"),
        ("x", "2024-03-01 10:{:02}", "soon", "'soon' is not a time"),
        ("user_id", "{}", "1.23457E+15", "'1.23457E\\+15' .* a spreadsheet has cut off"),
        ("user_id", "{}", "1.2345678901234568e+18", "too large to be an exact id"),
        ("user_id", "{}.0", "9007199254740992.0", "too large to be an exact id"),
    ],
)
def test_a_late_odd_value_is_named_by_its_line(tmp_path, name, usual, odd, message):
    rows = "".join(f"{usual.format(value)},0\n" for value in range(50)) * 800
    log = log_of(tmp_path, f"{name},click\n{rows}{odd},1\n")
    with pytest.raises(DcnError, match=f"log.csv, line 40002, '{name}': .*{message}"):
        infer(log)
    assert infer(log, ignore=[name])[0].ignore == (name,)


def test_declared_columns_are_respelled_and_not_read(tmp_path):
    log = log_of(tmp_path, "Ad,Price,W,When,Click\na,1,1,1,1\nbroken\n")
    declared = {"categorical": ["ad"], "numeric": [" price"], "ignore": ["gone"], "context": ["AD"]}
    data, reasons = infer(log, weight="w", time="when", hashed={"ad": 8}, **declared)
    assert (data.label, data.weight, data.time, data.hashed) == ("Click", "W", "When", {"Ad": 8})
    assert (data.categorical, data.numeric, data.context) == (("Ad",), ("Price",), ("Ad",))
    assert (data.ignore, data.timestamp, reasons) == (("gone",), (), {})


def test_a_declared_list_gets_the_separator_that_it_uses(tmp_path):
    data, _ = infer(log_of(tmp_path, "a;b;click\n1,2;x;1\n3;y;0\n"), multi=["a", "b"])
    assert data.separators == {"a": ",", "b": "|"}


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"label": "clik"}, "label: there is no column 'clik'; did you mean 'click'"),
        ({"numeric": ["prise"]}, "numeric: .*did you mean 'price'"),
        ({"numeric": ["price"], "categorical": ["PRICE"]}, "given as categorical and numeric"),
        ({"numeric": ["click"]}, "given as label and numeric"),
        ({"label": None}, "--label"),
    ],
)
def test_wrong_declarations(tmp_path, declared, message):
    with pytest.raises(SettingsError, match=message):
        infer(log_of(tmp_path, "price,click\n1,1\n"), **declared)


def test_the_criteo_preset_yields_to_the_user(tmp_path):
    data = presets.with_preset(DataSettings(preset="criteo", categorical=["i1"], ignore=["C26"]))
    assert presets.with_preset(data) == data
    log = log_of(tmp_path, "\t".join(["1"] * 40), columns=presets.columns_of(data))
    data, reasons = infer_columns(log, data)
    assert (data.label, data.ignore, reasons) == ("label", ("C26",), {})
    assert data.numeric == tuple(f"I{number}" for number in range(2, 14))
    assert data.categorical == ("I1", *(f"C{number}" for number in range(1, 26)))


def test_the_avazu_preset():
    data = presets.with_preset(DataSettings(preset="avazu"))
    assert (data.label, data.timestamp, data.ignore, len(data.categorical)) == (
        "click",
        ("hour",),
        ("id",),
        21,
    )
    assert presets.columns_of(data) is None
