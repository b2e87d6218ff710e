"""JSON that has not been decoded yet: how large it is, where to cut it, and how to decode it safely.

Decoded JSON takes up to thirty times the memory of its text, so nothing is decoded before its size
is known.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from dcn.batch import read_only
from dcn.compiled import Bytes, Integers, address_of, byte_at, compiled
from dcn.names import shortened
from dcn.requests import BadRequest, Place, TooLarge

Text = bytes | bytearray | memoryview | Raw
ObjectHook = Callable[[dict[str, Any]], Any]

WHOLE_BYTES = 1 << 20  # the most text that is decoded at once
TOO_HEAVY = "one candidate, or the context, may take at most 1 MiB"

_PIECE_BYTES = 1 << 18
_MOST_NAMES = 1 << 14  # in one long object
_QUOTE, _BACKSLASH, _COMMA, _COLON, _BRACKET, _BRACE, _N, _I = b'"\\,:[{NI'
_NAN, _NULL, _INFINITY, _TOO_LARGE = map(tuple, (b"NaN", b"null", b"Infinity", b"1e999999"))
_VALUES, _NAMES, _NAME_BYTES, _LONGEST, _WORDS = range(5)
_members_decoder = msgspec.json.Decoder(dict[str, Raw])
_items_decoder = msgspec.json.Decoder(list[Raw])


def bytes_of(text: Any) -> Bytes:
    array = np.frombuffer(text, np.uint8)
    return array if type(text) is bytes else read_only(array)


def value_count(text: Text) -> int:
    """About how many values decoding would create, and never fewer."""
    return _survey(bytes_of(text))[_VALUES]


def is_array(text: Text) -> bool:
    return bool(bytes_of(text)[0] == _BRACKET)


def standard(text: Text) -> Text:
    """The same text with NaN, which Python and Java write, as null, and Infinity as a number too large.

    Call this before decoding a long text, which it also checks.
    """
    source = bytes_of(text)
    if source[:3].tobytes() == codecs.BOM_UTF8:
        source = source[3:]
        text = source.data
    found = _survey(source)
    if found[_LONGEST] > WHOLE_BYTES:
        raise TooLarge("a text may take at most 1 MiB")
    if not found[_WORDS]:
        return text
    rewritten = np.empty(len(source) + min(found[_WORDS], len(source) // 3), np.uint8)
    return rewritten[: _rewrite(source, rewritten)].data


def decoded(text: Text, place: Place, object_hook: ObjectHook | None = None) -> Any:
    """Plain objects, unless they would take too much memory."""
    if len(text) > WHOLE_BYTES:
        raise too_heavy(text, place)
    return decode_any(text, object_hook)


def too_heavy(text: Text, place: Place) -> TooLarge:
    if members := {} if is_array(text) else members_of(text, place):
        place = (*place, shortened(max(members, key=lambda name: len(members[name]))))
    return TooLarge(TOO_HEAVY, place)


def decode_any(text: Text, object_hook: ObjectHook | None = None) -> Any:
    """Even lone surrogates and endless numbers get through, to where their place is known."""
    if object_hook is None:
        with suppress(msgspec.MsgspecError, UnicodeError):
            return msgspec.json.decode(text)
    return json.loads(bytes(text), parse_int=_integer, object_hook=object_hook)


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) <= 20 else digits


def check_names(text: Text, place: Place) -> None:
    if len(text) > WHOLE_BYTES:
        found = _survey(bytes_of(text))
        if found[_NAMES] > _MOST_NAMES or found[_NAME_BYTES] > WHOLE_BYTES:
            raise TooLarge(f"an object may hold at most {_MOST_NAMES:,} names, of 1 MiB in all", place)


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


def warm_up(most_items: int) -> None:
    """Compile and build now what a request would otherwise wait for."""
    standard(b"NaN")
    _slots_decoder(most_items)


@compiled
def _survey(text: Bytes) -> tuple[int, int, int, int, int]:
    """Counts of values, of names and of their bytes, the longest string, and words that may be NaN."""
    values, names, name_bytes, longest, words, length, at = 1, 0, 0, 0, 0, 0, 0
    base, end = address_of(text), len(text)
    while at < end:
        byte = byte_at(base + at)
        at += 1
        if byte == _QUOTE:
            start = at
            while at < end and byte_at(base + at) != _QUOTE:
                if byte_at(base + at) == _BACKSLASH:
                    at += 1
                at += 1
            length, at = at - start, at + 1
            longest = max(longest, length)
        elif byte == _COLON:
            names, name_bytes = names + 1, name_bytes + length
        else:
            values += (byte == _COMMA) | (byte == _BRACKET) | (byte == _BRACE)
            words += (byte == _N) | (byte == _I)
    return values, names, name_bytes, longest, words


@compiled
def _spells(text: Bytes, at: int, word: tuple[int, ...]) -> bool:
    same = at + len(word) <= len(text)
    for index in range(len(word)):
        same = same and text[at + index] == word[index]
    return same


@compiled
def _rewrite(text: Bytes, rewritten: Bytes) -> int:
    at = size = 0
    quoted = escaped = False
    while at < len(text):
        byte = text[at]
        if byte == _N and not quoted and _spells(text, at, _NAN):
            for index in range(len(_NULL)):
                rewritten[size + index] = _NULL[index]
            at, size = at + len(_NAN), size + len(_NULL)
        elif byte == _I and not quoted and _spells(text, at, _INFINITY):
            for index in range(len(_TOO_LARGE)):
                rewritten[size + index] = _TOO_LARGE[index]
            at, size = at + len(_INFINITY), size + len(_TOO_LARGE)
        else:
            quoted ^= byte == _QUOTE and not escaped
            escaped = byte == _BACKSLASH and not escaped
            rewritten[size] = byte
            at, size = at + 1, size + 1
    return size
