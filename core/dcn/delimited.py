"""CSV and TSV. Arrow cuts blocks of whole rows into text fields, and only the encoder interprets them.

Arrow forgives broken quotes, which can turn many lines into one row, so quotes are checked first.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, csv

from dcn.batch import Batch
from dcn.cpus import available_cpus
from dcn.decimal_commas import DecimalCommas
from dcn.errors import DataError
from dcn.headers import find_header
from dcn.parts import Choices, File, Part, batch_of, find_name, folded, line_count
from dcn.threads import map_in_order

Rows = NDArray[np.int64]

_MOST_THREADS = 4
_QUOTED_BYTES = 1 << 22  # of a row that runs over several lines
_PADDING = ' \t\ufeff"'  # a byte-order mark keeps a quote after it from being one
_QUOTE_ADVICE = 'put a value that holds a quote inside quotes, and write the quote twice ("")'


class DelimitedPart(Part):
    def __init__(self, file: File, columns: Sequence[str] | None, anchors: Sequence[str]) -> None:
        self._header = find_header(file, columns, anchors)
        super().__init__(file, self._header.names)
        self._separator = separator = self._header.separator.encode()
        self._keys = [str(at) for at in range(len(self.own))]
        cut = b"\\x%02x" % separator[0]
        field = rb'(?:"(?:[^"]|"")*" *|[^"%b\r\n][^%b\r\n]*|)' % (cut, cut)
        self._sound_block = (rb"\A(?:%b[%b\r\n])*\z" % (field, cut)).decode()  # for Arrow's fast engine
        field = rb'(?:"(?:[^"]++|"")*+" *+|(?!")[^%b\r\n]*+)' % cut
        self._row = re.compile(rb"(%b(?:%b%b)*+)(?:\r\n|\r|\n)" % (field, cut, field))
        self._whole_rows = re.compile(rb"(?:%b(?:%b%b)*+[\r\n])*+" % (field, cut, field))
        self._open_row = re.compile(rb'(?:%b%b)*+"(?:[^"]++|"")*+' % (field, cut))
        self._padded_quote = re.compile(rb'(?<![^%b\r\n]) *+("(?:[^"]++|"")*+"?)' % cut)

    def batches(self, names: Sequence[str], choices: Choices) -> Iterator[Batch]:
        found = [find_name(name, self.own) for name in names]
        places = [None if name is None else self.own.index(name) for name in found]
        decimals = DecimalCommas() if self._separator == b";" else None

        def batch_from(numbered: tuple[int, bytes]) -> Batch:
            table, locate = self._rows(*numbered, choices.keep_empty)
            arrays = [None if at is None else table.column(at) for at in places]
            for at, name in enumerate(names):
                if decimals and arrays[at] is not None and name not in choices.lists:
                    arrays[at] = decimals.convert(name, arrays[at], locate)
            return replace(batch_of(self, names, arrays, table.num_rows), locate=locate)

        threads = 1 if decimals else min(available_cpus(), _MOST_THREADS)  # decimals depend on earlier rows
        return map_in_order(batch_from, self._blocks(), threads)

    def _rows(self, line: int, block: bytes, keep_empty: bool) -> tuple[Any, Callable[[int], str]]:
        """A block's rows as an Arrow table of texts, and what places them."""
        try:
            table = self._read(block)
        except pa.ArrowInvalid:
            block = self._without_blanks(line, block)
            with self.file.reporting():
                table = self._read(block)
        locate = self._locator(line, block, table.num_rows)
        if b'"' in block and table.num_rows != line_count(block):
            self._check_swallowed(table, locate)
        skipped = self._repeated_headers(table, locate)
        if not keep_empty:
            skipped = np.union1d(skipped, self._empty_rows(table))
        if not len(skipped):
            return table, locate
        kept = np.delete(np.arange(table.num_rows), skipped)
        return table.take(kept), lambda row: locate(int(kept[row]))

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        """Blocks below the header that end where a row ends, which is not at every line break."""
        rest, first, to_skip = b"", 0, self._header.lines
        for line, block in self.file.blocks():
            if to_skip:
                above = block.splitlines(keepends=True)[:to_skip]
                size, to_skip = sum(map(len, above)), to_skip - len(above)
                line, block = line + line_count(block[:size]), block[size:]
            line, block, rest = first if rest else line, rest + block, b""
            if b'"' in block:
                if self._separator + b' "' in block or self._separator + b"  " in block:
                    block = self._padded_quote.sub(rb"\1", block)
                if not compute.match_substring_regex(
                    pa.scalar(block, pa.binary()), self._sound_block
                ).as_py():
                    whole = self._whole_rows.match(block)
                    end = whole.end() if whole else 0
                    block, rest, first = block[:end], block[end:], line + line_count(block[:end])
                    if not self._open_row.fullmatch(rest) or len(rest) > _QUOTED_BYTES:
                        raise self.file.error(
                            first, f"a quote is not closed where its field ends; {_QUOTE_ADVICE}"
                        )
            if block:
                yield line, block
        if rest:
            raise self.file.error(first, f"a quote is opened and never closed; {_QUOTE_ADVICE}")

    def _without_blanks(self, line: int, block: bytes) -> bytes:
        """For a block that Arrow refused: empty the lines that only look blank, or name the bad row."""
        kept = []
        for match in self._row.finditer(block):
            row = match[1]
            unquoted = self._padded_quote.sub(b"", row) if b'"' in row else row
            width = unquoted.count(self._separator) + 1
            if width != len(self.own) and row.strip(b" \t\x1a" + self._separator):
                shown = row[:60].decode(errors="ignore") + ("…" if len(row) > 60 else "")
                raise self.file.error(
                    line + line_count(block[: match.start()]),
                    f"expected {len(self.own)} fields, but found {width}: {shown!r}",
                )
            kept.append(match[0] if width == len(self.own) else match[0][len(row) :])
        return b"".join(kept)

    def _read(self, block: bytes) -> Any:
        return csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=self._keys),
            csv.ParseOptions(delimiter=self._header.separator, newlines_in_values=True),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(self._keys, pa.string())),
        )

    def _locator(self, line: int, block: bytes, rows: int) -> Callable[[int], str]:
        if rows == line_count(block):
            return self.file.locator(line)

        def locate(row: int) -> str:
            starts = [match.start() for match in self._row.finditer(block) if match[1]]
            return self.file.place(line + line_count(block[: starts[row]]))

        return locate

    def _check_swallowed(self, table: Any, locate: Callable[[int], str]) -> None:
        """Two stray quotes in one column make the rows between them into a single value."""
        for column in table.columns:
            breaks = compute.count_substring_regex(column, r"[\r\n]+").to_numpy()
            cuts = compute.count_substring(column, self._header.separator).to_numpy()
            for row in np.flatnonzero((cuts > 0) & (cuts == breaks * (len(self.own) - 1))).tolist():
                raise DataError(f"{locate(row)}: a quote here takes in the rows below it; {_QUOTE_ADVICE}")

    def _empty_rows(self, table: Any) -> Rows:
        """Lines of nothing but separators, which is how spreadsheets save blank ones."""
        rows = np.arange(table.num_rows)
        for column in table.columns:
            if len(rows):
                sizes = compute.binary_length(compute.ascii_trim_whitespace(column.take(rows)))
                rows = rows[sizes.to_numpy() == 0]
        return rows

    def _repeated_headers(self, table: Any, locate: Callable[[int], str]) -> Rows:
        """The headers of files that were joined. In another order, they would mix the columns up."""
        written = [folded(field) for field in self._header.written or self.own]
        spellings = pa.array(written, pa.string())
        if len(written) == 1 or all(map(str.isdigit, written)):  # a row could well be the same
            return np.empty(0, np.int64)
        rows = np.arange(table.num_rows)
        for column in table.columns[: len(written)]:
            if len(rows):
                fields = compute.utf8_lower(compute.utf8_trim(column.take(rows), _PADDING))
                named = compute.is_in(fields, spellings)
                rows = rows[named.to_numpy()]
        repeats = []
        for row in rows:
            fields = [folded(field.strip(_PADDING)) for field in table.slice(row, 1).to_pylist()[0].values()]
            if fields[: len(written)] == written:
                repeats.append(row)
            elif sorted(fields) == sorted(written):
                raise DataError(
                    f"{locate(row)}: a second header, in another order; give it as a file of its own"
                )
        return np.array(repeats, np.int64)
