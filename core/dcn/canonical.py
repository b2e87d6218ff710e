"""What one cell means, as a category or as a number. This is the only place that decides."""

import functools
import math
import sys
import unicodedata

import numpy as np

from dcn.batch import BOOL, FLOAT, INT, LENGTH_BITS, LENGTH_MASK, MISSING, NORMAL, SINGLE, TEXT, UINT
from dcn.compiled import Bytes, byte_at, bytes_reversed, compiled, float_of_bits, inlined, set_byte, word_at

# Why a cell could not be read. They are negative, so that they can stand in place of a length.
NEEDS_PYTHON, INEXACT, NOT_A_NUMBER, INFINITE, NOT_A_TIME, NOT_SINGLE, TOO_LONG = range(-1, -8, -1)

SCRATCH_BYTES = 24  # room for the digits of any 64-bit integer
_TOP_BITS = -0x7F7F7F7F7F7F7F80  # of each byte in a word, which ASCII leaves clear
_LARGEST = sys.float_info.max
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(309)])
_TRUE, _FALSE, _NA, _NAN, _NULL, _INF, _INFINITY = (
    int.from_bytes(word, "little")
    for word in (b"true", b"false", b"na", b"nan", b"null", b"inf", b"infinity")
)


@functools.cache
def stable_characters() -> Bytes:
    """1 for each code point that trimming and normal form C leave alone, whatever stands beside it."""
    stable = np.zeros(0x20000, np.uint8)
    for point in [*range(0x80, 0x1100), *range(0x1200, 0x3400), *range(0x1F300, 0x1FB00)]:
        character = chr(point)
        stable[point] = unicodedata.category(character)[0] in "LNPS" and unicodedata.is_normalized(
            "NFC", character
        )
    stable[0x3400:0xA000] = stable[0xAC00:0xD7A4] = stable[0xFF01:0xFF5F] = 1  # Han, Hangul, wide forms
    return stable


@compiled
def _is_stable(start: int, end: int, stable: int) -> bool:
    while start < end:
        if start + 8 <= end and not word_at(start) & _TOP_BITS:
            start += 8
            continue
        lead = byte_at(start)
        size = 1 if lead < 0x80 else 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
        if size > 1:
            if lead < 0xC2 or lead > 0xF0 or start + size > end:
                return False
            point = lead & (0xFF >> (size + 1))
            for at in range(start + 1, start + size):
                if byte_at(at) >> 6 != 2:
                    return False
                point = (point << 6) | (byte_at(at) & 63)
            overlong = (size == 3 and point < 0x800) or (size == 4 and point < 0x10000)
            if overlong or point >= 0x20000 or not byte_at(stable + point):
                return False
        start += size
    return True


@inlined
def is_space(byte: int) -> bool:
    return byte <= 32 and (byte >= 28 or 9 <= byte <= 13)  # the ASCII that str.strip removes


@inlined
def is_digit(byte: int) -> bool:
    return 48 <= byte <= 57


@inlined
def trimmed(value: int, text: int) -> tuple[int, int]:
    """The addresses between which a text cell lies. `\\N`, as databases write null, is empty."""
    start = text + (value >> LENGTH_BITS)
    end = start + (value & LENGTH_MASK)
    while start < end and is_space(byte_at(start)):
        start += 1
    while start < end and is_space(byte_at(end - 1)):
        end -= 1
    if end - start == 2 and byte_at(start) == 92 and byte_at(start + 1) == 78:
        end = start
    return start, end


@compiled
def _lower_word(start: int, end: int) -> int:
    """Up to eight letters in lower case as one integer, or 0 for other text."""
    word = 0
    for index in range(end - start):
        byte = byte_at(start + index) | 32
        if index == 8 or not 97 <= byte <= 122:
            return 0
        word |= byte << (8 * index)
    return word


@compiled
def _write_boolean(value: int, scratch: int) -> tuple[int, int]:
    for index in range(5):
        set_byte(scratch + index, (_TRUE if value else _FALSE) >> (8 * index))
    return scratch, 4 if value else 5


@compiled
def _write_integer(value: int, signed: bool, scratch: int) -> tuple[int, int]:
    negative = signed and value < 0
    rest, ten, at = np.uint64(-value if negative else value), np.uint64(10), scratch + SCRATCH_BYTES
    while True:
        at -= 1
        set_byte(at, 48 + int(np.int64(rest % ten)))
        rest //= ten
        if not rest:
            break
    if negative:
        at -= 1
        set_byte(at, 45)
    return at, scratch + SCRATCH_BYTES - at


@compiled
def _without_zero_fraction(start: int, end: int) -> tuple[int, int]:
    """`1024.0` is the id 1024 after a trip through floats. `007.0` never was a number."""
    point = end - 1
    while point > start and byte_at(point) == 48:
        point -= 1
    first = start + (byte_at(start) == 45)
    if byte_at(point) != 46 or point <= first or (byte_at(first) == 48 and point - first > 1):
        return start, end - start
    whole = 0
    for at in range(first, point):
        if not is_digit(byte_at(at)):
            return start, end - start
        whole = min(whole * 10 + byte_at(at) - 48, 2**53)
    if whole == 2**53:
        return start, INEXACT
    return (start, point - start) if whole else (first, 1)


