"""The exported network in onnxruntime: encoded rows in, logits out."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from dcn.compiled import Ids, Integers, Singles, address_of, compiled, prefetch
from dcn.encoder import Encoded
from dcn.errors import ModelError
from dcn.features import Feature
from dcn.manifest import TABLES_FILE, Manifest

Table = NDArray[Any]

BLOCK_ROWS = 256  # a block's activations stay in a core's own cache
CACHED_BYTES = 1 << 19  # a smaller table stays there too
PADDING = -1  # in a list of ids: the last row of its table, which is all zeros


def sides_of(features: Sequence[Feature]) -> dict[str, list[int]]:
    """The features behind each group of inputs. The context's inputs may have one row for all."""
    context = [at for at, feature in enumerate(features) if feature.context]
    if not context or len(context) == len(features):
        return {"candidate": list(range(len(features)))}
    return {"candidate": [at for at in range(len(features)) if at not in context], "context": context}


class Graph:
    """Its inputs are `<side>_ids`, `<side>_numbers` and `<side>_list_<i>`, as far as a side has any."""

    def __init__(self, path: Path, threads: int = 1, table: Table | None = None) -> None:
        """Given its `large_table`, the rows that a block needs are prefetched."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False  # it would keep one plan for every shape ever seen
        options.log_severity_level = 3
        onnxruntime.disable_telemetry_events()
        self._table = table
        try:
            if self._table is not None:  # onnxruntime is to read it at the addresses that are prefetched
                self._shared = onnxruntime.OrtValue.ortvalue_from_numpy(self._table)
                options.add_initializer(f"table_{self._table.shape[1]}", self._shared)
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise ModelError(f"{path} cannot be loaded: {error}") from None

    def logits(self, sides: dict[str, Encoded], rows: int) -> Iterator[Singles]:
        """One array of `[rows, outputs]` for each block."""
        for start in range(0, rows, BLOCK_ROWS):
            feed: dict[str, Any] = {}
            for side, encoded in sides.items():
                first, stop = (start, min(start + BLOCK_ROWS, rows)) if len(encoded.ids) == rows else (0, 1)
                if encoded.ids.size:
                    feed[side + "_ids"] = ids = encoded.ids[first:stop]
                    if self._table is not None:
                        _prefetch_rows(self._table, ids)
                if encoded.numbers.size:
                    feed[side + "_numbers"] = encoded.numbers[first:stop]
                for at, ragged in enumerate(encoded.lists):
                    feed[f"{side}_list_{at}"] = _padded(ragged.ids, ragged.offsets[first : stop + 1])
            yield self._session.run(["logits"], feed)[0]


def large_table(version: Path, manifest: Manifest) -> Table | None:
    """The embeddings, mapped, if they are one table that outgrows the cache."""
    path = version / TABLES_FILE
    if manifest.table_width is None or path.stat().st_size < CACHED_BYTES:
        return None
    element = np.uint8 if manifest.precision == "int8" else np.float32
    return np.asarray(np.memmap(path, element, "r")).reshape(-1, manifest.table_width)


@compiled
def _prefetch_rows(table: Table, ids: Ids) -> None:
    """onnxruntime's gather waits for one row after another. Asked for together, they arrive together."""
    base, size = address_of(table), table.itemsize * table.shape[1]
    for row in ids.flat:
        start = base + size * row
        for offset in range(0, size, 64):
            prefetch(start + offset)
        prefetch(start + size - 1)


@compiled
def _padded(ids: Ids, offsets: Integers) -> Ids:
    longest = 1
    for row in range(len(offsets) - 1):
        longest = max(longest, offsets[row + 1] - offsets[row])
    padded = np.empty((len(offsets) - 1, longest), np.int32)
    for row in range(len(offsets) - 1):
        for place in range(longest):
            at = offsets[row] + place
            padded[row, place] = ids[at] if at < offsets[row + 1] else PADDING
    return padded
