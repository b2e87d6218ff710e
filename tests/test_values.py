"""What a value means, and that it means the same from every source."""

import csv
import datetime as dt
import json
import math
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from dcn import packing, values
from dcn.encoder import Encoder
from dcn.errors import BadValue, DcnError
from dcn.features import FIRST_VALUE_ROW, MISSING_ROW, UNKNOWN_ROW, Feature, Scaling
from dcn.files import Log
from dcn.json_columns import ColumnReader
from dcn.json_requests import JsonReader
from dcn.requests import RequestReader
from dcn.tables import table_batches
from dcn.vocabulary import build_index

quickly = settings(derandomize=True, max_examples=60, deadline=None, database=None)

KNOWN = ["1024", "true", "007", "7", "NA", "é", "a", "b"]
FEATURES = [
    Feature(name="id", kind="categorical", size=len(KNOWN)),
    Feature(
        name="price", kind="numeric", scaling=Scaling(low=-5, high=90, centre=1, spread=2, knots=(-5, 1, 90))
    ),
    Feature(name="tags", kind="multi", size=len(KNOWN), separator="|"),
    Feature(name="when", kind="timestamp"),
    Feature(name="hashed", kind="categorical", size=2**29, hashed=True),  # tells any two values apart
]
NAMES = [feature.name for feature in FEATURES]


def batch_of(*column):
    return packing.from_columns(["x"], [column], len(column))


def texts(*column):
    return values.categories(batch_of(*column), 0).to_arrow().to_pylist()


def items(value, separator):
    found = values.categories(batch_of(value), 0, lists=True, separator=separator)
    return [found.text[a:b].tobytes().decode() for a, b in zip(found.starts, found.starts[1:], strict=False)]


@pytest.fixture(scope="module")
def encode():
    keys = [values.categories(batch_of(*KNOWN), 0, salt=FEATURES[at].salt).keys for at in (0, 2)]
    rows = np.tile(np.arange(len(KNOWN), dtype=np.int32) + FIRST_VALUE_ROW, 2)
    encoder = Encoder(FEATURES, build_index(np.concatenate(keys), rows))

    def encode(batches):
        (batch,) = batches
        encoded = encoder.encode(batch)
        price = None if np.isnan(encoded.numbers[0, 0]) else float(encoded.numbers[0, 0])
        return {"ids": encoded.ids[0].tolist(), "price": price, "tags": encoded.lists[0].ids.tolist()}

    return encode


@pytest.fixture(scope="module")
def meaning(encode):
    return lambda **row: encode(RequestReader(NAMES, ["click"]).read_objects(instances=[row]))


@pytest.mark.parametrize("nothing", [None, math.nan, "", "  ", [], "\\N", [None]])
def test_missing_is_the_same_as_absent(meaning, nothing):
    assert meaning(**dict.fromkeys(NAMES, nothing)) == meaning()


def test_missing_is_neither_zero_nor_unknown(meaning):
    assert (meaning()["ids"][0], meaning()["price"]) == (MISSING_ROW, None)
    assert meaning(id="new")["ids"][0] == meaning(id=0)["ids"][0] == UNKNOWN_ROW
    assert meaning(price=0)["price"] == pytest.approx(-math.log(1.5))
    assert meaning(price=0)["ids"] != meaning()["ids"]


def test_na_is_missing_as_a_number_and_namibia_as_a_category(meaning):
    assert meaning(price="NA") == meaning(price="NaN") == meaning(price="null") == meaning()
    assert meaning(id="NA")["ids"][0] == FIRST_VALUE_ROW + KNOWN.index("NA")


@pytest.mark.parametrize(
    "alike",
    [
        ["1024", 1024, 1024.0, "1024.0", "1024.00", " 1024\t", "\xa01024.0"],
        ["true", True, "True", "TRUE"],
        ["0", 0, -0.0, "-0.0", "0.0"],
        ["é", "e\u0301", " é\u3000"],
        ["2.5", 2.5],
        [str(2**64 - 1), 2**64 - 1],
        [str(-(2**63)), -(2**63)],
        [str(10**30), 10**30],
    ],
)
def test_spellings_of_one_category(alike):
    assert texts(*alike) == [alike[0]] * len(alike)


