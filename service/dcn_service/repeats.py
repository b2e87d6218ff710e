"""Refusing, in one compiled loop, requests whose head repeats that of one just refused.

This is no second HTTP parser. The pattern is a head that the real one has accepted, and a request must
equal it byte for byte, but for its length, its deadline and the headers that only label a request.
"""

import re
from collections.abc import Callable
from socket import MSG_PEEK, MSG_TRUNC
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from dcn.canonical import parse_number
from dcn.compiled import Bytes, Integers, address_of, compiled, emit_call, inlined

ID_BYTES = 28

_MOST_HEAD_BYTES = 4096
_ROOM_FOR_VALUES = 512
# On Linux, TCP drops what is read with the second flag, and does not copy it.
_LOOK, _DROP = int(MSG_PEEK), int(MSG_TRUNC)
_ZERO, _NINE, _POINT, _MOST_ID_BYTES = ord("0"), ord("9"), ord("."), 128
# Bytes that stand for a value in a pattern, and for each the value's lowest and highest byte and most bytes.
_LENGTH, _DEADLINE, _FRACTION, _ID, _LABEL = range(5)
_VALUES = (
    (_ZERO, _NINE, 9),
    (_ZERO, _NINE, 9),
    (_ZERO, _NINE, 18),
    (ord("!"), ord("~"), _MOST_ID_BYTES),
    (ord(" "), ord("~"), _MOST_HEAD_BYTES),
)
_KINDS = {b"content-length": _LENGTH, b"x-deadline-ms": _DEADLINE, b"x-request-id": _ID}
_HEAD = re.compile(rb"POST [ -~]+(?:\r\n[ -~]+)+\r\n\r\n")
# The gateway must not act on any other of these before it turns a request away.
_NAMES = rb"content-length|x-[\w-]+|traceparent|tracestate|b3|baggage|inference-header-content-length"
_VARYING = re.compile(rb"(\r\n(%b): *)[ -~]*" % _NAMES, re.IGNORECASE)


def pattern_of(request: memoryview, length: int) -> bytes | None:
    """From one whole request with a body of `length` bytes, if its head is of a plain kind."""
    head = _HEAD.match(request, 0, _MOST_HEAD_BYTES)
    if not head or head.end() + length != len(request):
        return None
    pattern = _VARYING.sub(lambda it: it[1] + bytes([_KINDS.get(it[2].lower(), _LABEL)]), head[0])
    return pattern if pattern.count(_LENGTH) == 1 else None


def _system_call(name: str) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        (socket, address, size, flags), short = arguments, ir.IntType(32)
        pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
        return emit_call(
            builder, name, size.type, builder.trunc(socket, short), pointer, size, builder.trunc(flags, short)
        )

    signature = numba.int64(*[numba.int64] * 4)
    return intrinsic(lambda typing_context, socket, address, size, flags: (signature, emit))


_receive: Callable[[int, int, int, int], int] = _system_call("recv")
_send: Callable[[int, int, int, int], int] = _system_call("send")


@compiled
def refuse_repeats(
    sockets: Integers, pattern: Bytes, longest: int, wait_ms: float, reply: Bytes, id_at: int, buffer: Bytes
) -> tuple[int, int, int]:
    """Answer each socket in turn, while it holds a repeat that cannot wait for `wait_ms`.

    Returns how many were answered. It stops early if the last of them has bytes of its reply still to be
    written, from `buffer`, or of its body still to come, and gives those numbers too. Nothing is read from
    a socket that is not answered. The id in `reply` is counted up for each request.
    """
    id_end, own = id_at + ID_BYTES, np.empty(len(reply) + _MOST_ID_BYTES, np.uint8)
    for done, socket in enumerate(sockets):
        seen = _receive(socket, address_of(buffer), len(pattern) + _ROOM_FOR_VALUES, _LOOK)
        head, length, deadline_ms, first, stop = _match(pattern, buffer, seen)
        size = head + length
        if not head or length > longest or size > len(buffer) or deadline_ms > wait_ms:
            return done, 0, 0
        _count_up(reply, id_end - 1)
        answer = reply
        if stop:
            answer = own[: len(reply) - ID_BYTES + stop - first]
            answer[:id_at], answer[id_at : id_at + stop - first] = reply[:id_at], buffer[first:stop]
            answer[id_at + stop - first :] = reply[id_end:]
        # The reply goes first, or the kernel may send a packet just to acknowledge what is read.
        written = max(_send(socket, address_of(answer), len(answer), 0), 0)
        dropped = max(_receive(socket, address_of(buffer), size, _DROP), 0)
        if written < len(answer) or dropped < size:
            buffer[: len(answer) - written] = answer[written:]
            return done + 1, len(answer) - written, size - dropped
    return len(sockets), 0, 0


@inlined
def _match(pattern: Bytes, request: Bytes, size: int) -> tuple[int, int, float, int, int]:
    """The head's size or zero, the body's length, the deadline, and where any id starts and stops."""
    at = id_first = id_stop = differences = 0
    length, deadline_ms = 0.0, np.inf
    for expected in pattern:
        if at >= size:
            return 0, 0, 0.0, 0, 0
        if expected > _LABEL:
            differences |= expected ^ request[at]  # no early exit, since the head may hold the key
            at += 1
            continue
        first, at = at, _end_of(expected, request, at, size)
        differences |= at == first
        if expected == _LENGTH:
            length = _number(request, first, at)
        elif expected == _ID:
            id_first, id_stop = first, at
        elif expected == _DEADLINE:
            if at < size and request[at] == _POINT:
                at = _end_of(_FRACTION, request, at + 1, size)
            deadline_ms = _number(request, first, at)
    return (0, 0, 0.0, 0, 0) if differences else (at, int(length), deadline_ms, id_first, id_stop)


@inlined
def _end_of(value: int, request: Bytes, at: int, size: int) -> int:
    lowest, highest, most = _VALUES[value]
    end = min(size, at + most)
    while at < end and lowest <= request[at] <= highest:
        at += 1
    return at


@inlined
def _number(request: Bytes, first: int, stop: int) -> float:
    """NaN if there are no digits, and then the head does not match."""
    return parse_number(address_of(request) + first, address_of(request) + stop)[0]


@inlined
def _count_up(digits: Bytes, last: int) -> None:
    while digits[last] == _NINE:
        digits[last], last = _ZERO, last - 1
    digits[last] += 1
