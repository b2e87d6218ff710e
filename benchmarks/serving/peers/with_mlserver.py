"""An in-process MLServer runtime, with its own `infer` route and a custom endpoint that skips pydantic."""

from fastapi import Request, Response
from mlserver import MLModel
from mlserver.handlers import custom_handler
from mlserver.types import InferenceRequest, InferenceResponse, ResponseOutput

from benchmarks.serving.peers.scorer import Scorer


class Runtime(MLModel):
    async def load(self) -> bool:
        self.scorer = Scorer()
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        rows = max(tensor.shape[0] for tensor in payload.inputs)
        columns = {tensor.name: tensor.data.root for tensor in payload.inputs if tensor.shape[0] == rows}
        context = {tensor.name: tensor.data.root[0] for tensor in payload.inputs if tensor.shape[0] != rows}
        predictions = self.scorer.predict({"columns": columns, "context": context}).tolist()
        output = ResponseOutput(name="predictions", shape=[rows], datatype="FP32", data=predictions)
        return InferenceResponse(model_name=self.name, outputs=[output])

    @custom_handler(rest_path="/predict")
    async def predict_raw(self, request: Request) -> Response:
        return self.scorer.answer(await request.body())
