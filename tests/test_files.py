"""Logs of several files and folders, in JSON Lines and Parquet."""

import gzip
import json
import math
import os
import threading
import zipfile
from types import SimpleNamespace

import pyarrow as pa
import pytest
from pyarrow import parquet

from dcn import parts
from dcn.batch import PRESENT
from dcn.errors import DataError, DcnError
from dcn.features import Feature
from dcn.files import Log, model_log, scoring_batches
from dcn.manifest import Label, Reading
from logs import log_of, places, read, rows_of, written

MODEL = SimpleNamespace(
    label=Label(name="click", task="binary", classes=("0", "1")),
    names=["ad", "price"],
    features=[Feature(name="ad", kind="categorical"), Feature(name="price", kind="numeric")],
    reading=Reading(columns=("click", "ad", "price")),
)


def parquet_bytes(**columns):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def test_files_of_any_format_and_column_order_make_one_log(tmp_path):
    paths = [
        written(tmp_path, "ad,click\na,1\n", "1.csv"),
        written(tmp_path, "Click\tAD\n0\tb\n", "2.txt"),
        written(tmp_path, gzip.compress(b'{"click": "1", "ad": "c"}\n'), "3.jsonl.gz"),
        written(tmp_path, parquet_bytes(click=["0"], ad=["d"]), "4"),
        written(tmp_path, gzip.compress(parquet_bytes(ad=["e"], click=["1"])), "5.parquet.gz"),
    ]
    log = Log(paths, anchors=["click"])
    assert (log.names, log.find(" CLICK"), log.find("clock")) == (["ad", "click"], "click", None)
    assert read(log) == [["a", "1"], ["b", "0"], ["c", "1"], ["d", "0"], ["e", "1"]]
    assert places(log) == [
        *("1.csv, line 2", "2.txt, line 2", "3.jsonl.gz, line 1", "4, row 1", "5.parquet.gz, row 1")
    ]
    assert [batch.first_row for batch in log.batches(["ad"])] == [0, 1, 2, 3, 4]
    assert log.progress == 1


def test_a_spark_folder_gives_its_partitions_as_columns(tmp_path):
    for name, content in {
        "_SUCCESS": "",
        "country=US/.part-2.csv.crc": b"\x00\xff",
        "country=US/part-10.csv": "ad,click\nc,0\n",
        "country=US/part-2.csv": "ad,click\nb,1\n",
        "country=US/part-3.csv": "ad,click\n",
        "country=US/part-4.csv": "",
        "country=C%C3%B4te%2Fd/part-0.parquet": parquet_bytes(ad=["a"], click=["0"]),
        "country=__HIVE_DEFAULT_PARTITION__/part-0.json": '{"ad": "d", "click": "1"}',
        "_temporary/part-0.csv": "ad,click\nz,0\n",
    }.items():
        written(tmp_path, content, name)
    log = Log([tmp_path], anchors=["click"])
    assert read(log) == [["a", "0", "Côte/d"], ["b", "1", "US"], ["c", "0", "US"], ["d", "1", None]]


def test_a_file_that_lacks_a_column_is_named_before_any_row_is_read(tmp_path):
    log = Log([written(tmp_path, "ad,price\na,1\n"), written(tmp_path, "ad,prize\nb,2\n", "2.csv")])
    with pytest.raises(DataError, match=r"2\.csv has no column 'price'; did you mean 'prize'"):
        log.batches(["ad", "price"])
    assert read(log, ["ad", "price"], optional=["price"]) == [["a", "1"], ["b", None]]


def test_what_is_no_log_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "log.xlsx", "w") as book:
        book.writestr("sheet", "")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    (tmp_path / "delta" / "_delta_log").mkdir(parents=True)
    written(tmp_path, '[{"click": 1}]', "array.json")
    written(tmp_path, parquet_bytes(click=[1])[:-9], "cut.parquet")
    for name, message in {
        "log.xlsx": "workbook",
        "pipe": "not a regular file",
        "empty": "is empty",
        "delta": "Delta table",
        "array.json": "one JSON array",
        "cut.parquet": "cut short or damaged",
        "nowhere": "does not exist",
    }.items():
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            Log([tmp_path / name])


