"""No input gets a 500, a score outside 0 to 1, or much memory."""

import gzip
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callers import NUMPY_TYPES, Wire, binary_request, candidates, client_of, columns_of, packed, post
from servers import running_server

INFER, TENSORFLOW = "/v2/models/demo/infer", "/v1/models/demo:predict"
ROOM = 16 * 2**20 - 300
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)

names = st.sampled_from(["ad_id", "price", "tags", "country", "click", "b64", "\ud800", ""])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)
leaves |= st.sampled_from([10**400, "\0", "\udfff", "e\u0301", "1e999", "food|cars", "-"])
anything = st.recursive(
    leaves, lambda it: st.lists(it, max_size=3) | st.dictionaries(names, it, max_size=2), max_leaves=4
)
features = st.dictionaries(names, anything, max_size=2)
shapes = st.lists(st.integers(0, 3), max_size=3)
datatypes = st.sampled_from([*NUMPY_TYPES, "BYTES", "BF16", "FP8"])
tensors = st.fixed_dictionaries({"name": names, "shape": shapes, "datatype": datatypes, "data": anything})
requests = st.one_of(
    *(
        st.fixed_dictionaries({key: part}, optional={"context": features | anything})
        for key, part in (
            ("instances", st.lists(features, max_size=3) | anything),
            ("columns", features),
            ("inputs", features),
            ("inputs", st.lists(tensors, max_size=2)),
        )
    )
)


@pytest.fixture(scope="module")
def server(demo_model):
    # With this, large blocks go back to the system when freed, so none hides the next request's cost.
    with running_server(demo_model, env={"MALLOC_MMAP_THRESHOLD_": "65536"}) as server:
        yield server
        assert not [line for line in server.logs() if line["level"] == "error"]


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def check(reply):
    assert reply.status_code in (200, 400, 413, 422), reply.text
    body = reply.json()
    if not reply.is_success:
        assert body.get("error") or body["detail"][0]["msg"]
        return
    scores = (
        body.get("predictions")
        or body.get("outputs")
        or [it["prediction"] for it in body.get("candidates", ())]
    )
    scores = np.array(scores[0]["data"] if "model_name" in body else scores, float)
    assert ((scores > 0) & (scores < 1)).all()


@seeded
@given(requests, st.sampled_from([0] * 4 + [2**20]))
def test_any_json_gets_scores_or_a_reason(client, request_, padding):
    paths = (INFER, TENSORFLOW) if "inputs" in request_ else ("/predict", "/debug/encoding", TENSORFLOW)
    for path in paths:
        check(client.post(path, content=json.dumps(request_) + " " * padding))


@seeded
@given(names, datatypes, shapes, st.binary(min_size=72, max_size=72), st.sampled_from([0, 0, 0, 1]))
def test_any_bits_in_a_tensor_get_scores_or_a_reason(client, name, datatype, shape, noise, spare):
    count = int(np.prod(shape))
    if datatype == "BYTES":
        data = packed(datatype, [noise[at : at + noise[at] % 4] for at in range(count)])
    else:
        data = noise[: count * np.dtype(NUMPY_TYPES.get(datatype, "u2")).itemsize]
    check(client.post(INFER, **binary_request([(name, datatype, shape, data + bytes(spare))])))


def test_damaged_bodies_get_scores_or_a_reason(client):
    rows, random = candidates(3), np.random.default_rng(0)
    binary = binary_request([("tags", "BYTES", [2], packed("BYTES", "ab")), ("price", "FP32", [1], bytes(4))])
    for path, request in (
        ("/predict", {"content": json.dumps({"instances": rows}).encode()}),
        (TENSORFLOW, {"content": json.dumps({"inputs": columns_of(rows)}).encode()}),
        (INFER, binary),
    ):
        for _ in range(150):
            body = bytearray(request["content"])
            body[random.integers(len(body))] = random.choice([*b'"\\{}[],:019N\0\xff'])
            check(client.post(path, **request | {"content": bytes(body)}))


