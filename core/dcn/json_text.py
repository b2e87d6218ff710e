"""What must be known or done before JSON is decoded, so that decoding it takes little memory."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
import numpy as np

from dcn.batch import read_only
from dcn.compiled import Bytes, compiled

Text = bytes | bytearray | memoryview | msgspec.Raw
ObjectHook = Callable[[dict[str, Any]], Any]

_QUOTE, _BACKSLASH, _COMMA, _COLON, _BRACKET, _BRACE, _N, _I = b'"\\,:[{NI'
_NAN, _NULL, _INFINITY, _TOO_LARGE = map(tuple, (b"NaN", b"null", b"Infinity", b"1e999999"))


def bytes_of(text: Any) -> Bytes:
    array = np.frombuffer(text, np.uint8)
    return array if type(text) is bytes else read_only(array)


def most_objects(text: Text) -> int:
    """An upper bound that costs next to nothing: braces inside strings count too."""
    return _count_braces(bytes_of(text))


def sizes_of(text: Text) -> tuple[int, int]:
    """About how many values, and how many names, decoding would create."""
    return _count_marks(bytes_of(text))


def standard(text: Text) -> Text:
    """The same text with NaN, which Python and Java write, as null, and Infinity as a number too large."""
    source = bytes_of(text)
    rewritten = np.empty(len(source) + len(source) // 3, np.uint8)
    size, changed = _rewrite(source, rewritten)
    return rewritten[:size].data if changed else text


def decode_any(text: Text, object_hook: ObjectHook | None = None) -> Any:
    """Slow, but it lets lone surrogates and endless numbers through to where their place is known."""
    return json.loads(bytes(text), parse_int=_integer, object_hook=object_hook)


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) <= 20 else digits


def items_of(text: Text, most: int) -> list[msgspec.Raw] | None:
    """The undecoded items of an array, or None as soon as there are more than `most`."""
    if len(text) > 2 * most:
        try:
            slots = msgspec.structs.astuple(_slots_decoder(most).decode(text))
        except msgspec.ValidationError:
            return None
        return list(filter(None, slots))
    return _items_decoder.decode(text)


def is_array(text: msgspec.Raw) -> bool:
    return bool(bytes_of(text)[0] == _BRACKET)


_items_decoder = msgspec.json.Decoder(list[msgspec.Raw])


@cache
def _slots_decoder(count: int) -> msgspec.json.Decoder[msgspec.Struct]:
    """msgspec checks a list's length only once it has built the list, but a struct's as it goes."""
    slots = [(f"s{at}", msgspec.Raw, None) for at in range(count)]
    return msgspec.json.Decoder(
        msgspec.defstruct("Slots", slots, array_like=True, forbid_unknown_fields=True, gc=False)
    )


@compiled
def _count_braces(text: Bytes) -> int:
    count = 0
    for at in range(len(text)):
        count += text[at] == _BRACE
    return count


@compiled
def _count_marks(text: Bytes) -> tuple[int, int]:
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
