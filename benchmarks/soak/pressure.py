"""Too many requests, and SIGTERM in the midst of them."""

import os
import time

from benchmarks.soak.load import LOST, Load, percentile_ms
from benchmarks.soak.outcome import Outcome
from benchmarks.soak.reloading import await_replies
from benchmarks.soak.shelf import Shelf
from tests.servers import Server

HEALTH = b"GET /health/ready HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
# Connections that are open before the storm, as a caller's pool would be. The generator opens one more slowly
# than requests fall due, so from a few it would run away to thousands that the load does not need.
POOL = 2000

_SERVED, _ENOUGH = "served, share of capacity", "successful replies stay above 80% of capacity"


def capacity(server: Server, shelf: Shelf, seconds: float, awake: bool = False) -> float:
    """Successful replies a second to 8 connections that never pause."""
    with Load(server.port, shelf.posts, connections=8, awake=awake) as load:
        await_replies(load, 200)
        began = time.monotonic()
        time.sleep(seconds)
    return sum(reply.status == 200 for reply in load.between(began, began + seconds)) / seconds


def overload(server: Server, shelf: Shelf, seconds: float) -> Outcome:
    """An open loop at five times capacity. The generator gets a core to itself, as it would get a machine."""
    cores = sorted(os.sched_getaffinity(0))
    for worker in server.workers():
        os.sched_setaffinity(worker, cores[1:] or cores)
    os.sched_setaffinity(0, cores[:1])
    try:
        before = capacity(server, shelf, seconds / 3, awake=True)
        with (
            Load(server.port, shelf.posts, rate=before / 2, connections=POOL, awake=True) as load,
            Load(server.port, [HEALTH], rate=20, connections=2) as health,
        ):
            await_replies(load, before // 4)
            load.rate, began = 5 * before, time.monotonic()
            time.sleep(seconds)
            load.rate, eased = before / 2, time.monotonic()
            time.sleep(1.5)
        full = (before + capacity(server, shelf, seconds / 3, awake=True)) / 2
    finally:
        os.sched_setaffinity(0, cores)
    storm, calm = load.between(began, eased), load.between(eased + 0.5, time.monotonic())
    served = [reply for reply in storm if reply.status == 200]
    offered, kept = len(storm) / (eased - began) / full, len(served) / (eased - began) / full
    figures = {
        "cores for the two workers": len(cores[1:] or cores),
        "capacity, requests a second": round(full),
        "offered, times capacity": round(offered, 2),
        _SERVED: round(kept, 2),
        "p99 of those served, ms": percentile_ms(served, 99),
        "longest of those served, ms": percentile_ms(served, 100),
        "p99 of all replies, ms": percentile_ms(storm, 99),
        "longest health check, ms": percentile_ms(health.replies, 100),
        "p99 from 0.5 s after the storm, ms": percentile_ms(calm, 99),
    }
    checks = {
        "every request gets a 200 or a 503": {reply.status for reply in load.replies} <= {200, 503},
        "health answers": bool(health.replies) and not health.failures,
        "scores are right": not shelf.wrong(load.replies),
    }
    timed = {
        "the generator reached 4.5 times capacity or more": offered >= 4.5,
        _ENOUGH: kept > 0.8,
        "none of them takes over 0.5 s": percentile_ms(served, 100) < 500,
        "no health check takes over 0.5 s": percentile_ms(health.replies, 100) < 500,
        "nothing is refused from 0.5 s after the storm": all(reply.status == 200 for reply in calm),
    }
    return Outcome(figures, checks, timed)


def middle_of(storms: list[Outcome]) -> Outcome:
    """The storm with the median share served, which alone decides that check. The others must hold in all."""
    middle = sorted(storms, key=lambda storm: storm.figures[_SERVED])[len(storms) // 2]
    shares = ", ".join(str(storm.figures[_SERVED]) for storm in storms)
    return Outcome(
        middle.figures | {"served in each storm": shares},
        {claim: all(storm.checks[claim] for storm in storms) for claim in middle.checks},
        {claim: all(storm.timed[claim] for storm in storms) for claim in middle.timed}
        | {_ENOUGH: middle.timed[_ENOUGH]},
    )


def termination(server: Server, shelf: Shelf, replies: int) -> Outcome:
    """32 connections send without a pause, and go on until the port is closed."""
    with Load(server.port, shelf.posts, connections=32) as load:
        await_replies(load, replies)
        server.process.terminate()
        signalled = time.monotonic()
        status = server.process.wait(60)
        seconds = time.monotonic() - signalled
    lost = sum(reply.status == LOST for reply in load.replies)
    drained = sum(reply.sent + reply.seconds > signalled for reply in load.replies)
    figures = {
        "requests": load.sent,
        "answered after the signal": drained,
        "lost": lost,
        "seconds to exit": round(seconds, 2),
    }
    checks = {
        "no accepted request is lost": not lost and len(load.replies) == load.sent and drained > 0,
        "scores are right": not shelf.wrong(load.replies),
        "it exits with status 0": status == 0,
    }
    return Outcome(figures, checks)
