"""The three public data sets. Each is a folder with a train, a valid and a test file."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str
    title: str
    ending: str
    label: str
    categorical: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    header: tuple[str, ...] = ()  # for files that have none
    binary: bool = True

    def files(self, data: Path) -> dict[str, Path]:
        return {split: data / self.name / f"{split}.{self.ending}" for split in SPLITS}

    def read(self, data: Path) -> dict[str, pd.DataFrame]:
        return {split: self.read_file(path) for split, path in self.files(data).items()}

    def numeric(self, frame: pd.DataFrame) -> list[str]:
        return [name for name in frame if name not in (self.label, *self.categorical, *self.lists)]

    def read_file(self, path: Path) -> pd.DataFrame:
        if self.header:
            text = dict.fromkeys(self.categorical, str)
            frame = pd.read_csv(path, sep="\t", names=list(self.header), dtype=text)
        else:
            frame = pd.read_parquet(path)
        return frame.assign(**{name: frame[name].fillna("").astype(str) for name in self.categorical})


_CRITEO_IDS = tuple(f"C{i}" for i in range(1, 27))
DATASETS = {
    dataset.name: dataset
    for dataset in [
        Dataset(
            name="criteo",
            title="Criteo sample",
            ending="tsv.gz",
            label="label",
            categorical=_CRITEO_IDS,
            header=("label", *(f"I{i}" for i in range(1, 14)), *_CRITEO_IDS),
        ),
        Dataset(
            name="movielens",
            title="MovieLens 1M",
            ending="parquet",
            label="label",
            categorical=("user_id", "movie_id", "gender", "age", "occupation", "zip"),
            lists=("genres",),
        ),
        Dataset(name="covertype", title="Covertype", ending="parquet", label="cover", binary=False),
    ]
}
