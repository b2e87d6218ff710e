"""Numbers in files with semicolons, whose writers put a comma where the encoder expects a point."""

from collections.abc import Callable
from typing import Any

from pyarrow import compute

from dcn.errors import BadValue

_DECIMAL = r"^\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*$"
_GROUPED = r"^\s*[-+]?[1-9]\d{0,2}([.' \x{a0}\x{202f}]\d{3})+,\d+\s*$"
_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*$"
_LIST = r"^\s*\d+(,\d+){2,}\s*$"


class DecimalCommas:
    """Converts one file's columns, block by block, and refuses what could be read in two ways."""

    def __init__(self) -> None:
        self._with_commas: set[str] = set()
        self._with_points: set[str] = set()  # where a point was certainly a decimal point, or no number's
        self._with_lists: set[str] = set()
        self._doubtful: dict[str, BadValue] = {}

    def convert(self, name: str, texts: Any, locate: Callable[[int], str]) -> Any:
        def refusal(pattern: str, reason: str) -> BadValue | None:
            row = compute.index(compute.match_substring_regex(texts, pattern), True).as_py()
            return None if row < 0 else BadValue(f"{texts[row].as_py()!r} {reason}", name, row, locate(row))

        converted, advice = texts, "save the file without thousands separators"
        content = b"".join(chunk.buffers()[2] or b"" for chunk in texts.chunks)
        if b"." in content:
            if name not in self._with_points and _count(texts, r"\.") > _count(texts, _THOUSANDS):
                self._with_points.add(name)
            reason = f"may have a thousands separator, since the file has decimal commas; {advice}"
            if name not in self._doubtful and (doubt := refusal(_THOUSANDS, reason)):
                self._doubtful[name] = doubt
        if b"," in content and name not in self._with_lists:
            decimals = compute.match_substring_regex(texts, _DECIMAL)
            if compute.sum(decimals).as_py() < content.count(b","):  # some comma is not a decimal's
                if error := refusal(_GROUPED, f"is ambiguous; {advice}"):
                    raise error
                if error := refusal(_LIST, "is a list, but rows above read as decimals; name it in --multi"):
                    if name in self._with_commas:
                        raise error
                    self._with_lists.add(name)
            if name not in self._with_lists and compute.any(decimals).as_py():
                self._with_commas.add(name)
                converted = compute.if_else(decimals, compute.replace_substring(texts, ",", "."), texts)
        for column, doubt in self._doubtful.items():
            if column in self._with_commas or (self._with_commas and column not in self._with_points):
                raise doubt
        return converted


def _count(texts: Any, pattern: str) -> int:
    return int(compute.sum(compute.match_substring_regex(texts, pattern)).as_py() or 0)
