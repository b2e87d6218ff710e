"""`manifest.json`: everything about a version that is not a weight or a known value."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from dcn.errors import ModelError
from dcn.features import Feature, Record

FORMAT = 1
MANIFEST_FILE = "manifest.json"
GRAPH_FILE = "model.onnx"
TABLES_FILE = "tables.bin"  # the graph's external data
VALUES_FILE = "vocabulary.parquet"  # feature, value and count, in the order of the rows
WEIGHTS_FILE = "weights.safetensors"
REPORT_FILE = "report.html"


class Label(Record):
    name: str
    task: Literal["binary", "multiclass"]
    classes: tuple[str, ...]  # canonical texts; of two, the second is the click


class Reading(Record):
    """How the log's files were read, so that later files are read alike."""

    columns: tuple[str, ...] | None = None  # the names of the columns of files that have no header
    weight: str | None = None
    time: str | None = None


class FileRecord(Record):
    size: int
    sha256: str


class Check(Record):
    """A request and its scores, which a server replays before it takes traffic."""

    instances: list[dict[str, Any]]
    scores: list[float] | list[list[float]]
    tolerance: float


class Epoch(Record):
    rows: int
    seconds: float
    train_loss: float
    valid_loss: float | None


class History(Record):
    """What the version learned from. The next training run compares its own data with this."""

    rows: int
    class_shares: tuple[float, ...]  # in the world, after weights and the correction for sampling
    mean_scores: tuple[float, ...]  # of each class, on the validation rows
    epochs: tuple[Epoch, ...]
    leaks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # on the metrics and the export, for people
    parent: int | None = None  # the version that it was warm-started from


class Manifest(Record):
    format: int = FORMAT
    created: datetime
    label: Label
    features: tuple[Feature, ...]  # the columns of a batch to score, in order
    fixed: tuple[Feature, ...] = ()  # learned from, but held at one value when serving
    accepted: tuple[str, ...] = ()  # other names that a request may carry, which are not used
    reading: Reading = Reading()
    settings: dict[str, Any]
    precision: Literal["float32", "int8"]
    fills: tuple[float, ...]  # for each numeric feature, the scaled number that stands for missing
    table_width: int | None  # of the embeddings, if all share one table in which an id is its row
    metrics: dict[str, float]  # of the exported model, on the validation rows
    history: History
    example: dict[str, Any]  # a valid request
    checks: tuple[Check, ...] = ()
    files: dict[str, FileRecord] = {}  # every other file of the version

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @classmethod
    def read(cls, version: Path) -> "Manifest":
        path = version / MANIFEST_FILE
        try:
            stored = json.loads(path.read_bytes())
            if (
                isinstance(stored, dict)
                and isinstance(stored.get("format"), int)
                and stored["format"] > FORMAT
            ):
                raise ModelError(f"{version} has format {stored['format']}, which needs a newer dcn")
            return cls.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            raise ModelError(f"{path} is damaged: {first['loc']}: {first['msg']}") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"{path} cannot be read: {error}") from None

    def write(self, version: Path) -> None:
        (version / MANIFEST_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")
