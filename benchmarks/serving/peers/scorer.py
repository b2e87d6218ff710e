"""The model as every peer holds it: the dict encoder before the stock export, on one thread."""

import gc
import os
from pathlib import Path

import numpy as np
import onnxruntime
import orjson
from starlette.responses import Response

from benchmarks.serving.peers.encoding import Encoding


class Scorer:
    def __init__(self) -> None:
        folder = Path(os.environ["PEER_MODEL"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        self.encoding = Encoding(folder)
        # Spare the peers the garbage collector's pauses, as dcn spares itself.
        gc.freeze()
        gc.set_threshold(100_000)

    def predict(self, request: dict) -> np.ndarray:
        return self.session.run(None, self.encoding.tensors(request))[0]

    def answer(self, body: bytes) -> Response:
        """From bytes to bytes, past the framework's own validation and serialisation."""
        return response_of(self.predict(orjson.loads(body)))


def response_of(predictions: np.ndarray) -> Response:
    body = orjson.dumps({"predictions": predictions}, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, media_type="application/json")