def test_different_categories():
    column = [
        "007",
        "7",
        "007.0",
        "1e5",
        100000,
        "aB",
        "ab",
        2**53,
        2**53 + 1,
        2**24,
        2**24 + 1,
        True,
        1,
        "a\0",
    ]
    assert len(set(values.categories(batch_of(*column, "a"), 0).keys)) == len(column) + 1


@pytest.mark.parametrize("value", [2.0**53, -1e300, "9007199254740993.0"])
def test_a_float_too_large_to_be_an_id_is_an_error(meaning, value):
    with pytest.raises(BadValue, match=r"row 0, 'id'.*too large to be an exact id"):
        meaning(id=value)


def test_numbers_as_text_and_out_of_range(meaning):
    assert meaning(price="2.5") == meaning(price=2.5) == meaning(price="\xa0+25e-1 ") != meaning(price=2)
    assert meaning(price=1e300) == meaning(price=10**400) == meaning(price=90)
    assert meaning(price=-3e9) == meaning(price=-5)
    for value in (math.inf, "-Infinity"):
        with pytest.raises(BadValue, match="not a finite value"):
            meaning(price=value)


@pytest.mark.parametrize(
    "text", ["abc", "2,5", "1e", "1e+", ".", "-", "1.2.3", "0x10", "1_000", "1 2", "--1", "٣"]
)
def test_text_that_is_no_number_is_an_error(meaning, text):
    with pytest.raises(BadValue, match=r"row 0, 'price'.*not a number"):
        meaning(price=text)


def test_lists(meaning):
    assert meaning(tags="a") == meaning(tags=["a"]) != meaning(tags=["a", "b"]) == meaning(tags=" a | b|")
    with pytest.raises(BadValue, match="single value"):
        meaning(id=["a", "b"])
    for too_long in (["a"] * 1001, "|".join("a" * 1001)):
        with pytest.raises(BadValue, match="at most 1,000"):
            meaning(tags=too_long)


def test_an_unknown_name_is_an_error_and_an_accepted_one_is_unused(meaning):
    assert meaning(click=1) == meaning()
    with pytest.raises(DcnError, match="did you mean 'price'"):
        meaning(prise=1)


@quickly
@given(st.lists(st.text() | st.text(st.characters(categories=["L", "M", "Z"])), min_size=1))
def test_text_is_trimmed_and_composed_as_python_does_it(column):
    column = [f"{text}x{text}" for text in column]
    assert texts(*column) == [unicodedata.normalize("NFC", text.strip()) for text in column]


def test_no_character_that_is_passed_unchecked_composes_with_another():
    stable = {chr(point) for point in np.flatnonzero(values.scratch_space()[1])}
    pairs = (unicodedata.decomposition(chr(point)).split() for point in range(0x20000))
    composed = [
        [chr(int(part, 16)) for part in pair] for pair in pairs if len(pair) == 2 and "<" not in pair[0]
    ]
    assert not [b for a, b in composed if b in stable and len(unicodedata.normalize("NFC", a + b)) == 1]
    assert all(unicodedata.normalize("NFC", one.strip()) == one for one in stable)


@quickly
@given(
    st.lists(
        st.floats(allow_nan=False, allow_infinity=False).map(repr)
        | st.from_regex(
            r"[-+]?([0-9]{1,25}\.?[0-9]{0,25}|\.[0-9]{1,25})([eE][-+]?[0-9]{1,2})?", fullmatch=True
        ),
        min_size=1,
    )
)
def test_numbers_are_read_as_python_reads_them(column):
    expected = [float(text) for text in column]
    assert values.numbers(batch_of(*column), 0).tolist() == pytest.approx(expected, rel=1e-15, abs=1e-320)


