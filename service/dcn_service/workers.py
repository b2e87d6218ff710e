"""The supervisor: it owns the port, deals connections out evenly, and replaces workers that die.

Left to the kernel, the few long connections of a ranking server often land on one worker. So the supervisor
accepts each and passes it to the worker that has the fewest. After that it has no part in any request.
"""

import gc
import logging
import os
import resource
import selectors
import signal
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from dcn.errors import DcnError, ModelError
from dcn_service import logs
from dcn_service.board import CLOSED, GIVEN, PID, RESTARTS, VERSION, Board, Seat
from dcn_service.ports import listen
from dcn_service.request_log import make_folder
from dcn_service.settings import ServiceSettings
from dcn_service.worker import Worker, accept_waiting

logger = logging.getLogger(__name__)

RESTART_SECONDS = 1.0  # at least, between two starts in one seat
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(settings: ServiceSettings) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests under way. A second signal cuts that short."""
    if not os.path.isdir(settings.model):  # noqa: PTH112 (Path.is_dir raises if it may not look)
        raise ModelError(f"{settings.model} is not a model's folder. `dcn train --out` makes one.")
    if settings.request_log:
        make_folder(settings.request_log)
    with suppress(ValueError, OSError):  # a shell's usual 1,024 descriptors are few for a server
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with listen(settings.host, settings.port) as listener:
        logs.configure(settings.log_level)
        Supervisor(settings, listener).run()


@dataclass
class _Child:
    seat: Seat
    channel: socket.socket | None = None  # its end of file tells either side that the other is done
    far_end: socket.socket | None = None  # kept, to take back what a dead worker had not yet received
    accepting: bool = False
    started: float = -RESTART_SECONDS


class Supervisor:
    def __init__(self, settings: ServiceSettings, listener: socket.socket) -> None:
        self._settings, self._listener = settings, listener
        self._board = Board(settings.workers)
        self._children = [_Child(seat) for seat in self._board.seats]
        self._selector = selectors.PollSelector()  # unlike epoll, it shares nothing with a forked child
        self._bell, self._ringer = socket.socketpair()
        self._stops = 0
        self._announced = False
        self._unplaced: deque[socket.socket] = deque()
        self._turn = 0

    def run(self) -> None:
        self._ringer.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._ringer.fileno(), warn_on_full_buffer=False)
        handlers = {each: signal.signal(each, self._on_signal) for each in (*_STOP_SIGNALS, signal.SIGCHLD)}
        gc.freeze()  # the imported modules stay shared with the workers, since no collection writes to them
        try:
            while not self._stops:
                self._replace_dead()
                self._wait()
            self._drain()
        finally:
            for child in self._living():
                os.kill(child.seat.status[PID], signal.SIGKILL)
                os.waitpid(child.seat.status[PID], 0)
            signal.set_wakeup_fd(-1)
            for each, handler in handlers.items():
                signal.signal(each, handler)

    def _on_signal(self, number: int, _: object) -> None:
        self._stops += number in _STOP_SIGNALS

    def _living(self) -> list[_Child]:
        return [child for child in self._children if child.seat.status[PID]]

    def _wait(self) -> None:
        stops = self._stops
        dealing = self._announced and len(self._children) > 1 and not stops
        listening = dealing and not self._unplaced
        if listening:
            self._selector.register(self._listener, selectors.EVENT_READ)
        events = self._selector.select(0.002 if self._unplaced else RESTART_SECONDS / 4)
        if listening:
            self._selector.unregister(self._listener)
        if self._stops != stops:
            return  # if the whole group was signalled, its workers must first take the backlog
        for key, _ in events:
            if key.fileobj is self._bell:
                self._bell.recv(4096)
                self._reap()
            elif key.data:
                self._hear(key.data)
        if dealing:
            self._deal()

    def _hear(self, child: _Child) -> None:
        with suppress(ConnectionError):
            if child.channel and child.channel.recv(1):
                child.accepting = True
                return self._announce()
        self._dismiss(child)

    def _announce(self) -> None:
        """Callers wait in the backlog until every worker is up, or the first would get them all."""
        if not self._announced and all(child.accepting for child in self._children):
            self._announced = True
            host, port = self._listener.getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            facts = {"port": port, "workers": len(self._children), "api_key": bool(self._settings.api_key)}
            logger.info("Listening on %s", url, extra=facts)

    def _dismiss(self, child: _Child) -> None:
        """The worker still gets whatever was sent before, and then drains."""
        if child.channel:
            self._selector.unregister(child.channel)
            child.channel.close()
        child.channel, child.accepting = None, False

    def _deal(self) -> None:
        while self._unplaced:
            if not self._place(self._unplaced[0]):
                return
            self._unplaced.popleft()
        try:
            for connection in accept_waiting(self._listener):
                if not self._place(connection):
                    return self._unplaced.append(connection)
        except OSError as error:
            logger.error("A connection could not be accepted: %s", error)
            time.sleep(0.1)

    def _place(self, connection: socket.socket) -> bool:
        """Ties go round in turn. A worker with no version is the last resort."""
        self._turn = (self._turn + 1) % len(self._children)
        children = self._children[self._turn :] + self._children[: self._turn]
        for child in sorted(
            children, key=lambda each: (not each.seat.status[VERSION], each.seat.connections)
        ):
            if child.accepting and child.channel:
                with suppress(OSError):  # its queue is full
                    socket.send_fds(child.channel, [b"c"], [connection.fileno()])
                    child.seat.status[GIVEN] += 1
                    connection.close()
                    return True
        return False

    def _reap(self) -> None:
        for child in self._living():
            status = child.seat.status
            pid, ending = os.waitpid(status[PID], os.WNOHANG)
            if not pid:
                continue
            self._dismiss(child)
            self._take_back(child)
            status[PID] = status[VERSION] = status[GIVEN] = status[CLOSED] = 0
            code = os.waitstatus_to_exitcode(ending)
            if code > 0 and not self._announced and not self._stops:
                raise DcnError("A worker could not start. The log above says why.")
            if not self._stops:
                status[RESTARTS] += 1
                cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                logger.error("A worker ended, and is being replaced", extra={"worker": pid, "cause": cause})

    def _take_back(self, child: _Child) -> None:
        if child.far_end:
            with child.far_end, suppress(OSError):
                while descriptors := socket.recv_fds(child.far_end, 1, 1)[1]:
                    self._unplaced.append(socket.socket(fileno=descriptors[0]))
        child.far_end = None

    def _replace_dead(self) -> None:
        for child in self._children:
            if not child.seat.status[PID] and time.monotonic() >= child.started + RESTART_SECONDS:
                child.channel, theirs = socket.socketpair()
                child.started = time.monotonic()
                pid = os.fork()
                if not pid:
                    self._become_worker(child, theirs)
                child.far_end = theirs
                child.seat.status[PID] = pid
                child.channel.setblocking(False)
                self._selector.register(child.channel, selectors.EVENT_READ, child)

    def _become_worker(self, child: _Child, channel: socket.socket) -> None:
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor too
            alone = len(self._children) == 1
            others = [self._bell, self._ringer, *self._unplaced, None if alone else self._listener]
            ends = [end for each in self._children for end in (each.channel, each.far_end)]
            for inherited in filter(None, others + ends):
                inherited.close()
            self._board.sit(child.seat)
            Worker(self._settings, self._board, channel, self._listener if alone else None).run()
            code = 0
        except Exception:
            logger.exception("A worker failed")
        finally:
            os._exit(code)  # never return into the supervisor's code

    def _drain(self) -> None:
        logger.info("Stopping, once the requests under way are answered")
        give_up = time.monotonic() + self._settings.drain_seconds + 3
        while len(self._children) > 1 and any(child.accepting for child in self._children):
            self._deal()  # these callers have connected, and may have sent their requests
            if not self._unplaced or time.monotonic() > give_up:
                break
            self._wait()
        self._listener.close()
        for child in self._living():
            if not child.accepting and child.channel:  # still loading, with nothing to finish
                os.kill(child.seat.status[PID], signal.SIGKILL)
            self._dismiss(child)
        while self._living() and self._stops < 2 and time.monotonic() < give_up:
            self._wait()
