"""A LitServe server. The body crosses to its worker process as bytes, which is cheaper than as objects."""

import sys
from typing import Annotated

import litserve
from fastapi import Depends, Request, Response

from benchmarks.serving.peers.scorer import Scorer


async def body_of(request: Request) -> bytes:
    return await request.body()


class Clicks(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.scorer = Scorer()

    def decode_request(self, request: Annotated[bytes, Depends(body_of)]) -> bytes:
        return request

    def predict(self, body: bytes) -> Response:
        return self.scorer.answer(body)

    def encode_response(self, output: Response) -> Response:
        return output


if __name__ == "__main__":
    server = litserve.LitServer(Clicks(), accelerator="cpu", workers_per_device=1, fast_queue=True)
    server.run("127.0.0.1", sys.argv[1], log_level="warning", generate_client_file=False, access_log=False)
