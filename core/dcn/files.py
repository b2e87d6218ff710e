"""A log: any number of files and folders, in any of the formats, read as one stream of batches."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from dcn.batch import Batch
from dcn.delimited import DelimitedPart
from dcn.errors import DataError
from dcn.json_lines import JsonLinesPart
from dcn.manifest import Manifest
from dcn.parquet import ParquetPart
from dcn.parts import Choices, File, Part, find_name, folded
from dcn.threads import read_ahead

_NOT_LOGS = {
    rb"PK\x03\x04": "a zip archive or a workbook",
    rb"\xd0\xcf\x11\xe0": "a workbook",
    rb"\xfd7zXZ": "compressed with xz",
    rb"ARROW1|ORC[\x00-\x1f]|Obj\x01": "an Arrow, ORC or Avro file",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive",
    rb"\s*\[\s*\{": "one JSON array, not one object a line",
}


class Log:
    """`columns` names the columns of files with no header, and `anchors` mark a header under a title."""

    def __init__(
        self, paths: Sequence[Path], *, columns: Sequence[str] | None = None, anchors: Sequence[str] = ()
    ) -> None:
        self.files = [file for path in paths for file in _files_in(Path(path))]
        parts = [_open(File(path), columns, anchors) for path in self.files]
        self._parts = [part for part in parts if part.own]  # Spark leaves empty files for empty partitions
        if not self._parts:
            raise DataError(f"{', '.join(map(str, paths)) or 'the log'} is empty")
        self.names: list[str] = []
        for part in self._parts:
            known = list(self.names)
            shared = [key for key in part.partition if all(other.has(key) for other in self._parts)]
            self.names += [name for name in (*part.own, *shared) if find_name(name, known) is None]
        self.lists = {self.find(name) or name for part in self._parts for name in part.lists}
        self.split: Collection[str] = ()  # columns of lists written as text, where `1,2` is no decimal
        self.progress = 0.0  # through the current pass

    def find(self, name: str) -> str | None:
        """The log's spelling of a name, whatever its case and padding."""
        return find_name(name, self.names)

    def batches(
        self, names: Sequence[str], *, optional: Collection[str] = (), keep_empty: bool = False
    ) -> Iterator[Batch]:
        """The columns `names`, in the files' order. `first_row` counts through all the files.

        A file must have each column that is not `optional`, but a JSON Lines file leaves out what is missing.
        """
        for part in self._parts:
            for name in names:
                sparse = isinstance(part, JsonLinesPart) and self.find(name) is not None
                if name not in optional and not sparse and not part.has(name):
                    raise _lacks(part, name)
        return self._with_progress(self._batches(list(names), Choices(optional, self.split, keep_empty)))

    def _batches(self, names: list[str], choices: Choices) -> Iterator[tuple[Batch, float]]:
        rows, done, total = 0, 0, sum(part.file.size for part in self._parts)
        for part in self._parts:
            for batch in part.batches(names, choices):
                if batch.rows and batch.locate:
                    batch.first_row, batch.locate = rows, partial(_locate, batch.locate, rows)
                    rows += batch.rows
                    yield batch, (done + part.file.position) / total
            done += part.file.size

    def _with_progress(self, batches: Iterator[tuple[Batch, float]]) -> Iterator[Batch]:
        self.progress = 0.0
        for batch, progress in read_ahead(batches):
            self.progress = progress
            yield batch
        self.progress = 1.0

    def features_left_out(self, names: Sequence[str]) -> list[str]:
        """Those of a model's features that JSON Lines never name, as a request need not."""
        lacking = [name for name in names if self.find(name) is None]
        sparse = all(isinstance(part, JsonLinesPart) for part in self._parts)
        return lacking if sparse and len(lacking) < len(names) else []


def model_log(paths: Sequence[Path], manifest: Manifest) -> Log:
    """Files, to be read as the model's training read its own."""
    log = Log(paths, columns=manifest.reading.columns, anchors=[manifest.label.name, *manifest.names])
    log.split = [feature.name for feature in manifest.features if feature.separator]
    return log


def scoring_batches(log: Log, manifest: Manifest, extra: Sequence[str] = ()) -> Iterator[Batch]:
    """The model's features and then `extra`. With no label, a row whose every value is missing counts."""
    labelled = folded(manifest.label.name) in map(folded, extra)
    optional = log.features_left_out(manifest.names)
    return log.batches([*manifest.names, *extra], optional=optional, keep_empty=not labelled)


def nearest_column(name: str, names: Sequence[str]) -> str:
    """The end of a message about a column that is not among `names`."""
    spellings = {folded(other): other for other in names}
    close = difflib.get_close_matches(folded(name), spellings, 1)
    shown = ", ".join(repr(other[:40]) for other in names[:12]) + (", …" if len(names) > 12 else "")
    return f"did you mean {spellings[close[0]]!r}?" if close else f"the columns are {shown}"


def _lacks(part: Part, name: str) -> DataError:
    return DataError(f"{part.file.path} has no column {name!r}; {nearest_column(name, part.own)}")


def _locate(locate: Callable[[int], str], first_row: int, row: int) -> str:
    return locate(row - first_row)


def _open(file: File, columns: Sequence[str] | None, anchors: Sequence[str]) -> Part:
    """The content decides the format, since part files often have no telling name."""
    head = file.head()
    if head.startswith(b"PAR1\x15"):
        return ParquetPart(file)
    if re.match(rb'\s*((//|#|```).*\n\s*)*\{\s*["}]', head):  # a comment above is then named as the fault
        return JsonLinesPart(file)
    for pattern, what in _NOT_LOGS.items():
        if re.match(pattern, head):
            raise DataError(f"{file.path} is {what}; give CSV, TSV, JSON Lines or Parquet, gzipped or not")
    return DelimitedPart(file, columns, anchors)


def _files_in(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        problem = (
            "is not a regular file, and a log is read more than once" if path.exists() else "does not exist"
        )
        raise DataError(f"{path} {problem}")
    if (path / "_delta_log").is_dir():
        raise DataError(f"{path} is a Delta table, whose files include deleted rows; export it first")
    try:
        # Spark's markers and checksums begin with _ or a dot. part-2 comes before part-10.
        entries = [entry for entry in path.iterdir() if not re.match(r"\.|_[^=]*$|(?i:readme)", entry.name)]
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    entries.sort(key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(24), entry.name))
    return [file for entry in entries for file in _files_in(entry)]
