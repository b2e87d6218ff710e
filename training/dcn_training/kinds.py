"""The rules that choose a column's kind, from its name and a survey of its values."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dcn.compiled import Doubles, Integers
from dcn.features import Kind
from dcn_training import survey as forms
from dcn_training.survey import NUMBERS, TEXTS, Survey

_ID_WORDS = "id ids uid uuid guid key hash code version sku zip zipcode postcode postal"
_CODE_WORDS = (
    f"{_ID_WORDS} type kind category cat class segment group cluster model brand channel source status "
    "country region state city gender sex os browser language lang"
)
_AMOUNT_WORDS = (
    "age amount avg bid budget bytes clicks cnt cost count cpc cpm ctr days depth dist distance duration "
    "height hours impressions income len length max mean min minutes ms n num price qty quantity rate rating "
    "ratio revenue score seconds secs size spend sum total views weight width year years"
)
_TIME_WORDS = "time timestamp ts date datetime epoch unixtime at created updated"
_NO_IDS = ("bid", "paid", "valid", "grid", "brid", "oid", "uid", "cid", "lid", "pid")  # acid, solid, rapid
_LOCAL_DATE = re.compile(r"(\d\d?[/.-]\d\d?[/.-]|\d\d?[ -][A-Z][a-z]+[ -]|[A-Z][a-z]+ \d\d?,? )(19|20)\d\d\b")
_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")

_ENOUGH_ROWS = 50  # to take values that never repeat for a row id
_STRAY_SHARE = 0.05
_COMPARED_RATES = 40


@dataclass(frozen=True)
class Verdict:
    role: Kind | Literal["ignore"]
    reason: str
    separator: str | None = None


@dataclass(frozen=True)
class Doubt:
    """A value that only the user can explain. `reason` follows the value in the message."""

    row: int
    reason: str


def by_name(name: str) -> Verdict | None:
    """Columns that are left out whatever they hold."""
    if name.startswith("dcn_"):
        return Verdict("ignore", "written by dcn")
    return Verdict("ignore", "a pandas index") if _INDEX.fullmatch(name) else None


def by_values(column: Survey) -> Verdict | Doubt:
    numbers, texts = column.rows(*NUMBERS), column.rows(*TEXTS)
    if column.rows(forms.VECTOR) > column.rows(forms.LIST):
        return Verdict("ignore", "lists of fractions")
    if lists := _as_lists(column):
        return lists
    if not column.present and len(column.counts) <= 1:
        return Verdict("ignore", "always missing")
    if len(column.counts) == 1 and column.counts[0] == column.forms.sum():
        return Verdict("ignore", "constant")
    if column.rows(forms.TIME) > (1 - _STRAY_SHARE) * column.present:
        if column.rows(forms.TIME) == column.present:
            return Verdict("timestamp", "dates or times")
        row = column.first_row(*(form for form in (*NUMBERS, *TEXTS) if form != forms.TIME))
        return Doubt(row, f"is not a time, as the rest of the column is; mend it, or {_flags(column)}")
    if (
        column.words
        and column.rows(forms.WORD) == column.present
        and all(map(_LOCAL_DATE.match, column.words))
    ):
        return Verdict("ignore", "dates, which are read only as ISO 8601: 2024-03-01 18:30")
    hint = _hint(column.name)
    if column.rows(forms.DAMAGED) and (hint == "code" or not (hint or column.rows(forms.FRACTION))):
        return Doubt(
            column.first_row(forms.DAMAGED),
            "looks like an id whose last digits a spreadsheet has cut off; export the column as text, "
            f"or {_flags(column, 'numeric', 'categorical', 'ignore')}",
        )
    formatted = column.rows(forms.FORMATTED)
    if formatted > (1 - _STRAY_SHARE) * texts and hint != "code" and (hint or len(column.counts) > 20):
        return Doubt(
            column.first_row(forms.FORMATTED),
            "looks like a number with a comma or a unit; write plain numbers such as 1234.5, "
            f"or {_flags(column, 'categorical', 'multi', 'ignore')}",
        )
    verdict = _as_numbers(column, hint) if numbers else Verdict("categorical", "text")
    if texts:
        if _has_strays(column, verdict):
            return Doubt(
                column.first_row(*TEXTS),
                f"is not a number, as {numbers:,} other values of the column are; to use --numeric, "
                f"mend it or leave it empty, or else {_flags(column)}",
            )
        verdict = Verdict("categorical", "text")
    if verdict.role == "categorical" and _never_repeats(column):
        return Verdict("ignore", "row id")
    if verdict.role == "categorical" and column.rows(forms.ROUNDED) and column.rows(forms.ROUNDED) > texts:
        return Doubt(
            column.first_row(forms.ROUNDED),
            "is a float too large to be an exact id; save ids as integers or text, "
            f"or {_flags(column, 'numeric', 'ignore')}",
        )
    return verdict


def _as_lists(column: Survey) -> Verdict | None:
    piped, bracketed = column.rows(forms.PIPED), column.rows(forms.BRACKETED)
    if bracketed > column.rows(*TEXTS, *NUMBERS) / 2:
        return Verdict("multi", "lists in brackets", ",")
    if piped > 0.01 * column.present:
        return Verdict("multi", "values joined by |", "|")
    lists = column.rows(forms.LIST, forms.VECTOR) or (column.holds_lists and column.present)
    return Verdict("multi", "lists") if lists else None


def _has_strays(column: Survey, verdict: Verdict) -> bool:
    """Whether the texts are slips or placeholders among quantities, and not categories in their own right."""
    if verdict.role not in ("numeric", "timestamp") or column.rows(forms.PADDED):
        return False
    texts, distinct = column.rows(*TEXTS), len(np.unique(column.sample()[0]))
    if texts <= max(_STRAY_SHARE * column.present, 1):
        return distinct > 2
    return distinct > 20 and column.rows(forms.FRACTION) > _STRAY_SHARE * column.present


def _as_numbers(column: Survey, hint: str | None) -> Verdict:
    words, count = _words(column.name), column.rows(*NUMBERS)
    if _are_times(column, words):
        return Verdict("timestamp", "named as a time")
    named_id = bool(words) and words[-1] in _ID_WORDS.split()
    if column.rows(forms.FRACTION) > column.rows(forms.PADDED) and not named_id:
        return Verdict("numeric", "fractions")
    if column.low >= 0 and column.high <= 1 and not named_id and not column.rows(forms.PADDED):
        return Verdict("numeric", "a flag")
    if hint == "amount":
        return Verdict("numeric", "named as a quantity")
    if hint == "code":
        return Verdict("categorical", "named as an id or a code")
    if column.rows(forms.PADDED):
        return Verdict("categorical", "numbers with leading zeros")
    if _never_repeats(column) and (column.rises > 0.99 * count or column.high - column.low < 2 * count):
        return Verdict("categorical", "row id")
    sample, clicks = column.sample()
    if _are_quantities(sample) and not _clicks_jump(sample, clicks):
        return Verdict("numeric", "whole numbers that look like quantities")
    return Verdict("categorical", "whole numbers that look like codes")


def _are_times(column: Survey, words: list[str]) -> bool:
    if words == ["hour"] and column.low >= 1e7 and column.high < 1e8:  # YYMMDDHH
        month, day, hour = (column.sample()[0] // unit % 100 for unit in (10**4, 100, 1))
        return bool(((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31) & (hour < 24)).all())
    from_1990_to_2100 = any(
        6e8 * unit < column.low and column.high < 41e8 * unit for unit in (1, 1e3, 1e6, 1e9)
    )
    return from_1990_to_2100 and any(word in _TIME_WORDS.split() for word in words) and "id" not in words


def _are_quantities(sample: Doubles) -> bool:
    """A quantity is about as common as the ones next to it. How common an id is says nothing of the next."""
    distinct, counts = np.unique(sample, return_counts=True)
    if len(distinct) < 2 or np.median(np.abs(distinct)) >= 1e13:
        return False
    gaps = np.diff(distinct)
    if len(distinct) < 12:  # too few to compare: only a count of events, which thins out from 0 or 1
        thins = len(distinct) > 3 and distinct[0] in (0, 1) and (np.diff(counts[1:]) <= 2).all()
        return bool(thins and (gaps[:3] == 1).all() and counts[-1] * 10 < counts[0])
    repeated = counts[1:] > 1
    step = np.gcd.reduce(gaps.clip(1, 2**53).astype(np.int64))
    if repeated.mean() > 0.2 and np.median(gaps[repeated]) > 20 * step:
        return False  # far apart, quantities would seldom be met twice
    if distinct[0] >= 1000 and (gaps[:10] == 1).all() and counts[:10].mean() > 5 * np.median(counts):
        return False  # a quantity does not begin at its most common values, unless those are near zero
    logs = np.log(counts) - np.log(counts).mean()
    if logs[1:] @ logs[:-1] > 0.7 * (logs @ logs):
        return True
    if _roughness(counts) > 0.14:
        return False
    # Smooth. If also level, it may be ids given out in turn, and a category can learn either.
    heights = np.histogram(sample, 8, tuple(np.quantile(sample, [0.01, 0.99])))[0]
    uneven = heights.max() - 2 * heights.min() > 2 * np.sqrt(heights.max())
    return bool(uneven or counts.mean() < 1.5)


def _clicks_jump(sample: Doubles, clicks: Integers) -> bool:
    """Ids numbered by popularity thin out as counts do, but their neighbours' click rates are unrelated."""
    _, which, counts = np.unique(sample, return_inverse=True, return_counts=True)
    rates, variance = np.bincount(which, clicks) / counts, clicks.var()
    bends = np.diff(rates, 2) ** 2
    by_chance = variance * np.convolve(1 / counts, [1, 4, 1])[2:-2]
    surest = np.argsort(by_chance)[:_COMPARED_RATES]
    if len(surest) < _COMPARED_RATES or variance == 0:
        return False
    return bool(np.minimum(bends[surest] / by_chance[surest], 8).mean() > 2.5)  # chance gives 1


