"""What one cell means as a point in time."""

import math

from dcn.batch import NORMAL, TEXT
from dcn.canonical import NOT_A_NUMBER, NOT_A_TIME, is_digit, number, trimmed
from dcn.compiled import byte_at, compiled

_UTC = int.from_bytes(b"UTC", "big")


@compiled
def _field(at: int, size: int, end: int) -> int:
    """`size` digits as a number, or -1."""
    value = 0
    for place in range(at, at + size):
        if place >= end or not is_digit(byte_at(place)):
            return -1
        value = value * 10 + byte_at(place) - 48
    return value


@compiled
def _since_1970(year: int, month: int, day: int, hour: int, minute: int, second: int) -> float:
    """NaN if the calendar has no such moment."""
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    length = 28 + leap if month == 2 else 30 + (month + month // 8) % 2
    if year < 1 or not (1 <= month <= 12 and 1 <= day <= length):
        return math.nan
    if not (0 <= hour < 24 and 0 <= minute < 60 and 0 <= second <= 60):
        return math.nan
    year -= month <= 2  # years that begin in March end with their leap day
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5 + day
    return (days - 719469) * 86400.0 + hour * 3600 + minute * 60 + second


@compiled
def _parse_iso(start: int, end: int) -> float:
    if end - start < 10 or byte_at(start + 4) not in (45, 47) or byte_at(start + 7) != byte_at(start + 4):
        return math.nan
    at, hour, minute, second, extra = start + 10, 0, 0, 0, 0.0
    if at < end:
        if at + 6 > end or byte_at(at) not in (32, 84, 116) or byte_at(at + 3) != 58:
            return math.nan
        hour, minute = _field(at + 1, 2, end), _field(at + 4, 2, end)
        at += 6
    if at < end and byte_at(at) == 58:
        second = _field(at + 1, 2, end)
        at += 3
        if at < end and byte_at(at) == 46:
            at, unit = at + 1, 0.1
            while at < end and is_digit(byte_at(at)):
                at, unit, extra = at + 1, unit / 10, extra + unit * (byte_at(at) - 48)
    if at < end and byte_at(at) == 32:
        at += 1
    left = end - at
    if left >= 3 and byte_at(at) in (43, 45):  # +01, +0100 or +01:00
        hours, minutes = _field(at + 1, 2, end), 0 if left == 3 else _field(end - 2, 2, end)
        shaped = left in (3, 5) or (left == 6 and byte_at(at + 3) == 58)
        if not (shaped and 0 <= hours < 24 and 0 <= minutes < 60):
            return math.nan
        extra += (hours * 3600 + minutes * 60) * (1 if byte_at(at) == 45 else -1)
    elif left == 3:
        if (byte_at(at) << 16) | (byte_at(at + 1) << 8) | byte_at(at + 2) != _UTC:
            return math.nan
    elif left > 1 or (left == 1 and byte_at(at) | 32 != 122):
        return math.nan
    year, month, day = _field(start, 4, end), _field(start + 5, 2, end), _field(start + 8, 2, end)
    return _since_1970(year, month, day, hour, minute, second) + extra


@compiled
def moment(tag: int, value: int, text: int) -> tuple[float, int]:
    """Seconds since 1970 in UTC, NaN if missing, and 0 or the reason why the cell is no time.

    It reads ISO 8601, where no zone means UTC; seconds, milliseconds, microseconds or nanoseconds
    since 1970, told apart by their size; and eight digits as YYMMDDHH.
    """
    real, fault = number(tag, value, text)
    if fault == NOT_A_NUMBER and tag in (TEXT, NORMAL):
        start, end = trimmed(value, text)
        real = _parse_iso(start, end)
    elif fault or math.isnan(real):
        return real, fault
    elif 1e7 <= real < 1e8 and real == int(real):
        code = int(real)
        real = _since_1970(2000 + code // 10**6, code // 10**4 % 100, code // 100 % 100, code % 100, 0, 0)
    elif 1e8 <= real < 1e20:
        while real >= 1e11:
            real /= 1000
    else:
        real = math.nan
    return real, NOT_A_TIME if math.isnan(real) else 0