def test_json_lines_keep_their_types_and_may_bring_a_name_late(tmp_path):
    early = '{"id": 7, "click": 0}\n' * 20_000
    log = log_of(tmp_path, early + f'\n{{"id": {2**53 + 1}, "click": true, "tags": ["a", 2.6]}}')
    assert log.names == ["id", "click", "tags"]
    assert read(log)[-2:] == [[7, 0, None], [2**53 + 1, True, ["a", 2.6]]]
    assert places(log)[-1] == "log.csv, line 20002"


def test_json_lines_as_python_writes_them(tmp_path):
    row = {'say "hi"': "NaN", "price": math.nan, "huge": 10**30}
    ((text, price, huge),) = read(log_of(tmp_path, "\ufeff" + json.dumps(row) + "\r\n"))
    assert (text, math.isnan(price), huge) == ("NaN", True, str(10**30))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "line 3: each line must be one whole JSON object"),
        ('{"a": 1} {"a": 2}', "line 3: each line must be one whole JSON object"),
        ("[1]", "line 3: each line must be one JSON object"),
        ('{"a": ' + "[" * 50_000, "line 3: each line must be one whole"),
        ('{"a": {"b": 1}}', "line 3, 'a': must be text.*--ignore"),
        ('{"a": "\\ud800"}', "line 3, 'a'"),
        (json.dumps(dict.fromkeys(map(str, range(10_001)))), "over 10,000 different names"),
    ],
    ids=range(7),
)
def test_a_bad_json_line_is_named(tmp_path, line, message):
    with pytest.raises(DcnError, match=message):
        read(log_of(tmp_path, '{"a": 1}\n\n' + line + "\n"))


def test_a_nested_parquet_column_is_named_and_can_be_left_out(tmp_path):
    log = log_of(tmp_path, parquet_bytes(user=[{"age": 3}], click=[1]))
    assert read(log, ["click", "click"]) == [[1, 1]]
    with pytest.raises(DataError, match=r"column 'user' holds struct.*--ignore"):
        read(log)


def test_a_parquet_name_with_a_dot_is_no_path(tmp_path):
    log = log_of(tmp_path, parquet_bytes(**{"a.b": [1], "a": [2], "click": [0]}))
    assert read(log, ["a", "a.b"]) == [[2, 1]]


def test_scoring_needs_every_feature_but_for_json_lines(tmp_path):
    def score(content, extra=()):
        return list(scoring_batches(model_log([written(tmp_path, content)], MODEL), MODEL, extra))

    assert rows_of(score("price,other,AD\n2,x,a\n,,\n")) == [["a", "2"], ["", ""]]
    assert rows_of(score("ad,price,click\na,2,1\n,,\n", ["click"])) == [["a", "2", "1"]]
    assert rows_of(score("7\t2\n")) == rows_of(score("1\t7\t2\n")) == [["7", "2"]]
    (batch,) = score('{"ad": "a"}\n{}\n')
    assert (rows_of([batch]), batch.layout[:, PRESENT].tolist()) == ([["a", None], [None, None]], [1, 0])
    for content, name in [("ad,cost\na,1\n", "price"), ('{"other": 1}\n', "ad")]:
        with pytest.raises(DataError, match=f"log.csv has no column '{name}'"):
            score(content)


def test_every_pass_sees_the_same_rows_of_a_growing_file(tmp_path):
    log = log_of(tmp_path, '{"a": 1}\n')
    with log.files[0].open("a") as file:
        file.write('{"a": 2}\n{"a"')
    assert read(log) == [[1]]


def test_reading_stays_a_few_blocks_ahead_and_stops_when_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "BATCH_ROWS", 1000)
    log, before = log_of(tmp_path, "a,click\n" + "1234567,0\n" * 300_000), set(threading.enumerate())
    batches = log.batches(["a"])
    next(batches), next(batches)
    batches.close()
    assert 0 < log._parts[0].file.position < 200_000
    assert set(threading.enumerate()) <= before
