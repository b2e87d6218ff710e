"""Requests and replies as bytes."""

from functools import lru_cache
from http import HTTPStatus

from dcn_service.calls import Headers, Reply

BUFFER = memoryview(bytearray(1 << 18))  # shared, since each read is parsed before the next is made


def bytes_of(reply: Reply, request_id: bytes, is_last: bool, with_body: bool = True) -> bytes:
    return b"%bcontent-length: %d\r\nx-request-id: %b\r\n%b\r\n%b" % (
        _head_of(reply.status, reply.headers),
        len(reply.body),
        request_id,
        b"connection: close\r\n" if is_last else b"",
        reply.body if with_body else b"",
    )


@lru_cache(maxsize=256)
def _head_of(status: int, headers: Headers) -> bytes:
    lines = [b"%b: %b\r\n" % header for header in headers]
    return b"HTTP/1.1 %d %b\r\n%b" % (status, HTTPStatus(status).phrase.encode(), b"".join(lines))
