"""Under overload, connections that were turned away are read here, and not by the event loop.

At five times capacity there are four refusals for each score. The usual way, they would take a third of
the core. Here they cost little more than the kernel's reading and writing.
"""

import asyncio
import secrets
import select
from os import readv
from time import monotonic
from typing import Protocol

import numpy as np

from dcn.compiled import Bytes, Integers
from dcn_service.calls import Call, Reply
from dcn_service.gateway import SHED, Gateway
from dcn_service.queueing import reason_for
from dcn_service.repeats import ID_BYTES, pattern_of, refuse_repeats
from dcn_service.wire import BUFFER, bytes_of

_MOST_AT_ONCE = 4096
_CALM_SECONDS = 1.0  # with no refusal, after which all go back to the event loop
_BUFFER = np.frombuffer(BUFFER, np.uint8)


class Guest(Protocol):
    def is_idle(self) -> bool:
        """Whether it is between two requests, with every reply written."""

    def buffer_updated(self, nbytes: int) -> None: ...

    def skip_body(self, size: int, reply: Reply) -> None: ...

    def read_again(self, unwritten: bytes) -> None: ...


class Doorman:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._guests: dict[int, Guest] = {}  # by socket
        self._unsettled: set[int] = set()  # guests that have been handed something since they were last idle
        self._refused: Call | None = None  # whose head is the pattern
        self._may_learn = True  # once for each round, since making a pattern takes longer than a refusal
        self._latest = 0.0  # when a request was last turned away
        self._replies: dict[int, tuple[Bytes, int]] = {}
        self._poller = select.epoll()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._loop.add_reader(self._poller, self._attend)
        self._pattern = np.zeros(0, np.uint8)
        # Now, since there will be no time to compile it when it is needed.
        refuse_repeats(np.zeros(0, np.int64), self._pattern, 0, 0.0, _BUFFER, 0, _BUFFER)

    def takes(self, socket: int, guest: Guest, call: Call, request: memoryview) -> bool:
        """Whether the guest is to leave its reading to the doorman, after `call` has been refused."""
        if call.reply not in SHED.values():
            return False
        self._latest = monotonic()
        if self._may_learn:
            pattern = pattern_of(request, int(float(call.headers.get(b"content-length", -1))))
            if pattern is None:
                return False
            self._refused, self._may_learn = call, False
            self._pattern = np.frombuffer(bytearray(pattern), np.uint8)
        if socket in self._guests:
            return False
        self._poller.register(socket, select.EPOLLIN)
        self._timer = self._timer or self._loop.call_later(_CALM_SECONDS, self._check_calm)
        self._guests[socket] = guest
        self._unsettled.add(socket)
        return True

    def release(self, socket: int, unwritten: bytes = b"") -> None:
        if guest := self._guests.pop(socket, None):
            self._poller.unregister(socket)
            self._unsettled.discard(socket)
            guest.read_again(unwritten)

    def _check_calm(self) -> None:
        left = self._latest + _CALM_SECONDS - monotonic()
        self._timer = self._loop.call_later(left, self._check_calm) if left > 0 else None
        if not self._timer:
            for socket in list(self._guests):
                self.release(socket)

    def _attend(self) -> None:
        ready, self._may_learn = [socket for socket, _ in self._poller.poll(0, _MOST_AT_ONCE)], True
        self._unsettled -= {it for it in self._unsettled.intersection(ready) if self._guests[it].is_idle()}
        if busy := self._unsettled.intersection(ready):
            ready = [socket for socket in ready if socket not in busy]
            for socket in busy:
                self._hand_over(socket)
        sockets, at = np.array(ready, np.int64), 0
        while at < len(ready):
            done = self._refuse(sockets, at)
            if not done:
                self._hand_over(ready[at])
            at += done or 1

    def _refuse(self, sockets: Integers, at: int) -> int:
        """How many in a row were turned away."""
        queue, call = self._gateway.queue, self._refused
        wait = queue.wait(0)
        if not call or not wait or wait < call.deadline - call.arrived:  # one like it would now get in
            return 0
        reply = SHED[reason_for(wait), call.route.form]
        if id(reply) not in self._replies:  # there are a few, and `SHED` keeps them for good
            first_id = f"{secrets.token_hex(6)}-".encode().ljust(ID_BYTES, b"0")
            text = bytes_of(reply, first_id, is_last=False)
            self._replies[id(reply)] = np.frombuffer(bytearray(text), np.uint8), text.index(first_id)
        (answer, id_at), longest = self._replies[id(reply)], self._gateway.settings.max_body_bytes
        done, unwritten, unread = refuse_repeats(
            sockets[at:], self._pattern, longest, 1000 * wait, answer, id_at, _BUFFER
        )
        if not done:
            return 0
        queue.shedding, self._latest = True, monotonic()
        self._gateway.monitor.replied(call.route.label, reply.status, 0.0, done)
        last = int(sockets[at + done - 1])
        if unread:
            self._unsettled.add(last)
            self._guests[last].skip_body(unread, reply)
        if unwritten:
            self.release(last, bytes(BUFFER[:unwritten]))
        return done

    def _hand_over(self, socket: int) -> None:
        try:
            size = readv(socket, [BUFFER])
        except OSError:
            size = 0
        if not size:  # the event loop will see for itself what has become of the connection
            return self.release(socket)
        self._unsettled.add(socket)
        self._guests[socket].buffer_updated(size)