@inlined
def _short_word(start: int, end: int) -> int:
    """One to seven bytes as a big-endian number. The whole word is read, from a side within their page."""
    spare = 8 * (start + 8 - end)
    if start & 4095 <= 4088:
        return int(np.int64(np.uint64(bytes_reversed(word_at(start))) >> np.uint64(spare)))
    return bytes_reversed(word_at(end - 8)) & ((1 << (64 - spare)) - 1)


@inlined
def category(tag: int, value: int, text: int, scratch: int, stable: int) -> tuple[int, int]:
    """The address and length of a cell's canonical text: 0 long if missing, negative if unreadable."""
    if tag == TEXT or tag == NORMAL:
        start, end = trimmed(value, text)
        bits, at = 0, start
        while at + 8 <= end:
            bits |= word_at(at)
            at += 8
        if at < end:
            bits |= _short_word(at, end)
        if bits & _TOP_BITS:
            return start, end - start if tag == NORMAL or _is_stable(start, end, stable) else NEEDS_PYTHON
        if end - start >= 3:
            last, before = byte_at(end - 1), byte_at(end - 2)
            if (last == 48) & ((before == 48) | (before == 46)):
                return _without_zero_fraction(start, end)
            if (end - start <= 5) & (last | 32 == 101):
                word = _lower_word(start, end)
                if word == _TRUE or word == _FALSE:
                    return _write_boolean(int(word == _TRUE), scratch)
        return start, end - start
    if tag == INT or tag == UINT:
        return _write_integer(value, tag == INT, scratch)
    if tag == BOOL:
        return _write_boolean(value, scratch)
    if tag == MISSING or math.isnan(float_of_bits(value)):
        return scratch, 0
    real = float_of_bits(value)
    if abs(real) >= (2.0**24 if tag == SINGLE else 2.0**53):
        return scratch, INFINITE if math.isinf(real) else INEXACT
    return _write_integer(int(real), True, scratch) if real == int(real) else (scratch, NEEDS_PYTHON)


@inlined
def mix(word: int) -> int:
    """The finaliser of SplitMix64: every bit of the result depends on every bit of `word`."""
    bits = np.uint64(word)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(bits ^ (bits >> np.uint64(31))))


@inlined
def key_of(start: int, length: int, salt: int) -> int:
    """The 64-bit key of canonical text, never 0. Stored models depend on it: it must not change."""
    key, end = mix(salt ^ length), start + length
    while start + 8 <= end:
        key = mix(key ^ word_at(start))
        start += 8
    if start < end:
        key = mix(key ^ _short_word(start, end))
    return key if key else 1


@compiled
def parse_number(start: int, end: int) -> tuple[float, int]:
    if start == end:
        return math.nan, 0
    sign = -1.0 if byte_at(start) == 45 else 1.0
    first = at = start + (byte_at(start) == 45 or byte_at(start) == 43)
    mantissa = exponent = digits = fraction = 0
    while at < end:
        byte = byte_at(at)
        if is_digit(byte):
            digits += 1
            if mantissa < 10**17:
                mantissa, exponent = mantissa * 10 + byte - 48, exponent - fraction
            else:
                exponent += 1 - fraction
        elif byte == 46 and not fraction:
            fraction = 1
        else:
            break
        at += 1
    if digits == 0:
        word = _lower_word(first, end)
        if word == _INF or word == _INFINITY:
            return sign * math.inf, 0
        if first == start and (word == _TRUE or word == _FALSE):
            return 1.0 if word == _TRUE else 0.0, 0
        return math.nan, 0 if word == _NA or word == _NAN or word == _NULL else NOT_A_NUMBER
    if at + 1 < end and byte_at(at) | 32 == 101:
        direction, power = -1 if byte_at(at + 1) == 45 else 1, 0
        at += 2 if at + 2 < end and (byte_at(at + 1) == 45 or byte_at(at + 1) == 43) else 1
        while at < end and is_digit(byte_at(at)):
            power = min(power * 10 + byte_at(at) - 48, 10**9)
            at += 1
        exponent += direction * power
    if at < end:
        return math.nan, NOT_A_NUMBER
    scale = _POWERS_OF_TEN[min(abs(exponent), 308)]
    if exponent < -308:
        return sign * mantissa / _POWERS_OF_TEN[min(-exponent - 308, 308)] / scale, 0
    return sign * (mantissa / scale if exponent < 0 else min(mantissa * scale, _LARGEST)), 0


@inlined
def plain_number(tag: int, value: int) -> float:
    """A cell that holds no text as a number, and any other as NaN."""
    whole = float(np.uint64(value)) if tag == UINT else float(value)
    real = float_of_bits(value) if (tag == FLOAT) | (tag == SINGLE) else math.nan
    return whole if (tag == INT) | (tag == UINT) | (tag == BOOL) else real


@inlined
def number(tag: int, value: int, text: int) -> tuple[float, int]:
    """A cell as a number, NaN if missing, and 0 or the reason why it is none."""
    if tag != TEXT and tag != NORMAL:
        return plain_number(tag, value), 0
    start, end = trimmed(value, text)
    real, fault = parse_number(start, end)
    if fault and tag == TEXT and (byte_at(start) | byte_at(end - 1)) >= 0x80:
        fault = NEEDS_PYTHON  # it may be a no-break space
    return real, fault
