"""`POST /predict`."""

from collections.abc import Iterable

from dcn.batch import Batch
from dcn.json_columns import ColumnReader
from dcn.json_requests import JsonReader
from dcn.predictor import Scores
from dcn_service.calls import Call, Reply, Served, encode_json


class PredictAdapter:
    def __init__(self, served: Served) -> None:
        self._json = JsonReader(ColumnReader(served.reader))
        label = served.predictor.manifest.label
        classes = {"classes": label.classes} if label.task == "multiclass" else {}
        self._about = {"model": served.name, "version": served.version} | classes

    def read(self, call: Call, body: bytes | bytearray) -> Iterable[Batch]:
        return self._json.read(body, call.layout)

    def write(self, call: Call, scores: Scores) -> Reply:
        reply = {"predictions": scores.probabilities.tolist(), **self._about}
        if scores.absent:
            reply["absent"] = scores.absent
        return Reply(200, encode_json(reply))
