"""The file that `dcn predict` writes: columns copied from the input, and then the scores."""

import csv
import io
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from pyarrow import compute, parquet

from dcn import store
from dcn.batch import BOOL, FIRST, FLOAT, INT, LENGTH_BITS, LENGTH_MASK, SINGLE, STRIDE, TEXT, UINT, Batch
from dcn.bulk import Job
from dcn.compiled import Doubles
from dcn.errors import DataError, SettingsError
from dcn.parts import find_name
from dcn.tables import holds_lists

_FORMULA = r"^\s*[-+=@]|^[\t\r]"
_NUMBER = r"^ *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)? *$"
_STORED_AS = {INT: np.int64, UINT: np.uint64, FLOAT: np.float64, SINGLE: np.float64, BOOL: np.int64}


def write_predictions(job: Job, out: Path, keep: Sequence[str] = ()) -> None:
    """`out` is whole or untouched, whatever goes wrong."""
    label, name = job.predictor.manifest.label, out.name.lower()
    scored = ["prediction"] if label.task == "binary" else [f"prediction_{each}" for each in label.classes]
    keep = list(dict.fromkeys(job.column(column, "--keep") for column in keep))
    for column in set(keep) & set(scored):
        raise SettingsError(f"--keep: the scores are already named {column!r}")
    if not name.endswith((".csv", ".csv.gz", ".parquet")):
        raise SettingsError(f"--out: the name {out.name!r} must end in .csv, .csv.gz or .parquet")
    as_parquet = name.endswith(".parquet")
    kinds = [_stored_type(job.log.files, column) if as_parquet else pa.string() for column in keep]
    schema = pa.schema(zip([*keep, *scored], kinds + [pa.float64()] * len(scored), strict=True))

    def block_of(batch: Batch, probabilities: Doubles) -> Any:
        kept = [_copied(batch, len(batch.names) - len(keep) + at, kind) for at, kind in enumerate(kinds)]
        kept = kept if as_parquet else [_inert(column) for column in kept]
        table = pa.table([*kept, *probabilities.reshape(batch.rows, -1).T], schema=schema)
        if as_parquet:
            return table
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(table, text, pyarrow.csv.WriteOptions(include_header=False))
        return text.getvalue()

    with _replacing(out, job.log.files) as temporary:
        if as_parquet:
            writer = parquet.ParquetWriter(str(temporary), schema, use_dictionary=keep)
        else:
            writer = pa.output_stream(str(temporary), compression="gzip" if name.endswith(".gz") else None)
        with writer:
            if not as_parquet:
                writer.write(_header(schema.names))
            for block in job.run(keep, block_of):
                writer.write(block)


@contextmanager
def _replacing(out: Path, inputs: Sequence[Path]) -> Iterator[Path]:
    target = Path(os.path.realpath(out))
    temporary = target.with_name(f".dcn-{uuid.uuid4().hex}.partial")
    try:
        if target.exists() and not target.is_file():
            raise SettingsError(f"--out: {out} is not a regular file")
        if target.exists() and any(map(target.samefile, inputs)):
            raise SettingsError(f"--out: {out} is one of the files to score")
        if store.is_version(target.parent):
            raise SettingsError(f"--out: {out.parent} is a model's version, which never changes")
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
        if target.exists():  # a private file stays private
            temporary.chmod(target.stat().st_mode & 0o777 | 0o200)
        yield temporary
        with temporary.open("ab") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        raise DataError(f"{out} cannot be written: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def _header(names: Sequence[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(_inert(pa.array(names)).to_pylist())
    return line.getvalue().removesuffix("\r\n").encode() + b"\n"


def _inert(texts: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers stay numbers."""
    risky = compute.match_substring_regex(texts, _FORMULA)
    if not risky.true_count:
        return texts
    risky = compute.and_not(risky, compute.match_substring_regex(texts, _NUMBER))
    return compute.if_else(risky, compute.binary_join_element_wise("'", texts, ""), texts)


def _stored_type(files: Sequence[Path], column: str) -> Any:
    """A column's type, if the files are Parquet and agree on one that text can be cast to. Otherwise text."""
    try:
        schemas = [parquet.read_schema(str(path)) for path in files]
        (kind,) = {schema.field(find_name(column, schema.names) or "").type for schema in schemas}
        _cast(pa.array([], pa.string()), kind.value_type if holds_lists(kind) else kind)
    except (KeyError, ValueError, OSError, pa.ArrowException):
        return pa.string()
    if holds_lists(kind):
        return pa.list_(kind.value_type)
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _cast(texts: Any, kind: Any) -> Any:
    naive = pa.timestamp(kind.unit) if pa.types.is_timestamp(kind) else kind  # batches hold times in UTC
    return texts.cast(naive).cast(kind)


def _copied(batch: Batch, column: int, kind: Any) -> Any:
    """A column as it was written, not as the encoder reads it. As text, a list is joined with `|`."""
    first = batch.layout[column, FIRST]
    if not batch.layout[column, STRIDE]:
        return pa.nulls(batch.rows, kind)
    offsets = batch.offsets[first : first + batch.rows + 1]
    try:
        texts = _texts(batch, slice(offsets[0], offsets[-1]))
        offsets, sizes = (offsets - offsets[0]).astype(np.int32), np.diff(offsets)
        if holds_lists(kind):
            return pa.ListArray.from_arrays(offsets, _cast(texts, kind.value_type))
        if sizes.max() <= 1:
            return _cast(texts.take(pa.array(offsets[:-1], mask=sizes == 0)), kind)
        return compute.binary_join(pa.ListArray.from_arrays(offsets, texts.fill_null("")), "|")
    except pa.ArrowException as error:
        raise DataError(f"--keep: {batch.names[column]!r} cannot be copied: {error}") from None


def _texts(batch: Batch, cells: slice) -> Any:
    tags, values = batch.tags[cells], batch.values[cells]
    lengths = np.where(tags == TEXT, values & LENGTH_MASK, 0)
    ends = np.r_[0, np.cumsum(lengths)]
    data = batch.text[np.arange(ends[-1]) + np.repeat((values >> LENGTH_BITS) - ends[:-1], lengths)]
    texts = pa.Array.from_buffers(
        pa.large_binary(), len(tags), [None, pa.py_buffer(ends), pa.py_buffer(data)]
    )
    texts = compute.if_else(tags == TEXT, texts.cast(pa.string()), None)
    for tag, stored in _STORED_AS.items():
        if (chosen := tags == tag).any():
            numbers = pa.array(values.view(stored), mask=~chosen)
            numbers = numbers.cast({SINGLE: pa.float32(), BOOL: pa.bool_()}.get(tag, numbers.type))
            texts = compute.coalesce(numbers.cast(pa.string()), texts)
    return texts
