"""A JSON request to batches: at once if it is small, and a piece at a time if not.

Decoders made for the model's own features do the usual work. What they refuse is decoded into plain
objects for `RequestReader`, which either reads them or says exactly where the fault is.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from dcn import json_text
from dcn.batch import Batch
from dcn.errors import BadValue
from dcn.json_columns import ColumnReader
from dcn.json_text import WHOLE_BYTES, Text
from dcn.names import shortened, unknown_name
from dcn.packing import ABSENT
from dcn.requests import PAUSE, BadRequest, Values

_MOST_CELLS = 1 << 19  # rows times features, in a request that is read at once
_MOST_LEARNED = 256
_UNFIT_FOR_FIELD = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_REFUSED = (msgspec.MsgspecError, BadValue, RecursionError, UnicodeError)


class JsonReader:
    """`columns` says how the protocol gives its columns, and `ignored` are its other keys."""

    def __init__(self, columns: ColumnReader, ignored: Sequence[str] = ()) -> None:
        self.columns, self.reader, self._ignored = columns, columns.reader, ignored
        self._width = len(self.reader.names)
        self._keys = ("instances", columns.key, "context", *ignored)
        self._whole_rows = min(self.reader.max_candidates, _MOST_CELLS // self._width)
        self._unused: list[str] = []  # names that callers send and that are passed over
        self._build_decoders()

        fields = [(key, Raw, ABSENT) for key in self._keys]
        self._parts_decoder = msgspec.json.Decoder(
            msgspec.defstruct("Parts", fields, forbid_unknown_fields=True)
        )

    def read(self, body: Text, layout: list[str]) -> Iterator[Batch]:
        """A body's batches, read as they are asked for. `layout` gets the key that held the candidates."""
        unused: set[str] = set()
        batches = self._at_once(body, layout, unused)
        if len(body) > WHOLE_BYTES:
            yield PAUSE
        if batches is None and (rewritten := json_text.standard(body)) is not body:
            body = rewritten
            batches = self._at_once(body, layout, unused)
        if batches is None:
            with json_text.refusals():
                yield from self._in_pieces(body, layout, unused)
        else:
            yield from batches
        if unused:
            self._learn(unused)

    def _at_once(self, body: Text, layout: list[str], unused: set[str]) -> list[Batch] | None:
        """The usual way. None if the request is large, unusual or wrong."""
        # Beside the rows, a request's objects are the request itself and its context.
        if len(body) > WHOLE_BYTES or json_text.most_objects(body) > self._whole_rows + 2:
            return None
        try:
            request = self._request_decoder.decode(body)
            context = None if request.context is None else self._values([request.context], unused)[0]
            if request.columns is None:
                if request.instances is None or len(request.instances) > self._whole_rows:
                    return None
                layout.append("instances")
                return [self.reader.pack(self._values(request.instances, unused), context, 0)]
            columns = self._values([request.columns], unused)[0]
            rows = next((len(column) for column in columns if type(column) is list), 0)
            if request.instances is not None or not 0 < rows <= self._whole_rows:
                return None
            layout.append(self.columns.key)
            if self.columns.broadcasts:
                named = {
                    name: it for name, it in zip(self.reader.names, columns, strict=True) if it is not ABSENT
                }
                return list(self.columns.from_objects(named, context, unused))
            return [self.reader.pack(columns, context, 0, rows)]
        except _REFUSED:
            return None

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
        if key not in parts:
            yield from (self._large_rows if large else self._small_rows)(parts["instances"], shared, unused)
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

    def _large_rows(self, instances: Raw, context: Values | None, unused: set[str]) -> Iterator[Batch]:
        if not json_text.is_array(instances):
            raise BadRequest("must be a list with one object for each candidate", ("instances",), "list_type")
        rows = json_text.items_of(instances, self.reader.max_candidates)
        self.reader.check_count(None if rows is None else len(rows), ("instances",))
        for first, stop in json_text.pieces_of(json_text.starts_of(rows or []), self.reader.piece_rows):
            yield PAUSE
            yield from self._piece((rows or [])[first:stop], first, context, unused)

    def _piece(self, rows: list[Any], first: int, context: Values | None, unused: set[str]) -> list[Batch]:
        if len(rows[0]) > WHOLE_BYTES:  # such a row is a piece by itself
            objects = [json_text.decoded(rows[0], ("instances", first), self.columns.object_hook)]
        else:
            text = b"[%b]" % b",".join(rows)
            try:
                return [
                    self.reader.pack(self._values(self._rows_decoder.decode(text), unused), context, first)
                ]
            except _REFUSED:
                objects = json_text.decode_any(text, self.columns.object_hook)
        return list(self.reader.row_batches(objects, context, unused, first))

    def _values(self, structs: Iterable[Any], unused: set[str]) -> Sequence[Values]:
        rows = list(map(astuple, structs))
        if not self._unused:
            return rows
        width = self._width
        if self.reader.on_extra:
            for at, name in enumerate(self._unused, width):
                if name not in self.reader.accepted and any(row[at] is not ABSENT for row in rows):
                    unused.add(name)
        return [row[:width] for row in rows]

    def _learn(self, unused: set[str]) -> None:
        """Report a request's unused names, and let the next request that has them go the fast way."""
        self.reader.report(unused)
        new = [
            it
            for it in unused.difference(self._unused)
            if it == shortened(it) and not _UNFIT_FOR_FIELD.search(it)
        ]
        room = _MOST_LEARNED - len(self._unused)
        if new := [name for at, name in enumerate(new) if at < room or name in self.reader.accepted]:
            self._unused += new
            self._build_decoders()

    def _build_decoders(self) -> None:
        """Unused names become fields only once seen, since cutting them off each row costs time."""
        # A feature whose name cannot be a field's gets one that nobody sends, and so takes the slow way.
        rename = {
            f"f{at}": secrets.token_hex() if _UNFIT_FOR_FIELD.search(name) else name
            for at, name in enumerate([*self.reader.names, *self._unused])
        }
        fields = [(field, Any if at < self._width else Raw, ABSENT) for at, field in enumerate(rename)]
        row: Any = msgspec.defstruct("Row", fields, rename=rename, forbid_unknown_fields=True, gc=False)
        parts = {"instances": list[row] | None, "columns": row | None, "context": row | None}
        request = msgspec.defstruct(
            "Request",
            [(key, kind, None) for key, kind in (parts | dict.fromkeys(self._ignored, Raw)).items()],
            rename={"columns": self.columns.key},
            forbid_unknown_fields=True,
            gc=False,
        )
        self._request_decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(request)
        self._rows_decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(list[row])
