"""Check servers' scores, then time them in interleaved rounds."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from benchmarks.serving.load import run_load
from benchmarks.serving.servers import Server
from benchmarks.serving.traffic import Layout, Traffic, scores_in

PYTORCH_TOLERANCE, PREDICTOR_TOLERANCE = 1e-4, 1e-5


@dataclass
class Entry:
    """One server, sent one kind of traffic in one layout."""

    name: str
    server: Server
    traffic: Traffic
    layout: Layout
    runs: list[dict[str, float]] = field(default_factory=list)
    gap: float | None = None

    def check(self, expected: np.ndarray, tolerance: float) -> None:
        with self.server.awake():
            scores = np.concatenate([self._scores(request) for request in self.traffic.checked_requests()])
            if scores.size != expected.size:
                raise RuntimeError(f"{self} gave {scores.size} scores, not {expected.size}")
            self.gap = float(np.abs(scores - expected.ravel()).max())
            if not self.gap <= tolerance:
                raise RuntimeError(f"{self} scores {self.gap:.2g} away from the right scores")

    def time(self, seconds: int) -> None:
        requests, first = self.traffic.file(self.layout), self.traffic.request(0)
        with self.server.awake():
            time.sleep(0.05)  # for the timers that came due while it was frozen
            self._scores(first)
            used = self.server.cpu_seconds()
            run = run_load(self.server.port, requests, seconds)
            # Well under 1 means that something else used the core, or that wrk did not keep it busy.
            run["core_share"] = round((self.server.cpu_seconds() - used) / run["seconds"], 2)
            self.runs.append(run)
            self._scores(first)  # waits behind the requests that wrk abandoned
        print(f"{self}: {self.runs[-1]}", file=sys.stderr)

    def median(self, figure: str = "rate") -> float:
        return median(run[figure] for run in self.runs)

    def result(self) -> dict:
        return {
            "server": self.name,
            "layout": self.layout.name,
            "candidates": self.traffic.candidates,
            "context": bool(self.traffic.context),
            **{
                figure: round(self.median(figure), 3) for figure in ("rate", "p50_ms", "p99_ms", "core_share")
            },
            "rates": [run["rate"] for run in self.runs],
            "score_gap": self.gap,
        }

    def _scores(self, request: dict) -> np.ndarray:
        body, headers = self.layout.write(request, self.traffic.table.schema)
        reply = self.server.client.post(self.layout.path, content=body, headers=headers)
        if reply.status_code != 200:
            raise RuntimeError(f"{self} answered {reply.status_code}: {reply.text[:500]}")
        json_length = reply.headers.get("Inference-Header-Content-Length")
        return scores_in(reply.content, int(json_length) if json_length else None)

    def __str__(self) -> str:
        return f"{self.name}, {self.traffic.name}, {self.layout.name}"


def interleave(entries: Sequence[Entry], rounds: int, seconds: int) -> None:
    """Every other round runs backwards, so that a drifting machine favours nobody."""
    for number in range(rounds):
        for entry in entries[:: -1 if number % 2 else 1]:
            entry.time(seconds)


def fastest_layouts(entries: Sequence[Entry]) -> list[Entry]:
    """Each server's fastest entry so far."""
    names = dict.fromkeys(entry.name for entry in entries)
    return [max((entry for entry in entries if entry.name == name), key=Entry.median) for name in names]
