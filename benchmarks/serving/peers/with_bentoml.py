"""A BentoML service, with an API method and a mounted route that skips pydantic. Both run on the loop."""

from typing import Any

import bentoml
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from benchmarks.serving.peers.scorer import Scorer, response_of


async def predict_raw(request: Request) -> Response:
    return bentoml.get_current_service().scorer.answer(await request.body())


@bentoml.service(
    workers=1,
    metrics={"enabled": False},
    monitoring={"enabled": False},
    logging={"access": {"enabled": False}},
)
@bentoml.asgi_app(Starlette(routes=[Route("/predict", predict_raw, methods=["POST"])]))
class Clicks:
    def __init__(self) -> None:
        self.scorer = Scorer()

    @bentoml.api
    async def score(self, columns: dict[str, Any], context: dict[str, Any] | None = None) -> Any:
        return response_of(self.scorer.predict({"columns": columns, "context": context}))
