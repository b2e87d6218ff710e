"""torch-rechub's DCNv2, DeepFM and Wide & Deep, with its own trainer.

It is given what tuned runs usually have: L2 on the embeddings, and a tenth of the learning rate once the
log loss on `valid` stops falling.
"""

import copy
import os

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import torch
from sklearn.metrics import log_loss
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models.ranking import DCNv2, DeepFM, WideDeep
from torch_rechub.trainers import CTRTrainer

from benchmarks.accuracy.encoding import Encoded, encode
from benchmarks.accuracy.search import Fit, Task, compete
from benchmarks.batches import shuffled_batches

WIDTH = 16
DEEP = [256, 128]
CROSS_LAYERS = 2
MOST_EPOCHS = (10, 3)  # at the first learning rate, and at a tenth of it


def space(task: Task) -> dict[str, list]:
    train = task.frames["train"]
    has_numbers = bool(task.dataset.numeric(train))
    rare_share = max((train[name].value_counts() == 1).sum() for name in task.dataset.categorical) / len(
        train
    )
    return {
        "embedding_l2_times_rows": [50, 10, 200, 600],
        "learning_rate": [0.003, 0.001],
        "min_count": [2, 10] if rare_share > 0.01 else [2],
        "buckets": [32, 100, 0] if has_numbers else [0],
        "dropout": [0.1, 0.3],
        "weight_decay": [1e-6, 1e-4],
        "batch_size": [1024 if len(train) < 200_000 else 2048],
    }


def network(task: Task, train: Encoded, sizes: dict[str, int], dropout: float) -> torch.nn.Module:
    embedded = [
        SparseFeature(name, sizes[name], WIDTH)
        if ids.ndim == 1
        else SequenceFeature(name, sizes[name], WIDTH, pooling="mean", padding_idx=0)
        for name, ids in train.ids.items()
    ]
    features = [*embedded, *map(DenseFeature, train.numbers)]
    deep = {"dims": DEEP, "dropout": dropout}
    if task.contestant == "dcnv2":
        return DCNv2(features, CROSS_LAYERS, deep, use_low_rank_mixture=False)
    if task.contestant == "deepfm":
        return DeepFM(features, embedded, deep)
    return WideDeep(features, features, deep)


@torch.no_grad()
def probabilities(model: torch.nn.Module, split: Encoded) -> np.ndarray:
    model.eval()
    clicks = model({name: torch.from_numpy(values) for name, values in (split.ids | split.numbers).items()})
    return torch.stack([1 - clicks.double(), clicks.double()], dim=1).numpy()


def fit(task: Task, settings: dict, seed: int) -> Fit:
    torch.manual_seed(seed)
    splits, sizes = encode(
        task.dataset, task.frames, min_count=settings["min_count"], buckets=settings["buckets"]
    )
    train, valid = splits["train"], splits["valid"]
    model = network(task, train, sizes, settings["dropout"])
    trainer = CTRTrainer(
        model,
        optimizer_params={
            "lr": settings["learning_rate"],
            "weight_decay": settings["weight_decay"],
            "fused": True,
        },
        regularization_params={"embedding_l2": settings["embedding_l2_times_rows"] / len(train.labels)},
        model_path=str(task.folder),
    )
    best_loss, best_weights, epochs = np.inf, None, 0
    for most in MOST_EPOCHS:
        for _ in range(most):
            batches = shuffled_batches(train.ids | train.numbers, train.labels, settings["batch_size"])
            trainer.train_one_epoch(batches)
            epochs += 1
            loss = log_loss(valid.labels, probabilities(model, valid))
            if loss >= best_loss:
                break
            best_loss, best_weights = loss, copy.deepcopy(model.state_dict())
        model.load_state_dict(best_weights)
        trainer.optimizer.param_groups[0]["lr"] /= 10
    return Fit(valid=probabilities(model, valid), test=probabilities(model, splits["test"]), rounds=epochs)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # decayed embeddings would otherwise slow every step
    compete(fit, space)
