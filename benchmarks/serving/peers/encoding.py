"""Raw values to tensors with dicts and NumPy: what every peer runs. It shares no code with dcn."""

import json
from itertools import chain, repeat
from pathlib import Path

import numpy as np

MISSING, UNKNOWN, FIRST_VALUE = range(3)
LARGEST_SCALED = 10.0


class Encoding:
    """Checks nothing and counts nothing, unlike dcn's encoder. No Python bytecode runs per value."""

    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / "features.json").read_text())
        self.steps = stored["steps"]
        self.field_count, self.numeric_count = len(stored["fields"]), len(stored["scalings"])
        self.field_of = {name: at for at, name in enumerate(stored["fields"])}
        self.lookups = {
            name: (
                {value: row for row, value in enumerate(values, FIRST_VALUE)} | {None: MISSING, "": MISSING}
            ).get
            for name, values in stored["vocabularies"].items()
        }
        self.scalings = stored["scalings"]
        self.plans: dict[tuple[str, ...], Plan] = {}

    def tensors(self, request: dict) -> dict[str, np.ndarray]:
        """`ids` has a row for each field, so that each embedding's input lies together in memory."""
        columns, context = request.get("columns"), request.get("context")
        if columns is None:
            instances = request["instances"]
            names = tuple(
                name for name in (*self.scalings, *self.lookups) if not context or name not in context
            )
            columns = dict(zip(names, zip(*[map(row.get, names) for row in instances])))  # noqa: B905
        rows = len(next(iter(columns.values())))
        ids = np.zeros((self.field_count, rows), np.int64)
        numbers = np.full((rows, self.numeric_count), np.nan, np.float32)
        self._plan(columns).fill(columns, rows, ids, numbers)
        if context:  # encoded once, then broadcast
            self._plan(context).fill({name: (value,) for name, value in context.items()}, 1, ids, numbers)
        return {"ids": ids, "numbers": numbers}

    def _plan(self, columns: dict) -> "Plan":
        names = tuple(columns)
        if names not in self.plans:
            self.plans[names] = Plan(self, names)
        return self.plans[names]


class Plan:
    """Everything that depends only on which features were sent."""

    def __init__(self, encoding: Encoding, names: tuple[str, ...]) -> None:
        self.lookups = [(name, encoding.lookups[name]) for name in names if name in encoding.lookups]
        self.id_places = np.array([encoding.field_of[name] for name, _ in self.lookups])
        self.numeric = [name for name in names if name in encoding.scalings]
        self.number_places = np.array([list(encoding.scalings).index(name) for name in self.numeric])
        scalings = [encoding.scalings[name] for name in self.numeric]
        self.low, self.high, self.centre, self.spread = (
            np.array([[scaling[key]] for scaling in scalings]) for key in ("low", "high", "centre", "spread")
        )
        self.binned = [at for at, scaling in enumerate(scalings) if scaling["knots"]]
        self.bin_places = np.array([encoding.field_of[self.numeric[at]] for at in self.binned])
        self.curves = []
        for at in self.binned:
            knots = squash(np.array(scalings[at]["knots"]), self.centre[at], self.spread[at])
            self.curves.append((at, knots, 1.5 + encoding.steps * np.arange(len(knots))))

    def fill(self, columns: dict, rows: int, ids: np.ndarray, numbers: np.ndarray) -> None:
        unknown = repeat(UNKNOWN)
        found = chain.from_iterable([map(lookup, columns[name], unknown) for name, lookup in self.lookups])
        ids[self.id_places] = np.fromiter(found, np.int64, len(self.lookups) * rows).reshape(-1, rows)
        given = chain.from_iterable([columns[name] for name in self.numeric])
        raw = np.fromiter(given, np.float64, len(self.numeric) * rows).reshape(-1, rows)  # None becomes NaN
        scaled = squash(np.minimum(np.maximum(raw, self.low), self.high), self.centre, self.spread)
        numbers[:, self.number_places] = np.minimum(np.maximum(scaled, -LARGEST_SCALED), LARGEST_SCALED).T
        if self.curves:
            steps = [np.interp(scaled[at], knots, places) for at, knots, places in self.curves]
            ids[self.bin_places] = np.fmax(steps, MISSING)


def squash(values: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    distance = values - centre
    return np.copysign(np.log1p(np.abs(distance) / spread), distance)
