"""The server that most teams write first: FastAPI, a pydantic request, dicts and the stock export."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.serving.peers.scorer import Scorer


class Candidates(BaseModel):
    # Values are `Any`: declaring their types would only slow this server down.
    instances: list[dict[str, Any]] | None = None
    columns: dict[str, list[Any]] | None = None
    context: dict[str, Any] | None = None


class Reply(BaseModel):
    predictions: list[float]


app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False})
scorer = Scorer()


@app.post("/predict")
async def predict(request: Candidates) -> Reply:
    return Reply(predictions=scorer.predict(vars(request)).tolist())
