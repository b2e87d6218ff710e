"""torch-rechub's DCN and trainer."""

import os

os.environ["TQDM_DISABLE"] = "1"

from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import DCN
from torch_rechub.trainers import CTRTrainer

from benchmarks.training.network import CROSS_LAYERS, DEEP, DROPOUT, WIDTH
from benchmarks.training.peer_epochs import Epoch, autocast, time_epochs


def build(sizes: dict[str, int], numeric: list[str], variant: dict[str, bool]) -> Epoch:
    features = [
        *(SparseFeature(name, size, WIDTH) for name, size in sizes.items()),
        *map(DenseFeature, numeric),
    ]
    model = DCN(features, CROSS_LAYERS, {"dims": DEEP, "dropout": DROPOUT})
    if variant["bfloat16"]:
        autocast(model, model.linear)
    adam = {"lr": 1e-3, "weight_decay": 1e-5, "fused": True} if variant["fused"] else None
    return CTRTrainer(model, optimizer_params=adam).train_one_epoch


if __name__ == "__main__":
    time_epochs(build)
