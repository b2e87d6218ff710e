"""One file of a log: its bytes in bounded blocks, and what every format's reader has in common."""

import codecs
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from dcn.batch import Batch
from dcn.columns import side_by_side
from dcn.errors import DataError
from dcn.tables import BATCH_ROWS, column_of

HEAD_BYTES = 1 << 16
BLOCK_BYTES = 1 << 23  # at most, unless one row is longer
ROW_BYTES = 1 << 26

_CODECS = {rb"\x1f\x8b": "gzip", rb"\x28\xb5\x2f\xfd": "zstd", rb"BZh[1-9]1AY": "bz2"}


def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\ufeff", "").strip())


def folded(name: str) -> str:
    """A name without its case and padding."""
    return clean_name(name).casefold()


def find_name(name: str, names: Collection[str]) -> str | None:
    """How `names` spells a name: exactly, or else in the only way that differs by case and padding."""
    if name in names:
        return name
    wanted = folded(name)
    alike = [other for other in names if folded(other) == wanted]
    return alike[0] if len(alike) == 1 else None


def line_count(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10)) or data.count(b"\r")


@dataclass(frozen=True)
class Choices:
    """What only the caller knows about the columns that it asks for."""

    optional: Collection[str] = ()  # absent, where a file lacks them
    lists: Collection[str] = ()  # `1,2` in these is two values, never a decimal
    keep_empty: bool = False  # a line of nothing but separators is a row, not a blank line


class File:
    """A file's content, unpacked if it is compressed, whatever its name says."""

    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0
        with self.reporting():
            self.size = path.stat().st_size  # every pass stops here, even if the file is still growing
            with path.open("rb") as raw:
                magic = raw.read(8)
        self.codec = next((codec for pattern, codec in _CODECS.items() if re.match(pattern, magic)), None)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn what the system and Arrow raise into an error that names the file."""
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            reason = getattr(error, "strerror", None) or f"it is cut short or damaged ({error})"
            raise DataError(f"{self.path} cannot be read: {reason}") from None

    @contextmanager
    def opened(self) -> Iterator[tuple[Any, Any]]:
        """The file as stored, and its content."""
        with self.reporting(), pa.OSFile(os.fsencode(self.path)) as stored:
            yield stored, pa.CompressedInputStream(stored, self.codec) if self.codec else stored

    def head(self) -> bytes:
        with self.opened() as (_, content):
            return bytes(content.read(HEAD_BYTES)).removeprefix(codecs.BOM_UTF8)

    def blocks(self, most_bytes: int = BLOCK_BYTES) -> Generator[tuple[int, bytes], None, None]:
        """Whole lines of UTF-8, about a batch at a time, each block with the number of its first line."""
        line, rest, size = 1, b"", HEAD_BYTES
        with self.opened() as (stored, content):
            while chunk := content.read(size if self.codec else min(size, self.size - stored.tell())):
                self.position = stored.tell()
                # A last \r may be half of \r\n.
                cut = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
                if not cut:
                    rest, size = rest + chunk, min(2 * size, BLOCK_BYTES)
                    if len(rest) > ROW_BYTES:
                        raise self.error(line, f"the line is longer than {ROW_BYTES >> 20} MiB")
                    continue
                block, rest = rest + memoryview(chunk)[:cut], chunk[cut:]
                lines = line_count(block)
                yield line, self._checked(block, line)
                line, size = line + lines, min(BATCH_ROWS * len(block) // lines, most_bytes)
        if rest:
            yield line, self._checked(rest + b"\n", line)

    def _checked(self, block: bytes, line: int) -> bytes:
        fault = block.find(b"\0")
        try:
            if fault < 0 and not block.isascii():
                block.decode()
        except UnicodeDecodeError as error:
            fault = error.start
        if fault >= 0:
            raise self.error(
                line + line_count(block[:fault]), "this is not UTF-8 text; save the file as UTF-8"
            )
        return block.removeprefix(codecs.BOM_UTF8)

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def error(self, line: int, reason: str) -> DataError:
        return DataError(f"{self.place(line)}: {reason}")

    def locator(self, line: int, lines_down: Sequence[int] | None = None) -> Callable[[int], str]:
        """Places the rows of a block. With no `lines_down`, each row is one line."""
        return lambda row: self.place(line + (row if lines_down is None else int(lines_down[row])))


class Part(ABC):
    """A file in one of the formats. Its batches count rows from 0, in `first_row` and in `locate`."""

    def __init__(self, file: File, names: Iterable[str]) -> None:
        self.file = file
        self.own = list(names)
        self.lists: set[str] = set()  # columns known to hold lists before they are read
        # Spark and Hive keep the columns that they partition by in the folders' names.
        pairs = (folder.split("=", 1) for folder in file.path.parent.parts if "=" in folder[1:])
        self.partition: Mapping[str, str | None] = {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in pairs
            if find_name(unquote(key), self.own) is None
        }

    def has(self, name: str) -> bool:
        return find_name(name, [*self.own, *self.partition]) is not None

    def constant(self, name: str) -> str | None:
        """The value of a column that is not in the file itself."""
        return self.partition.get(find_name(name, self.partition) or "")

    @abstractmethod
    def batches(self, names: Sequence[str], choices: Choices) -> Iterator[Batch]: ...


def batch_of(part: Part, names: Sequence[str], arrays: Sequence[Any], rows: int) -> Batch:
    """Arrow arrays side by side. None stands for a column that is not in the file itself."""
    columns = []
    for name, array in zip(names, arrays, strict=True):
        if array is None and part.has(name):
            array = pa.repeat(pa.scalar(part.constant(name), pa.string()), rows)
        try:
            columns.append(None if array is None else column_of(array))
        except (DataError, pa.ArrowException) as error:
            raise DataError(
                f"{part.file.path}: column {name!r} {error}; leave it out with --ignore"
            ) from None
    return side_by_side(names, columns, rows)
