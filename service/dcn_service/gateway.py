"""The way in: every request's key, limits and route. Scoring is queued, and FastAPI gets the rest."""

import asyncio
import hmac
import itertools
import logging
import math
import re
import secrets
from contextlib import suppress
from dataclasses import replace
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dcn_service.calls import Call, Refusal, Reply, Route, unavailable
from dcn_service.queueing import OVERLOADED, SMALL_BYTES, TOO_LATE, Queue
from dcn_service.routes import HEALTH, path_of, route_of
from dcn_service.scoring import FAILED, Scorer, too_large

logger = logging.getLogger(__name__)

_PLAIN_ID = re.compile(rb"[\x20-\x7e]{1,128}")
_LOGGED_PER_SECOND = 10
_SMALL_ROOM = 16 * 2**20

_NO_KEY = Refusal(
    401,
    "unauthorized",
    "send the key as `Authorization: Bearer KEY`",
    (),
    ((b"www-authenticate", b"Bearer"),),
)
_NOT_POST = Refusal(405, "method_not_allowed", "use POST", (), ((b"allow", b"POST"),))
_FULL = unavailable("overloaded", "the service holds too many uploads; try again, or another replica")
_GONE = Reply(499, b"")  # as nginx counts a caller who has left
SHED: dict[object, Reply] = {  # made once, since overload calls for so many
    (it, form): form(it) for it in (OVERLOADED, TOO_LATE) for form in (Refusal.as_detail, Refusal.as_error)
}


