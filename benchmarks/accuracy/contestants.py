"""Who takes part, and how a peer's result is made and stored."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy.datasets import Dataset
from benchmarks.peers import run_peer
from benchmarks.results import write_result

SEEDS = (1, 2, 3)


@dataclass(frozen=True)
class Peer:
    title: str
    environment: str
    module: str
    seeds: tuple[int, ...] = SEEDS
    several_classes: bool = False


PEERS = {
    "logistic": Peer("Logistic regression", "catboost", "logistic", SEEDS[:1], several_classes=True),
    "catboost": Peer("CatBoost, defaults", "catboost", "boosting", SEEDS[:1], several_classes=True),
    "dcnv2": Peer("torch-rechub DCNv2", "torch-rechub", "rechub"),
    "deepfm": Peer("torch-rechub DeepFM", "torch-rechub", "rechub"),
    "widedeep": Peer("torch-rechub Wide & Deep", "torch-rechub", "rechub"),
}


def measure_peer(name: str, dataset: Dataset, data: Path, results: Path) -> None:
    peer = PEERS[name]
    job = {"contestant": name, "dataset": dataset.name, "data": str(data.resolve()), "seeds": peer.seeds}
    with tempfile.TemporaryDirectory() as folder:
        result = run_peer(peer.environment, f"benchmarks.accuracy.{peer.module}", job, Path(folder))
    write_result(
        f"accuracy/{dataset.name}-{name}",
        result,
        seeds=peer.seeds,
        data=dataset.files(data).values(),
        versions=result.pop("versions"),
        folder=results,
    )