def _roughness(counts: Integers) -> float:
    """From 0 if neighbours' counts differ only by chance, to 1 if one of each pair has all the rows."""
    totals, gaps = (counts[1:] + counts[:-1]).astype(float), np.diff(counts).astype(float)
    weights = np.where(totals >= 6, np.minimum(totals, 30), 0)
    return float(((gaps**2 - totals) / (totals**2 - totals)) @ weights / (weights.sum() + 100))


def _never_repeats(column: Survey) -> bool:
    """A few rows may have been logged twice."""
    enough = column.present >= _ENOUGH_ROWS or column.name.lower() == "id"
    return enough and column.counts.sum() <= 1.02 * len(column.counts)


def _words(name: str) -> list[str]:
    """`userId`, `USER_ID`, `user.id2` and `userid` all give `user` and `id`."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    last = words[-1] if words else ""
    for ending in ("id", "code", "count", "days", "price"):
        if last.endswith(ending) and last != ending and not last.endswith((*_NO_IDS, "account")):
            return [*words[:-1], last.removesuffix(ending), ending]
    return words


def _hint(name: str) -> Literal["code", "amount"] | None:
    """The last word says the most, as in `price_code` and `id_count`, unless the first is a counter's."""
    words = _words(name)
    if len(words) > 1 and words[0] in ("n", "num", "count", "avg", "total") and words[-1] != "id":
        return "amount"
    for word in [*words[-1:], *words[:1]]:
        if word in _CODE_WORDS.split():
            return "code"
        if word in _AMOUNT_WORDS.split():
            return "amount"
    return None


def _flags(column: Survey, *roles: str) -> str:
    return "give " + " or ".join(f"--{role} {column.name!r}" for role in roles or ("categorical", "ignore"))
