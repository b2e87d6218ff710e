"""HTTP/1.1 for uvicorn, parsed by httptools, in place of uvicorn's own protocol class.

That one costs a task, an event, a timer and two writes for each request. It also drops the body of a
request that offers to upgrade, as Java's client does, and waits forever for a stalled upload.
"""

import asyncio
import math
from collections import deque
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn import Config
from uvicorn.server import ServerState

from dcn_service.calls import Call, Refusal, Reply
from dcn_service.doorman import Doorman
from dcn_service.gateway import Gateway
from dcn_service.wire import BUFFER, bytes_of

MOST_HEAD_BYTES = 1 << 16
MOST_PIPELINED = 1024

_MALFORMED = Refusal(400, "bad_request", "the request is not valid HTTP/1.1")
_STALLED = Refusal(408, "timeout", "the request did not arrive in time")
_LONG_HEAD = Refusal(431, "too_long", f"a request's headers may take at most {MOST_HEAD_BYTES:,} bytes")


class Protocol(asyncio.BufferedProtocol):
    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self._gateway: Gateway = app_state["gateway"]
        self._doorman: Doorman | None = app_state.get("doorman")
        self._connections: set[Any] = server_state.connections
        self._loop = _loop or asyncio.get_running_loop()
        self._idle_seconds: float = config.timeout_keep_alive
        self._upload_seconds: float = self._gateway.settings.upload_timeout
        self._parser: httptools.HttpRequestParser | None = self._new_parser()
        self._calls: deque[Call] = deque()  # whose replies have not been written
        self._arriving: Call | None = None  # whose body is being read
        self._refused: Call | None = None  # from its head alone, in the latest read
        self._began = math.inf  # when the request that is being read began
        self._written = monotonic()
        self._head_bytes = 0
        self._retiring = self._finished = self._blocked = False

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket: int = transport.get_extra_info("socket").fileno()
        self._connections.add(self)
        self._timer = self._loop.call_later(min(self._upload_seconds, self._idle_seconds), self._check_time)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._timer.cancel()
        self._leave_doorman()
        self._doorman = None  # the socket's number will be another connection's
        calls, self._calls, self._parser, self._arriving = self._calls, deque(), None, None
        for call in calls:
            self._gateway.abandon(call)

    def get_buffer(self, sizehint: int) -> memoryview:
        return BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._head_bytes += nbytes  # until a body or a request's end shows that they were something else
        from_the_start = self._began == math.inf
        self._feed(BUFFER[:nbytes])
        if self._head_bytes > MOST_HEAD_BYTES:
            self._give_up(_LONG_HEAD)
        if self._refused:
            call, self._refused = self._refused, None
            doorman = self._doorman if from_the_start and self._is_between_requests() else None
            if doorman and doorman.takes(self._socket, self, call, BUFFER[:nbytes]):
                self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._blocked = True
        self._leave_doorman()
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._blocked = False
        if not self._transport.is_closing():
            self._transport.resume_reading()

    # What the doorman calls.

    def is_idle(self) -> bool:
        return self._is_between_requests() and not self._transport.get_write_buffer_size()

    def skip_body(self, size: int, reply: Reply) -> None:
        """So much is still to come of a request that has had its `reply`. The parser can count it off."""
        finished, self._finished = self._finished, True  # so that this head makes no call
        self._feed(b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % size)
        self._finished = finished
        self._arriving = Call(b"POST", b"/", {}, self._began, self._write_replies)
        self._arriving.reply = reply

    def read_again(self, unwritten: bytes) -> None:
        self._written = monotonic()
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._transport.write(unwritten)

    # What the server calls.

    def retire(self, within: float = 0) -> None:
        """The next reply is the last."""
        self._retiring = True
        self._leave_doorman()

    def shutdown(self) -> None:
        self.retire()
        if not self._calls and self._began == math.inf:
            self._transport.close()

    # What the parser calls.

    def on_message_begin(self) -> None:
        self._began, self._target = monotonic(), b""
        self._headers: dict[bytes, bytes] = {}

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser is None or self._finished or parser.should_upgrade():
            return
        call = Call(parser.get_method(), self._target, self._headers, self._began, self._write_replies)
        self._headers = {}  # trailers must not pass for headers
        self._arriving = call
        self._calls.append(call)
        call.is_last = (
            not parser.should_keep_alive()
            or parser.get_http_version() != "1.1"
            or len(self._calls) >= MOST_PIPELINED
        )
        waits = b"expect" in call.headers  # for leave to send its body, which it then may or may not send
        self._retiring, retiring = self._retiring or waits, self._retiring
        self._gateway.admit(call)
        if call.reply is None:
            self._retiring = retiring
            if waits and len(self._calls) == 1:
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        else:
            self._refused = call

    def on_body(self, part: bytes) -> None:
        self._head_bytes = 0
        if self._arriving and self._arriving.reply is None:
            self._gateway.receive(self._arriving, part)

    def on_message_complete(self) -> None:
        call, self._arriving, self._began, self._head_bytes = self._arriving, None, math.inf, 0
        if call is None:
            return
        self._finished = self._finished or call.is_last
        if call.reply is None:
            self._gateway.dispatch(call)
        elif self._finished and not self._calls:
            self._transport.close()

    def _is_between_requests(self) -> bool:
        ending = self._retiring or self._finished or self._blocked or self._transport.is_closing()
        return self._began == math.inf and not self._calls and not ending

    def _leave_doorman(self) -> None:
        if self._doorman:
            self._doorman.release(self._socket)

    def _new_parser(self) -> httptools.HttpRequestParser:
        return httptools.HttpRequestParser(self)

    def _feed(self, data: bytes | memoryview) -> None:
        while self._parser:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                # The parser stopped after the head. Decline the offer by reading the head again without it.
                if self._headers.pop(b"upgrade", None) is None:
                    return self._give_up(_MALFORMED)
                start = b"%b %b HTTP/1.1\r\n" % (self._parser.get_method(), self._target)
                lines = [b"%b: %b\r\n" % header for header in self._headers.items()]
                data, self._parser = (
                    b"".join([start, *lines, b"\r\n", data[upgrade.args[0] :]]),
                    self._new_parser(),
                )
            except httptools.HttpParserCallbackError:
                raise
            except httptools.HttpParserError:
                return self._give_up(_MALFORMED)

    def _write_replies(self) -> None:
        """Replies leave in the order of their requests, each in one write."""
        calls = self._calls
        while calls and (reply := calls[0].reply) is not None:
            call = calls.popleft()
            if not calls and (self._retiring or reply.status == 413):
                call.is_last = self._finished = True
            self._write(reply, call.request_id, call.is_last, call.method != b"HEAD")
        # Closing while a refused body is still arriving would reset the connection, and lose the reply.
        if self._finished and not calls and not self._arriving:
            self._transport.close()

    def _write(self, reply: Reply, request_id: bytes, is_last: bool, with_body: bool = True) -> None:
        if self._transport.is_closing():
            return
        self._written = monotonic()
        self._transport.write(bytes_of(reply, request_id, is_last, with_body))

    def _give_up(self, refusal: Refusal) -> None:
        """Read no more. Requests that had arrived whole still get their replies."""
        call, was_finished = self._arriving, self._finished
        self._parser, self._arriving, self._began, self._finished = None, None, math.inf, True
        self._head_bytes = 0
        if call:
            call.is_last = True
            self._gateway.finish(call, refusal)
        elif not self._calls and not was_finished:
            self._write(refusal.as_detail(), b"-", is_last=True)
        self._write_replies()

    def _due(self, stuck: bool) -> float:
        """When the caller has taken too long to read its replies, to finish a request or to start one."""
        if stuck:
            return self._written + self._upload_seconds
        if self._began < math.inf:
            return self._began + self._upload_seconds
        return math.inf if self._calls else self._written + self._idle_seconds

    def _check_time(self) -> None:
        """One timer for the connection's life, since setting one for each request takes too long."""
        now, stuck = monotonic(), self._blocked or self._transport.is_closing()
        if self._due(stuck) <= now:
            self._leave_doorman()  # who does not note when it writes
        due = self._due(stuck)
        wait = due - now if due > now else math.inf
        self._timer = self._loop.call_later(
            min(wait, self._upload_seconds, self._idle_seconds), self._check_time
        )
        if due > now:
            return
        if stuck:
            self._transport.abort()
        elif self._began < math.inf:
            self._give_up(_STALLED)
        else:
            self._transport.close()
