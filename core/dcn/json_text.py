"""JSON that has not been decoded yet: how large it is, where to cut it, and how to decode it safely.

Decoded JSON takes up to thirty times the memory of its text, so nothing is decoded before its size
is known.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from dcn.batch import read_only
from dcn.compiled import Bytes, Integers, compiled
from dcn.names import shortened
from dcn.requests import BadRequest, Place, TooLarge

Text = bytes | bytearray | memoryview | Raw
ObjectHook = Callable[[dict[str, Any]], Any]

WHOLE_BYTES = 1 << 20  # the most text that is decoded without a closer look
MOST_VALUES = 1 << 18  # in any longer text that is decoded at once
TOO_MANY_VALUES = f"one candidate, or the context, may hold at most {MOST_VALUES:,} values"

_PIECE_BYTES = 1 << 18
_MOST_NAMES = 1 << 14  # in one long object
_QUOTE, _BACKSLASH, _COMMA, _COLON, _BRACKET, _BRACE, _N, _I = b'"\\,:[{NI'
_NAN, _NULL, _INFINITY, _TOO_LARGE = map(tuple, (b"NaN", b"null", b"Infinity", b"1e999999"))
_members_decoder = msgspec.json.Decoder(dict[str, Raw])
_items_decoder = msgspec.json.Decoder(list[Raw])


def bytes_of(text: Any) -> Bytes:
    array = np.frombuffer(text, np.uint8)
    return array if type(text) is bytes else read_only(array)


def most_objects(text: Text) -> int:
    """An upper bound that costs next to nothing: braces inside strings count too."""
    return _count_braces(bytes_of(text))


def value_count(text: Text) -> int:
    """About how many values decoding would create, and never fewer."""
    return _count_marks(bytes_of(text))[0]


def is_array(text: Text) -> bool:
    return bool(bytes_of(text)[0] == _BRACKET)


def standard(text: Text) -> Text:
    """The same text with NaN, which Python and Java write, as null, and Infinity as a number too large."""
    source = bytes_of(text)
    rewritten = np.empty(len(source) + len(source) // 3, np.uint8)
    size, changed = _rewrite(source, rewritten)
    return rewritten[:size].data if changed else text


def decoded(text: Text, place: Place, object_hook: ObjectHook | None = None) -> Any:
    """Plain objects, unless they would take too much memory."""
    if len(text) > WHOLE_BYTES and value_count(text) > MOST_VALUES:
        if not is_array(text):
            members = members_of(text, place)
            place = (*place, shortened(max(members, key=lambda name: len(members[name]))))
        raise TooLarge(TOO_MANY_VALUES, place)
    return decode_any(text, object_hook)


def decode_any(text: Text, object_hook: ObjectHook | None = None) -> Any:
    """Slow, but lone surrogates and endless numbers get through to where their place is known."""
    return json.loads(bytes(text), parse_int=_integer, object_hook=object_hook)


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) <= 20 else digits


def check_names(text: Text, place: Place) -> None:
    if len(text) > WHOLE_BYTES and _count_marks(bytes_of(text))[1] > _MOST_NAMES:
        raise TooLarge(f"an object may hold at most {_MOST_NAMES:,} names", place)


def members_of(text: Text, place: Place) -> dict[str, Raw]:
    """An object's members, undecoded."""
    check_names(text, place)
    try:
        return _members_decoder.decode(text)
    except msgspec.ValidationError:
        raise BadRequest("must be a JSON object", place, "dict_type") from None


def items_of(text: Text, most: int) -> list[Any] | None:
    """An array's items, undecoded, or None as soon as there are more than `most`."""
    if len(text) <= 2 * most:
        return _items_decoder.decode(text)
    try:
        return list(filter(None, msgspec.structs.astuple(_slots_decoder(most).decode(text))))
    except msgspec.ValidationError:
        return None


@cache
def _slots_decoder(count: int) -> msgspec.json.Decoder[msgspec.Struct]:
    """msgspec checks a list's length only once it has built the list, but a struct's as it goes."""
    slots = [(f"s{at}", Raw, None) for at in range(count)]
    return msgspec.json.Decoder(
        msgspec.defstruct("Slots", slots, array_like=True, forbid_unknown_fields=True, gc=False)
    )


def starts_of(items: Sequence[Raw]) -> Integers:
    """Where each item starts once they are joined with commas, and where one more would."""
    starts = np.zeros(len(items) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, items), np.int64, len(items)) + 1, out=starts[1:])
    return starts


def pieces_of(starts: Integers, most_rows: int) -> Iterator[tuple[int, int]]:
    """Runs of rows that have little text in all. A row with much text is a run by itself."""
    cuts = [0]
    while cuts[-1] < len(starts) - 1:
        fitting = int(np.searchsorted(starts, starts[cuts[-1]] + _PIECE_BYTES, "right")) - 1
        cuts.append(min(max(fitting, cuts[-1] + 1), cuts[-1] + most_rows))
    return pairwise(cuts)


@contextmanager
def refusals() -> Iterator[None]:
    """Turn the decoders' errors into ours."""
    try:
        yield
    except RecursionError:
        raise BadRequest("the body is nested too deeply", (), "json_invalid") from None
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
        place = tuple(int(index) if index else key for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path))
        raise BadRequest(shortened(reason), place) from None
    except (msgspec.DecodeError, json.JSONDecodeError, UnicodeError) as error:
        raise BadRequest(f"the body is not valid JSON in UTF-8: {error}", (), "json_invalid") from None


def warm_up() -> None:
    """Compile now what a request would otherwise wait for."""
    for scan in (most_objects, value_count, standard):
        scan(b"{}")


@compiled
def _count_braces(text: Bytes) -> int:
    count = 0
    for at in range(len(text)):
        count += text[at] == _BRACE
    return count


@compiled
def _count_marks(text: Bytes) -> tuple[int, int]:
    """How many values, and how many names, start outside strings."""
    values, names, at, quoted = 1, 0, 0, False
    while at < len(text):
        byte = text[at]
        quoted ^= byte == _QUOTE
        if not quoted:
            values += (byte == _COMMA) | (byte == _BRACKET) | (byte == _BRACE)
            names += byte == _COLON
        at += 2 if byte == _BACKSLASH else 1
    return values, names


@compiled
def _spells(text: Bytes, at: int, word: tuple[int, ...]) -> bool:
    same = at + len(word) <= len(text)
    for index in range(len(word)):
        same = same and text[at + index] == word[index]
    return same


@compiled
def _rewrite(text: Bytes, rewritten: Bytes) -> tuple[int, bool]:
    at = size = 0
    quoted = escaped = changed = False
    while at < len(text):
        byte = text[at]
        if byte == _N and not quoted and _spells(text, at, _NAN):
            for index in range(len(_NULL)):
                rewritten[size + index] = _NULL[index]
            at, size, changed = at + len(_NAN), size + len(_NULL), True
        elif byte == _I and not quoted and _spells(text, at, _INFINITY):
            for index in range(len(_TOO_LARGE)):
                rewritten[size + index] = _TOO_LARGE[index]
            at, size, changed = at + len(_INFINITY), size + len(_TOO_LARGE), True
        else:
            quoted ^= byte == _QUOTE and not escaped
            escaped = byte == _BACKSLASH and not escaped
            rewritten[size] = byte
            at, size = at + 1, size + 1
    return size, changed
