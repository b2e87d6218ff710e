"""`POST /debug/encoding`: how each value of a request was read, by the encoder that scores it."""

import math
from collections.abc import Iterator
from copy import copy
from datetime import UTC, datetime, timedelta
from typing import Any

from dcn import values
from dcn.batch import Batch
from dcn.encoder import Encoded
from dcn.features import MISSING_ROW, UNKNOWN_ROW, Feature, fields_of
from dcn.json_columns import ColumnReader
from dcn.json_requests import JsonReader
from dcn.names import shortened
from dcn.predictor import Scores
from dcn.requests import PAUSE
from dcn_service.calls import Call, Reply, Served, encode_json

MOST_CANDIDATES = 100
MOST_SHOWN = 50  # of a list's values

_STATES = {MISSING_ROW: "missing", UNKNOWN_ROW: "unknown"}


class EncodingAdapter:
    def __init__(self, served: Served) -> None:
        reader = copy(served.reader)
        reader.max_candidates = min(reader.max_candidates, MOST_CANDIDATES)
        self._served, self._json = served, JsonReader(ColumnReader(reader))
        self._features = served.predictor.manifest.features
        fields = fields_of(self._features)
        # For each feature: where its ids are among the single ones or the lists, and their first row.
        self._ids = {
            field.feature: (at, field.first_row)
            for is_list in (False, True)
            for at, field in enumerate(field for field in fields if field.is_list == is_list)
        }
        self._numeric = [at for at, feature in enumerate(self._features) if feature.kind == "numeric"]

    def read(self, call: Call, body: bytes | bytearray) -> Iterator[Batch]:
        call.notes = []
        for batch in self._json.read(body, call.layout):
            if batch.rows:
                rows: list[dict[str, Any]] = [{} for _ in range(batch.rows)]
                encoded = self._served.predictor.encoder.encode(batch)
                for column, feature in enumerate(self._features):
                    yield PAUSE
                    for row, shown in zip(rows, self._explain(batch, encoded, column, feature), strict=True):
                        row[feature.name] = shown
                call.notes += rows
            yield batch

    def write(self, call: Call, scores: Scores) -> Reply:
        pairs = zip(scores.probabilities.tolist(), call.notes, strict=True)
        candidates = [{"prediction": prediction, "features": features} for prediction, features in pairs]
        about = {"model": self._served.name, "version": self._served.version}
        return Reply(200, encode_json({"candidates": candidates, **about, "absent": scores.absent}))

    def _explain(self, batch: Batch, encoded: Encoded, column: int, feature: Feature) -> list[Any]:
        if feature.kind == "timestamp":
            return [_time(seconds) for seconds in values.seconds(batch, column).tolist()]
        if feature.scaling:
            low, high = feature.scaling.low, feature.scaling.high
            scaled = encoded.numbers[:, self._numeric.index(column)].tolist()
            return [
                {"state": "missing"}
                if math.isnan(real)
                else {
                    "state": "known" if low <= real <= high else "out_of_range",
                    "value": real,
                    "scaled": number,
                }
                for real, number in zip(values.numbers(batch, column).tolist(), scaled, strict=True)
            ]
        is_list, (at, first_row) = feature.kind == "multi", self._ids[column]
        found = values.categories(batch, column, lists=is_list, separator=feature.separator)
        shown: list[Any] = []
        for row in range(batch.rows):
            line = row if len(found.offsets) > 2 else 0  # the context has one
            ids = (
                encoded.lists[at].ids[encoded.lists[at].offsets[row] :] if is_list else encoded.ids[row, at:]
            )
            items = [
                {
                    "state": _STATES.get(
                        int(ids[index]) - first_row, "hashed" if feature.hashed else "known"
                    ),
                    "value": _text(found, value),
                    "row": int(ids[index]) - first_row,
                }
                for index, value in enumerate(range(*found.offsets[line : line + 2])[:MOST_SHOWN])
            ]
            shown.append((items if is_list else items[0]) if items else {"state": "missing"})
        return shown


def _text(found: values.Categories, value: int) -> str:
    start, stop = found.starts[value : value + 2]
    return shortened(found.text[start:stop][:1024].tobytes().decode(errors="replace"))


def _time(seconds: float) -> dict[str, Any]:
    if math.isnan(seconds):
        return {"state": "missing"}
    # Only the hour and the weekday are used, and they repeat weekly, however far off the time is.
    moment = datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds % timedelta(weeks=1).total_seconds())
    return {"state": "known", "value": seconds, "hour": moment.hour, "weekday": f"{moment:%A}"}
