"""Training hides a few values, so that missing and unknown mean something even if the log has neither."""

import numpy as np
from numpy.typing import NDArray

from dcn.canonical import mix
from dcn.compiled import Bytes, Integers, Singles, compiled

KEEP, AS_MISSING, AS_UNKNOWN = range(3)  # what may become of a value


@compiled
def draw_swaps(missing: Singles, unknown: Singles, rows: int, seed: int) -> Bytes:
    """A line for each feature and a column for each row, from each feature's shares of the two."""
    swaps, words = np.empty((len(missing), rows), np.uint8), np.empty(rows // 4 + 1, np.int64)
    draws: NDArray[np.uint16] = words.view(np.uint16)
    for feature, line in enumerate(swaps):
        for at in range(len(words)):
            words[at] = mix(seed + feature * len(words) + at)
        low, high = (
            np.uint16(missing[feature] * 2**16),
            np.uint16((missing[feature] + unknown[feature]) * 2**16),
        )
        for row in range(rows):
            line[row] = AS_MISSING if draws[row] < low else AS_UNKNOWN if draws[row] < high else KEEP
    return swaps


@compiled
def hide_numbers(numbers: Singles, features: Integers, swaps: Bytes) -> None:
    for column, feature in enumerate(features):
        line = swaps[feature]
        for row in range(len(numbers)):
            if line[row] == AS_MISSING:
                numbers[row, column] = np.nan
