"""Swaps and damaged folders, under load."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import httpx

from benchmarks.command import private_bytes
from benchmarks.soak.load import Load, percentile_ms
from benchmarks.soak.outcome import Outcome
from benchmarks.soak.shelf import Shelf, versions_in
from dcn.manifest import GRAPH_FILE, MANIFEST_FILE, TABLES_FILE
from dcn.rollout import ROLLOUT_FILE
from dcn.vocabulary import INDEX_FILE
from tests.servers import Server, eventually

FLAT_BYTES = 16 * 2**20  # for each worker, which is what the allocator may keep back


def await_version(server: Server, number: int) -> None:
    def everywhere() -> bool:
        return set(server.samples("dcn_worker_version")) == {number}

    eventually(everywhere, what=f"version {number} on every worker")


def await_replies(load: Load, count: int = 20) -> None:
    wanted = len(load.replies) + count
    eventually(lambda: len(load.replies) >= wanted, what="replies")


def mapped_files(server: Server, folder: Path) -> int:
    return max(Path(f"/proc/{pid}/maps").read_text().count(f"{folder}/") for pid in server.workers())


def swaps(server: Server, shelf: Shelf, count: int, rate: float, quiet_seconds: float) -> Outcome:
    """Version 1 is serving. Each new one arrives as soon as every worker has answered from the last."""
    numbers = range(2, 2 + count)
    for number in numbers:
        shelf.prepare(number, linked=True)
    workers, memory, maps = server.workers(), [], []
    with Load(server.port, shelf.posts, rate=rate, connections=8) as load:
        await_replies(load, 200)
        began = time.monotonic()
        time.sleep(quiet_seconds / 2)
        swapping = time.monotonic()
        for number in numbers:
            shelf.add(number)
            eventually(lambda n=number: _all_serve(server, workers, n), what=f"version {number}", pause=0.05)
            await_replies(load)
            memory.append(max(map(private_bytes, workers)))
            maps.append(mapped_files(server, shelf.model))
        swapped = time.monotonic()
        time.sleep(quiet_seconds / 2)
    during = load.between(swapping, swapped)
    quiet = load.between(began, swapping) + load.between(swapped, time.monotonic())
    fifth = max(count // 5, 1)
    early, late = median(memory[fifth : 2 * fifth]), median(memory[-fifth:])
    figures = {
        "swaps": count,
        "seconds": round(swapped - swapping, 1),
        "requests a second": round(len(during) / (swapped - swapping)),
        "requests": len(load.replies),
        "failed": load.failures or 0,
        "wrong scores": len(shelf.wrong(load.replies)),
        "p99 while swapping, ms": percentile_ms(during, 99),
        "p99 when quiet, ms": percentile_ms(quiet, 99),
        "longest while swapping, ms": percentile_ms(during, 100),
        "a worker's private memory early on, MiB": round(early / 2**20, 1),
        "and at the end, MiB": round(late / 2**20, 1),
    }
    checks = {
        "no request fails": not load.failures,
        "every version answers": versions_in(load.replies) == {1, *numbers},
        "scores belong to the version named": not figures["wrong scores"],
        "memory is flat": late - early < FLAT_BYTES,
        "old versions are unmapped": min(maps[-fifth:]) <= max(maps[: fifth + 2]),
    }
    steady = percentile_ms(during, 99) <= 2 * percentile_ms(quiet, 99)
    return Outcome(figures, checks, {"p99 is within twice the quiet p99": steady})


def _all_serve(server: Server, workers: list[int], number: int) -> bool:
    """From the log, since scraping this often would itself delay requests."""
    return server.log_path.read_text().count(f'"Serving version {number}"') >= len(workers)


def overwrite(path: Path) -> None:
    """Zeros over the second half, in place."""
    with path.open("r+b") as file:
        size = path.stat().st_size
        file.seek(size // 2)
        file.write(bytes(size - size // 2))


def cut_short(path: Path) -> None:
    os.truncate(path, path.stat().st_size // 2)


def from_the_future(path: Path) -> None:
    path.write_text(path.read_text().replace('"format": ', '"format": 9', 1))


DAMAGES = [
    (cut_short, TABLES_FILE),
    (Path.unlink, INDEX_FILE),
    (overwrite, TABLES_FILE),
    (overwrite, GRAPH_FILE),
    (cut_short, MANIFEST_FILE),
    (Path.unlink, MANIFEST_FILE),
    (from_the_future, MANIFEST_FILE),
]


def faults(server: Server, shelf: Shelf, rate: float) -> Outcome:
    """Version 1 is serving. Damaged ones arrive and are mended, and then the folder itself is harmed."""
    workers, held_back = len(server.workers()), True
    # Beforehand, since working out a version's right scores takes a whole core from the workers.
    waiting = {number: shelf.prepare(number) for number, _ in enumerate(DAMAGES, 2)}
    with Load(server.port, shelf.posts, rate=rate) as load:
        for number, (damage, name) in enumerate(DAMAGES, 2):
            path = waiting[number] / name
            whole = path.read_bytes()
            damage(path)
            shelf.add(number)
            refusal = f"Refused version {number}:"
            eventually(lambda text=refusal: server.log_path.read_text().count(text) >= workers, what=refusal)
            await_replies(load)
            held_back &= number not in versions_in(list(load.replies))
            (shelf.model / str(number) / name).write_bytes(whole)
            await_version(server, number)
        (shelf.model / ROLLOUT_FILE).write_text("pinned = [")
        eventually(lambda: server.metric("dcn_model_faults", kind="rollout"), what="the broken rollout")
        await_replies(load)
        (shelf.model / ROLLOUT_FILE).unlink()
        shutil.rmtree(shelf.model / str(number))
        await_version(server, number - 1)
        await_replies(load)
    refusals = server.metric("dcn_reloads_total", result="refused")
    figures = {"requests": len(load.replies), "failed": load.failures or 0, "refusals counted": int(refusals)}
    checks = {
        "no request fails": not load.failures,
        "a damaged version takes no traffic until it is whole": held_back,
        "each refusal is counted": refusals >= workers * len(DAMAGES),
        "scores belong to the version named": not shelf.wrong(load.replies),
    }
    return Outcome(figures, checks)


def tampering(server: Server, shelf: Shelf, rate: float, first: int) -> Outcome:
    """A version from `first` on goes live, and one of its mapped files is changed in place."""
    harms = [(overwrite, TABLES_FILE), (overwrite, INDEX_FILE), (cut_short, TABLES_FILE)]
    good, recoveries, late, clean = int(server.metric("dcn_model_version", role="active")), [], 0, True
    with Load(server.port, shelf.posts, rate=rate) as load:
        for number, (harm, name) in enumerate(harms, first):
            shelf.add(number)
            await_version(server, number)
            await_replies(load)
            harm(shelf.model / str(number) / name)
            harmed = time.monotonic()
            eventually(lambda: _settled(server, good), what=f"version {good} again")
            settled = time.monotonic()
            # If workers died, the requests that piled up meanwhile overload their successors for a moment.
            eventually(lambda: all(reply.status == 200 for reply in load.replies[-round(rate) :]))
            failed = [reply.sent + reply.seconds for reply in load.replies[:] if reply.status != 200]
            recovered = max([settled, *failed])
            await_replies(load, 50)
            recoveries.append(recovered - harmed)
            late += len(shelf.wrong(load.between(harmed + 0.002, time.monotonic())))
            after = load.between(recovered, time.monotonic())
            clean &= versions_in(after) == {good} and all(reply.status == 200 for reply in after)
    figures = {
        "requests": len(load.replies),
        "failed": load.failures or 0,
        "altered scores, from requests under way": len(shelf.wrong(load.replies)),
        "altered scores, from requests sent 2 ms later or more": late,
        "workers replaced": int(server.metric("dcn_worker_restarts_total")),
        "longest until every worker serves a good version, s": round(max(recoveries), 2),
    }
    checks = {"no later request gets altered scores": not late, "it recovers on a good version": clean}
    return Outcome(figures, checks, {"it recovers within 5 s": max(recoveries) < 5})


def _settled(server: Server, number: int) -> bool:
    with suppress(
        httpx.TransportError
    ):  # a worker that was reading the lost part of a file dies with the scrape
        return set(server.samples("dcn_worker_version")) == {number}
    return False
