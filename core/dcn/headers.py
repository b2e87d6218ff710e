"""Finding a delimited file's separator and header, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from dcn.parts import File, clean_name, folded

SEPARATORS = ",\t;|\x01"  # the last is Hive's
_TITLE_LINES = 100
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    written: list[str]  # the header line's fields: none if the file has no header
    lines: int  # above the first row


def find_header(file: File, columns: Sequence[str] | None, anchors: Sequence[str]) -> Header:
    """The header is the line that names the most `anchors`. Without one, the names are `columns`."""
    with closing(file.blocks()) as blocks:
        lines: list[bytes] = []
        for _, block in blocks:
            lines += block.splitlines()
            if sum(map(len, lines)) > 1 << 15 and len(lines) > 2:
                break
    texts = {at: line.decode() for at, line in enumerate(lines) if line.strip()}
    if not texts:
        return Header(",", [], [], len(lines))
    texts = dict(list(texts.items())[:_TITLE_LINES])
    wanted = {folded(name) for name in (*anchors, *(columns or ()))}
    separator = max(SEPARATORS, key=lambda separator: _fit(list(texts.values()), separator, wanted))
    rows = {at: _fields(text, separator) for at, text in texts.items()}
    width = _usual_width(list(rows.values()))
    named = {at: _named(row, wanted) for at, row in rows.items()}
    at = max(rows, key=lambda at: (named[at] > 0 and len(rows[at]) >= width, named[at]))
    if not named[at]:
        at = next(iter(rows))
        if columns:
            return _positional(file, separator, at, rows[at], columns)
        at = next((at for at, row in rows.items() if _is_full(row, width)), at)
        if any(map(_is_number, rows[at])):
            expected = f" that names {anchors[0]!r}" if anchors else ""
            raise file.error(
                at + 1,
                f"this looks like data, and the file has no header line{expected}; "
                "add one, or give --preset criteo for Criteo's raw files",
            )
    for above, row in rows.items():
        if above < at and _is_full(row, len(rows[at])) and len(row) > 1 and not row[0].startswith("#"):
            raise file.error(
                above + 1, f"this looks like a row, but the header is below it, on line {at + 1}"
            )
    names = _names(rows[at])
    for name, count in Counter(names).items():
        if count > 1:
            raise file.error(at + 1, f"two columns are named {name!r}")
    below = [row for number, row in rows.items() if number > at]
    if below and all(len(row) == len(names) + 1 and not row[-1].strip() for row in below):
        names.append(f"Unnamed: {len(names)}")  # the rows end with a separator, and the header does not
    return Header(separator, names, rows[at], at + 1)


def _positional(file: File, separator: str, at: int, row: list[str], columns: Sequence[str]) -> Header:
    if len(row) not in (len(columns), len(columns) - 1):
        raise file.error(at + 1, f"expected {len(columns)} fields or a header, but found {len(row)} fields")
    names = list(columns[-len(row) :])  # a file that is only to be scored lacks the label, which is first
    if all(field.strip() and not _is_number(field) for field in row):
        return Header(separator, names, row, at + 1)  # a header in other words
    return Header(separator, names, [], 0)


def _fields(text: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a field longer than the module allows
        return text.split(separator)


def _names(row: list[str]) -> list[str]:
    """Unnamed columns are called what pandas calls them. NumPy writes its header as a comment."""
    row = [row[0].removeprefix("# "), *row[1:]]
    return [clean_name(field) or f"Unnamed: {at}" for at, field in enumerate(row)]


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def _named(row: list[str], wanted: set[str]) -> int:
    return len(wanted & {folded(name) for name in _names(row)})


def _fit(texts: list[str], separator: str, wanted: set[str]) -> tuple[bool, int, int]:
    """Whether a separator lays a wanted name bare, how many lines it cuts alike, and into how many fields."""
    rows = [row for text in texts if separator in text and len(row := _fields(text, separator)) > 1]
    width = _usual_width(rows) if rows else 0
    return any(_named(row, wanted) for row in rows), sum(len(row) == width for row in rows), width


def _is_full(row: list[str], width: int) -> bool:
    """Unlike a title, even one that a spreadsheet has padded with separators."""
    return len(row) == width and 2 * sum(bool(field.strip()) for field in row) > width


def _is_number(field: str) -> bool:
    return len(field) < 40 and _NUMBER.fullmatch(field.strip()) is not None
