"""The service: the gateway, and behind it the routes that FastAPI serves."""

import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from importlib.metadata import version as installed_version
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Header, Path, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

from dcn_service import description, docs_page, oip, tf_serving
from dcn_service.calls import Refusal, form_for
from dcn_service.gateway import Gateway
from dcn_service.metrics import CONTENT_TYPE
from dcn_service.scoring import Scorer
from dcn_service.settings import ServiceSettings

# FastAPI would otherwise record requests and errors for OpenTelemetry, and a variable could export them.
NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)
YOUNG_OBJECTS = 10_000  # before a collection: more than a request keeps alive, so that it never starts one

Version = Annotated[int, Path(ge=1)]


def create_app(settings: ServiceSettings) -> Gateway:
    scorer = Scorer(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        scorer.monitor.start()
        scorer.request_log.start()
        await scorer.models.start()
        gc.collect()
        gc.freeze()  # or a full collection would walk every imported module, in the middle of a request
        gc.set_threshold(YOUNG_OBJECTS)
        yield
        await scorer.models.stop()
        scorer.request_log.stop()
        scorer.monitor.stop()

    app = FastAPI(
        title="dcn",
        version=installed_version("dcn-ctr"),
        lifespan=lifespan,
        openapi_url=None,  # both depend on the model, and FastAPI's page loads scripts from other hosts
        redirect_slashes=False,
        telemetry=NO_TELEMETRY,
        exception_handlers=dict.fromkeys((Refusal, HTTPException, RequestValidationError), _refused),
    )
    for routes in (_own_routes(scorer, app), _oip_routes(scorer, app.version), _tf_serving_routes(scorer)):
        app.include_router(routes)
    return Gateway(scorer, app)


async def _refused(request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = Refusal(422, first["type"], first["msg"], first["loc"])
    elif isinstance(error, HTTPException):
        headers = tuple((name.encode(), value.encode()) for name, value in (error.headers or {}).items())
        error = Refusal(
            error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail, (), headers
        )
    reply = form_for(request.scope["path"])(error)
    return Response(
        reply.body, reply.status, {name.decode(): value.decode() for name, value in reply.headers}
    )


def _own_routes(scorer: Scorer, app: FastAPI) -> APIRouter:
    routes = APIRouter(responses=description.DETAIL_RESPONSES)

    @routes.get("/health/live")
    async def live() -> dict[str, str]:
        """Whether the process answers."""
        return {"status": "live"}

    @routes.get("/health/ready")
    async def ready() -> dict[str, str]:
        """Whether a version is serving."""
        scorer.choose(None, None)
        return {"status": "ready"}

    @routes.get("/model")
    async def model(x_model_version: Annotated[int | None, Header(ge=1)] = None) -> description.ModelSummary:
        """The active version's features and metrics, and a valid request."""
        return description.summary_of(scorer.described(None, x_model_version), sorted(scorer.models.loaded))

    @routes.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(scorer.monitor.render(), media_type=CONTENT_TYPE)

    @routes.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return JSONResponse(description.openapi_of(app.openapi(), scorer.described(), scorer.settings))

    @routes.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        loaded = scorer.described()
        paths = description.openapi_of(app.openapi(), loaded, scorer.settings)["paths"]
        return HTMLResponse(docs_page.page_of(loaded, paths), headers=docs_page.HEADERS)

    return routes


def _oip_routes(scorer: Scorer, release: str) -> APIRouter:
    routes = APIRouter(tags=["Open Inference Protocol"], responses=description.ERROR_RESPONSES)

    def metadata(model: str, version: int | None) -> dict[str, Any]:
        loaded = scorer.described(model, version)
        return oip.metadata_of(loaded, sorted(scorer.models.loaded), scorer.settings.output_name)

    def readiness(model: str, version: int | None) -> dict[str, Any]:
        return {"name": scorer.choose(model, version).name, "ready": True}

    @routes.get("/v2")
    async def server_metadata() -> dict[str, Any]:
        return {"name": "dcn", "version": release, "extensions": ["binary_tensor_data"]}

    @routes.get("/v2/health/live")
    async def server_live() -> dict[str, bool]:
        return {"live": True}

    @routes.get("/v2/health/ready")
    async def server_ready() -> dict[str, bool]:
        scorer.choose(None, None)
        return {"ready": True}

    @routes.get("/v2/models/{model}")
    async def model_metadata(model: str) -> dict[str, Any]:
        return metadata(model, None)

    @routes.get("/v2/models/{model}/versions/{version}")
    async def version_metadata(model: str, version: Version) -> dict[str, Any]:
        return metadata(model, version)

    @routes.get("/v2/models/{model}/ready")
    async def model_ready(model: str) -> dict[str, Any]:
        return readiness(model, None)

    @routes.get("/v2/models/{model}/versions/{version}/ready")
    async def version_ready(model: str, version: Version) -> dict[str, Any]:
        return readiness(model, version)

    return routes


def _tf_serving_routes(scorer: Scorer) -> APIRouter:
    routes = APIRouter(tags=["TensorFlow Serving"], responses=description.ERROR_RESPONSES)

    @routes.get("/v1/models/{model}")
    async def model_status(model: str) -> dict[str, Any]:
        active = scorer.described(model).version
        return tf_serving.status_of([active, *sorted(scorer.models.loaded.keys() - {active})])

    @routes.get("/v1/models/{model}/versions/{version}")
    async def version_status(model: str, version: Version) -> dict[str, Any]:
        return tf_serving.status_of([scorer.described(model, version).version])

    @routes.get("/v1/models/{model}/metadata")
    async def model_signature(model: str) -> dict[str, Any]:
        return tf_serving.metadata_of(scorer.described(model))

    @routes.get("/v1/models/{model}/versions/{version}/metadata")
    async def version_signature(model: str, version: Version) -> dict[str, Any]:
        return tf_serving.metadata_of(scorer.described(model, version))

    return routes