def test_schemathesis_finds_no_fault(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = f"--checks {checks} --phases examples,fuzzing -n 6 --seed 1 --generation-database none"
    pinned = "-H", "X-Deadline-Ms: 60000", "-H", "X-Model-Version: 1"  # or few bodies would be looked at
    command = [Path(sys.executable).with_name("schemathesis"), "run", server.url + "/openapi.json"]
    run = subprocess.run(
        [*command, *options.split(), "--suppress-health-check", "all", *pinned],
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"]},  # no proxy
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-5000:]
    operations = len(server.get("/openapi.json").json()["paths"])
    assert re.search(rf"Tested: {operations}\b", run.stdout), run.stdout


def filled(before, item, after):
    return {"content": before + b",".join([item] * (ROOM // (len(item) + 1))) + after}


def many_names(before, after):
    return {"content": before + b",".join(b'"%x":1' % number for number in range(ROOM // 11)) + after}


TENSOR = b'{"inputs":[{"name":"tags","datatype":"BYTES","shape":%b,"data":['
LIST = b"[" + b'"ab",' * 330 + b"1]"
WIDE = '"😀'.encode() + b"a" * 10**6 + b'"'  # Python holds such a text in four bytes a character
HEAVY = {
    "empty rows": ("/predict", lambda: filled(b'{"instances":[', b"{}", b"]}")),
    "empty rows after NaN": (
        "/predict",
        lambda: filled(b'{"context":{"age":NaN},"instances":[', b"{}", b"]}"),
    ),
    "a long column": ("/predict", lambda: filled(b'{"columns":{"price":[', b"1.5", b"]}}")),
    "a long list in a row": ("/predict", lambda: filled(b'{"instances":[{"tags":[', b'"ab"', b"]}]}")),
    "a long list in a column": ("/predict", lambda: filled(b'{"columns":{"tags":[[', b"[]", b"]]}}")),
    "a long list in the context": (
        "/predict",
        lambda: filled(b'{"instances":[],"context":{"tags":[', b"{}", b"]}}"),
    ),
    "a list as the context": ("/predict", lambda: filled(b'{"instances":[],"context":[', b"{}", b"]}")),
    "a list as a row": ("/predict", lambda: filled(b'{"instances":[[', b"{}", b"]]}")),
    "a fault after many lists": (
        "/predict",
        lambda: filled(b'{"columns":{"tags":[', LIST + b" " * 30, b",{}]}}"),
    ),
    "many names in a row": ("/predict", lambda: many_names(b'{"instances":[{', b"}]}")),
    "many columns": (TENSORFLOW, lambda: many_names(b'{"inputs":{', b"}}")),
    "many keys": ("/predict", lambda: many_names(b"{", b"}")),
    "a long name": ("/predict", lambda: {"content": b'{"instances":[{"' + b"a" * ROOM + b'":1}]}'}),
    "a long text": ("/predict", lambda: {"content": b'{"instances":[{"price":"' + b"a" * ROOM + b'"}]}'}),
    "a wide text": (
        "/predict",
        lambda: {"content": '{"instances":[{"price":"😀'.encode() + b"a" * ROOM + b'"}]}'},
    ),
    "wide texts": ("/predict", lambda: filled(b'{"instances":[{"tags":[NaN,', WIDE, b"]}]}")),
    "wide names": ("/predict", lambda: filled(b'{"columns":{', WIDE + b":NaN", b"}}")),
    "wide texts in a tensor": (INFER, lambda: filled(TENSOR % b"[1,2]", WIDE, b"]}]}")),
    "a fault after long texts": (INFER, lambda: filled(TENSOR % b"[18]" + b"NaN,", WIDE, b",{}]}]}")),
    "a small body of empty lists": (
        "/predict",
        lambda: {"content": b'{"context":[' + b"[]," * 349_000 + b"1]}"},
    ),
    "a long number": ("/predict", lambda: {"content": b'{"instances":[{"price":' + b"9" * ROOM + b"}]}"}),
    "deep nesting": ("/predict", lambda: {"content": b'{"instances":' + b"[" * ROOM}),
    "chunks past the limit": ("/predict", lambda: {"content": (b" " * 2**20 for _ in range(150))}),
    "a compression bomb": (
        INFER,
        lambda: {"content": gzip.compress(bytes(2**27), 1), "headers": {"Content-Encoding": "gzip"}},
    ),
    "many tensors": (
        INFER,
        lambda: filled(b'{"inputs":[', b'{"name":"ab","shape":[],"datatype":"cd"}', b"]}"),
    ),
    "a long shape": (INFER, lambda: filled(b'{"inputs":[{"shape":[', b"1000", b"]}]}")),
    "a long tensor": (INFER, lambda: filled(TENSOR % b"[2]", b'"ab"', b"]}]}")),
    "a long shared tensor": (INFER, lambda: filled(TENSOR % b"[2,2]", b"[]", b"]}]}")),
    "a wide binary tensor": (
        INFER,
        lambda: binary_request([("price", "INT8", [10_000, 1000], bytes(10**7))]),
    ),
}


def growth_of(server, work):
    """What `work` returns, and the most memory that the worker took meanwhile beyond what it had."""
    (worker,) = server.workers()

    def kilobytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{worker}/status").read_text())[1])

    Path(f"/proc/{worker}/clear_refs").write_text("5")  # forget the earlier peak
    before = kilobytes("VmRSS")
    return work(), 1024 * (kilobytes("VmHWM") - before)


@pytest.mark.parametrize("name", HEAVY)
def test_no_refused_body_costs_100_megabytes(server, client, name):
    path, request = HEAVY[name]
    reply, growth = growth_of(server, lambda: client.post(path, **request()))
    assert reply.status_code in (400, 413, 422)
    assert len(reply.content) < 1000
    assert growth < 100e6


def test_many_large_uploads_at_once_take_bounded_memory(server):
    request = post(b'{"instances": [{}]}'.ljust(ROOM))

    def upload(_):
        with Wire(server) as wire:
            wire.send(request)
            return wire.reply().status_code

    with ThreadPoolExecutor(32) as pool:
        statuses, growth = growth_of(server, lambda: set(pool.map(upload, range(32))))
    assert {200} <= statuses <= {200, 503}
    assert growth < 256 * 2**20
