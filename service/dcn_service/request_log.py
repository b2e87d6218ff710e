"""A sample of what was scored, as JSON Lines that `dcn predict` replays and `dcn train` can learn from."""

import logging
import os
import queue
import random
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np

from dcn.batch import FIRST, FLOAT, INT, LENGTH_BITS, LENGTH_MASK, STRIDE, TEXT, Batch
from dcn.compiled import Doubles
from dcn.errors import SettingsError
from dcn.manifest import Manifest
from dcn.predictor import Scores
from dcn_service.loading import Loaded
from dcn_service.metrics import Monitor
from dcn_service.settings import ServiceSettings

logger = logging.getLogger(__name__)

MOST_WAITING_BYTES = 32 * 2**20  # past this, samples are dropped: a slow disk must not cost memory
_PIECE_ROWS = 256
_PATTERN = "requests-*Z-????????.jsonl"


@dataclass
class _Sample:
    request_id: str
    time: datetime
    version: int
    manifest: Manifest
    batches: Sequence[Batch]
    probabilities: Doubles
    size: int


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"The request log's folder {folder} cannot be made: {error.strerror}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise SettingsError(f"The request log's folder {folder} cannot be written to")


class RequestLog:
    def __init__(self, settings: ServiceSettings, monitor: Monitor) -> None:
        self._folder, self._limit = settings.request_log, settings.request_log_bytes
        self._share = settings.request_log_share if self._folder else 0.0
        self._file_bytes = self._limit // (8 * settings.workers)
        self._queue: queue.SimpleQueue[_Sample | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._file: Path | None = None
        self._queued_bytes = self._done_bytes = 0  # one for each thread to write
        self._failing = False
        if self._folder:
            self._written, self._dropped, self._failed = (
                monitor.counter("request_log", result) for result in ("written", "dropped", "failed")
            )

    def start(self) -> None:
        if self._folder and not self._thread:
            make_folder(self._folder)
            self._thread = threading.Thread(target=self._write_all, args=[self._folder], daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Write what is waiting."""
        if self._thread:
            self._queue.put(None)
            self._thread.join()
            self._thread = None

    def sampled(self) -> bool:
        return self._share > 0 and random.random() < self._share

    def record(self, request_id: str, loaded: Loaded, batches: Sequence[Batch], scores: Scores) -> None:
        """Queue a request, whose batches nobody may change afterwards."""
        size = 2048 + sum(part.text.nbytes + part.values.nbytes + part.offsets.nbytes for part in batches)
        if self._queued_bytes - self._done_bytes > MOST_WAITING_BYTES:
            self._dropped[0] += 1
            return
        self._queued_bytes += size
        now, manifest = datetime.now(UTC), loaded.predictor.manifest
        self._queue.put(
            _Sample(request_id, now, loaded.version, manifest, batches, scores.probabilities, size)
        )

    def _write_all(self, folder: Path) -> None:
        while sample := self._queue.get():
            try:
                whole = all(self._append(folder, lines) for lines in _pieces(sample))
                (self._written if whole else self._failed)[0] += 1
                self._failing = False
            except OSError as error:
                self._failed[0] += 1
                if not self._failing:
                    logger.error("The request log cannot be written: %s", error)
                self._failing, self._file = True, None
            self._done_bytes += sample.size

    def _append(self, folder: Path, lines: bytes) -> bool:
        if len(lines) > self._limit // 2:
            return False
        size = _size_of(self._file) if self._file else 0
        if not self._file or not size or size + len(lines) > self._file_bytes:
            self._make_room(folder, len(lines))
            name = f"requests-{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z-{secrets.token_hex(4)}.jsonl"
            self._file, size = folder / name, 0
        with open(self._file, "ab", 0, opener=lambda path, flags: os.open(path, flags, 0o640)) as file:
            try:
                if file.write(lines) != len(lines):
                    raise OSError("the disk is full")
            except OSError:  # half a line, or an empty file, would make the log unreadable
                if size:
                    file.truncate(size)
                else:
                    self._file.unlink()
                raise
        return True

    def _make_room(self, folder: Path, needed: int) -> None:
        """Delete the oldest files, leaving an eighth of the limit for those that the workers have begun."""
        total = needed + self._limit // 8
        for path in sorted(folder.glob(_PATTERN), reverse=True):
            total += _size_of(path)
            if total > self._limit:
                path.unlink(missing_ok=True)


def _size_of(path: Path) -> int:
    with suppress(FileNotFoundError):  # another worker may just have deleted it
        return path.stat().st_size
    return 0


def _pieces(sample: _Sample) -> Iterator[bytes]:
    """A line for each candidate, with the context written out. Every feature is named, null if missing."""
    features, encoder = sample.manifest.features, msgspec.json.Encoder()
    keys = [*sample.manifest.names, "dcn_candidate", "dcn_prediction"]
    shared = {"dcn_request_id": sample.request_id, "dcn_time": sample.time, "dcn_version": sample.version}
    first = 0
    for batch in sample.batches:
        cells, offsets = _cells_of(batch), batch.offsets.tolist()
        step = max(1, min(_PIECE_ROWS, 2**20 // (1 + len(batch.text))))  # a huge context repeats on each line
        for start in range(0, batch.rows, step):
            rows = range(start, min(start + step, batch.rows))
            columns: list[Sequence[object]] = []
            for feature, place in zip(features, batch.layout.tolist(), strict=False):
                slots = [place[FIRST] + row * place[STRIDE] for row in rows]
                if feature.kind == "multi":
                    columns.append([cells[offsets[slot] : offsets[slot + 1]] for slot in slots])
                else:
                    columns.append(
                        [cells[offsets[s]] if offsets[s + 1] > offsets[s] else None for s in slots]
                    )
            candidates = range(first + rows.start, first + rows.stop)
            columns += [candidates, sample.probabilities[candidates.start : candidates.stop].tolist()]
            lines = (dict(zip(keys, row, strict=True)) | shared for row in zip(*columns, strict=True))
            yield encoder.encode_lines(lines)
        first += batch.rows


def _cells_of(batch: Batch) -> list[object]:
    """`Batch.raw` for every cell, with a short cut for the common kinds."""
    text, reals = batch.text.tobytes(), batch.values.view(np.float64).tolist()
    cells: list[object] = batch.values.tolist()
    for at, (tag, value) in enumerate(zip(batch.tags.tolist(), batch.values.tolist(), strict=True)):
        if tag == TEXT:
            start = value >> LENGTH_BITS
            cells[at] = text[start : start + (value & LENGTH_MASK)].decode(errors="replace")
        elif tag != INT:
            cells[at] = reals[at] if tag == FLOAT else batch.raw(at)
    return cells
