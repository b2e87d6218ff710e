"""One worker process: uvicorn, fed with connections, until its supervisor says to stop or dies."""

import asyncio
import gc
import logging
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn

from dcn_service.app import create_app
from dcn_service.board import CLOSED, GIVEN, VERSION, Board, Seat
from dcn_service.connection import Protocol
from dcn_service.doorman import Doorman
from dcn_service.settings import ServiceSettings

logger = logging.getLogger(__name__)

IDLE_GRACE_SECONDS = 1.0  # when stopping, for a request that is already on its way
SWITCH_SECONDS = 0.0001  # the longest that a loading or logging thread keeps the interpreter from the loop


def accept_waiting(listener: socket.socket) -> Iterator[socket.socket]:
    while True:
        try:
            yield listener.accept()[0]
        except BlockingIOError:
            return
        except ConnectionError:  # the caller gave up first
            continue


class _Connections(set[Any]):
    """uvicorn's open connections. Counting each as it closes lets the supervisor place the next."""

    seat: Seat

    def discard(self, connection: Any) -> None:
        self.seat.status[CLOSED] += connection in self
        super().discard(connection)


class Worker(uvicorn.Server):
    """A lone worker accepts from `listener` itself. One of several is sent its connections on `channel`."""

    def __init__(
        self, settings: ServiceSettings, board: Board, channel: socket.socket, listener: socket.socket | None
    ) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(settings),
                loop="uvloop",
                http=Protocol,  # type: ignore[arg-type]  # a buffered protocol serves as well
                ws="none",
                lifespan="on",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=settings.keep_alive_seconds,
                timeout_graceful_shutdown=settings.drain_seconds,
            )
        )
        self._board, self._channel, self._listener = board, channel, listener
        self._arriving: set[asyncio.Task[None]] = set()
        self._leaving: set[Any] = set()
        connections = self.server_state.connections = _Connections()
        connections.seat = board.own

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """A worker that is told to stop asks the supervisor to send no more, and waits for the answer."""

        def hang_up() -> None:
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_WR)

        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, hang_up)
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        if hasattr(select, "epoll"):
            self.lifespan.state["doorman"] = Doorman(self.lifespan.state["gateway"])
        gc.collect()
        gc.freeze()  # or each full collection would walk every imported module, in the middle of a request
        sys.setswitchinterval(SWITCH_SECONDS)
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel, self._receive)
        self._listen()
        with suppress(OSError):
            self._channel.send(b"+")

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 9:
            self._rebalance()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Each connection's next reply is its last. Closing one unasked could lose a request in transit."""
        await asyncio.gather(*self._arriving)
        for connection in self.server_state.connections:
            connection.retire(within=0)
        give_up = time.monotonic() + IDLE_GRACE_SECONDS
        while self.server_state.connections and time.monotonic() < give_up:
            await asyncio.sleep(0.02)
        await super().shutdown()

    def _rebalance(self) -> None:
        """Let one caller go if another worker has two fewer, as one that has just been replaced does."""
        fewest = min((seat.connections for seat in self._board.seats if seat.status[VERSION]), default=None)
        excess = 0 if fewest is None else (self._board.own.connections - fewest) // 2
        self._leaving &= self.server_state.connections
        for connection in list(self.server_state.connections - self._leaving)[
            : max(excess - len(self._leaving), 0)
        ]:
            self._leaving.add(connection)
            connection.retire(within=0)

    def _listen(self) -> None:
        if self._listener:
            asyncio.get_running_loop().add_reader(self._listener, self._accept, self._listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            for connection in accept_waiting(listener):
                self._board.own.status[GIVEN] += 1
                self._adopt(connection)
        except OSError as error:  # out of descriptors: callers wait in the backlog until some are freed
            logger.error("A connection could not be accepted: %s", error)
            asyncio.get_running_loop().remove_reader(listener)
            asyncio.get_running_loop().call_later(1, self._listen)

    def _receive(self) -> None:
        while True:
            try:
                message, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
            except BlockingIOError:
                return
            except ConnectionError:
                message, descriptors = b"", []
            if descriptors:
                self._adopt(socket.socket(fileno=descriptors[0]))
            elif message:  # out of descriptors, so the kernel has closed it
                self._board.own.status[CLOSED] += 1
            else:
                return self._stop_accepting()

    def _stop_accepting(self) -> None:
        asyncio.get_running_loop().remove_reader(self._channel)
        listener, self._listener = self._listener, None
        if listener:
            self._accept(listener)
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
        self.should_exit = True

    def _adopt(self, connection: socket.socket) -> None:
        task = asyncio.create_task(self._serve_on(connection))
        self._arriving.add(task)
        task.add_done_callback(self._arriving.discard)

    async def _serve_on(self, connection: socket.socket) -> None:
        def protocol() -> Protocol:
            return Protocol(config=self.config, server_state=self.server_state, app_state=self.lifespan.state)

        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)
        except OSError:  # the caller has already gone
            self._board.own.status[CLOSED] += 1
            connection.close()
