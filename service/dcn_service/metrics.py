"""Prometheus metrics. A request adds to shared arrays, and a scrape sums them over all workers.

Labels are bounded: counts go by a version's role, since version numbers grow without end.
"""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from dcn.compiled import Doubles, Integers, compiled
from dcn.predictor import Scores
from dcn_service.board import PID, RESTARTS, VERSION, Board

if TYPE_CHECKING:
    from dcn_service.models import Loaded

logger = logging.getLogger(__name__)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
CANDIDATES = (1, 10, 30, 100, 300, 1000, 3000, 10_000)
SCORES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
STATES = ("missing", "unknown", "out_of_range")  # the columns of `Scores.counts`
RELOADS = ("loaded", "refused", "altered")
MOST_EXTRA_FEATURES = 32  # callers choose these names, so each worker keeps only the first few

# A histogram is a count for each bound, one for the rest, and the sum. A role's run holds two of them,
# and then a count for each feature and state.
_SCORES_AT = len(CANDIDATES) + 2
_FEATURES_AT = _SCORES_AT + len(SCORES) + 2


class Monitor:
    """Call it from the event loop only. With `enabled` false, requests are not counted."""

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._board = Board.current or Board()
        self._seat = self._board.own
        self._replies: dict[tuple[str, int], memoryview] = {}
        self._roles: Mapping[str, Loaded] = {}
        self._runs: dict[int, Doubles] = {}
        self._faults: Mapping[str, int] = {}
        self._extras = {key[1]: run for key, run in self._seat.runs().items() if key[0] == "extra"}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        for result in RELOADS:  # `increase` misses a counter's first step unless it has seen the zero
            self.counter("reloads", result)

    def start(self) -> None:
        """Compile now what the first request would otherwise wait for."""
        _tally(np.zeros(_FEATURES_AT + 3), np.zeros(1), np.zeros((1, 3), np.int64))

    def stop(self) -> None:
        self._seat.status[VERSION] = 0

    def replied(self, route: str, status: int, seconds: float, count: int = 1) -> None:
        """`route` is a route's pattern, never a path that a caller made up."""
        if self._enabled:
            run = self._replies.get((route, status))
            if run is None:
                cells = self._seat.counters(("replies", route, str(status)), len(SECONDS) + 2)
                run = self._replies[route, status] = cells.data  # quicker than NumPy for single cells
            run[bisect_left(SECONDS, seconds)] += count
            run[-1] += seconds  # type: ignore[call-overload]

    def scored(self, loaded: "Loaded", scores: Scores) -> None:
        if self._enabled:
            run, probabilities = self._runs.get(id(loaded)), scores.probabilities
            if run is None:  # it was swapped out while this request was under way
                run = self._run_of("other", loaded)
            if probabilities.ndim == 2:
                probabilities = probabilities.max(axis=1)
            _tally(run, probabilities, scores.counts)

    def extra_feature(self, name: str) -> None:
        name = ascii(name[:64])[1:-1]
        if name not in self._extras:
            name = name if len(self._extras) < MOST_EXTRA_FEATURES else "(others)"
            if name not in self._extras:
                self._extras[name] = self._seat.counters(("extra", name))
                logger.warning("Ignoring a feature that no version knows", extra={"feature": name})
        self._extras[name][0] += 1

    def counter(self, kind: str, result: str) -> Doubles:
        """One cell, which a single thread may add to."""
        return self._seat.counters((kind, result))

    def serving(self, roles: Mapping[str, "Loaded"], faults: Mapping[str, int]) -> None:
        """Note which versions are loaded, and what is wrong with the model's folder."""
        self._roles, self._faults = roles, faults
        self._runs = {
            id(loaded): self._run_of(role if role in ("active", "canary") else "other", loaded)
            for role, loaded in roles.items()
        }
        self._seat.status[VERSION] = roles["active"].version if "active" in roles else 0

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._traffic()
        yield from self._scores()
        yield from self._models()
        yield from self._workers()

    def _run_of(self, role: str, loaded: "Loaded") -> Doubles:
        names = loaded.predictor.names
        return self._seat.counters(("scored", role, *names), _FEATURES_AT + len(STATES) * len(names))

    def _traffic(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("dcn_requests", "Replies sent.", labels=["route", "status"])
        latency = HistogramMetricFamily(
            "dcn_request_seconds", "Time to a successful reply.", labels=["route"]
        )
        for (route, status), cells in self._board.totals("replies"):
            requests.add_metric([route, status], cells[:-1].sum())
            if status == "200":  # quick refusals would make an overloaded service look fast
                _add_histogram(latency, route, SECONDS, cells)
        yield from (requests, latency)
        for name, kind, label, meaning in (
            ("dcn_extra_features", "extra", "feature", "Times that a name no version knows was ignored."),
            (
                "dcn_reloads",
                "reloads",
                "result",
                "Versions loaded, refused or found altered, by each worker.",
            ),
            ("dcn_request_log", "request_log", "result", "Sampled requests, written, dropped or failed."),
        ):
            family = CounterMetricFamily(name, meaning, labels=[label])
            for key, cells in self._board.totals(kind):
                family.add_metric(key, cells[0])
            yield family

    def _scores(self) -> Iterator[Metric]:
        histograms: dict[str, Doubles] = {}
        features: dict[tuple[str, str], Doubles] = {}
        for (role, *names), cells in self._board.totals("scored"):
            histograms[role] = histograms.get(role, 0.0) + cells[:_FEATURES_AT]
            for name, counts in zip(names, cells[_FEATURES_AT:].reshape(-1, len(STATES)), strict=True):
                features[role, name] = features.get((role, name), 0.0) + counts
        candidates = HistogramMetricFamily("dcn_candidates", "Candidates in a request.", labels=["role"])
        scores = HistogramMetricFamily(
            "dcn_score", "Click probabilities, or those of the likeliest class.", labels=["role"]
        )
        for role, cells in histograms.items():
            _add_histogram(candidates, role, CANDIDATES, cells[:_SCORES_AT])
            _add_histogram(scores, role, SCORES, cells[_SCORES_AT:])
        labels = ["role", "feature", "state"]
        live = CounterMetricFamily("dcn_feature_values", "Candidates in that state.", labels=labels)
        trained = GaugeMetricFamily("dcn_feature_training_rate", "Their share in training.", labels=labels)
        for role in ("active", "canary"):
            for feature in self._roles[role].predictor.manifest.features if role in self._roles else ():
                for state, count in zip(STATES, features.get((role, feature.name), ()), strict=False):
                    if state != ("unknown" if feature.kind in ("numeric", "timestamp") else "out_of_range"):
                        live.add_metric([role, feature.name, state], count)
                        trained.add_metric([role, feature.name, state], getattr(feature.rates, state))
        yield from (candidates, scores, live, trained)

    def _models(self) -> Iterator[Metric]:
        version = GaugeMetricFamily("dcn_model_version", "The version in each role.", labels=["role"])
        created = GaugeMetricFamily(
            "dcn_model_created_timestamp_seconds", "When that version was trained.", labels=["role"]
        )
        mean = GaugeMetricFamily(
            "dcn_training_mean_score", "Its mean click probability on validation rows.", labels=["role"]
        )
        for role, loaded in self._roles.items():
            manifest = loaded.predictor.manifest
            version.add_metric([role], loaded.version)
            created.add_metric([role], manifest.created.timestamp())
            if manifest.label.task == "binary" and manifest.history.mean_scores:
                mean.add_metric([role], manifest.history.mean_scores[-1])
        faults = GaugeMetricFamily(
            "dcn_model_faults",
            "Versions now refused, and whether the rollout is unreadable.",
            labels=["kind"],
        )
        for kind, count in self._faults.items():
            faults.add_metric([kind], count)
        yield from (version, created, mean, faults)
        yield GaugeMetricFamily("dcn_ready", "Whether a version is serving.", "active" in self._roles)

    def _workers(self) -> Iterator[Metric]:
        version = GaugeMetricFamily("dcn_worker_version", "Its active version, or 0.", labels=["worker"])
        connections = GaugeMetricFamily("dcn_worker_connections", "Open connections.", labels=["worker"])
        for worker, seat in enumerate(self._board.seats):
            version.add_metric([str(worker)], seat.status[VERSION])
            connections.add_metric([str(worker)], seat.connections if seat.status[PID] else 0)
        restarts = sum(seat.status[RESTARTS] for seat in self._board.seats)
        yield from (version, connections)
        yield CounterMetricFamily("dcn_worker_restarts", "Workers that died and were replaced.", restarts)


def _add_histogram(family: HistogramMetricFamily, label: str, bounds: Sequence[float], run: Doubles) -> None:
    edges = [*map(floatToGoString, bounds), "+Inf"]
    family.add_metric([label], list(zip(edges, run[:-1].cumsum().tolist(), strict=True)), run[-1])


@compiled
def _tally(run: Doubles, probabilities: Doubles, counts: Integers) -> None:
    rows, bucket = len(probabilities), 0
    for most in CANDIDATES:
        bucket += rows > most
    run[bucket] += 1
    run[_SCORES_AT - 1] += rows
    counted = 0
    for bucket in range(len(SCORES)):  # a pass for each bound has no branch, and so is vectorised
        bound, within = SCORES[bucket], 0
        for row in range(rows):
            within += probabilities[row] <= bound
        run[_SCORES_AT + bucket] += within - counted
        counted = within
    run[_FEATURES_AT - 2] += rows - counted
    total = 0.0
    for row in range(rows):
        total += probabilities[row]
    run[_FEATURES_AT - 1] += total
    for feature in range(len(counts)):
        for state in range(3):
            run[_FEATURES_AT + 3 * feature + state] += counts[feature, state]
