"""One request and its reply, as they pass between a connection, the queue and a protocol."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from dcn.batch import Batch
from dcn.errors import DcnError
from dcn.predictor import Predictor, Scores
from dcn.requests import Place, RequestReader

Headers = tuple[tuple[bytes, bytes], ...]

JSON: Headers = ((b"content-type", b"application/json"),)
encode_json = msgspec.json.Encoder().encode


@dataclass(slots=True)
class Reply:
    status: int
    body: bytes
    headers: Headers = JSON


class Refusal(DcnError):
    """A request that gets no scores, in terms that each protocol can put in its own form."""

    def __init__(self, status: int, kind: str, reason: str, place: Place = (), headers: Headers = ()) -> None:
        super().__init__(reason)
        self.status, self.kind, self.reason, self.place, self.headers = status, kind, reason, place, headers

    def as_detail(self) -> Reply:
        """FastAPI's form. The input is never echoed, since it may not be valid JSON."""
        detail = {"loc": self.place, "msg": self.reason, "type": self.kind}
        return Reply(self.status, encode_json({"detail": [detail]}), (*JSON, *self.headers))

    def as_error(self) -> Reply:
        """The form of the Open Inference Protocol and of TensorFlow Serving."""
        place = ".".join(str(step) for step in self.place[1:])
        body = encode_json({"error": f"{place}: {self.reason}" if place else self.reason})
        return Reply(400 if self.status == 422 else self.status, body, (*JSON, *self.headers))


def unavailable(kind: str, reason: str) -> Refusal:
    return Refusal(503, kind, reason, headers=((b"retry-after", b"1"),))


def form_for(path: str) -> Callable[[Refusal], Reply]:
    return Refusal.as_error if path.startswith(("/v1/", "/v2")) else Refusal.as_detail


@dataclass(frozen=True)
class Served:
    """What adapters need of a version. If they held its `Loaded`, it would never be freed."""

    name: str
    version: int
    predictor: Predictor
    reader: RequestReader


class Adapter(Protocol):
    """One protocol for one version. It only translates: scoring is the same for all."""

    def read(self, call: "Call", body: bytes | bytearray) -> Iterable[Batch]: ...

    def write(self, call: "Call", scores: Scores) -> Reply: ...


@dataclass(frozen=True, slots=True)
class Route:
    label: str  # for metrics, and so one of a few
    form: Callable[[Refusal], Reply]
    adapter: str | None = None  # None for a route of FastAPI's
    model: str | None = None
    version: int | None = None
    is_open: bool = False  # needs no key


class Call:
    __slots__ = (
        "arrived",
        "body",
        "deadline",
        "headers",
        "is_last",
        "layout",
        "method",
        "notes",
        "on_reply",
        "queued",
        "reply",
        "request_id",
        "route",
        "steps",
        "target",
        "worked",
    )

    # Set once the call is admitted:
    route: Route
    request_id: bytes
    deadline: float
    queued: float
    notes: Any  # what an adapter keeps from reading for writing

    def __init__(
        self,
        method: bytes,
        target: bytes,
        headers: dict[bytes, bytes],
        arrived: float,
        on_reply: Callable[[], None],
    ) -> None:
        self.method, self.target, self.headers, self.arrived = method, target, headers, arrived
        self.on_reply = on_reply
        self.body: bytes | bytearray = b""
        self.reply: Reply | None = None
        self.steps: Generator[None, None, Reply | Refusal] | None = None  # its scoring, once that has begun
        self.layout: list[str] = []  # the last is the key that held the candidates
        self.worked = 0.0  # seconds
        self.is_last = False  # on its connection

    def number(self, header: str) -> int | None:
        """A header that holds a whole number."""
        value = self.headers.get(header.encode())
        if not value:
            return None
        if not value.isdigit() or len(value) > 18:
            raise Refusal(422, "int_parsing", "must be a whole number", ("header", header))
        return int(value)
