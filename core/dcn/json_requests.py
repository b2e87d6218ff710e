"""A JSON request to batches: at once if it is small, and a piece at a time if not.

`TapeReader` does the usual work. What it declines is decoded into plain objects for `RequestReader`,
which either reads them or says exactly where the fault is.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from dcn import json_text
from dcn.batch import Batch
from dcn.json_columns import ColumnReader
from dcn.json_text import WHOLE_BYTES, Text
from dcn.names import shortened, unknown_name
from dcn.packing import ABSENT
from dcn.requests import PAUSE, BadRequest, Values
from dcn.tape_requests import TapeReader


class JsonReader:
    """`columns` says how the protocol gives its columns, and `ignored` are its other keys."""

    def __init__(self, columns: ColumnReader, ignored: Sequence[str] = ()) -> None:
        self.columns, self.reader = columns, columns.reader
        self._keys = ("instances", columns.key, "context", *ignored)
        self._tape = TapeReader(self.reader, columns.key, columns.broadcasts, ignored)
        fields = [(key, Raw, ABSENT) for key in self._keys]
        self._parts_decoder = msgspec.json.Decoder(
            msgspec.defstruct("Parts", fields, forbid_unknown_fields=True)
        )

    def read(self, body: Text, layout: list[str]) -> Iterator[Batch]:
        """A body's batches, read as they are asked for. `layout` gets the key that held the candidates."""
        unused: set[str] = set()
        batch = self._tape.read(body, layout, unused)
        if len(body) > WHOLE_BYTES:
            yield PAUSE
        if batch is None and (rewritten := json_text.standard(body)) is not body:
            body = rewritten
            batch = self._tape.read(body, layout, unused)
        if batch is None:
            with json_text.refusals():
                yield from self._in_pieces(body, layout, unused)
        else:
            yield batch
        if unused:
            self.reader.report(unused)

    def _in_pieces(self, body: Text, layout: list[str], unused: set[str]) -> Iterator[Batch]:
        key, large = self.columns.key, len(body) > WHOLE_BYTES
        if large:
            yield PAUSE
        parts = self._large_parts(body) if large else self._small_parts(body)
        if ("instances" in parts) == (key in parts):
            raise BadRequest(f"give the candidates as either instances or {key}", (), "missing")
        context = parts.get("context")
        if large:
            yield PAUSE
            context = context and json_text.decoded(context, ("context",), self.columns.object_hook)
        shared = self.reader.context_of(context, unused)
        layout.append(key if key in parts else "instances")
        if key not in parts and large:
            yield from self._large_rows(parts, shared, unused)
        elif key not in parts:
            yield from self._small_rows(parts["instances"], shared, unused)
        elif large:
            yield from self.columns.from_texts(json_text.members_of(parts[key], (key,)), shared, unused)
        else:
            yield from self.columns.from_objects(parts[key], shared, unused)

    def _small_parts(self, body: Text) -> dict[str, Any]:
        parts = json_text.decoded(body, (), self.columns.object_hook)
        if not isinstance(parts, dict):
            raise BadRequest("must be a JSON object", (), "dict_type")
        for key in parts:
            if key not in self._keys:
                raise BadRequest(unknown_name(key, self._keys, "key"), (shortened(key),), "extra_forbidden")
        return {key: part for key, part in parts.items() if part is not None}

    def _large_parts(self, body: Text) -> dict[str, Any]:
        parts = zip(self._keys, astuple(self._parts_decoder.decode(body)), strict=True)
        return {key: part for key, part in parts if part is not ABSENT and part != Raw(b"null")}

    def _small_rows(self, instances: Any, context: Values | None, unused: set[str]) -> Iterator[Batch]:
        self.reader.check_count(len(instances) if isinstance(instances, list) else 0, ("instances",))
        return self.reader.row_batches(instances, context, unused)

    def _large_rows(self, parts: dict[str, Raw], context: Values | None, unused: set[str]) -> Iterator[Batch]:
        instances, shared = parts["instances"], parts.get("context", b"null")
        if not json_text.is_array(instances):
            raise BadRequest("must be a list with one object for each candidate", ("instances",), "list_type")
        rows = json_text.items_of(instances, self.reader.max_candidates)
        self.reader.check_count(None if rows is None else len(rows), ("instances",))
        for first, stop in json_text.pieces_of(json_text.starts_of(rows or []), self.reader.piece_rows):
            yield PAUSE
            piece, hook = (rows or [])[first:stop], self.columns.object_hook
            if len(piece[0]) > WHOLE_BYTES:  # such a row is a piece by itself
                raise json_text.too_heavy(piece[0], ("instances", first))
            text = b"[%b]" % b",".join(piece)
            if batch := self._tape.read(b'{"context":%b,"instances":%b}' % (shared, text), [], unused):
                batch.first_row = first
                yield batch
            else:
                yield from self.reader.row_batches(json_text.decode_any(text, hook), context, unused, first)
