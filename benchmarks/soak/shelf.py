"""A model's folder for experiments, with any number of versions that can be told apart by their scores."""

import json
import os
import shutil
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.soak.load import Reply, post
from dcn import Predictor
from dcn.manifest import MANIFEST_FILE, Manifest

VARIANTS = 5
TOLERANCE = 1e-5


class Shelf:
    """Version `n` is the `base` version with its numbers scaled in a way of its own: nothing is trained."""

    def __init__(self, folder: Path, base: Path, requests: Sequence[dict]) -> None:
        self.base, self.requests = base, requests
        self.model, self._waiting = folder / "ads", folder / "waiting"
        self.model.mkdir(parents=True)
        self._manifests: dict[int, Manifest] = {}
        self._scores: dict[int, list[np.ndarray]] = {}

    @cached_property
    def posts(self) -> list[bytes]:
        return [post(request) for request in self.requests]

    def prepare(self, number: int, *, linked: bool = False) -> Path:
        """A version beside the model's folder. Linked files cost no space, and must not be written to."""
        path = self._waiting / str(number)
        copy = os.link if linked else shutil.copyfile
        shutil.copytree(self.base, path, copy_function=copy, ignore=shutil.ignore_patterns(MANIFEST_FILE))
        path.chmod(0o755)
        self.manifest(number).write(path)
        return path

    def add(self, *numbers: int) -> None:
        for number in numbers:
            path = self._waiting / str(number)
            (path if path.exists() else self.prepare(number)).rename(self.model / str(number))

    def manifest(self, number: int) -> Manifest:
        variant = number % VARIANTS
        if variant not in self._manifests:
            stored = Manifest.read(self.base).model_dump()
            for scaling in filter(None, (feature["scaling"] for feature in stored["features"])):
                scaling["spread"] *= 1.5**variant
            predictor = Predictor(self.base, Manifest.model_validate(stored))
            for check in stored["checks"]:
                check["scores"] = predictor.predict(check["instances"]).tolist()
            self._manifests[variant] = Manifest.model_validate(stored)
            scores = [
                predictor.predict(request.get("instances") or request["columns"], request.get("context"))
                for request in self.requests
            ]
            for others in self._scores.values():
                if any(np.abs(a - b).max() < 10 * TOLERANCE for a, b in zip(scores, others, strict=True)):
                    raise ValueError("Two versions score a request alike, so a mix-up would go unseen")
            self._scores[variant] = scores
        return self._manifests[variant]

    def wrong(self, replies: Iterable[Reply]) -> list[Reply]:
        """The successful replies whose scores are not those of the version they name."""
        good = [reply for reply in replies if reply.status == 200]
        verdicts = {key: self._is_right(*key) for key in {(reply.request, reply.body) for reply in good}}
        return [reply for reply in good if not verdicts[reply.request, reply.body]]

    def _is_right(self, request: int, body: bytes) -> bool:
        reply = json.loads(body)
        expected = self._scores[reply["version"] % VARIANTS][request]
        return bool(np.abs(np.array(reply["predictions"], float) - expected).max() <= TOLERANCE)


def versions_in(replies: Iterable[Reply]) -> set[int]:
    return {json.loads(body)["version"] for body in {reply.body for reply in replies if reply.status == 200}}
