"""A request's candidates and context, as Python objects, to batches. `json_requests` builds on it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from dcn import packing
from dcn.batch import LIST_LIMIT, Batch
from dcn.errors import BadValue, DcnError
from dcn.names import shortened, unknown_name
from dcn.packing import ABSENT

MAX_CANDIDATES = 10_000
PIECE_VALUES = 1 << 16  # in one batch: enough to hide its fixed cost, and few enough to stay in the cache
_NO_WORDS, _NO_BYTES = np.zeros(0, np.int64), np.frombuffer(b"", np.uint8)
# Among batches: a point at which a server may turn to other requests.
PAUSE = Batch([], 0, _NO_WORDS.reshape(0, 3), _NO_WORDS, _NO_BYTES, _NO_WORDS, _NO_BYTES)

Place = tuple[str | int, ...]
Values = Sequence[Any]  # one value, or ABSENT, for each feature


class BadRequest(DcnError):
    """`place` is the path to the fault within the request, and `kind` names it for programs."""

    def __init__(self, reason: str, place: Place = (), kind: str = "value_error") -> None:
        super().__init__(f"{'.'.join(map(str, place))}: {reason}" if place else reason)
        self.reason, self.place, self.kind = reason, place, kind


class TooLarge(BadRequest):
    def __init__(self, reason: str, place: Place = ()) -> None:
        super().__init__(reason, place, "too_long")


class UnknownFeature(BadRequest):
    def __init__(self, name: object, known: Iterable[str], place: Place) -> None:
        super().__init__(unknown_name(name, known), (*place, shortened(name)), "extra_forbidden")


class RequestReader:
    """`accepted` names are allowed and unused. With `on_extra`, so is any other, which it is told of."""

    def __init__(
        self,
        names: Sequence[str],
        accepted: Iterable[str] = (),
        *,
        max_candidates: int = MAX_CANDIDATES,
        max_list: int = LIST_LIMIT,
        on_extra: Callable[[str], None] | None = None,
    ) -> None:
        self.names, self.accepted = list(names), frozenset(accepted)
        self.max_candidates, self.max_list, self.on_extra = max_candidates, max_list, on_extra
        self.piece_rows = max(PIECE_VALUES // max(len(names), 1) // 256 * 256, 64)
        self._blank = dict.fromkeys(names, ABSENT)

    def read_objects(
        self, *, instances: Any = None, columns: Any = None, context: Any = None
    ) -> Iterator[Batch]:
        """Batches from a list of dicts or a dict of lists. Being in memory already, they have no limit."""
        if (instances is None) == (columns is None):
            raise BadRequest("give the candidates as either instances or columns", (), "missing")
        unused: set[str] = set()
        shared = self.context_of(context, unused)
        if columns is None:
            yield from self.row_batches(instances, shared, unused)
        else:
            yield from self.column_batches(columns, shared, unused)
        self.report(unused)

    def context_of(self, context: Any, unused: set[str]) -> Values | None:
        return None if context is None else self.values_of(context, ("context",), unused)

    def row_batches(
        self, instances: Any, context: Values | None, unused: set[str], first_row: int = 0
    ) -> Iterator[Batch]:
        if not _is_list(instances):
            raise BadRequest("must be a list with one object for each candidate", ("instances",), "list_type")
        for start in range(0, len(instances), self.piece_rows):
            piece, first = instances[start : start + self.piece_rows], first_row + start
            rows = self._complete_rows(piece) or [
                self.values_of(row, ("instances", at), unused) for at, row in enumerate(piece, first)
            ]
            yield self.pack(rows, context, first)

    def column_batches(
        self, columns: Any, context: Values | None, unused: set[str], key: str = "columns"
    ) -> Iterator[Batch]:
        lists = self.values_of(columns, (key,), unused)
        given = {name: columns[name] for name in self.names if name in columns} or columns
        rows = common_length({name: len(it) if _is_list(it) else None for name, it in given.items()}, key)
        for start in range(0, rows, self.piece_rows):
            stop = min(start + self.piece_rows, rows)
            is_whole = stop - start == rows  # and so needs no copy
            piece = [it if it is ABSENT else _plain(it if is_whole else it[start:stop]) for it in lists]
            yield self.pack(piece, context, start, stop - start)

    def values_of(self, named: Any, place: Place, unused: set[str]) -> Values:
        """An object's values in the order of the features. Its other names are added to `unused`."""
        if type(named) is not dict and not isinstance(named, Mapping):
            raise BadRequest("must be an object of features by name", place, "dict_type")
        merged = {**self._blank, **named}
        if len(merged) == len(self.names):
            return list(merged.values())
        for name in list(merged)[len(self.names) :]:
            self.check_unused(name, place)
            unused.add(name)
        return list(merged.values())[: len(self.names)]

    def check_unused(self, name: str, place: Place) -> None:
        """Raise unless a name that is no feature may be passed over: a typo must not score as missing."""
        if self.on_extra is None and name not in self.accepted:
            raise UnknownFeature(name, self.names, place)

    def check_count(self, rows: int | None, place: Place) -> None:
        """None is a count that was given up on."""
        if rows is None or rows > self.max_candidates:
            raise TooLarge(f"a request may hold at most {self.max_candidates:,} candidates", place)

    def report(self, unused: Iterable[str]) -> None:
        """Call this once for a request, with the names that it gave and that were passed over."""
        if self.on_extra:
            for name in unused:
                if name not in self.accepted:
                    self.on_extra(shortened(name))

    def pack(
        self, lines: Sequence[Any], context: Values | None, first_row: int, rows: int | None = None
    ) -> Batch:
        """One batch from rows of values or, given the number of `rows`, from columns."""
        try:
            if rows is None:
                batch = packing.from_rows(self.names, lines, context)
            else:
                batch = packing.from_columns(self.names, lines, rows, context)
        except BadValue as error:
            row = None if error.row is None else first_row + error.row
            raise type(error)(error.reason, error.feature, row) from None
        batch.first_row, batch.list_limit = first_row, self.max_list
        return batch

    def _complete_rows(self, rows: Sequence[Any]) -> list[Values] | None:
        """The quick way, for plain dicts that name every feature and nothing else."""
        width = len(self.names)
        if width < 2 or set(map(type, rows)) != {dict} or sum(map(len, rows)) != width * len(rows):
            return None
        try:
            # Rows mostly share their keys' objects, and a dict finds those without comparing text.
            keys = itemgetter(*self.names)(dict(zip(rows[0], rows[0], strict=True)))
            return list(map(itemgetter(*keys), rows))
        except KeyError:
            return None


def common_length(lengths: Mapping[str, int | None], key: str) -> int:
    """The number of candidates that all columns agree on. None stands for a column that is no list."""
    first, rows = next(iter(lengths.items()), ("", 0))
    for name, length in lengths.items():
        if length is None:
            reason = "must be a list with one value for each candidate; a shared value goes in the context"
            raise BadRequest(reason, (key, shortened(name)), "list_type")
        if length != rows:
            raise BadRequest(
                f"has {length} values, but {shortened(first)!r} has {rows}", (key, shortened(name))
            )
    return rows or 0


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (hasattr(value, "__array__") and np.ndim(value) > 0)


def _plain(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return values
    array = np.asarray(values)  # tolist would turn times into counts of nanoseconds
    return list(array) if array.dtype.kind == "M" else array.tolist()
