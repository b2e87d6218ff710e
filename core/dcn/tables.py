"""Arrow arrays, and pandas, Polars and Arrow tables, as batches."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from dcn import packing
from dcn.batch import BOOL, FLOAT, INT, LENGTH_BITS, MISSING, SINGLE, TEXT, UINT, Batch
from dcn.columns import Column, only_column, side_by_side
from dcn.errors import BadValue, DataError
from dcn.requests import RequestReader

BATCH_ROWS = 16_384

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
# For each type that needs no cast: its cells' tag, and the bytes of a number or of a text's start.
_READY = {
    pa.int64().id: (INT, 8),
    pa.uint64().id: (UINT, 8),
    pa.float64().id: (FLOAT, 8),
    **dict.fromkeys([pa.string().id, pa.binary().id], (TEXT, 4)),
    **dict.fromkeys([pa.large_string().id, pa.large_binary().id], (TEXT, 8)),
}
_NARROW_TAGS = {pa.float16().id: SINGLE, pa.float32().id: SINGLE, pa.bool_().id: BOOL}
_NULL = pa.null().id


def column_of(array: Any) -> Column:
    """Any flat Arrow array, or lists of flat values. Other types raise `DataError`."""
    array = _plain(array)
    if not isinstance(array.type, _LISTS):
        return _cells_of(array)
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(array.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    cells = _cells_of(_plain(array.flatten()))
    return cells._replace(owner=(cells.owner, offsets), offsets=offsets.ctypes.data)


def holds_lists(kind: Any) -> bool:
    return isinstance(kind, _LISTS)


def _plain(array: Any) -> Any:
    """One chunk, without the encodings that only change how values are stored."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if array.type.id in _READY:
        return array
    if isinstance(array.type, pa.UuidType):
        return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    if isinstance(array.type, pa.BaseExtensionType):
        return _plain(array.storage)
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        is_view = pa.types.is_string_view(values.type)  # which Arrow cannot take from
        return _plain((values.cast(pa.large_string()) if is_view else values).take(array.indices))
    if pa.types.is_run_end_encoded(array.type):
        return _plain(compute.run_end_decode(array))
    return array


def _cells_of(array: Any) -> Column:
    kind = array.type.id
    if kind not in _READY and pa.types.is_nested(array.type):
        raise DataError(f"holds {array.type}, not single values or flat lists")
    if kind == _NULL or not len(array):
        return Column(None, len(array), MISSING, 0)
    array = array if kind in _READY else _widened(array)
    (tag, size), (valid, values, *data), first = _READY[array.type.id], array.buffers(), array.offset
    text = data[0] if data else None
    if (
        text
        and text.size >> LENGTH_BITS
        and (most := compute.max(compute.binary_length(array)).as_py() or 0) >> LENGTH_BITS
    ):
        raise DataError(f"holds a text of {most:,} bytes, which is too long")
    return Column(
        array,
        len(array),
        _NARROW_TAGS.get(kind, tag),
        values.address + size * first,
        size * (tag == TEXT),
        text.address if text else 0,
        valid=valid.address if valid else 0,
        first_bit=first,
    )


def _widened(array: Any) -> Any:
    """As one of the types that a batch can take as they are."""
    kind = array.type
    if pa.types.is_floating(kind):
        return array.cast(pa.float64())
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_duration(kind):
        return array.cast(pa.int64())
    if pa.types.is_decimal(kind):  # 2.50 is 2.5, whatever the column's scale
        padding = r"(\.\d*[1-9])0+$|\.0+$|^(0)E.*"
        return compute.replace_substring_regex(array.cast(pa.string()), padding, r"\1\2")
    if pa.types.is_timestamp(kind):
        array = array.cast(pa.timestamp(kind.unit))  # Arrow stores UTC, which is what no zone means
    return array.cast(pa.large_binary() if "binary" in str(kind) else pa.large_string())


def table_batches(
    table: Any, names: Sequence[str], accepted: Sequence[str], context: Mapping[str, Any] | None = None
) -> Iterator[Batch]:
    """A table as batches of `names`. Its columns follow the rules of a request's `columns`."""
    rows, sources = _sources_of(table, names)
    reader = RequestReader(names, accepted)
    for name in sorted(sources.keys() - names):
        reader.check_unused(name, ("columns",))
    given = zip(names, reader.context_of(context, set()) or (), strict=False)
    shared = {
        name: only_column(packing.from_rows([name], [], [value]))
        for name, value in given
        if value is not packing.ABSENT
    }
    for name in shared.keys() & sources.keys():
        raise BadValue("is also in the context; give a feature in one place only", name, 0)
    for first in range(0, rows, BATCH_ROWS):
        size = min(BATCH_ROWS, rows - first)
        columns: list[Column | None] = []
        for name in names:
            try:
                columns.append(sources[name](first, size) if name in sources else shared.get(name))
            except BadValue as error:
                raise BadValue(error.reason, name, first + (error.row or 0)) from None
            except (DataError, pa.ArrowException) as error:
                raise BadValue(str(error), name, first) from None
        yield replace(side_by_side(names, columns, size), first_row=first)


Source = Callable[[int, int], Column]  # from a first row and a number of rows


def _sources_of(table: Any, names: Sequence[str]) -> tuple[int, dict[str, Source]]:
    if hasattr(table, "iloc") and hasattr(table, "columns"):  # pandas, without importing it
        pairs = [(str(name), _pandas_source(series)) for name, series in table.items()]
        levels = [name for name in table.index.names if name in names and name not in table.columns]
        pairs += [(name, _pandas_source(table.index.get_level_values(name).to_series())) for name in levels]
    else:
        try:
            table = table.to_arrow() if hasattr(table, "to_arrow") else table
            table = table if isinstance(table, pa.Table) else pa.table(table)
        except (TypeError, ValueError, pa.ArrowException):
            raise DataError(
                "give a list of dicts, a dict of columns, or a pandas, Polars or Arrow table, "
                f"not {type(table).__name__}"
            ) from None
        pairs = list(zip(table.column_names, map(_arrow_source, table.columns), strict=True))
    counts = Counter(name for name, _ in pairs)
    for name in names:
        if counts[name] > 1:
            raise DataError(f"the table has two columns named {name!r}")
    return len(table), dict(pairs)


def _arrow_source(array: Any) -> Source:
    return lambda first, size: column_of(array if size == len(array) else array.slice(first, size))


def _pandas_source(series: Any) -> Source:
    def read(first: int, size: int) -> Column:
        part = series.iloc[first : first + size]
        if part.dtype.name != "category" and part.dtype != object and not hasattr(part, "sparse"):
            return column_of(pa.array(part, from_pandas=True))
        # Arrow would cast mixed values to one type, so these go the way of a request's.
        values = part.astype(object).to_numpy(copy=True)
        values[part.isna().to_numpy()] = None
        return only_column(packing.from_columns([""], [values.tolist()], size))

    return read
