"""What the parts share: a scratch folder, generated logs, and runs that more than one part reports."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import command
from benchmarks.criteo_like import write_log
from benchmarks.training.network import dcn_settings

SEED = 1
VALID_ROWS = 10_000


@dataclass
class Bench:
    folder: Path
    scale: float
    versions: dict[str, str] = field(default_factory=dict)  # the peers', for the record
    _epochs: dict[tuple[int, int], dict] = field(default_factory=dict)

    def scaled(self, count: int) -> int:
        return round(count * self.scale)

    def log(self, rows: int, vocabulary: int, seed: int = SEED) -> Path:
        path = self.folder / f"{rows}-{vocabulary}-{seed}.tsv"
        return path if path.exists() else write_log(path, rows, vocabulary, seed)

    def train(self, model: Path, rows: int, vocabulary: int, settings: dict | None) -> dict:
        """Train on all of a Criteo-shaped log. Validation has a file of its own, so no id is held out."""
        valid = self.log(min(rows, VALID_ROWS), min(vocabulary, VALID_ROWS), SEED + 1)
        flags = ["--valid", valid, "--preset", "criteo", "--seed", SEED]
        return command.train(model, self.log(rows, vocabulary), *flags, settings=settings)

    def one_epoch(self, rows: int, vocabulary: int) -> dict:
        """From the raw file to a published model of the common network. Both are deleted afterwards."""
        if not self._epochs:
            self.train(self.folder / "compiles", 1000, 1000, dcn_settings())  # fills the compiler's cache
        if (rows, vocabulary) not in self._epochs:
            model = self.folder / "model"
            self._epochs[rows, vocabulary] = self.train(model, rows, vocabulary, dcn_settings())
            shutil.rmtree(model)
            self.log(rows, vocabulary).unlink()
        return self._epochs[rows, vocabulary]


def rate(epochs: list[dict]) -> int:
    return round(sum(epoch["rows"] for epoch in epochs) / sum(epoch["seconds"] for epoch in epochs))


def verdict(target: str, met: bool) -> str:
    return f"Target: {target}. **{'Met' if met else 'Missed'}.**\n"
