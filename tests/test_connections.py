"""HTTP itself, the key and other settings, on a server of a model with classes and awkward names."""

import asyncio
import json
import select
import socket
from contextlib import ExitStack
from unittest.mock import Mock

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from callers import Wire, binary_request, client_of, fault_of, packed, post
from dcn import Predictor
from dcn_service.app import create_app
from dcn_service.settings import ServiceSettings
from servers import eventually, running_server
from trained import fit

KEY = "Authorization: Bearer sesame"
MARKUP = '<script>alert("a")</script>'
ROWS = [{"length": 0.5, MARKUP: "</textarea>"}, {"length": 2.5, "seen": "2024-03-05T17:30:00Z"}]
BODY = json.dumps({"instances": ROWS}).encode()
LIMIT = 400_000
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, length = tmp_path_factory.mktemp("awkward"), np.linspace(0, 3, 600, endpoint=False)
    size = np.array(["small", "medium", "large"])[length.astype(int)]
    columns = {"length": length, MARKUP: ["</textarea>", "<b>"] * 300, "seen": np.arange(600) * 9999 + 1.7e9}
    pq.write_table(pa.table(columns | {"size": size}), folder / "log.parquet")
    fit(folder / "log.parquet", folder / "sizes", data={"label": "size", "timestamp": ["seen"]})
    return folder / "sizes"


@pytest.fixture(scope="module")
def expected(model):
    return Predictor.load(model).predict(ROWS).tolist()


@pytest.fixture(scope="module")
def server(model):
    env = {
        "DCN_API_KEY": "sesame",
        "DCN_UPLOAD_TIMEOUT": "1",
        "DCN_KEEP_ALIVE_SECONDS": "3",
        "DCN_MAX_BUFFERED_BYTES": str(2 * LIMIT),
        "DCN_OUTPUT_NAME": "output__0",
    }
    flags = "--extra-features", "ignore", "--max-body-bytes", LIMIT, "--name", "<i>sizes"
    with running_server(model, *flags, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server, Authorization="Bearer sesame") as client:
        yield client


def chunked(body, *headers, size=7):
    head = "\r\n".join(["POST /predict HTTP/1.1", "Transfer-Encoding: chunked", KEY, *headers, "", ""])
    parts = [body[at : at + size] for at in range(0, len(body), size)]
    return head.encode() + b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts) + b"0\r\n\r\n"


def test_everything_but_health_needs_the_key(server, client):
    paths = client.get("/openapi.json").json()["paths"]
    with client_of(server) as stranger:
        for path, operations in (paths | {"/docs": ["get"], "/openapi.json": ["get"], "/x": ["get"]}).items():
            for method in operations:
                reply = stranger.request(method, path.format(model="<i>sizes", version=1))
                assert reply.status_code == (200 if "/health/" in path else 401), path
        for given in ("Bearer sesam", "Bearer sesame2", "sesame", "Basic sesame", "Bearer", b"Bearer \xff"):
            reply = stranger.post("/predict", content=BODY, headers={"Authorization": given})
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
        assert stranger.post("/predict", content=BODY, headers={"Authorization": "bearer sesame"}).is_success
    assert "sesam" not in server.log_path.read_text()


def test_several_classes_in_each_protocol(client, model, expected):
    reply = client.post("/predict", content=BODY).json()
    assert (reply["predictions"], sorted(reply["classes"])) == (expected, ["large", "medium", "small"])
    assert client.post("/v1/models/<i>sizes:predict", content=BODY).json() == {"predictions": expected}
    request = binary_request([("length", "FP64", [2], packed("FP64", [0.5, 2.5]))])
    (output,) = client.post("/v2/models/<i>sizes/infer", **request).json()["outputs"]
    assert (output["name"], output["shape"]) == ("output__0", [2, 3])
    np.testing.assert_allclose(
        output["data"], Predictor.load(model).predict({"length": [0.5, 2.5]}).ravel(), atol=1e-6
    )


def test_times_are_shown_as_the_hour_and_the_weekday(client):
    seen = client.post("/debug/encoding", content=BODY).json()["candidates"][1]["features"]["seen"]
    assert (seen["hour"], seen["weekday"]) == (17, "Tuesday")


def test_names_and_values_stay_text_in_the_docs(client):
    page = client.get("/docs").text
    assert "&lt;script&gt;alert(&quot;a&quot;)" in page
    assert [page.count(tag) for tag in ("<script>", "</textarea>", "<i>")] == [1, 1, 0]


def test_extra_features_are_ignored_and_counted(client, expected):
    for _ in range(3):
        reply = client.post("/predict", json={"instances": [row | {"colour": {"r": 1}} for row in ROWS]})
        assert reply.json()["predictions"] == expected
    assert 'dcn_extra_features_total{feature="colour"} 3.0' in client.get("/metrics").text


