"""A load generator that keeps every reply, so that each can be checked against the version it names."""

import asyncio
import socket
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import httptools
import msgspec
import numpy as np
import uvloop

LOST = 0  # the status of a request that was sent and never answered
MOST_CONNECTIONS = 8000


class Reply(NamedTuple):
    sent: float
    seconds: float
    status: int
    request: int
    body: bytes


def post(request: dict) -> bytes:
    body = msgspec.json.encode(request)
    head = "POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def percentile_ms(replies: Sequence[Reply], percent: float) -> float:
    return round(float(np.percentile([reply.seconds for reply in replies], percent)) * 1000, 2)


class Load:
    """Runs in a thread, for as long as its `with` block.

    With a `rate`, requests go out on a schedule whatever the replies do, on a new connection if all are
    busy (an open loop). Without one, each of the `connections` sends again as soon as it is answered.
    An `awake` generator never sleeps. Over loopback, waking it is paid for by the server's core, with every
    reply, which a caller on another machine would not cost.
    """

    def __init__(
        self,
        port: int,
        requests: Sequence[bytes],
        *,
        rate: float = 0,
        connections: int = 4,
        awake: bool = False,
    ) -> None:
        self.port, self.requests, self.rate, self._awake = port, requests, rate, awake
        self.replies: list[Reply] = []
        self.refused = 0  # connections
        self.unsent = 0  # requests whose time came when no more connections could be opened
        self.sent = 0
        self.stopping = False
        self.open: set[_Caller] = set()
        self.idle: dict[_Caller, None] = {}  # in the order in which they became so
        self.bodies: dict[bytes, bytes] = {}  # equal replies are kept once
        self._connections = connections
        self._connecting: set[asyncio.Task] = set()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._run()))

    def __enter__(self) -> "Load":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping = True
        self._thread.join()

    def between(self, start: float, stop: float) -> list[Reply]:
        return [reply for reply in self.replies if start <= reply.sent < stop]

    @property
    def failures(self) -> dict[str, int]:
        """By kind. Empty if every request got a 200."""
        failed = (reply.status for reply in self.replies if reply.status != 200)
        kinds = Counter("lost" if status == LOST else f"status {status}" for status in failed)
        return dict(kinds + Counter(refused=self.refused, unsent=self.unsent))

    def connect(self, *, send: bool) -> None:
        task = asyncio.create_task(self._connect(send))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    async def _connect(self, send: bool) -> None:
        loop, connection = asyncio.get_running_loop(), socket.socket()
        connection.setblocking(False)
        try:
            await loop.sock_connect(connection, ("127.0.0.1", self.port))
            _, caller = await loop.create_connection(lambda: _Caller(self), sock=connection)
        except OSError:
            connection.close()
            self.refused += 1
            return
        if send:
            caller.send()
        else:
            self.idle[caller] = None

    async def _run(self) -> None:
        await asyncio.gather(*(self._connect(not self.rate) for _ in range(self._connections)))
        due, last = 0.0, time.monotonic()
        while not self.stopping:
            await asyncio.sleep(0 if self._awake else 0.001 if self.rate else 0.02)
            now = time.monotonic()
            due, last = due + min(now - last, 0.05) * self.rate, now
            for _ in range(int(due)):
                due -= 1
                if self.idle:
                    next(reversed(self.idle)).send()  # the latest, as most pools do
                elif len(self.open) + len(self._connecting) < MOST_CONNECTIONS:
                    self.connect(send=True)
                else:
                    self.unsent += 1
        await asyncio.gather(*self._connecting)
        give_up = time.monotonic() + 10
        while len(self.idle) < len(self.open) and time.monotonic() < give_up:
            await asyncio.sleep(0.005)
        for caller in list(self.open):
            caller.transport.abort()
        await asyncio.sleep(0.005)


class _Caller(asyncio.Protocol):
    def __init__(self, load: Load) -> None:
        self._load, self._parser = load, httptools.HttpResponseParser(self)
        self._request: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._load.open.add(self)

    def send(self) -> None:
        load = self._load
        load.idle.pop(self, None)
        load.sent += 1
        self._request, self._body, self._sent = load.sent % len(load.requests), b"", time.monotonic()
        self.transport.write(load.requests[self._request])

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._finish(self._parser.get_status_code())
        if not self._parser.should_keep_alive():
            self.transport.close()
        elif self._load.rate or self._load.stopping:
            self._load.idle[self] = None
        else:
            self.send()

    def connection_lost(self, error: Exception | None) -> None:
        if self._request is not None:
            self._finish(LOST)
        self._load.open.discard(self)
        self._load.idle.pop(self, None)
        if not self._load.rate and not self._load.stopping:
            self._load.connect(send=True)

    def _finish(self, status: int) -> None:
        body = self._load.bodies.setdefault(self._body, self._body)
        self._load.replies.append(
            Reply(self._sent, time.monotonic() - self._sent, status, self._request, body)
        )
        self._request = None
