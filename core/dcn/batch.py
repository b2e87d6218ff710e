"""Raw values from any source in one form. Nothing here interprets a value: the encoder does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dcn.compiled import Bytes, Integers, inlined
from dcn.errors import BadValue

# A cell is a tag and a 64-bit value. The tag says what the value holds:
MISSING = 0  # nothing
TEXT = 1  # (start in `text` << LENGTH_BITS) | length, of UTF-8
INT = 2  # the integer
UINT = 3  # the bits of an unsigned integer
FLOAT = 4  # the bits of a float64
SINGLE = 5  # the bits of a float64 that was stored as float32, and so is exact only up to 2**24
BOOL = 6  # 0 or 1
NORMAL = 7  # TEXT that the encoder has already put in Unicode normal form

LENGTH_BITS = 28
LENGTH_MASK = (1 << LENGTH_BITS) - 1
LIST_LIMIT = 1000

# The columns of `Batch.layout`.
FIRST, STRIDE, PRESENT = range(3)


@dataclass(slots=True)
class Column:
    """One column on its way into a batch. Text starts count from the start of its own `text`."""

    tags: Bytes
    values: Integers
    text: Bytes | None = None
    offsets: Integers | None = None  # where each row's cells start and end; None means one cell a row
    shared: bool = False  # context: one row that stands for all


@dataclass(slots=True)
class Batch:
    """Named columns of cells, in flat arrays, so that one compiled call can read them all.

    Row `r` of column `c` is the slot `layout[c, FIRST] + r * layout[c, STRIDE]`, and a slot holds the
    cells `offsets[slot]:offsets[slot + 1]`: none if missing, one for a single value, more for a list.
    Context columns and absent ones have a stride of 0. Compiled code trusts every offset.
    """

    names: Sequence[str]
    rows: int
    layout: Integers
    offsets: Integers
    tags: Bytes
    values: Integers
    text: Bytes  # read-only, so that each loop is compiled for one type
    first_row: int = 0  # of this batch in the request or file that it is part of
    locate: Callable[[int], str] | None = None  # for a file: turns such a row number into "file, line"
    list_limit: int = LIST_LIMIT

    @classmethod
    def of(cls, names: Sequence[str], columns: Sequence[Column | None], rows: int) -> "Batch":
        """Put columns side by side. None is a column that is absent."""
        given = [column for column in columns if column is not None]
        cell_count = sum(len(column.tags) for column in given)
        layout = np.zeros((len(columns), 3), np.int64)
        offsets = np.zeros(2 + sum(1 if column.shared else rows for column in given), np.int64)
        tags, values = np.empty(cell_count, np.uint8), np.empty(cell_count, np.int64)
        texts = [np.empty(0, np.uint8)]
        slot, cell, text_size = 1, 0, 0  # slot 0 stays empty, for the absent columns
        for index, column in enumerate(columns):
            if column is None:
                continue
            slots, end = 1 if column.shared else rows, cell + len(column.tags)
            ends = np.arange(1, len(column.tags) + 1) if column.offsets is None else column.offsets[1:]
            if len(ends) != slots:
                raise ValueError(f"column {names[index]!r} has {len(ends)} rows, not {slots}")
            layout[index] = slot, not column.shared, True
            np.add(ends, cell, out=offsets[slot + 1 : slot + 1 + slots])
            tags[cell:end], values[cell:end] = column.tags, column.values
            if column.text is not None:
                values[cell:end] += (column.tags == TEXT) * (text_size << LENGTH_BITS)
                texts.append(column.text)
                text_size += len(column.text)
            slot, cell = slot + slots, end
        return cls(names, rows, layout, offsets, tags, values, read_only(np.concatenate(texts)))

    def cells(self, column: int, row: int) -> range:
        slot = self.layout[column, FIRST] + row * self.layout[column, STRIDE]
        return range(self.offsets[slot], self.offsets[slot + 1])

    def raw(self, cell: int) -> str | int | float | bool | None:
        """A cell as the Python value that it came from, for messages and logs."""
        tag, value = self.tags[cell], int(self.values[cell])
        if tag in (TEXT, NORMAL):
            return self.bytes_of(cell).decode(errors="replace")
        if tag in (FLOAT, SINGLE):
            return float(self.values[cell].view(np.float64))
        return {INT: value, UINT: value % 2**64, BOOL: bool(value)}.get(int(tag))

    def bytes_of(self, cell: int) -> bytes:
        start, length = divmod(int(self.values[cell]), 1 << LENGTH_BITS)
        return self.text[start : start + length].tobytes()

    def refusal(self, column: int, row: int, reason: str, error: type[BadValue] = BadValue) -> BadValue:
        """The error for one value, placed as the user knows it."""
        if self.layout[column, STRIDE] == 0:
            return error(reason, self.names[column], None)
        row += self.first_row
        return error(reason, self.names[column], row, self.locate(row) if self.locate else None)


def read_only(text: Bytes) -> Bytes:
    text.flags.writeable = False
    return text


@inlined
def slot_of(layout: Integers, column: int, row: int) -> int:
    return int(layout[column, FIRST] + row * layout[column, STRIDE])
