"""Parquet files, a batch at a time."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pyarrow import parquet

from dcn.batch import Batch
from dcn.errors import DataError
from dcn.parts import BLOCK_BYTES, Choices, File, Part, batch_of, clean_name, find_name
from dcn.tables import BATCH_ROWS, holds_lists


class ParquetPart(Part):
    def __init__(self, file: File) -> None:
        with _opened(file) as table:
            schema = table.schema_arrow
        super().__init__(file, map(clean_name, schema.names))
        self._stored = dict(zip(self.own, schema.names, strict=True))
        self.lists = {clean_name(field.name) for field in schema if holds_lists(field.type)}
        if len(self._stored) < len(self.own):
            twice = next(name for name in self.own if self.own.count(name) > 1)
            raise DataError(f"{file.path} has two columns named {twice!r}")

    def batches(self, names: Sequence[str], choices: Choices) -> Iterator[Batch]:
        stored = [self._stored.get(find_name(name, self.own) or "") for name in names]
        wanted = list(dict.fromkeys(name for name in stored if name is not None))
        with _opened(self.file) as table:
            facts, done = table.metadata, 0
            size = sum(facts.row_group(at).total_byte_size for at in range(facts.num_row_groups))
            rows = min(max(BLOCK_BYTES * facts.num_rows // max(size, 1), 1), BATCH_ROWS)
            for found in table.iter_batches(rows, columns=wanted, use_threads=False):
                arrays = [None if name is None else found.column(name) for name in stored]
                batch = batch_of(self, names, arrays, found.num_rows)
                batch.locate = partial(self._place, done)
                done += batch.rows
                self.file.position = self.file.size * done // facts.num_rows
                yield batch

    def _place(self, before: int, row: int) -> str:
        return f"{self.file.path}, row {before + row + 1}"


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    # Without a buffer's size, Arrow reads whole row groups, which may be gigabytes.
    reader = partial(
        parquet.ParquetFile, pre_buffer=False, buffer_size=1 << 18, page_checksum_verification=True
    )
    with file.opened() as (_, content):
        if not file.codec:
            with reader(str(file.path)) as table:
                yield table
            return
        with tempfile.NamedTemporaryFile(prefix="dcn-") as copy:  # Parquet is read from its end
            shutil.copyfileobj(content, copy, BLOCK_BYTES)
            copy.flush()
            with reader(copy.name) as table:
                yield table
