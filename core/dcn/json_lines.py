"""JSON Lines. A line goes the way of a request's instance, so it means the same."""

import codecs
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import msgspec

from dcn import packing
from dcn.batch import Batch
from dcn.errors import BadValue
from dcn.parts import Choices, File, Part, clean_name, find_name

_BLOCK_BYTES = 1 << 21  # as Python objects, it grows about tenfold
_MOST_NAMES = 10_000
_REFUSED = (ValueError, RecursionError, msgspec.DecodeError)


class JsonLinesPart(Part):
    def __init__(self, file: File) -> None:
        # Any line may bring a new name. While none does, values are skipped and not built.
        keys: dict[str, None] = {}
        check = _decoder(keys, known_only=True)
        for line, block in file.blocks(_BLOCK_BYTES):
            lines, lines_down = _lines_of(block)
            if _fast(check, lines) is None:
                keys.update(dict.fromkeys(chain.from_iterable(_objects(file, line, lines, lines_down))))
                if len(keys) > _MOST_NAMES:
                    raise file.error(
                        line, f"from here on, the lines bring over {_MOST_NAMES:,} different names"
                    )
                check = _decoder(keys, known_only=True)
        self._keys = {clean_name(key): key for key in keys}
        if len(self._keys) < len(keys):
            twice = next(key for key in keys if self._keys[clean_name(key)] != key)
            raise file.error(1, f"the name {twice!r} is also written {self._keys[clean_name(twice)]!r}")
        super().__init__(file, self._keys)

    def batches(self, names: Sequence[str], choices: Choices) -> Iterator[Batch]:
        keys = [self._keys.get(find_name(name, self.own) or "", name) for name in names]
        absent = [name in choices.optional and not self.has(name) for name in names]
        defaults = {key: self.constant(key) for key in keys}
        decode, places = _decoder(defaults), [list(defaults).index(key) for key in keys]
        for line, block in self.file.blocks(_BLOCK_BYTES):
            lines, lines_down = _lines_of(block)
            if not lines:
                continue
            structs, locate = _fast(decode, lines), self.file.locator(line, lines_down)
            columns: list[Sequence[Any]]
            if structs is None:
                objects = _objects(self.file, line, lines, lines_down)
                columns = [list(map(methodcaller("get", *pair), objects)) for pair in defaults.items()]
            else:
                columns = [list(map(attrgetter(f"f{at}"), structs)) for at in range(len(defaults))]
            columns = [
                packing.ABSENT if gone else columns[at] for gone, at in zip(absent, places, strict=True)
            ]
            try:
                batch = packing.from_columns(names, columns, len(lines))
            except BadValue as error:
                reason = f"{error.reason}; leave the column out with --ignore"
                raise BadValue(reason, error.feature, error.row, locate(error.row or 0)) from None
            batch.locate = locate
            yield batch


Decoder = Callable[[bytes], Any]


def _decoder(defaults: Mapping[str, Any], known_only: bool = False) -> Decoder | None:
    """Decodes a line to the values of these keys. None if msgspec refuses one, such as one with a quote."""
    fields = [
        (f"f{at}", msgspec.Raw if known_only else Any, msgspec.field(default=default, name=key))
        for at, (key, default) in enumerate(defaults.items())
    ]
    try:
        row = msgspec.defstruct("Row", fields, forbid_unknown_fields=known_only, gc=False)
    except ValueError:
        return None
    return msgspec.json.Decoder(row).decode


def _fast(decode: Decoder | None, lines: list[bytes]) -> list[Any] | None:
    try:
        return None if decode is None else list(map(decode, lines))
    except _REFUSED:
        return None


def _lines_of(block: bytes) -> tuple[list[bytes], list[int] | None]:
    """The lines that are not blank, and if any was, how far down the block each one is."""
    # Files that were joined keep their byte-order marks.
    lines = (block if block.isascii() else block.replace(b"\n" + codecs.BOM_UTF8, b"\n")).splitlines()
    if all(map(bytes.strip, lines)):
        return lines, None
    kept = [at for at, text in enumerate(lines) if text.strip()]
    return [lines[at] for at in kept], kept


def _objects(file: File, line: int, lines: list[bytes], lines_down: list[int] | None) -> list[dict[str, Any]]:
    """The slow way, which also reads NaN as Python writes it, and names a bad line."""
    objects = _fast(msgspec.json.Decoder(dict[str, Any]).decode, lines)
    if objects is not None:
        return objects
    objects = []
    for at, text in zip(lines_down or range(len(lines)), lines, strict=True):
        try:
            objects.append(json.loads(text.decode()))
        except _REFUSED as error:
            reason = getattr(error, "msg", error)
            raise file.error(line + at, f"each line must be one whole JSON object ({reason})") from None
        if not isinstance(objects[-1], dict):
            raise file.error(line + at, "each line must be one JSON object")
    return objects
