"""The one path from a request's body to its reply, whichever protocol it came by."""

import logging
import zlib
from collections.abc import Generator, Iterable, Iterator

from dcn import json_text
from dcn.batch import Batch
from dcn.errors import BadValue, ListTooLong
from dcn.names import shortened
from dcn.requests import BadRequest, Place, RequestReader, TooLarge, UnknownFeature
from dcn_service import tensors
from dcn_service.calls import Adapter, Call, Refusal, Reply, Served, encode_json, unavailable
from dcn_service.encoding import EncodingAdapter
from dcn_service.metrics import Monitor
from dcn_service.models import Loaded, ModelSet
from dcn_service.oip import OipAdapter
from dcn_service.predict import PredictAdapter
from dcn_service.request_log import MOST_WAITING_BYTES, RequestLog
from dcn_service.settings import ServiceSettings
from dcn_service.tf_serving import TensorFlowAdapter

logger = logging.getLogger(__name__)

FAILED = Refusal(500, "internal_error", "the service failed; its log has the cause under this request's id")

_EXTRA_HINT = " To send features that no version knows yet, serve with `--extra-features ignore`."
_INFLATE_BYTES = 1 << 18  # between pauses


def too_large(settings: ServiceSettings) -> Refusal:
    return Refusal(413, "too_long", f"a body may hold at most {settings.max_body_bytes:,} bytes", ("body",))


class Scorer:
    def __init__(self, settings: ServiceSettings) -> None:
        self.settings = settings
        self.monitor = Monitor(settings.metrics)
        self.request_log = RequestLog(settings, self.monitor)
        self.models = ModelSet(settings, self.monitor, self._prepare)

    def choose(self, name: str | None, version: int | None, routing_key: bytes | None = None) -> Loaded:
        loaded = self.models.choose(version, routing_key)
        if loaded is None and not self.models.ready:
            raise unavailable("not_ready", "no version of the model is ready")
        if loaded is None:
            numbers = ", ".join(map(str, sorted(self.models.loaded)))
            raise Refusal(404, "not_found", f"version {version} is not loaded; these are: {numbers}")
        if name is not None and name != loaded.name:
            raise Refusal(
                404, "not_found", f"this service has the model {loaded.name!r}, not {shortened(name)!r}"
            )
        return loaded

    def described(self, name: str | None = None, version: int | None = None) -> Loaded:
        """The version to describe, which is never the canary by chance."""
        active = self.models.active
        return self.choose(name, version or (active.version if active else None))

    def steps(self, call: Call) -> Generator[None, None, Reply | Refusal]:
        """Yields wherever other requests may be let in."""
        try:
            route, headers = call.route, call.headers
            version = route.version
            if version is None and b"x-model-version" in headers:
                version = call.number("x-model-version")
            loaded = self.choose(route.model, version, headers.get(b"x-routing-key"))
            body = (yield from self._inflate(call)) if b"content-encoding" in headers else call.body
            adapter: Adapter = loaded.extras[route.adapter or ""]
            batches, is_traffic = adapter.read(call, body), route.adapter != "encoding"
            sample: list[Batch] = []
            if is_traffic and self.request_log.sampled():
                batches = _kept(batches, sample)
            scores = yield from loaded.predictor.steps(batches)
            if is_traffic:
                self.monitor.scored(loaded, scores)
            if sample:
                self.request_log.record(call.request_id.decode(), loaded, sample, scores)
            return adapter.write(call, scores)
        except Refusal as refusal:
            return refusal.with_traceback(None)
        except BadRequest as error:
            reason = error.reason + (_EXTRA_HINT if isinstance(error, UnknownFeature) else "")
            return Refusal(
                413 if isinstance(error, TooLarge) else 422, error.kind, reason, ("body", *error.place)
            )
        except BadValue as error:
            status, kind = (413, "too_long") if isinstance(error, ListTooLong) else (422, "value_error")
            return Refusal(status, kind, error.reason, ("body", *_place_of(error, call.layout[-1])))
        except Exception:  # a fault of ours must still end in a reply
            logger.exception("A request failed", extra={"request_id": call.request_id.decode()})
            return FAILED

    def _inflate(self, call: Call) -> Generator[None, None, bytes | bytearray]:
        """The limit on a body holds after decompression too."""
        encoding = call.headers[b"content-encoding"].lower()
        if encoding in (b"", b"identity"):
            return call.body
        if encoding not in (b"gzip", b"deflate"):
            raise Refusal(415, "unsupported", "must be gzip or deflate", ("header", "content-encoding"))
        inflater, body, packed = zlib.decompressobj(zlib.MAX_WBITS | 32), bytearray(), memoryview(call.body)
        try:
            for start in range(0, len(packed), _INFLATE_BYTES):
                rest: bytes | memoryview = packed[start : start + _INFLATE_BYTES]
                while not inflater.eof and (part := inflater.decompress(rest, _INFLATE_BYTES)):
                    body += part
                    if len(body) > self.settings.max_body_bytes:
                        raise too_large(self.settings)
                    rest = inflater.unconsumed_tail
                    yield
        except zlib.error as error:
            raise BadRequest(f"the body cannot be decompressed: {error}") from None
        if not inflater.eof or inflater.unused_data:
            raise BadRequest("the body is not one whole compressed stream")
        return body

    def _prepare(self, loaded: Loaded) -> None:
        """Build a version's adapters and run them once, so that no request waits for compiled code."""
        settings, predictor = self.settings, loaded.predictor
        reader = RequestReader(
            predictor.names,
            loaded.accepted,
            max_candidates=settings.max_candidates,
            max_list=settings.max_list,
            on_extra=self.monitor.extra_feature if settings.extra_features == "ignore" else None,
        )
        served = Served(loaded.name, loaded.version, predictor, reader)
        loaded.extras.update(
            predict=PredictAdapter(served),
            encoding=EncodingAdapter(served),
            oip=OipAdapter(served, settings.output_name),
            tensorflow=TensorFlowAdapter(served),
        )
        json_text.warm_up(settings.max_candidates)
        tensors.warm_up()
        # The debug route, and text that is not in normal form, take loops that stored requests do not reach.
        odd = {it.name: "e\u0301" for it in predictor.manifest.features if it.kind == "categorical"}
        body = encode_json({"instances": [odd]})
        predictor.score(loaded.extras["encoding"].read(Call(b"POST", b"", {}, 0.0, lambda: None), body))


def _kept(batches: Iterable[Batch], sample: list[Batch]) -> Iterator[Batch]:
    """Pass batches on, and keep them for the request log unless they take too much memory."""
    size = 0
    for batch in batches:
        size += batch.values.nbytes + batch.offsets.nbytes
        if size > MOST_WAITING_BYTES:
            sample.clear()
        elif batch.rows:
            sample.append(batch)
        yield batch


def _place_of(error: BadValue, layout: str) -> Place:
    if error.row is None:
        return ("inputs" if layout == "inputs" else "context", error.feature)
    return (layout, error.row, error.feature) if layout == "instances" else (layout, error.feature, error.row)
