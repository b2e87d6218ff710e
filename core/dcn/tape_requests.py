"""The usual JSON request as one batch, in one compiled call. Anything unusual or wrong is left to others."""

from collections.abc import Iterable

import numpy as np

from dcn import tape
from dcn.batch import FIRST, LENGTH_MASK, PRESENT, STRIDE, TEXT, Batch, read_only
from dcn.compiled import Bytes, Integers, address_of, compiled
from dcn.json_text import WHOLE_BYTES, Text, bytes_of
from dcn.requests import RequestReader
from dcn.tape import (
    ARRAY,
    NULL,
    OBJECT,
    VALUE_BYTES,
    after,
    is_flat,
    keep,
    kind_of,
    length_of,
    members,
    parse,
    put,
    space_for,
    text_cell,
)

_MOST_BYTES = 4 << 20
_MOST_SLOTS = 1 << 19  # rows times features
_MOST_EXTRA = 256  # different names that no version knows
_INSTANCES, _COLUMNS, _CONTEXT, _IGNORED = range(4)
_NUMBER_BYTES = 24

Cells = tuple[Integers, Integers, Bytes, Integers]  # a batch's layout, offsets, tags and values


def _names_index(reader: RequestReader) -> Integers:
    """Each feature's column. Names that are accepted and unused all have the one past the last."""
    places = {name: at for at, name in enumerate(reader.names)}
    return tape.index_of(dict.fromkeys(reader.accepted, len(places)) | places)


