"""Turning requests away in bulk must look, to every caller, like turning them away one by one."""

import json
import math
import random
import select
import socket
import sys
import time
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

from callers import Wire, candidates, post
from dcn import Predictor
from dcn_service.repeats import ID_BYTES, pattern_of, refuse_repeats
from servers import eventually, running_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the doorman needs Linux")

KEY = "Authorization: Bearer sesame"
USUAL = KEY, "X-Request-Id: first", "Traceparent: 00-ab", "X-Deadline-Ms: 50"
FIRST_ID = b"-".ljust(ID_BYTES - 2, b"0") + b"99"


@pytest.fixture
def pair():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), 10) as caller,
        listener.accept()[0] as served,
    ):
        served.setblocking(False)
        yield caller, served


def refuse(pair, request, headers=USUAL, reply=b"<%b>" % FIRST_ID, wait_ms=math.inf):
    """Offer `request` after one with `headers` was refused.

    Also gives what is left unread, or else unwritten, or else how much of the body is still to come.
    """
    (caller, served), buffer = pair, np.zeros(2000 + len(reply), np.uint8)
    pattern = np.frombuffer(bytearray(pattern_of(memoryview(post(b"{}", *headers)), 2)), np.uint8)
    caller.sendall(request)
    select.select([served], [], [], 10)
    text = np.frombuffer(bytearray(reply), np.uint8)
    sockets = np.array([served.fileno()])
    done, unwritten, to_come = refuse_repeats(sockets, pattern, 1000, wait_ms, text, 1, buffer)
    unread = served.recv(9999) if select.select([served], [], [], 0)[0] else b""
    return done, unread or bytes(buffer[:unwritten]) or to_come


def test_a_repeat_may_differ_in_its_length_and_its_labels(pair):
    request = post(b"x" * 1000, KEY, "X-Request-Id: " + "a" * 128, "Traceparent: 01 cd", USUAL[-1])
    assert refuse(pair, request + b"POST /next") == (1, b"POST /next")
    assert pair[0].recv(999) == b"<%b>" % (b"a" * 128)


def test_a_request_with_no_id_gets_the_next_one(pair):
    assert refuse(pair, post(b"[]", KEY), [KEY]) == (1, 0)
    assert pair[0].recv(999) == b"<%b100>" % FIRST_ID[:-3]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"sesame", b"sesamE"),
        (b"/predict", b"/predicts"),
        (b"Ms: 50", b"Ms: -50"),
        (b"Ms: 50", b"Ms: 5e9"),
        (b"Ms: 50", b"Ms: 5.0.0"),
        (b"Ms: 50", b"Ms: ."),
        (b"Ms: 50", b"Ms: "),
        (b"Ms: 50", b"Ms: 18446744073709551618"),
        (b"Ms: 50", b"Ms: 50\r\nX-Deadline-Ms: 5000"),
        (b"Length: 2", b"Length: "),
        (b"Length: 2", b"Length: +2"),
        (b"Length: 2", b"Length: 18446744073709551618"),
        (b"Length: 2", b"Length: 2\r\nContent-Length: 0"),
        (b"00-ab", b"00\r\nTransfer-Encoding: chunked"),
        (b"00-ab", b"00\nConnection: close"),
        (b"00-ab", b"00\0"),
        (b"first", b"a" * 129),
        (b"first", b"two words"),
        (b"first", b""),
        (b"\r\n\r\n{}", b"\r\n\r"),
    ],
)
def test_anything_else_is_left_unread(pair, old, new):
    request = post(b"{}", *USUAL).replace(old, new)
    assert refuse(pair, request) == (0, request)


@pytest.mark.parametrize(
    "deadline", ["0", "7", "20", "020", "20.", "20.09", "20.099999999999994", "20.11", "21", "999999999"]
)
@pytest.mark.parametrize("wait_ms", [0.5, 20.1, math.inf])
def test_a_repeat_is_refused_only_if_its_own_deadline_is_too_near(pair, deadline, wait_ms):
    request = post(b"{}", *USUAL[:-1], f"X-Deadline-Ms: {deadline}")
    assert refuse(pair, request, wait_ms=wait_ms) == ((1, 0) if float(deadline) < wait_ms else (0, request))


def test_a_request_with_no_deadline_is_refused_only_by_a_full_queue(pair):
    request = post(b"{}", KEY)
    assert refuse(pair, request, [KEY], wait_ms=1e9) == (0, request)


@pytest.mark.parametrize("to_come", [1, 999, 1000])
def test_a_repeat_is_refused_before_its_body_is_all_here(pair, to_come):
    assert refuse(pair, post(b"x" * 1000, *USUAL)[:-to_come]) == (1, to_come)
    assert pair[0].recv(999) == b"<first>"


def test_a_body_past_the_limit_is_left_for_its_own_refusal(pair):
    request = post(b"x" * 1001, *USUAL)
    assert refuse(pair, request) == (0, request)


def test_what_a_full_socket_does_not_take_is_handed_back(pair):
    reply = b"<%b" % FIRST_ID + random.Random(0).randbytes(20_000_000)
    done, unwritten = refuse(pair, post(b"{}", KEY), [KEY], reply)
    pair[1].close()
    assert done and unwritten
    assert (pair[0].makefile("rb").read() + unwritten)[1 + ID_BYTES :] == reply[1 + ID_BYTES :]


