"""The readers of JSON and tensors, without a server: every way through gives the same cells."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callers import NUMPY_TYPES, packed
from dcn import json_text
from dcn.batch import TEXT
from dcn.errors import BadValue
from dcn.json_columns import ColumnReader
from dcn.json_requests import JsonReader
from dcn.requests import BadRequest, RequestReader, TooLarge
from dcn_service import tensors

PLAIN, ODD = ["a", "é b", "c"], ['say "a"', "tab\t", "back\\slash"]
PADDING = b" " * json_text.WHOLE_BYTES  # makes any body a large one
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)

texts = st.text(max_size=6) | st.sampled_from(['"NaN"', "NaN", "\\", '\\"Infinity', "{[,:", "\0"])
singles = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_infinity=False) | texts
)
values = singles | st.lists(singles, max_size=3)


def reader_of(names=PLAIN, **options):
    return JsonReader(ColumnReader(RequestReader(names, ["label"], **options)))


def cells_of(batches):
    """For each row and column, its values without the missing ones."""
    return [
        [
            present([batch.raw(cell) for cell in batch.cells(column, row)])
            for column in range(len(batch.names))
        ]
        for batch in batches
        for row in range(batch.rows)
    ]


def present(value):
    return [
        item for item in (value if isinstance(value, list) else [value]) if item is not None and item == item
    ]


@seeded
@given(st.sampled_from([PLAIN, ODD]), st.lists(st.tuples(values, values), min_size=1, max_size=4), values)
def test_every_layout_and_size_gives_the_values_that_were_sent(names, pairs, shared):
    first, second, third = names
    expected = [[present(a), present(b), present(shared)] for a, b in pairs]
    instances = [{first: a, second: b, "label": {"any": [a]}} for a, b in pairs]
    columns = {second: [b for _, b in pairs], first: [a for a, _ in pairs]}
    reader = reader_of(names)
    for layout in ({"instances": instances}, {"columns": columns}):
        request = layout | {"context": {third: shared}}
        body = json.dumps(request).encode()
        assert cells_of(reader.reader.read_objects(**request)) == expected
        for text in (body, body + PADDING, body + 4 * PADDING):
            assert cells_of(reader.read(text, [])) == expected


@pytest.mark.parametrize("layout", ["instances", "columns"])
def test_a_large_request_comes_in_small_batches_that_know_their_place(layout):
    rows = [{"a": at, "c": "x" * (900_000 if at == 700 else 300)} for at in range(3000)]
    columns = {name: [row[name] for row in rows] for name in "ac"}
    body = json.dumps({layout: rows if layout == "instances" else columns}).encode()
    batches = [batch for batch in reader_of().read(body, []) if batch.rows]
    assert [row[0][0] for row in cells_of(batches)] == list(range(3000))
    assert all(batch.raw(batch.cells(0, 0)[0]) == batch.first_row for batch in batches)
    assert all(len(batch.text) < 300_000 or batch.rows == 1 for batch in batches)
    with pytest.raises(BadValue) as caught:
        list(reader_of().read(body.replace(b"2999", b"[[1]]"), []))
    assert (caught.value.row, caught.value.feature) == (2999, "a")


@pytest.mark.parametrize("padding", [b"", PADDING], ids=["small", "large"])
def test_the_limit_on_candidates_is_exact_and_braces_in_text_do_not_count(padding):
    def read(request):
        return cells_of(reader_of(max_candidates=5).read(json.dumps(request).encode() + padding, []))

    for request in (lambda n: {"instances": [{"a": "{{{{"}] * n}, lambda n: {"columns": {"a": ["{{{{"] * n}}):
        assert len(read(request(5))) == 5
        with pytest.raises(TooLarge):
            read(request(6))
    with pytest.raises(TooLarge):
        read({"instances": [{}] * 6})


def test_extra_names_are_reported_once_a_request_however_many_there_are():
    seen = []
    reader = reader_of(on_extra=seen.append)
    for number in [*range(300), 0, 299]:
        body = json.dumps({"instances": [{"a": 1}] + [{"a": 2, f"new{number}": [{}], "label": 0}] * 2})
        assert [row[0] for row in cells_of(reader.read(body.encode(), []))] == [[1], [2], [2]]
        assert seen == [f"new{number}"]
        seen.clear()


def test_python_callers_may_give_arrays_and_any_number_of_rows():
    reader = RequestReader(PLAIN)
    batches = reader.read_objects(columns={"a": np.arange(30_000), "c": np.full(30_000, "x")})
    assert cells_of(batches)[-1] == [[29_999], [], ["x"]]
    with pytest.raises(BadRequest, match=r"instances\.1\.A: unknown feature 'A'; did you mean 'a'"):
        list(reader.read_objects(instances=[dict.fromkeys(PLAIN), {"A": 1, "é b": 1, "c": 1}]))


def read_tensor(datatype, data, rows, width=1):
    plan = np.array([[0, *tensors.DATATYPES[datatype], 0, width, 0, len(data)]])
    return list(tensors.batches_of(RequestReader(["a"]), np.frombuffer(data, np.uint8), plan, rows))


@pytest.mark.parametrize("datatype", [*NUMPY_TYPES, "BF16"])
def test_each_datatype_is_read_as_numpy_reads_it(datatype):
    data = np.random.default_rng(0).bytes(4000) + b"\x00\x7c\x00\xfc\x01\x00\x00\x00"  # FP16's edges
    if datatype == "BF16":
        expected = (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4").tolist()
    else:
        expected = np.frombuffer(data, NUMPY_TYPES[datatype]).tolist()
    assert cells_of(read_tensor(datatype, data, len(expected))) == [[present(it)] for it in expected]


def test_wide_tensors_are_read_in_several_batches():
    words = [str(number) for number in range(300 * 1000)]
    batches = read_tensor("BYTES", packed("BYTES", words), 300, 1000)
    assert len(batches) > 1
    assert [batch.raw(batch.cells(0, batch.rows - 1)[-1]) for batch in batches] == [
        words[(batch.first_row + batch.rows) * 1000 - 1] for batch in batches
    ]


@settings(seeded, max_examples=300)
@given(
    st.lists(st.binary(max_size=9), max_size=6), st.integers(0, 7), st.integers(0, 60), st.binary(max_size=4)
)
def test_damaged_text_tensors_are_refused_or_stay_inside_the_body(items, rows, at, damage):
    data = packed("BYTES", items)
    data = data[:at] + damage + data[at + len(damage) :]
    expected, rest = [], data
    while len(rest) >= 4 and (end := 4 + int.from_bytes(rest[:4], "little")) <= len(rest):
        expected, rest = [*expected, rest[4:end]], rest[end:]
    if rest or len(expected) != rows:
        with pytest.raises(BadRequest):
            read_tensor("BYTES", data, rows)
    else:
        (batch,) = read_tensor("BYTES", data, rows)
        assert [batch.bytes_of(cell) for cell in range(rows)] == expected
        assert set(batch.tags[:rows]) <= {TEXT}


def test_only_bare_words_are_rewritten():
    text = rb'[NaN, "NaN", "\"NaN", "\\", -Infinity, NaN]'
    assert json.loads(bytes(json_text.standard(text))) == [None, "NaN", '"NaN', "\\", -math.inf, None]
