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
