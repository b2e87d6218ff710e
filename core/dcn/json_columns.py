"""Columns that are too long to decode at once, cut into batches while they are still text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from dcn import json_text
from dcn.batch import Batch
from dcn.compiled import Ids
from dcn.errors import BadValue
from dcn.json_text import TOO_HEAVY, WHOLE_BYTES, ObjectHook, Text
from dcn.names import shortened
from dcn.packing import ABSENT
from dcn.requests import PAUSE, BadRequest, RequestReader, TooLarge, Values, common_length


@dataclass(slots=True)
class _Column:
    """Value `i` is `text[starts[i]:starts[i + 1] - 1]`."""

    text: bytes
    starts: Ids


@dataclass(frozen=True)
class ColumnReader:
    reader: RequestReader
    key: str = "columns"  # where a request holds its columns
    broadcasts: bool = False  # a column of one value, or a bare value, stands for all candidates
    object_hook: ObjectHook | None = None

    def from_objects(self, columns: Any, context: Values | None, unused: set[str]) -> Iterator[Batch]:
        if isinstance(columns, dict):
            lengths = {name: len(it) if isinstance(it, list) else None for name, it in columns.items()}
            self.reader.check_count(max(filter(None, lengths.values()), default=0), (self.key,))
            if shared := {name: columns[name] for name in self._shared(lengths)}:
                context = self._widened(context, shared, unused)
                columns = {name: column for name, column in columns.items() if name not in shared}
        return self.reader.column_batches(columns, context, unused, self.key)

    def from_texts(
        self, texts: Mapping[str, Text], context: Values | None, unused: set[str], rows: int | None = None
    ) -> Iterator[Batch]:
        """`rows` is the length that the columns claim to have, if they do."""
        self.reader.values_of(texts, (self.key,), unused)
        columns: dict[str, _Column] = {}
        lengths: dict[str, int | None] = {}
        for name in [name for name in self.reader.names if name in texts] or list(texts)[:1]:
            yield PAUSE
            lengths[name] = None
            if json_text.is_array(texts[name]):
                columns[name] = self._cut(texts[name], name)
                lengths[name] = len(columns[name].starts) - 1
            if rows is not None and lengths[name] != rows:
                raise BadRequest(f"its data does not hold the {rows} values of its shape", self._place(name))
        for name in self._shared(lengths):
            value = json_text.decoded(texts[name], self._place(name), self.object_hook)
            context = self._widened(context, {name: value}, unused)
            del lengths[name]
        starts = np.zeros(common_length(lengths, self.key) + 1, np.int64)
        columns = {name: columns[name] for name in lengths}
        for column in columns.values():
            starts += column.starts
        for first, stop in json_text.pieces_of(starts, self.reader.piece_rows):
            yield PAUSE
            if starts[stop] - starts[first] > WHOLE_BYTES:  # such a row is a piece by itself
                sizes = {name: it.starts[stop] - it.starts[first] for name, it in columns.items()}
                raise TooLarge(TOO_HEAVY, (*self._place(max(sizes, key=sizes.__getitem__)), first))
            piece = {
                name: b"[%b]" % it.text[it.starts[first] : it.starts[stop] - 1]
                for name, it in columns.items()
            }
            yield self._batch(piece, context, first, stop - first)

    def _cut(self, text: Text, name: str) -> _Column:
        items = json_text.items_of(text, self.reader.max_candidates)
        self.reader.check_count(None if items is None else len(items), self._place(name))
        return _Column(b",".join(items or ()), json_text.starts_of(items or ()).astype(np.int32))

    def _batch(self, piece: dict[str, bytes], context: Values | None, first_row: int, rows: int) -> Batch:
        texts = [piece.get(name) for name in self.reader.names]
        try:
            columns = [msgspec.json.decode(text) if text else ABSENT for text in texts]
            return self.reader.pack(columns, context, first_row, rows)
        except (msgspec.MsgspecError, BadValue):
            columns = [json_text.decode_any(it, self.object_hook) if it else ABSENT for it in texts]
            return self.reader.pack(columns, context, first_row, rows)

    def _shared(self, lengths: Mapping[str, int | None]) -> list[str]:
        if not self.broadcasts:
            return []
        single = (None, 1) if set(lengths.values()) - {None, 1} else (None,)
        return [name for name, length in lengths.items() if length in single]

    def _widened(self, context: Values | None, shared: dict[str, Any], unused: set[str]) -> Values:
        """The context with more features in it."""
        firsts = {name: it[0] if isinstance(it, list) else it for name, it in shared.items()}
        values = list(self.reader.values_of(firsts, (self.key,), unused))
        for at, value in enumerate(context or ()):
            if value is not ABSENT:
                if values[at] is not ABSENT:
                    raise BadRequest("is also in the context", self._place(self.reader.names[at]))
                values[at] = value
        return values

    def _place(self, name: str) -> tuple[str, str]:
        return self.key, shortened(name)
