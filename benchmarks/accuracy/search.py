"""What every peer shares: one way to choose settings on `valid`, and one way to score `test`."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.accuracy.datasets import DATASETS, Dataset


@dataclass(frozen=True, kw_only=True)
class Task:
    contestant: str
    dataset: Dataset
    frames: dict[str, pd.DataFrame]
    folder: Path


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A fitted model's probabilities, a column for each class, and how long it trained."""

    valid: np.ndarray
    test: np.ndarray
    rounds: int


def metrics(labels: pd.Series, probabilities: np.ndarray) -> dict[str, float]:
    loss = {"logloss": log_loss(labels, probabilities)}
    if probabilities.shape[1] == 2:
        return loss | {"auc": roc_auc_score(labels, probabilities[:, 1])}
    return loss | {"accuracy": float((np.unique(labels)[probabilities.argmax(axis=1)] == labels).mean())}


def compete(fit: Callable[[Task, dict, int], Fit], space: Callable[[Task], dict[str, list]]) -> None:
    """A peer's whole run: search, repeat the best settings with the other seeds, and write the result.

    `space` lists each setting's values, the starting one first. Settings are varied one at a time, in order,
    and a change stays if it lowers the log loss on `valid`.
    """
    job = json.loads(Path(sys.argv[1]).read_text())
    dataset = DATASETS[job["dataset"]]
    frames = dataset.read(Path(job["data"]))
    task = Task(contestant=job["contestant"], dataset=dataset, frames=frames, folder=Path(sys.argv[1]).parent)
    first_seed, *other_seeds = job["seeds"]
    trials = []

    def attempt(settings: dict) -> tuple[float, dict, Fit]:
        fitted = fit(task, settings, first_seed)
        loss = log_loss(frames["valid"][dataset.label], fitted.valid)
        trials.append({"settings": settings, "rounds": fitted.rounds, "valid_logloss": loss})
        print(dataset.name, task.contestant, trials[-1], f"{time.process_time():.0f} s", flush=True)
        return loss, settings, fitted

    choices = space(task)
    best = attempt({name: values[0] for name, values in choices.items()})
    for name, values in choices.items():
        for value in values[1:]:
            best = min(best, attempt(best[1] | {name: value}), key=lambda trial: trial[0])
    _, settings, fitted = best
    fits = [fitted, *(fit(task, settings, seed) for seed in other_seeds)]
    result = {
        "settings": settings,
        "runs": [metrics(frames["test"][dataset.label], fitted.test) for fitted in fits],
        "trials": trials,
        "cpu_seconds": round(time.process_time()),
    }
    Path(sys.argv[2]).write_text(json.dumps(result))
