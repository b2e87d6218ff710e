"""The queue on a clock of its own, where a step of work takes exactly as long as it is told to."""

import asyncio
import math
from collections import Counter

import pytest

from dcn_service import queueing
from dcn_service.calls import Call, Reply
from dcn_service.queueing import HANDFUL, SMALL_BYTES, Queue

MAX_WAIT = 0.1


class Bench:
    def __init__(self):
        self.now, self.answered, self.steps = 0.0, [], Counter()
        self.queue = Queue(MAX_WAIT, self.score, self.finish)

    def send(self, name, milliseconds, *, large=False, deadline=math.inf, then=lambda: None):
        call = Call(b"POST", name.encode(), {}, self.now, then)
        call.body, call.deadline, call.notes = bytes(SMALL_BYTES + 1 if large else 1), deadline, milliseconds
        self.queue.add(call)
        return call

    def score(self, call):
        for step in range(call.notes):
            if step:
                yield
            self.now += 0.001
            self.steps[call.target.decode()] += 1
        return Reply(200, b"")

    def finish(self, call, reply):
        call.reply = reply
        self.answered.append((call.target.decode(), getattr(reply, "kind", "ok"), self.now - call.arrived))
        call.on_reply()

    async def until(self, count):
        for _ in range(100_000):
            if len(self.answered) >= count:
                return
            await asyncio.sleep(0)
        raise AssertionError("the queue is stuck")


@pytest.fixture
def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(queueing, "monotonic", lambda: bench.now)
    return bench


@pytest.mark.parametrize("large", [True, False], ids=["a long body", "a short body that is much work"])
def test_a_long_request_does_not_hold_up_small_ones(bench, large):
    async def run():
        bench.send("long", 500, large=large)
        for count in range(1, 11):
            bench.send("small", 1)
            await bench.until(count)
        await bench.until(11)

    asyncio.run(run())
    assert [name for name, _, _ in bench.answered] == ["small"] * 10 + ["long"]
    assert max(seconds for _, _, seconds in bench.answered[:10]) < 0.007


@pytest.mark.parametrize("large", [True, False])
def test_a_handful_of_callers_is_never_turned_away(bench, large):
    def send():
        if len(bench.answered) < 50:
            bench.send("slow", 300, large=large, then=lambda: asyncio.get_running_loop().call_soon(send))

    async def run():
        for _ in range(HANDFUL):
            send()
        await bench.until(50 + HANDFUL - 1)

    asyncio.run(run())
    assert {outcome for _, outcome, _ in bench.answered} == {"ok"}


@pytest.mark.parametrize(("milliseconds", "large"), [(1, False), (5, False), (5, True)])
def test_at_five_times_capacity_waiting_is_bounded_and_no_work_is_wasted(bench, milliseconds, large):
    async def run():
        sent = 0
        while bench.now < 2:
            while sent <= bench.now * 5000 / milliseconds:
                bench.send("load", milliseconds, large=large)
                sent += 1
            await asyncio.sleep(0)
        await bench.until(sent)
        bench.send("after", milliseconds, large=large)
        await bench.until(sent + 1)

    asyncio.run(run())
    served = [seconds for _, outcome, seconds in bench.answered if outcome == "ok"]
    shed = [seconds for _, outcome, seconds in bench.answered if outcome == "overloaded"]
    assert len(served) * milliseconds == bench.steps.total() > 2000
    assert max(served) < 3 * MAX_WAIT
    assert shed.count(0) > 0.8 * len(shed)
    assert bench.answered[-1][:2] == ("after", "ok")


def test_under_overload_a_deadline_is_refused_at_once_and_not_after_waiting(bench):
    async def run():
        sent = 0
        while bench.now < 2:
            for _ in range(int(bench.now * 5000) + 1 - sent):
                sent += 1
                if bench.send("load", 1, deadline=bench.now + 0.05).reply:
                    bench.now += 0.00004  # a refusal takes time too
            await asyncio.sleep(0)
        await bench.until(sent)

    asyncio.run(run())
    outcomes = Counter((outcome, seconds > 0) for _, outcome, seconds in bench.answered)
    assert outcomes["ok", True] > 1600
    assert outcomes["deadline_exceeded", True] < 0.05 * outcomes["ok", True]


def test_a_burst_that_fits_its_deadline_is_served(bench):
    async def run():
        for count in range(1, 201):  # so that the queue knows how long one takes
            bench.send("usual", 1)
            await bench.until(count)
        for _ in range(48):
            bench.send("burst", 1, deadline=bench.now + 0.05)
        await bench.until(248)

    asyncio.run(run())
    assert {outcome for _, outcome, _ in bench.answered} == {"ok"}


def test_one_slow_request_is_no_overload(bench):
    async def run():
        bench.send("slow", 40, large=True)
        await bench.until(1)
        for _ in range(64):
            bench.send("usual", 1, large=True)
        await bench.until(65)

    asyncio.run(run())
    assert {outcome for _, outcome, _ in bench.answered} == {"ok"}


def test_work_stops_at_the_deadline_and_for_callers_who_left(bench):
    async def run():
        bench.send("begun", 100, large=True, deadline=0.0105)
        bench.send("waiting", 100, large=True, deadline=0.005)
        bench.send("gone", 100, large=True).reply = Reply(499, b"")
        bench.send("patient", 100, large=True)
        await bench.until(3)

    asyncio.run(run())
    assert [outcome for _, outcome, _ in bench.answered] == ["deadline_exceeded", "deadline_exceeded", "ok"]
    assert bench.steps == {"begun": 11, "patient": 100}
