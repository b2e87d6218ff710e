"""What the parts share: synthetic logs, trained models and request rows, made once in the work folder."""

import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks import command
from benchmarks.criteo_like import CATEGORICAL, COLUMNS, NUMERIC, write_log
from benchmarks.serving.traffic import MODEL_NAME, ROWS, Traffic
from dcn import Predictor
from dcn.manifest import Manifest

SEED = 0
VOCABULARY = 1_000_000
UNSEEN_SHARE = 0.01  # of the ids in requests
CONTEXT = (*NUMERIC[:6], *CATEGORICAL[13:])  # 19 of the 39 features stand for the user's side

REFERENCE = {
    "features": {"min_count": 1, "numeric": "scalar"},
    "model": {"cross": "vector", "cross_layers": 6, "deep": [512, 256, 128], "embedding_dim": 9},
    "training": {"epochs": 1, "patience": 2, "batch_size": 4096},
}
SHAPES = {
    "reference": REFERENCE,
    "context": REFERENCE | {"data": {"context": CONTEXT}},
    "default": {"training": {"epochs": 1}},  # more epochs would change the weights, but not the shape
    "v2": REFERENCE | {"model": REFERENCE["model"] | {"cross": "matrix"}},
}


@dataclass(frozen=True)
class Model:
    path: Path

    @property
    def version(self) -> Path:
        return self.path / "1"

    @property
    def precision(self) -> str:
        return Manifest.read(self.version).precision

    def describe(self) -> dict:
        manifest = Manifest.read(self.version)
        vocabulary = sum(feature.size for feature in manifest.features)
        return {"precision": manifest.precision, "vocabulary": vocabulary, "notes": manifest.history.notes}

    def scores(self, traffic: Traffic) -> np.ndarray:
        """What `Predictor` gives the requests that servers are checked with."""
        predictor, requests = Predictor.load(self.path), traffic.checked_requests()
        return np.concatenate([predictor.predict(each["columns"], each.get("context")) for each in requests])


@dataclass(frozen=True)
class Bench:
    folder: Path
    scale: float = 1  # multiplies rows and vocabularies
    quick: bool = False  # one round of one second everywhere

    def rounds(self, rounds: int) -> int:
        return min(rounds, 1) if self.quick else rounds

    def seconds(self, seconds: int) -> int:
        return 1 if self.quick else seconds

    def cached(self, name: str, make: Callable[[Path], object]) -> Path:
        """A file or folder, which takes its name only when it is whole."""
        path = self.folder / name
        if not path.exists():
            print(f"Preparing {name}", file=sys.stderr)
            drafts = self.folder / "drafts" / path.name
            shutil.rmtree(drafts, ignore_errors=True)
            drafts.mkdir(parents=True)
            make(drafts / path.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            (drafts / path.name).rename(path)
        return path

    def drop_models(self) -> None:
        for name in ("models", "peers"):
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def log(self, vocabulary: int = VOCABULARY, rows: int | None = None, seed: int = SEED) -> Path:
        """Rows grow with the vocabulary, so that ids have the same long tail at every size."""
        rows, vocabulary = round((rows or vocabulary // 2) * self.scale), round(vocabulary * self.scale)
        name = f"logs/{vocabulary}-values-{rows}-rows-seed-{seed}.tsv"
        return self.cached(name, lambda path: write_log(path, rows, vocabulary, seed))

    def trained(self, name: str, settings: dict, arguments: Callable[[], Sequence[object]]) -> Model:
        def train(folder: Path) -> None:
            folder.mkdir()
            flags = command.training_flags(folder / MODEL_NAME, settings)
            command.run([command.DCN, "train", *arguments(), *flags, "--seed", SEED])

        return Model(self.cached(f"models/{name}", train) / MODEL_NAME)

    def model(self, shape: str, precision: str = "auto", vocabulary: int = VOCABULARY) -> Model:
        def arguments() -> list[object]:
            # Validation rows come from a file of their own, so that every value is in the vocabulary.
            valid = self.cached(
                f"logs/valid-{vocabulary}.tsv", lambda path: self._write_valid(path, vocabulary)
            )
            return [self.log(vocabulary), "--valid", valid, "--preset", "criteo"]

        settings = SHAPES[shape] | {"export": {"precision": precision}}
        return self.trained(f"{shape}-{vocabulary}-{precision}", settings, arguments)

    def peer_model(self, shape: str) -> Path:
        def export(folder: Path) -> None:
            from benchmarks.serving import stock  # PyTorch takes seconds to import

            folder.mkdir()
            stock.export(self.model(shape).version, folder)

        return self.cached(f"peers/{shape}", export)

    def pytorch_scores(self, shape: str, traffic: Traffic) -> np.ndarray:
        def score(path: Path) -> None:
            from benchmarks.serving import stock

            version, requests = self.model(shape).version, traffic.checked_requests()
            np.save(path, stock.true_scores(version, self.peer_model(shape), requests))

        return np.load(self.cached(f"peers/{shape}/{traffic.name}.npy", score))

    def rows_file(self, name: str, make: Callable[[], pa.Table]) -> Path:
        return self.cached(f"requests/{name}.parquet", lambda path: pq.write_table(make(), path))

    def traffic(self, candidates: int, context: bool = False, vocabulary: int = VOCABULARY) -> Traffic:
        rows = self.rows_file(
            f"rows{vocabulary}", lambda: requests_from(read_head(self.log(vocabulary), ROWS))
        )
        return Traffic(rows, candidates, CONTEXT if context else ())

    def _write_valid(self, path: Path, vocabulary: int) -> None:
        write_log(path, round(vocabulary // 2 * self.scale), round(vocabulary * self.scale), SEED + 1)
        with path.open("rb+") as file:  # a shorter log would have other ids, so cut a long one short
            file.readlines(round(10_000_000 * self.scale))
            file.truncate(file.tell())


def read_head(log: Path, rows: int) -> pa.Table:
    types = dict.fromkeys(["label", *NUMERIC], pa.int64()) | dict.fromkeys(CATEGORICAL, pa.string())
    conversion = csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True)
    batches = []
    with csv.open_csv(
        log, csv.ReadOptions(column_names=COLUMNS), csv.ParseOptions(delimiter="\t"), conversion
    ) as reader:
        for batch in reader:
            batches.append(batch)
            if sum(map(len, batches)) >= rows:
                break
    return pa.Table.from_batches(batches).slice(0, rows).combine_chunks()


def requests_from(log: pa.Table) -> pa.Table:
    """The log's rows without their label, and with a few ids that training never saw."""
    random = np.random.default_rng(SEED)
    columns = {name: log[name] for name in NUMERIC}
    for name in CATEGORICAL:
        unseen = random.random(len(log)) < UNSEEN_SHARE
        columns[name] = pc.if_else(unseen, pc.utf8_reverse(log[name]), log[name])
    return pa.table(columns)