class Gateway:
    """A connection calls `admit`, `receive` for each part of the body, and `dispatch`.

    At any of them, or later, the call may get its reply, and is then to be left alone.
    """

    def __init__(self, scorer: Scorer, others: ASGIApp) -> None:
        settings = self.settings = scorer.settings
        self.monitor, self._others = scorer.monitor, others
        self._key = settings.api_key.encode() if settings.api_key else None
        self.queue = Queue(settings.max_wait_ms / 1000, scorer.steps, self.finish)
        scorer.models.background.waiting = self.queue.waiting
        self._most_held = max(settings.max_buffered_bytes, settings.max_body_bytes)
        self._held = 0  # bytes, of all bodies
        self._id_form, self._ids = secrets.token_hex(6).encode() + b"-%x", itertools.count()
        self._logged_second = self._logged = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._models = scorer.models
        self._healthy: dict[bytes, tuple[Route, Reply]] = {}  # what FastAPI last said to each health check

    def admit(self, call: Call) -> None:
        """Refuse what can be refused from the head alone."""
        headers, route = call.headers, route_of(call.target)
        call.route, call.deadline = route, math.inf
        given = headers.get(b"x-request-id")
        call.request_id = given if given and _PLAIN_ID.fullmatch(given) else self._id_form % next(self._ids)
        size = float(headers.get(b"content-length", 0))  # int would fail on thousands of leading zeros
        refusal: Refusal | None = None
        if self._key and not route.is_open and not self._has_key(headers.get(b"authorization", b"")):
            refusal = _NO_KEY
        elif size > self.settings.max_body_bytes:
            refusal = too_large(self.settings)
        elif route.adapter and call.method != b"POST":
            refusal = _NOT_POST
        elif route.adapter:
            refusal = _set_deadline(call) if b"x-deadline-ms" in headers else None
            refusal = refusal or self.queue.refusal(call, size)
        if refusal:
            self.finish(call, refusal)

    def receive(self, call: Call, part: bytes) -> None:
        size = len(call.body) + len(part)
        if size > self.settings.max_body_bytes:
            return self.finish(call, too_large(self.settings))
        # Bytes count as they arrive, so a stalled upload holds little. Small requests have room of their own.
        if self._held + len(part) > self._most_held + (size <= SMALL_BYTES) * _SMALL_ROOM:
            return self.finish(call, _FULL)
        self._held += len(part)
        if not call.body:
            call.body = part
            return
        if isinstance(call.body, bytes):
            call.body = bytearray(call.body)
        call.body += part

    def dispatch(self, call: Call) -> None:
        if call.route.adapter:
            self.queue.add(call)
        elif call.method == b"GET" and call.target in self._healthy and self._models.choose():
            # FastAPI would say the same while any version serves, but take longer than a score does.
            call.route, reply = self._healthy[call.target]
            self.finish(call, reply)
        else:
            self.queue.others_wait = True
            task = asyncio.create_task(self._pass_on(call))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def abandon(self, call: Call) -> None:
        self.finish(call, _GONE)

    def finish(self, call: Call, reply: Reply | Refusal) -> None:
        if call.reply is not None:
            return
        now = monotonic()
        if isinstance(reply, Refusal):
            reply = SHED.get((reply, call.route.form)) or self._refuse(call, reply, now)
        self._held -= len(call.body)
        call.reply, call.body, call.steps, call.notes = reply, b"", None, None
        self.monitor.replied(call.route.label, reply.status, now - call.arrived)
        call.on_reply()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The same service under any ASGI server. `connection.Protocol` spares it these steps."""
        if scope["type"] == "lifespan":
            scope.setdefault("state", {})["gateway"] = self
        if scope["type"] != "http":
            return await self._others(scope, receive, send)
        answered = asyncio.Event()
        call = Call(
            scope["method"].encode(), scope["raw_path"], dict(scope["headers"]), monotonic(), answered.set
        )
        self.admit(call)
        try:
            while call.reply is None and (message := await receive())["type"] == "http.request":
                self.receive(call, message.get("body", b""))
                if call.reply is None and not message.get("more_body"):
                    self.dispatch(call)
                    await answered.wait()
        finally:
            self.abandon(call)
        reply = call.reply or _GONE
        headers = [
            *reply.headers,
            (b"x-request-id", call.request_id),
            (b"content-length", b"%d" % len(reply.body)),
        ]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    def _has_key(self, authorization: bytes) -> bool:
        scheme, _, key = authorization.partition(b" ")
        return hmac.compare_digest(key.strip(), self._key or b"") and scheme.lower() == b"bearer"

    def _refuse(self, call: Call, refusal: Refusal, now: float) -> Reply:
        """Log a few refusals a second, by kind and place: their reasons may quote a feature's value."""
        if int(now) != self._logged_second:
            self._logged_second, self._logged = int(now), 0
        self._logged += 1
        reply = call.route.form(refusal)
        if self._logged <= _LOGGED_PER_SECOND:
            fields = {
                "request_id": call.request_id.decode(),
                "route": call.route.label,
                "status": reply.status,
            }
            logger.info("Refused a request", extra=fields | {"type": refusal.kind, "loc": refusal.place})
        return reply

    async def _pass_on(self, call: Call) -> None:
        """FastAPI's routes take no body, and their replies are short, so each is sent whole."""
        scope: Scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "scheme": "http",
            "method": "GET" if call.method == b"HEAD" else call.method.decode(),
            "path": path_of(call.target),
            "query_string": b"",
            "headers": list(call.headers.items()),
        }
        reply = Reply(500, b"")

        async def receive() -> Message:
            return {"type": "http.request"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                reply.status = message["status"]
                reply.headers = tuple(it for it in message["headers"] if it[0] != b"content-length")
            reply.body += message.get("body", b"")

        try:
            await self._others(scope, receive, send)
        except Exception:  # a fault of ours must still end in a reply
            logger.exception("A request failed", extra={"request_id": call.request_id.decode()})
            reply = call.route.form(FAILED)
        if "route" in scope:
            call.route = replace(call.route, label=scope["route"].path)
        if reply.status == 200 and call.target.decode(errors="replace") in HEALTH:
            self._healthy[call.target] = call.route, reply
        self.finish(call, reply)


def _set_deadline(call: Call) -> Refusal | None:
    with suppress(ValueError):
        if (milliseconds := float(call.headers[b"x-deadline-ms"] or "inf")) >= 0:
            call.deadline = call.arrived + milliseconds / 1000
            return None
    return Refusal(422, "value_error", "must be milliseconds, zero or more", ("header", "x-deadline-ms"))
