"""FuxiCTR's layers and training step. Its wheel has no DCN class, so they are put together here."""

from collections.abc import Iterable

import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.layers import CrossNet, FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel

from benchmarks.training.network import CROSS_LAYERS, DEEP, DROPOUT, WIDTH
from benchmarks.training.peer_epochs import Epoch, autocast, time_epochs


class Network(BaseModel):
    def __init__(self, features: FeatureMap) -> None:
        super().__init__(features, verbose=0, model_root="", metrics=[])
        inputs = features.sum_emb_out_dim()
        self.embedding = FeatureEmbedding(features, WIDTH)
        self.cross = CrossNet(inputs, CROSS_LAYERS)
        self.deep = MLP_Block(inputs, DEEP, dropout_rates=DROPOUT, batch_norm=True)
        self.output = torch.nn.Linear(inputs + DEEP[-1], 1)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()
        self._max_gradient_norm = 10.0  # the default of `fit`, which would also validate and save

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        stacked = self.embedding(self.get_inputs(batch), flatten_emb=True)
        logits = self.output(torch.cat([self.cross(stacked), self.deep(stacked)], dim=1))
        return {"y_pred": self.output_activation(logits)}

    def run_epoch(self, batches: Iterable) -> None:
        for inputs, labels in batches:
            self.train_step(inputs | {"label": labels})


def build(sizes: dict[str, int], numeric: list[str], variant: dict[str, bool]) -> Epoch:
    features = FeatureMap("criteo_like", "")
    features.labels, features.default_emb_dim = ["label"], WIDTH
    features.features.update(
        {name: {"type": "categorical", "vocab_size": size} for name, size in sizes.items()}
    )
    features.features.update({name: {"type": "numeric", "embedding_dim": 1} for name in numeric})
    model = Network(features)
    if variant["bfloat16"]:
        autocast(model, model.output)
    if variant["fused"]:
        model.optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    return model.run_epoch


if __name__ == "__main__":
    time_epochs(build)
