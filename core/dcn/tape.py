"""JSON for compiled loops. yyjson parses it into a tape of values, and no Python object is made.

A value is the address of two words: its type and length, and its payload. An array's items follow it,
and so do an object's keys and values. 0 stands for a value that is not there. See `yyjson.h`.
"""

import ctypes
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numba
import numpy as np
from llvmlite import binding

from dcn.batch import BOOL, FLOAT, INT, LENGTH_BITS, LENGTH_MASK, MISSING, TEXT, UINT
from dcn.canonical import key_of
from dcn.compiled import Bytes, Integers, address_of, byte_at, compiled, inlined, set_byte, set_word, word_at
from dcn.features import FIRST_VALUE_ROW
from dcn.vocabulary import build_index, row_of

NULL, TRUTH, NUMBER, STRING, ARRAY, OBJECT = range(2, 8)
VALUE_BYTES = 16
UNNAMED = -1  # the place of a key that an index does not hold

_IN_PLACE, _BIG_NUMBERS_RAW = 1, 1 << 7
_PADDING = 4
_MOST_TAPE_BYTES = 16 << 20  # a text that needs more is not parsed
_NO_CELL = 255
_TAGS = np.full(32, _NO_CELL, np.uint8)  # a cell's tag for each type and subtype
_TAGS[[NULL, TRUTH, TRUTH | 8, STRING, STRING | 8]] = MISSING, BOOL, BOOL, TEXT, TEXT
_TAGS[[NUMBER, NUMBER | 8, NUMBER | 16]] = UINT, INT, FLOAT


def _link(name: str, arguments: int) -> Any:
    """A function of yyjson's C interface, whose arguments all travel as words."""
    if AVAILABLE:
        binding.add_symbol(name, ctypes.cast(getattr(_library, name), ctypes.c_void_p).value)
    return numba.types.ExternalFunction(name, numba.int64(*[numba.int64] * arguments))


_extension = find_spec("cyyjson")
_library = _extension and ctypes.CDLL(_extension.origin)
AVAILABLE = hasattr(_library, "yyjson_read_opts")  # not every Python has a wheel of it
_start_pool, _read = _link("yyjson_alc_pool_init", 3), _link("yyjson_read_opts", 5)


@compiled
def space_for(source: Bytes) -> tuple[Bytes, Bytes]:
    """A copy of `source` that will hold its strings, and room for its tape."""
    text = np.empty(len(source) + _PADDING, np.uint8)
    for at in range(len(source)):
        text[at] = source[at]
    text[len(source) :] = 0
    return text, np.empty(min(12 * len(source) + 1024, _MOST_TAPE_BYTES), np.uint8)


@compiled
def parse(text: Bytes, room: Bytes) -> tuple[int, int]:
    """The root and the number of values, or zeros if it is no strict JSON. Both arrays must outlive them."""
    allocator, pool = address_of(room), address_of(room) + 64
    _start_pool(allocator, pool, len(room) - 64)
    document = _read(address_of(text), len(text) - _PADDING, _IN_PLACE | _BIG_NUMBERS_RAW, allocator, 0)
    return (word_at(document), word_at(document + 48)) if document else (0, 0)


@compiled
def keep(room: Bytes) -> None:
    """Call this once the tape has been read: compiled code frees an array after its last mention."""


@inlined
def kind_of(value: int) -> int:
    return byte_at(value) & 7 if value else NULL


@inlined
def length_of(value: int) -> int:
    return word_at(value) >> 8


@inlined
def after(value: int) -> int:
    return value + (word_at(value + 8) if byte_at(value) & 7 >= ARRAY else VALUE_BYTES)


@inlined
def is_flat(array: int) -> bool:
    """Whether no item holds others."""
    return after(array) == array + VALUE_BYTES * (1 + length_of(array))


@inlined
def count_in(value: int) -> int:
    """A whole number from 0 to 2**63 - 1. Anything else is negative."""
    return word_at(value + 8) if value and byte_at(value) == NUMBER else -1


@inlined
def is_true(value: int) -> bool:
    return value != 0 and byte_at(value) == TRUTH | 8


@inlined
def text_cell(value: int, text: int) -> int:
    """A string as a batch holds it. `text` is the address of what was parsed."""
    return ((word_at(value + 8) - text) << LENGTH_BITS) | length_of(value)


def string_in(text: Bytes, cell: int) -> str:
    return text[cell >> LENGTH_BITS :][: cell & LENGTH_MASK].tobytes().decode()


def index_of(places: Mapping[str, int]) -> Integers:
    """Names for `place_of`. As in a vocabulary, each is known by its 64-bit key."""
    keys = [_key_of_name(np.frombuffer(name.encode(errors="surrogatepass"), np.uint8)) for name in places]
    return build_index(np.array(keys, np.int64), FIRST_VALUE_ROW + np.array([*places.values()], np.int32))


@compiled
def _key_of_name(name: Bytes) -> int:
    return key_of(address_of(name), len(name), 0)


@inlined
def _key_of(string: int) -> int:
    return key_of(word_at(string + 8), length_of(string), 0)


@inlined
def place_of(string: int, index: int, entries: int) -> int:
    return row_of(index, entries, _key_of(string)) - FIRST_VALUE_ROW


@compiled
def _note(string: int, others: Integers) -> bool:
    """Add a name to `others`, which start with their count. False if there is no room."""
    if not len(others):
        return False
    for at in range(1, others[0] + 1):
        if length_of(others[at]) == length_of(string) and _key_of(others[at]) == _key_of(string):
            return True
    if others[0] + 1 == len(others):
        return False
    others[0] += 1
    others[others[0]] = string
    return True


@compiled
def members(value: int, index: Integers, found: Integers, others: Integers) -> bool:
    """Put an object's values at their keys' places, and other keys in `others`. Null is an empty object."""
    found[:] = 0
    if kind_of(value) != OBJECT:
        return kind_of(value) == NULL
    key, table = value + VALUE_BYTES, address_of(index)
    for _ in range(length_of(value)):
        place = place_of(key, table, len(index))
        if place != UNNAMED:
            found[place] = key + VALUE_BYTES
        elif not _note(key, others):
            return False
        key = after(key + VALUE_BYTES)
    return True


@inlined
def _put_single(value: int, text: int, tag_at: int, cell_at: int) -> bool:
    code = byte_at(value)
    tag, payload = _TAGS[code & 31], word_at(value + 8)
    payload = text_cell(value, text) if tag == TEXT else payload
    set_byte(tag_at, tag)
    set_word(cell_at, code >> 3 if tag == BOOL else payload)
    return bool(tag != _NO_CELL)


@inlined
def put(value: int, space: tuple[int, int, int], cell: int) -> int:
    """Write a value or a flat list from `cell` on, and return the next cell. For anything else, -1."""
    text, tags, cells = space  # addresses
    if _put_single(value, text, tags + cell, cells + 8 * cell):
        return cell + 1
    if kind_of(value) != ARRAY:
        return -1
    for item in range(length_of(value)):
        if not _put_single(
            value + VALUE_BYTES * (1 + item), text, tags + cell + item, cells + 8 * (cell + item)
        ):
            return -1
    return cell + length_of(value)