def most_rows(reader: RequestReader) -> int:
    return min(reader.max_candidates, _MOST_SLOTS // max(len(reader.names), 1))


class TapeReader:
    """`key` holds the columns. If it `broadcasts`, a bare value or a column of one stands for all rows."""

    def __init__(self, reader: RequestReader, key: str, broadcasts: bool, ignored: Iterable[str]) -> None:
        self._reader, self._keys = reader, ("instances", key)
        parts = {"instances": _INSTANCES, key: _COLUMNS, "context": _CONTEXT}
        self._parts = tape.index_of(parts | dict.fromkeys(ignored, _IGNORED))
        self._names = _names_index(reader)
        self._rules = len(reader.names), most_rows(reader), _MOST_EXTRA if reader.on_extra else 0, broadcasts

    def read(self, body: Text, layout: list[str], unused: set[str]) -> Batch | None:
        """`layout` gets the key that held the candidates, and `unused` the names that no version knows."""
        if not tape.AVAILABLE or len(body) > _MOST_BYTES:
            return None
        found = _read(bytes_of(body), self._parts, self._names, *self._rules)
        if found is None:
            return None
        part, rows, cells, text, extra = found
        batch = Batch(self._reader.names, rows, *cells, read_only(text), 0, None, self._reader.max_list)
        if len(body) > WHOLE_BYTES and _may_be_heavy(batch):
            return None
        for cell in extra.tolist():
            unused.add(tape.string_in(text, cell))
        layout.append(self._keys[part])
        return batch


def _may_be_heavy(batch: Batch) -> bool:
    """Whether one candidate, or the context, could be past its limit."""
    longest = np.max(batch.values & LENGTH_MASK, initial=_NUMBER_BYTES, where=batch.tags == TEXT)
    return bool(len(batch.names) * np.diff(batch.offsets).max() * (longest + 3) > WHOLE_BYTES)


@compiled
def _read(
    body: Bytes,
    parts: Integers,
    names: Integers,
    width: int,
    most_rows: int,
    most_extra: int,
    broadcasts: bool,
) -> tuple[int, int, Cells, Bytes, Integers] | None:
    text, room = space_for(body)
    root, values = parse(text, room)
    top, extra = np.empty(_IGNORED + 1, np.int64), np.zeros(most_extra + 1, np.int64)
    shared, columns = np.empty(width + 1, np.int64), np.empty(width + 1, np.int64)
    if not (
        members(root, parts, top, extra[:0])
        and members(top[_CONTEXT], names, shared, extra)
        and members(top[_COLUMNS], names, columns, extra)
    ):
        return None
    instances, rows = top[_INSTANCES], 0
    if kind_of(instances) == NULL:
        instances, rows = 0, _rows_of(columns[:width], shared[:width], broadcasts)
        if broadcasts and rows == 1 and (columns[width] or extra[0]):
            return None  # an unused column may be longer
    elif kind_of(instances) == ARRAY and kind_of(top[_COLUMNS]) == NULL:
        rows = length_of(instances)
    if not 0 < rows <= most_rows:
        return None
    layout, offsets = np.zeros((width, 3), np.int64), np.empty((rows + 1) * width + 1, np.int64)
    tags, cells = np.empty(values, np.uint8), np.empty(values, np.int64)
    space = address_of(text), address_of(tags), address_of(cells)
    offsets[0] = 0
    slots = _put_row(shared[:width], space, offsets, 0)
    for column in range(width):
        layout[column, FIRST], layout[column, PRESENT] = column, shared[column] != 0
    if slots >= 0 and instances:
        slots = _put_instances(instances, names, extra, space, layout, offsets)
    elif slots >= 0:
        slots = _put_columns(columns[:width], space, layout, offsets)
    if slots < 0:
        return None
    count, others = offsets[slots], extra[1 : 1 + extra[0]]
    for at in range(len(others)):
        others[at] = text_cell(others[at], address_of(text))
    keep(room)
    made = layout, offsets[: slots + 1], tags[:count], cells[:count]
    return _INSTANCES if instances else _COLUMNS, rows, made, text, others


@compiled
def _rows_of(columns: Integers, shared: Integers, broadcasts: bool) -> int:
    """The length that the columns agree on, or 0. Those that stand for all rows move to `shared`."""
    rows = 0
    for value in columns:
        if kind_of(value) == ARRAY:
            rows = max(rows, length_of(value))
    for at, value in enumerate(columns):
        length = length_of(value) if kind_of(value) == ARRAY else -1
        if value and shared[at]:
            return 0
        if value and length != rows:
            if not broadcasts or abs(length) != 1:
                return 0
            shared[at], columns[at] = value + VALUE_BYTES if length == 1 else value, 0
    return rows


@compiled
def _put_row(values: Integers, space: tuple[int, int, int], offsets: Integers, slot: int) -> int:
    """Fill a slot for each value, and return the next slot or -1."""
    cell = offsets[slot]
    for at in range(len(values)):
        if values[at]:
            cell = put(values[at], space, cell)
        if cell < 0:
            return -1
        offsets[slot + at + 1] = cell
    return slot + len(values)


@compiled
def _put_columns(columns: Integers, space: tuple[int, int, int], layout: Integers, offsets: Integers) -> int:
    slot = len(layout)
    for column, array in enumerate(columns):
        if array:
            layout[column, FIRST], layout[column, STRIDE], layout[column, PRESENT] = slot, 1, 1
            slot = put_items(array, space, offsets, slot)
            if slot < 0:
                break
    return slot


@compiled
def put_items(array: int, space: tuple[int, int, int], offsets: Integers, slot: int) -> int:
    """Fill a slot for each item, and return the next slot or -1."""
    value, count, flat = array + VALUE_BYTES, length_of(array), is_flat(array)
    cell, ends = offsets[slot], offsets[slot + 1 : slot + 1 + count]
    for at in range(count):
        cell = put(value, space, cell)
        if cell < 0:
            return -1
        ends[at], value = cell, value + VALUE_BYTES if flat else after(value)
    return slot + count


@compiled
def _put_instances(
    instances: int,
    names: Integers,
    extra: Integers,
    space: tuple[int, int, int],
    layout: Integers,
    offsets: Integers,
) -> int:
    width = len(layout)
    found, named = np.empty(width + 1, np.int64), np.zeros(width, np.int64)
    row, slot, values = instances + VALUE_BYTES, width, found[:width]
    for _ in range(length_of(instances)):
        if kind_of(row) != OBJECT or not members(row, names, found, extra):
            return -1
        slot = _put_row(values, space, offsets, slot)
        if slot < 0:
            return -1
        for column in range(width):
            named[column] |= found[column]
        row = after(row)
    for column in range(width):
        if named[column]:
            if layout[column, PRESENT]:
                return -1
            layout[column, FIRST], layout[column, STRIDE], layout[column, PRESENT] = width + column, width, 1
    return slot