@quickly
@given(
    st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2200, 1, 1)),
    st.integers(-12 * 60, 14 * 60),
    st.sampled_from(["T", " "]),
    st.sampled_from(["minutes", "seconds", "milliseconds", "microseconds"]),
)
def test_times_are_read_as_python_reads_them(moment, minutes, gap, precision):
    zoned = moment.replace(tzinfo=dt.timezone(dt.timedelta(minutes=minutes))).isoformat(gap, precision)
    plain = moment.isoformat(gap, precision)
    column = [zoned, zoned[:-3] + zoned[-2:], plain + "Z", plain + " UTC", plain, plain[:10]]
    same = [zoned, zoned, plain + "Z", plain + "Z", plain + "Z", plain[:10] + "T00:00Z"]
    expected = [dt.datetime.fromisoformat(text).timestamp() for text in same]
    assert values.seconds(batch_of(*column), 0).tolist() == pytest.approx(expected, abs=1e-5, rel=0)


def test_times_as_numbers():
    moment = int(dt.datetime(2014, 10, 21, 7, tzinfo=dt.UTC).timestamp())
    column = [moment, str(moment * 1000), moment * 10**6, moment * 10**9, 14102107]
    assert values.seconds(batch_of(*column), 0).tolist() == [moment] * 5


@pytest.mark.parametrize(
    "value",
    ["2023-02-29", "2024-03-01 25:00", "01/02/2024", "2024-03-01T10:00+99:99", "2024-03-01x", 5, 20240301],
)
def test_what_is_no_time_is_an_error(value):
    with pytest.raises(BadValue, match="is not a time"):
        values.seconds(batch_of(value), 0)


@quickly
@given(
    st.lists(
        st.text("ab,|é😀\n\x01 '\"\\[]", min_size=1).map(lambda text: f"x{text}x") | st.integers(), max_size=5
    )
)
def test_a_list_that_python_or_json_wrote_is_read_back(column):
    expected = [str(item) for item in column]
    assert items(str(column), ",") == items(json.dumps(column), "|") == expected


def test_lists_as_numpy_and_spark_write_them():
    assert items(str(np.array(["a b", "c"])), ",") == items("[a b, c]", ",") == ["a b", "c"]
    assert items(str(np.array([1, 20, -3])), ",") == ["1", "20", "-3"]


words = st.sampled_from(KNOWN) | st.text("aé7.0e\u0301 ,\"'\n#", max_size=6)
categories = words | st.integers(-(2**63), 2**63 - 1) | st.booleans() | st.floats(-1e15, 1e15) | st.none()
rows = st.fixed_dictionaries(
    {
        "id": categories,
        "price": st.floats(-1e3, 1e3) | st.integers(-9, 99) | st.sampled_from([None, math.nan, "2.5", "NA"]),
        "tags": st.lists(words, max_size=3),
        "when": st.none() | st.integers(10**9, 2 * 10**9) | st.datetimes().map(dt.datetime.isoformat),
        "hashed": categories,
    }
)


@quickly
@given(row=rows)
def test_one_row_encodes_alike_from_every_source(encode, tmp_path_factory, row):
    folder, columns = tmp_path_factory.mktemp("row"), {name: [value] for name, value in row.items()}
    with (folder / "csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([row, {**row, "tags": "|".join(row["tags"])}.values()])
    (folder / "jsonl").write_text(json.dumps(row))
    parquet.write_table(pa.table(columns), folder / "parquet")
    reader = RequestReader(NAMES)
    requests = [{"instances": [row]}, {"columns": columns}, {"context": row, "instances": [{}]}]
    sources = [
        *(Log([path], anchors=NAMES).batches(NAMES, keep_empty=True) for path in folder.iterdir()),
        *(reader.read_objects(**request) for request in requests),
        *(JsonReader(ColumnReader(reader)).read(json.dumps(request).encode(), []) for request in requests),
        table_batches(pa.table(columns), NAMES, []),
    ]
    first, *others = map(encode, sources)
    assert others == [first] * 9
