"""The usual Open Inference request, in one compiled call. Anything unusual or wrong is left to `oip.py`.

Usual is a tensor for each of some features, all of them binary, or all of them flat JSON of single values.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dcn import tape
from dcn.batch import FIRST, PRESENT, STRIDE, Batch, read_only
from dcn.compiled import Bytes, Integers, address_of, compiled, inlined
from dcn.json_text import WHOLE_BYTES, bytes_of
from dcn.requests import RequestReader
from dcn.tape import (
    ARRAY,
    NULL,
    OBJECT,
    STRING,
    TRUTH,
    UNNAMED,
    VALUE_BYTES,
    after,
    count_in,
    is_true,
    keep,
    kind_of,
    length_of,
    members,
    parse,
    place_of,
    space_for,
    text_cell,
)
from dcn.tape_requests import Cells, most_rows, put_items
from dcn_service import tensors
from dcn_service.tensors import AT, COLUMN, END, SHARED, SIZE, TAG, WIDTH

_KEYS = (
    "inputs outputs id parameters name shape datatype data binary_data_size binary_data binary_data_output"
)
_INPUTS, _OUTPUTS, _ID, _PARAMETERS, _NAME, _SHAPE, _DATATYPE, _DATA, _BYTES, _BINARY, _ALL_BINARY = range(11)
_KINDS = np.array(list(tensors.DATATYPES.values()))
_LONGEST_ID = 1024


class Usual(NamedTuple):
    id: str | None
    wants_binary: bool
    batches: Iterable[Batch]


class OipTapeReader:
    def __init__(self, reader: RequestReader, output_name: str) -> None:
        self._reader = reader
        keys, names, datatypes, output = (
            tape.index_of({name: at for at, name in enumerate(names)})
            for names in (_KEYS.split(), reader.names, tensors.DATATYPES, [output_name])
        )
        self._indexes = keys, names, datatypes, output
        self._limits = len(reader.names), reader.max_candidates, most_rows(reader), reader.max_list

    def read(self, body: bytes | bytearray, head: int) -> Usual | None:
        if not tape.AVAILABLE or head > WHOLE_BYTES:
            return None
        whole, reader = bytes_of(body), self._reader
        found = _read(whole, head, self._indexes, self._limits)
        if found is None:
            return None
        id_cell, wants_binary, rows, plan, cells, text = found
        request_id = None if id_cell < 0 else tape.string_in(text, id_cell)
        if head < len(body):
            return Usual(request_id, wants_binary, tensors.batches_of(reader, whole, plan, rows))
        batch = Batch(reader.names, rows, *cells, read_only(text), 0, None, reader.max_list)
        return Usual(request_id, wants_binary, [batch])


@compiled
def _read(
    body: Bytes,
    head: int,
    indexes: tuple[Integers, Integers, Integers, Integers],
    limits: tuple[int, int, int, int],
) -> tuple[int, bool, int, Integers, Cells, Bytes] | None:
    (keys, names, datatypes, output), (width, most_binary_rows, most_json_rows, max_list) = indexes, limits
    text, room = space_for(body[:head])
    root, values = parse(text, room)
    top, is_binary = np.empty(_ALL_BINARY + 1, np.int64), head < len(body)
    if not members(root, keys, top, top[:0]) or kind_of(top[_INPUTS]) != ARRAY:
        return None
    has_id, wants_binary = kind_of(top[_ID]) != NULL, _wants_binary(top, keys, output)
    if wants_binary < 0 or (has_id and (kind_of(top[_ID]) != STRING or length_of(top[_ID]) > _LONGEST_ID)):
        return None
    if length_of(top[_INPUTS]) > width:
        return None
    plan, layout = np.empty((length_of(top[_INPUTS]), END + 1), np.int64), np.zeros((width, 3), np.int64)
    rows = _plan(top[_INPUTS], keys, names, datatypes, head if is_binary else -1, plan, layout)
    if not 0 < rows <= (most_binary_rows if is_binary else most_json_rows):
        return None
    if plan[:, WIDTH].max() > (max_list if is_binary else 1) or (is_binary and plan[-1, END] != len(body)):
        return None
    offsets = np.zeros(2 if is_binary else values + 2, np.int64)  # slot 0 stays empty, for the absent columns
    tags, cells = np.empty(len(offsets), np.uint8), np.empty(len(offsets), np.int64)
    slot, space = 1, (address_of(text), address_of(tags), address_of(cells))
    for at in range(0 if is_binary else len(plan)):
        layout[plan[at, COLUMN], FIRST], layout[plan[at, COLUMN], STRIDE] = slot, 1 - plan[at, SHARED]
        slot = put_items(plan[at, AT], space, offsets, slot)
        if slot < 0:
            return None
    id_cell = text_cell(top[_ID], address_of(text)) if has_id else -1
    keep(room)
    made = layout, offsets[: slot + 1], tags[: offsets[slot]], cells[: offsets[slot]]
    return id_cell, wants_binary > 0, rows, plan, made, text


@inlined
def _place_in(value: int, index: Integers) -> int:
    return place_of(value, address_of(index), len(index)) if kind_of(value) == STRING else UNNAMED


@compiled
def _wants_binary(top: Integers, keys: Integers, output: Integers) -> int:
    """1 or 0, or -1 if it is not said in the usual way."""
    found, outputs = np.empty_like(top), top[_OUTPUTS]
    if not members(top[_PARAMETERS], keys, found, found[:0]):
        return -1
    flag = found[_ALL_BINARY]
    if flag and kind_of(flag) != TRUTH:
        return -1
    if kind_of(outputs) != NULL:
        if kind_of(outputs) != ARRAY or length_of(outputs) != 1:
            return -1
        if not members(outputs + VALUE_BYTES, keys, found, found[:0]) or _place_in(found[_NAME], output):
            return -1
        if not members(found[_PARAMETERS], keys, found, found[:0]):
            return -1
        flag = found[_BINARY] if found[_BINARY] else flag
    return int(is_true(flag)) if not flag or kind_of(flag) == TRUTH else -1


@compiled
def _plan(
    inputs: int,
    keys: Integers,
    names: Integers,
    datatypes: Integers,
    at: int,
    plan: Integers,
    layout: Integers,
) -> int:
    """The number of candidates, or 0. Binary data starts `at`; if that is -1, `AT` gets each JSON array."""
    found, tensor, rows = np.empty(_ALL_BINARY + 1, np.int64), inputs + VALUE_BYTES, 1
    none = found[:0]
    for index in range(len(plan)):
        if kind_of(tensor) != OBJECT or not members(tensor, keys, found, none):
            return 0
        column, kind = _place_in(found[_NAME], names), _place_in(found[_DATATYPE], datatypes)
        shape, data, tensor = found[_SHAPE], found[_DATA], after(tensor)
        if column == UNNAMED or layout[column, PRESENT] or kind == UNNAMED:
            return 0
        if kind_of(shape) != ARRAY or not 0 < length_of(shape) <= 2:
            return 0
        count = count_in(shape + VALUE_BYTES)
        width = count_in(after(shape + VALUE_BYTES)) if length_of(shape) == 2 else 1
        if count < 1 or width < 1 or (count != 1 and rows not in (1, count)):
            return 0
        if not members(found[_PARAMETERS], keys, found, none):
            return 0
        if at >= 0:
            size = count_in(found[_BYTES])
            if data or not 0 <= size <= 2**40:
                return 0
            plan[index, AT], plan[index, END], at = at, at + size, at + size
        else:
            if found[_BYTES] or kind_of(data) != ARRAY or length_of(data) != count:
                return 0
            if kind_of(data + VALUE_BYTES) == ARRAY:  # nested
                return 0
            plan[index, AT] = data
        plan[index, COLUMN], plan[index, TAG], plan[index, SIZE] = column, _KINDS[kind, 0], _KINDS[kind, 1]
        plan[index, SHARED], plan[index, WIDTH] = count == 1, width
        rows, layout[column, PRESENT] = max(rows, count), 1
    if rows == 1:
        plan[:, SHARED] = 0
    return rows if len(plan) else 0
