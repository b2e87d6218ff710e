"""Refusing, in one compiled loop, requests whose head repeats that of one just refused.

This is no second HTTP parser. The pattern is a head that the real one has accepted, and a request must
equal it byte for byte, but for its length and for the values of headers that only label a request.
"""

import re
from collections.abc import Callable
from socket import MSG_PEEK, MSG_TRUNC
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from dcn.compiled import Bytes, Integers, address_of, compiled, emit_call, inlined

ID_BYTES = 28

_MOST_HEAD_BYTES = 4096
_ROOM_FOR_VALUES = 512
# On Linux, TCP drops what is read with the second flag, and does not copy it.
_LOOK, _DROP = int(MSG_PEEK), int(MSG_TRUNC)
_ZERO, _NINE, _MOST_ID_BYTES = ord("0"), ord("9"), 128
# Bytes that stand for a value in a pattern, and for each the value's lowest and highest byte and most bytes.
_LENGTH, _ID, _LABEL = range(3)
_VALUES = (_ZERO, _NINE, 9), (ord("!"), ord("~"), _MOST_ID_BYTES), (ord(" "), ord("~"), _MOST_HEAD_BYTES)
_HEAD = re.compile(rb"POST [ -~]+(?:\r\n[ -~]+)+\r\n\r\n")
# The gateway must not act on any of these before it turns a request away.
_LABELS = rb"(?!x-deadline-ms:)x-[\w-]+|traceparent|tracestate|b3|baggage|inference-header-content-length"
_VARYING = re.compile(rb"(\r\n(?:(content-length)|(x-request-id)|%b): *)[ -~]*" % _LABELS, re.IGNORECASE)


def pattern_of(request: memoryview, length: int) -> bytes | None:
    """From one whole request with a body of `length` bytes, if its head is of a plain kind."""
    head = _HEAD.match(request, 0, _MOST_HEAD_BYTES)
    if not head or head.end() + length != len(request):
        return None
    pattern = _VARYING.sub(
        lambda it: it[1] + bytes([_LENGTH if it[2] else _ID if it[3] else _LABEL]), head[0]
    )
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
    sockets: Integers, pattern: Bytes, longest: int, reply: Bytes, id_at: int, buffer: Bytes
) -> tuple[int, int]:
    """Answer each socket in turn, up to one that holds no whole repeat or does not take its whole reply.

    Returns how many were answered in full, and how many bytes of the next one's reply are left in `buffer`.
    If there are none, nothing has been read from it. The id in `reply` is counted up for each request.
    """
    id_end, own = id_at + ID_BYTES, np.empty(len(reply) + _MOST_ID_BYTES, np.uint8)
    for done, socket in enumerate(sockets):
        seen = _receive(socket, address_of(buffer), len(pattern) + _ROOM_FOR_VALUES, _LOOK)
        head, length, first, stop = _match(pattern, buffer, seen)
        size = head + length
        if not head or length > longest or size > len(buffer):
            return done, 0
        if _receive(socket, address_of(buffer), size, _LOOK | _DROP) != size:
            return done, 0
        _receive(socket, address_of(buffer), size, _DROP)
        _count_up(reply, id_end - 1)
        answer = reply
        if stop:
            answer = own[: len(reply) - ID_BYTES + stop - first]
            answer[:id_at], answer[id_at : id_at + stop - first] = reply[:id_at], buffer[first:stop]
            answer[id_at + stop - first :] = reply[id_end:]
        written = max(_send(socket, address_of(answer), len(answer), 0), 0)
        if written < len(answer):
            buffer[: len(answer) - written] = answer[written:]
            return done, len(answer) - written
    return len(sockets), 0


@inlined
def _match(pattern: Bytes, request: Bytes, size: int) -> tuple[int, int, int, int]:
    """The head's size or zero, the body's length, and where any id starts and stops."""
    at = length = id_first = id_stop = differences = 0
    for expected in pattern:
        if at >= size:
            return 0, 0, 0, 0
        if expected > _LABEL:
            differences |= expected ^ request[at]  # no early exit, since the head may hold the key
            at += 1
            continue
        lowest, highest, most = _VALUES[expected]
        first = at
        while at < min(size, first + most) and lowest <= request[at] <= highest:
            length = length * 10 + request[at] - _ZERO if expected == _LENGTH else length
            at += 1
        differences |= at == first
        if expected == _ID:
            id_first, id_stop = first, at
    return 0 if differences else at, length, id_first, id_stop


@inlined
def _count_up(digits: Bytes, last: int) -> None:
    while digits[last] == _NINE:
        digits[last], last = _ZERO, last - 1
    digits[last] += 1
