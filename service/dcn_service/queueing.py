"""Who is scored next, and who is turned away.

Scoring runs on the event loop, since a thread would only fight it for the interpreter. The loop gets
control back after each turn, so requests are read as they come and wait here, where the time they
wait is known, and not unseen in their sockets.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from functools import cached_property
from math import inf
from time import monotonic

from dcn_service.calls import Call, Refusal, Reply, unavailable

SMALL_BYTES = 1 << 18
TURN_SECONDS = 0.002
_TIME_SLICE = 0.004  # for which the system may run another process
HANDFUL = 8  # so few waiting requests are no overload, however long each one takes
SCORING_SHARE = 3  # under overload, scoring gets this many times as long as turning others away

OVERLOADED = unavailable("overloaded", "the service is overloaded; try again, or another replica")
TOO_LATE = unavailable("deadline_exceeded", "the request could not be scored within its X-Deadline-Ms")


def reason_for(wait: float) -> Refusal:
    return OVERLOADED if wait == inf else TOO_LATE


class _Lane(deque[Call]):
    """First come, first served, so that few calls have begun and hold memory."""

    seconds = 0.0005  # of work for a call, lately

    def note(self, seconds: float) -> None:
        """One slow call, or one stall of the process, must not look like overload. A shared core must."""
        self.seconds += (min(seconds, 3 * self.seconds + _TIME_SLICE) - self.seconds) / 32


class Queue:
    """Small and large requests take turns, so that neither kind holds up the other."""

    def __init__(
        self,
        max_wait: float,
        score: Callable[[Call], Generator[None, None, Reply | Refusal]],
        finish: Callable[[Call, Reply | Refusal], None],
    ) -> None:
        self._max_wait, self._score, self._finish = max_wait, score, finish
        self._small, self._large = _Lane(), _Lane()
        self._running = self._gave_way = False
        self.shedding = False  # some request has been turned away since the last turn
        self.others_wait = False  # such as a health check, which should not sit out a long turn
        self._paused = 0.0
        self._scoring_part = 1.0  # of the time, lately: the rest goes to turning requests away

    @cached_property
    def _soon(self) -> Callable[[Callable[[], None]], object]:
        return asyncio.get_running_loop().call_soon

    def waiting(self) -> int:
        return len(self._small) + len(self._large)

    def wait(self, size: float) -> float:
        """The seconds that a request must have to spare to join: none behind a few, endless if it is full."""
        lane = self._small if size <= SMALL_BYTES else self._large
        if len(lane) < HANDFUL:
            return 0
        wait = len(lane) * lane.seconds * (2 if self._small and self._large else 1)
        return wait / self._scoring_part if wait <= self._max_wait else inf

    def refusal(self, call: Call, size: float) -> Refusal | None:
        """Why a request should not join. It is asked before the body is read, so that a no costs little."""
        wait = self.wait(size)
        if wait < inf and call.arrived + wait <= call.deadline:
            return None
        self.shedding = True
        return reason_for(wait)

    def add(self, call: Call) -> None:
        if refusal := self.refusal(call, len(call.body)):
            return self._finish(call, refusal)
        call.queued = monotonic()
        (self._small if len(call.body) <= SMALL_BYTES else self._large).append(call)
        if not self._running:
            self._running, self._paused = True, call.queued
            self._soon(self._run)

    def _run(self) -> None:
        """As a rule half of the small requests. Replies leave together when the loop has control again.

        That is cheaper than one by one, and the other half is work for while their callers send more.
        """
        self._gave_way = self.shedding and self.others_wait and not self._gave_way
        self.others_wait = False
        if self._gave_way:
            self._soon(self._run)
            return
        now = until = monotonic()
        self._scoring_part = SCORING_SHARE / (SCORING_SHARE + 1) if self.shedding else 1.0
        if self.shedding:
            self.shedding = False
            until += min(SCORING_SHARE * (now - self._paused), self._max_wait / 2)
        try:
            if self._large:
                began, end = now, max(now + TURN_SECONDS, (now + until) / 2 if self._small else until)
                while self._large and now < end:
                    now = self._work(self._large, now, end)
                until = max(until, now + (now - began))
            left, end = len(self._small) // 2, now + TURN_SECONDS
            while self._small:
                now = self._work(self._small, now, now + TURN_SECONDS)
                if now >= until and (now >= end or len(self._small) <= left):
                    break
        finally:
            self._paused, self._running = now, bool(self._small or self._large)
            if self._running:
                self._soon(self._run)

    def _work(self, lane: _Lane, now: float, until: float) -> float:
        """Work on a lane's first call until it is answered or the time is up. Returns the time."""
        call, began = lane[0], now
        if call.reply is not None:  # its caller has gone
            lane.popleft()
            return now
        if call.steps is None:
            if len(lane) > HANDFUL and now - call.queued > 2 * self._max_wait:  # the estimate was too low
                self._finish(lane.popleft(), OVERLOADED)
                return monotonic()
            call.steps = self._score(call)
        try:
            while now < until and now <= call.deadline:
                next(call.steps)
                now = monotonic()
        except StopIteration as done:
            now = monotonic()
            lane.note(call.worked + now - began)
            self._finish(lane.popleft(), done.value)
            return now
        call.worked += now - began
        if now > call.deadline:
            self._finish(lane.popleft(), TOO_LATE)
        elif lane is self._small and len(self._large) < HANDFUL:
            # A short body can be much work: it may be compressed, or hold thousands of sparse rows.
            lane.note(call.worked)
            self._large.append(lane.popleft())
        return now
