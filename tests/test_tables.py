"""Arrow arrays of every type, and data frames."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import compute

from dcn import tables, values
from dcn.columns import side_by_side
from dcn.errors import DcnError
from dcn.tables import column_of, table_batches

NOON = dt.datetime(2024, 3, 1, 12)


def canonical(batch, column=0):
    found = values.categories(batch, column, lists=True)
    texts = [found.text[a:b].tobytes().decode() for a, b in zip(found.starts, found.starts[1:], strict=False)]
    return ["+".join(texts[a:b]) for a, b in zip(found.offsets, found.offsets[1:], strict=False)]


def frame(table, names, context=None):
    (batch,) = table_batches(table, names, ["click"], context)
    return [canonical(batch, at) for at in range(len(names))]


TEXTS = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]
LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda kind: pa.list_(kind, 2)]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        *((kind, "ab", "ab") for kind in [*TEXTS, pa.binary(2), pa.dictionary(pa.int8(), pa.string())]),
        *((kind, -7, "-7") for kind in (pa.int8(), pa.int16(), pa.int32(), pa.int64())),
        *((kind, 200, "200") for kind in (pa.uint8(), pa.uint16(), pa.uint32(), pa.duration("s"))),
        *((kind(pa.string()), ["a", "b"], "a+b") for kind in LISTS),
        (pa.list_(pa.int64()), [1, None, 2], "1+2"),
        (pa.uint64(), 2**64 - 1, "18446744073709551615"),
        (pa.float64(), 1024.0, "1024"),
        (pa.float32(), 0.1, "0.1"),
        (pa.float16(), np.float16(2), "2"),
        (pa.bool_(), True, "true"),
        (pa.decimal128(22, 0), Decimal(10**21 + 1), "1000000000000000000001"),
        (pa.decimal128(9, 2), Decimal("1024.00"), "1024"),
        (pa.decimal128(38, 18), Decimal(0), "0"),
        (pa.decimal128(38, 18), Decimal("2.5"), "2.5"),
        (pa.date32(), NOON.date(), "2024-03-01"),
        (pa.date64(), NOON.date(), "2024-03-01"),
        (pa.time32("s"), NOON.time(), "12:00:00"),
        (pa.timestamp("s"), NOON, "2024-03-01 12:00:00"),
        (pa.timestamp("s", "+02:00"), NOON.replace(tzinfo=dt.UTC), "2024-03-01 12:00:00"),
        (pa.uuid(), uuid.UUID(int=1).bytes, str(uuid.UUID(int=1))),
        (pa.null(), None, ""),
    ],
    ids=str,
)
def test_every_arrow_type_whole_sliced_and_chunked(kind, value, expected):
    array = pa.array([value, None] * 6, kind)
    for part in (
        array.slice(0, 3),
        array.slice(8, 3),
        pa.chunked_array([array.slice(2, 1), array.slice(1, 2)]),
    ):
        assert canonical(side_by_side(["x"], [column_of(part)], 3)) == [expected, "", expected]
    assert side_by_side(["x"], [column_of(array.slice(3, 0))], 0).rows == 0


def test_run_end_encoding():
    array = compute.run_end_encode(pa.array(["a", "a", None, "b"])).slice(1)
    assert canonical(side_by_side(["x"], [column_of(array)], 3)) == ["a", "", "b"]


def test_float32_ids_that_may_have_merged_are_refused():
    with pytest.raises(DcnError, match=r"row 1, 'id'.*too large to be an exact id"):
        frame(pd.DataFrame({"id": np.array([1, 16777217], np.float32)}), ["id"])


def test_pandas_columns_of_every_sort():
    columns = {
        "floats": ([1024.0, np.nan, 2.5], ["1024", "", "2.5"]),
        "nullable": (pd.array([2**53 + 1, pd.NA, 0], "Int64"), ["9007199254740993", "", "0"]),
        "text": (pd.array(["a", pd.NA, "NA"], "string"), ["a", "", "NA"]),
        "category": (pd.Categorical([2**53 + 1, None, 7]), ["9007199254740993", "", "7"]),
        "mixed category": (pd.Categorical([1, None, "b"]), ["1", "", "b"]),
        "mixed": (np.array([2**53 + 1, True, 2.5], object), ["9007199254740993", "true", "2.5"]),
        "gaps": (np.array([pd.NaT, pd.NA, np.int8(3)], object), ["", "", "3"]),
        "lists": ([["a", 1], np.array(["b"]), None], ["a+1", "b", ""]),
        "sparse": (pd.arrays.SparseArray([0, 0, 1]), ["0", "0", "1"]),
        "times": (pd.to_datetime([NOON, None, NOON]).as_unit("s"), [str(NOON), "", str(NOON)]),
    }
    table = pd.DataFrame({name: given for name, (given, _) in columns.items()}, index=[9, 9, 3])
    assert frame(table, list(columns)) == [expected for _, expected in columns.values()]


def test_a_pandas_index_counts_only_if_it_is_a_feature():
    table = pd.DataFrame({"ad": [5, 6], "row": [0, 1], "price": [1, 2]}).set_index(["ad", "row"])
    assert frame(table, ["ad", "price"]) == [["5", "6"], ["1", "2"]]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_tables_follow_the_rules_of_requests(make):
    table = make({"tags": [["a", "b"], []], "ad": ["x", None], "click": [0, 1]})
    names = ["ad", "tags", "user", "absent"]
    assert frame(table, names, {"user": 42}) == [["x", ""], ["a+b", ""], ["42"], [""]]
    with pytest.raises(DcnError, match="'tags'; did you mean 'tag'"):
        frame(table, ["ad", "tag"])
    with pytest.raises(DcnError, match="'usr'; did you mean 'user'"):
        frame(table, names, {"usr": 1})
    with pytest.raises(DcnError, match="'ad': is also in the context"):
        frame(table, names, {"ad": 1})


def test_polars_categoricals():
    table = pl.DataFrame({"a": pl.Series(["x", None], dtype=pl.Categorical)})
    table = table.with_columns(b=pl.Series([["y"], None], dtype=pl.List(pl.Enum(["z", "y"]))))
    assert frame(table, ["a", "b"]) == [["x", ""], ["y", ""]]


def test_long_tables_come_in_batches_and_errors_count_from_the_top(monkeypatch):
    monkeypatch.setattr(tables, "BATCH_ROWS", 2)
    batches = table_batches(pd.DataFrame({"a": [1, 2, 3, "x", 4, {"b": 1}]}), ["a"], [])
    assert [canonical(next(batches)), canonical(next(batches))] == [["1", "2"], ["3", "x"]]
    with pytest.raises(DcnError, match="row 5, 'a': must be text"):
        next(batches)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.zeros((2, 2)), "not ndarray"),
        (None, "not NoneType"),
        (pd.Series([1]), "not Series"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"),
        (pa.table({"a": [[[1]]]}), "not single values or flat lists"),
        (pd.DataFrame({"a": [1j]}), "row 0, 'a'"),
    ],
)
def test_what_is_no_table_of_values_is_refused(table, message):
    with pytest.raises(DcnError, match=message):
        frame(table, ["a"])