@pytest.mark.parametrize(
    ("request_", "length"),
    [
        (b"POST /predict HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 5),
        (post(b"{}", "X-Note: \xe9"), 2),
        (post(b"{}") * 2, 2),
    ],
)
def test_only_one_whole_plain_request_makes_a_pattern(request_, length):
    assert pattern_of(memoryview(request_), length) is None


def test_callers_of_every_kind_get_their_own_replies_under_overload(demo_model):
    rows, chance, statuses, ids = candidates(200), random.Random(0), Counter(), []
    body, scores = json.dumps({"instances": rows}).encode(), Predictor.load(demo_model).predict(rows)
    plain = post(body, KEY)
    odd = [
        (post(body, "Authorization: Bearer sesamE"), [{401}]),
        (post(body, KEY, "X-Request-Id: mine"), [{200, 503}]),
        (plain + post(b"", length="0", path="/health/live") + plain, [{200, 503}, {405}, {200, 503}]),
        (plain * 3, [{200, 503}] * 3),
    ]
    flags = "--max-wait-ms", 0.01
    with running_server(demo_model, *flags, env={"DCN_API_KEY": "sesame"}) as server, ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(100)]
        for _ in range(15):
            sent = [chance.choice(odd) if chance.random() < 0.1 else (plain, [{200, 503}]) for _ in wires]
            cuts = [chance.randrange(len(plain)) if chance.random() < 0.1 else None for _ in wires]
            for wire, (request, _), cut in zip(wires, sent, cuts, strict=True):
                wire.send(request[:cut])
            for wire, (request, allowed), cut in zip(wires, sent, cuts, strict=True):
                wire.send(b"" if cut is None else request[cut:])
                for reply, wanted in ((wire.reply(), it) for it in allowed):
                    assert reply.status_code in wanted
                    assert (reply.headers["x-request-id"] == "mine") == (b"mine" in request[:200])
                    statuses[reply.status_code] += 1
                    ids.append(reply.headers["x-request-id"])
                    if reply.status_code == 200:
                        np.testing.assert_allclose(reply.json()["predictions"], scores, rtol=1e-6)
                    elif reply.status_code == 503:
                        assert (reply.json()["detail"][0]["type"], reply.headers["retry-after"]) == (
                            "overloaded",
                            "1",
                        )
            wires.pop(0).__exit__()  # and its socket's number goes to the next
            wires.append(stack.enter_context(Wire(server)))
        assert sum(len(it) == ID_BYTES for it in ids) > 50  # the doorman's own
        assert {it for it, count in Counter(ids).items() if count > 1} == {"mine"}

        with Wire(server) as watcher:
            watcher.send(f"GET /metrics HTTP/1.1\r\n{KEY}\r\n\r\n".encode())
            counted = f'dcn_requests_total{{route="/predict",status="503"}} {statuses[503]}.0'
            assert counted in watcher.reply().text
        server.process.terminate()
        eventually(lambda: server.process.poll() is not None)
        assert server.process.returncode == 0
        assert "Traceback" not in server.log_path.read_text()


def test_each_caller_is_held_to_its_own_deadline(demo_model):
    body, chance, ids = json.dumps({"instances": candidates(200)}).encode(), random.Random(0), []
    ample, spent_on_arrival = ["59000", "60000.25"], ["0", "0.000001", "0.00002"]
    with running_server(demo_model, "--max-wait-ms", 60_000) as server, ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(100)]

        def many_met_the_doorman():
            deadlines = chance.choices(ample + spent_on_arrival, k=len(wires))
            for wire, deadline in zip(wires, deadlines, strict=True):
                wire.send(post(body, f"X-Deadline-Ms: {deadline}"))
            for wire, deadline in zip(wires, deadlines, strict=True):
                reply = wire.reply()
                assert reply.status_code == (200 if deadline in ample else 503)
                assert deadline in ample or reply.json()["detail"][0]["type"] == "deadline_exceeded"
                ids.append(reply.headers["x-request-id"])
            return sum(len(it) == ID_BYTES for it in ids) > 200

        eventually(many_met_the_doorman)


def test_the_rest_of_a_refused_body_is_skipped_and_may_not_stall(demo_model):
    request, early = post(json.dumps({"instances": candidates(200)}).encode()), []
    flags = "--max-wait-ms", 0.01
    with running_server(demo_model, *flags, env={"DCN_UPLOAD_TIMEOUT": "3"}) as server, ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(100)]

        def two_were_refused_early():
            slow = wires[-10:]
            for wire in wires:
                wire.send(request[:-100] if wire in slow else request)
            for wire in wires[:-10]:
                wire.reply()
            for wire in slow:
                if not select.select([wire.socket], [], [], 0)[0]:
                    wire.send(request[-100:])
                    wire.reply()
                elif len(wire.reply().headers["x-request-id"]) == ID_BYTES and len(early) < 2:
                    early.append(wire)
                    wires.remove(wire)
                else:
                    wire.send(request[-100:])
            for wire in wires:  # only a whole request brings a connection to the doorman
                wire.send(request)
            for wire in wires:
                wire.reply()
            return len(early) == 2

        eventually(two_were_refused_early)
        goes_on, stalls = early
        goes_on.send(request[-100:] + request)
        assert goes_on.reply().status_code == 200
        assert stalls.is_closed()  # with no second reply
        assert "Traceback" not in server.log_path.read_text()


def test_a_caller_who_is_only_ever_refused_is_not_idle_until_it_stops(demo_model):
    request, keep_alive = post(json.dumps({"instances": candidates(200)}).encode()), 3
    flags, env = ("--max-wait-ms", 0.01), {"DCN_KEEP_ALIVE_SECONDS": str(keep_alive)}
    with running_server(demo_model, *flags, env=env) as server, ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(100)]
        end = time.monotonic() + keep_alive + 1
        while time.monotonic() < end:
            for wire in wires:
                wire.send(request)
            assert {wire.reply().status_code for wire in wires} <= {200, 503}
        assert all(wire.is_closed() for wire in wires)
        assert "Traceback" not in server.log_path.read_text()
