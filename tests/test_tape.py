"""The compiled readers of usual requests against the general ones, on requests that are nearly right."""

import ctypes
import json
import mmap
import random
from types import SimpleNamespace

import numpy as np
import pytest

from callers import packed
from dcn import tape
from dcn.canonical import key_of, mix
from dcn.compiled import log
from dcn.errors import DcnError
from dcn.json_columns import ColumnReader
from dcn.json_requests import JsonReader
from dcn.requests import RequestReader
from dcn_service.calls import Call, Served
from dcn_service.oip import HEADER_LENGTH, OipAdapter

NAMES = ["a", "é b", 'c"']
VALUES = [None, True, False, 0, -7, 2**63, 2**64 - 1, 2.5, -1e300, "", "x", "\0\n\\é😀", "0123456789"]
ODDITIES = [*VALUES, [], [1], [1, "x"], [[1]], {}, {"a": 1}, {"b64": "eA=="}, 2**64, 1, 2, 3, "\ud800", "a"]
KEYS = [*NAMES, "label", "new", "context", "instances", "columns", "inputs", "data", "parameters", "id"]

pytestmark = pytest.mark.skipif(not tape.AVAILABLE, reason="yyjson is not installed")


def damaged(request, draw):
    """A copy with a value or two replaced, added or taken out, at any depth."""
    request = json.loads(json.dumps(request))
    for _ in range(draw.choice([0, 1, 1, 2])):
        containers = [request]
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            containers += [item for item in items if isinstance(item, dict | list)]
        target, value = draw.choice(containers), json.loads(json.dumps(draw.choice(ODDITIES)))
        places = list(target) if isinstance(target, dict) else list(range(len(target)))
        if places and (action := draw.random()) < 0.7:
            place = draw.choice(places)
            target.pop(place) if action < 0.2 else target.__setitem__(place, value)
        else:
            target.update({draw.choice(KEYS): value}) if isinstance(target, dict) else target.append(value)
    return request


def outcome(read):
    """Each row's values and which columns were named, or the error."""
    try:
        batches = [batch for batch in read() if batch.rows]
    except DcnError as error:
        return type(error), str(error)
    return [
        [
            (batch.layout[column, 2], [batch.raw(cell) for cell in batch.cells(column, row)])
            for column in range(3)
        ]
        for batch in batches
        for row in range(batch.rows)
    ]


def both_ways(monkeypatch, read):
    compiled = read()
    with monkeypatch.context() as patch:
        patch.setattr(tape, "AVAILABLE", False)
        return compiled, read()


@pytest.mark.parametrize("extra", [False, True])
@pytest.mark.parametrize("broadcasts", [False, True])
def test_json_requests_mean_the_same_either_way(monkeypatch, broadcasts, extra):
    draw, reported, taken = random.Random(0), [], 0
    reader = RequestReader(NAMES, ["label"], max_candidates=3, on_extra=reported.append if extra else None)
    json_reader = JsonReader(ColumnReader(reader, broadcasts=broadcasts))
    for _ in range(1500):
        rows = [{name: draw.choice(VALUES) for name in NAMES[:2]} for _ in range(draw.randint(1, 3))]
        columns = {name: [row[name] for row in rows] for name in NAMES[:2]}
        request = draw.choice([{"instances": rows}, {"columns": columns}]) | {"context": {NAMES[2]: 1}}
        body = json.dumps(damaged(request, draw), indent=draw.choice([None, 1])).encode()

        def read(body=body):
            reported.clear()
            return outcome(lambda: json_reader.read(body, [])), sorted(reported)

        compiled, general = both_ways(monkeypatch, read)
        assert compiled == general, body
        taken += json_reader._tape.read(body, [], set()) is not None
    assert 500 < taken < 1300


@pytest.mark.parametrize("binary", [False, True])
def test_tensors_mean_the_same_either_way(monkeypatch, binary):
    draw, taken = random.Random(0), 0
    reader = RequestReader(NAMES, ["label"], max_candidates=3, max_list=2)
    adapter = OipAdapter(Served("ads", 1, SimpleNamespace(), reader), "x")
    for _ in range(3000):
        rows, inputs, data = draw.randint(1, 3), [], b""
        for name, datatype, value in zip(NAMES, ["BYTES", "FP32", "INT8"], ["x", 2.5, -3], strict=True):
            shape = [draw.choice([1, rows]), *draw.choice([[], [], [1], [1], [1], [2]])]
            values = [value] * int(np.prod(shape))
            sent = (
                {"parameters": {"binary_data_size": len(packed(datatype, values))}}
                if binary
                else {"data": values}
            )
            inputs.append({"name": name, "datatype": datatype, "shape": shape} | sent)
            data += packed(datatype, values) * binary
        outputs = [{"name": "x", "parameters": {"binary_data": draw.random() < 0.5}}]
        more = draw.choice(
            [{}, {"id": "é", "outputs": outputs}, {"parameters": {"binary_data_output": True}}]
        )
        head = json.dumps(damaged({"inputs": inputs} | more, draw)).encode()

        def read(body=head + data, length=b"%d" % len(head)):  # noqa: B008
            call = Call(b"POST", b"", {HEADER_LENGTH.encode(): length}, 0.0, None)
            found = outcome(lambda: adapter.read(call, body))
            return found, isinstance(found, list) and call.notes

        compiled, general = both_ways(monkeypatch, read)
        assert compiled == general, head
        taken += adapter._tape.read(head + data, len(head)) is not None
    assert 500 < taken < 2000


def test_keys_read_no_page_beside_the_text():
    """Short text is read as a whole word. Here the pages on both sides of it are forbidden."""
    size = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * size), np.uint8)
    memory[:] = np.random.default_rng(0).integers(0, 256, len(memory))
    page = memory.ctypes.data + size
    for address in (page - size, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), size, 0) == 0
    for length in range(1, 8):
        for start in (0, *range(size - 9, size - length + 1)):
            word = int.from_bytes(memory[size + start :][:length].tobytes(), "big")
            assert key_of(page + start, length, 5) == mix(mix(5 ^ length) ^ word)


def test_the_compiled_logarithm_is_as_exact_as_the_librarys():
    numbers = np.r_[1.0, 1 + 1e-12, 2**0.5, 1e300, np.exp(np.random.default_rng(0).uniform(-40, 40, 2000))]
    np.testing.assert_allclose([log(number) for number in numbers], np.log(numbers), rtol=1e-15)
