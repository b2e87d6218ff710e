"""Requests in each protocol's form, and a bare socket for what no client would send."""

import http.client
import json
import socket
import struct

import httpx
import numpy as np

from dcn_training import synthetic

NUMPY_TYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"} | {
    f"{name}{8 * size}": f"<{code}{size}"
    for name, code in (("INT", "i"), ("UINT", "u"))
    for size in (1, 2, 4, 8)
}


def client_of(server, **headers):
    return httpx.Client(base_url=server.url, headers=headers, verify=False, trust_env=False, timeout=60)


def candidates(count, seed=1):
    return synthetic.click_log(count, seed=seed).drop_columns([synthetic.LABEL, synthetic.TRUTH]).to_pylist()


def columns_of(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def fault_of(reply, status=422):
    assert reply.status_code == status, reply.text[:500]
    (fault,) = reply.json()["detail"]
    return fault


def packed(datatype, values):
    if datatype == "BYTES":
        texts = [value if isinstance(value, bytes) else value.encode() for value in values]
        return b"".join(struct.pack("<I", len(text)) + text for text in texts)
    return np.array(values, NUMPY_TYPES[datatype]).tobytes()


def binary_request(tensors):
    """The body and headers for tensors of (name, datatype, shape, bytes)."""
    inputs = [
        {"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": len(data)}}
        for name, datatype, shape, data in tensors
    ]
    head = json.dumps({"inputs": inputs}).encode()
    body = head + b"".join(tensor[3] for tensor in tensors)
    return {"content": body, "headers": {"Inference-Header-Content-Length": str(len(head))}}


def post(body, *headers, path="/predict", length=None):
    """A whole request as bytes."""
    lines = [f"POST {path} HTTP/1.1", "Host: x", f"Content-Length: {length or len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


class Wire:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self, with_body=True):
        status, headers = int(self.file.readline().split()[1]), http.client.parse_headers(self.file)
        body = self.file.read(int(headers.get("content-length", 0)) if with_body else 0)
        return httpx.Response(status, headers=headers.items(), content=body)

    def is_closed(self):
        return self.file.read(1) == b""