@pytest.mark.parametrize(
    "request_", [post(BODY, KEY, *H2C), chunked(BODY, *H2C), chunked(BODY)], ids=range(3)
)
def test_an_offer_to_upgrade_is_declined_and_the_body_is_scored(server, expected, request_):
    with Wire(server) as wire:
        wire.send(request_ * 2)
        assert wire.reply().json()["predictions"] == wire.reply().json()["predictions"] == expected
        wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for at in range(0, len(request_), 5):
            wire.send(request_[at : at + 5])
        assert wire.reply().json()["predictions"] == expected


def test_pipelined_replies_keep_their_order(server):
    slow = json.dumps({"columns": {"length": [1] * 10_000}}).encode().ljust(300_000)
    with Wire(server) as wire:
        wire.send(post(slow, KEY) + post(BODY) + b"HEAD /health/live HTTP/1.1\r\n\r\n")
        wire.send(post(BODY, KEY, "Connection: close"))
        assert len(wire.reply().json()["predictions"]) == 10_000
        assert [wire.reply().status_code, wire.reply(with_body=False).status_code] == [401, 200]
        assert len(wire.reply().json()["predictions"]) == 2
        assert wire.is_closed()


def test_a_caller_who_asks_first_is_told_whether_to_send(server):
    with Wire(server) as wire:
        wire.send(post(b"", KEY, "Expect: 100-continue", length=len(BODY)))
        assert wire.reply().status_code == 100
        wire.send(BODY)
        assert "connection" not in wire.reply().headers
        wire.send(post(b"", KEY, "Expect: 100-continue", length=10**12))
        assert (wire.reply().status_code, wire.is_closed()) == (413, True)


def test_the_limit_on_a_body_is_exact_with_or_without_a_length(server):
    for form in (lambda body: post(body, KEY), lambda body: chunked(body, size=50_000)):
        with Wire(server) as wire:
            wire.send(form(BODY.ljust(LIMIT)))
            assert wire.reply().status_code == 200
            wire.send(form(BODY.ljust(LIMIT + 1)))
            assert "400,000 bytes" in fault_of(wire.reply(), 413)["msg"]
            assert wire.is_closed()


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"not http\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
        (post(BODY, KEY, "Transfer-Encoding: chunked"), 400),
        (chunked(BODY)[:-5] + b"zz\r\n", 400),
        (b"GET / HTTP/1.1\r\nLong: " + b"x" * 2**16, 431),
        (b"GET /health/live HTTP/1.0\r\n\r\n", 200),
        (post(BODY, KEY, "Connection: close", length="0" * 5000 + str(len(BODY))), 200),
    ],
    ids=range(8),
)
def test_the_connection_ends_after_an_answer(server, sent, status):
    with Wire(server) as wire:
        wire.send(sent)
        assert (wire.reply().status_code, wire.is_closed()) == (status, True)


def test_stalled_uploads_time_out_and_idle_connections_last_longer(server):
    with Wire(server) as idle, Wire(server) as unused, Wire(server) as head, Wire(server) as body:
        idle.send(post(BODY, KEY))
        assert idle.reply().status_code == 200
        head.send(post(BODY, KEY)[:30])
        body.send(post(BODY, KEY)[:-1])
        for wire in (head, body):
            assert (wire.reply().status_code, wire.is_closed()) == (408, True)
        idle.send(post(BODY, KEY))
        assert idle.reply().status_code == 200
        assert unused.is_closed()


def test_a_caller_who_never_reads_is_cut_off(server):
    with Wire(server) as wire, pytest.raises(ConnectionError):
        for _ in range(5000):
            wire.send(post(json.dumps({"columns": {"length": [1] * 2000}}).encode(), KEY))


def test_uploads_share_a_budget_that_small_requests_are_spared(server, client):
    large = post(BODY.ljust(LIMIT - 10), KEY)
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(3)]
        for wire in wires:
            wire.send(large[:-1])
        (refused, *_), _, _ = select.select([wire.socket for wire in wires], [], [], 30)
        assert (
            fault_of(next(wire for wire in wires if wire.socket is refused).reply(), 503)["type"]
            == "overloaded"
        )
        assert client.post("/predict", content=BODY).is_success
    eventually(lambda: client.post("/predict", content=BODY.ljust(LIMIT)).is_success)


def test_the_app_also_runs_under_any_asgi_server(model, expected, monkeypatch):
    monkeypatch.setattr("dcn_service.app.gc", Mock())  # this process's collector stays as it is
    monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "true")
    app = create_app(ServiceSettings(model=model, api_key="sesame"))
    assert not any(app._others._telemetry.values())

    async def call():
        events, done = asyncio.Queue(), asyncio.Queue()
        lifespan = asyncio.create_task(app({"type": "lifespan"}, events.get, done.put))
        await events.put({"type": "lifespan.startup"})
        await done.get()
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://dcn") as client:
            assert (await client.post("/predict", content=BODY)).status_code == 401
            client.headers["Authorization"] = "Bearer sesame"
            assert (await client.post("/predict", content=BODY)).json()["predictions"] == expected
            assert (await client.get("/model")).json()["model"] == "sizes"
        await events.put({"type": "lifespan.shutdown"})
        await lifespan

    asyncio.run(call())
