"""The numbers of one training run, from the settings and the size of the data."""

import math
import os
from dataclasses import dataclass

import torch

from dcn.errors import SettingsError
from dcn.features import Feature
from dcn_training.settings import TrainingSettings


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int  # in an epoch
    epochs: int
    patience: int
    learning_rate: float
    prior: float  # on the mean loss
    logit_shift: float  # from the world's odds to those of the sampled rows
    warm: bool
    seed: int
    device: torch.device
    dtype: torch.dtype
    embedding_speed: float = 3.0
    memory: float = 0.0
    unknown_share: float = 0.05
    weight_decay: float = 0.0
    averaged_epochs: float = 1.5
    rate_decay: float = 1.0

    @classmethod
    def of(
        cls, settings: TrainingSettings, rows: int, kept: float, warm: bool, ranks: int, device: torch.device
    ) -> "Recipe":
        batch_size = settings.batch_size or min(max(1 << (rows // 200).bit_length(), 32), 4096)
        # Batch norm needs two rows in every rank's share of a batch.
        steps = max(1, min(round(rows / batch_size), rows // (2 * ranks)))
        return cls(
            steps=steps,
            epochs=settings.epochs or 40,
            patience=settings.patience,
            learning_rate=settings.learning_rate / (3 if warm else 1),
            prior=settings.embedding_prior / rows,
            logit_shift=-math.log(kept),
            warm=warm,
            seed=settings.seed,
            device=device,
            dtype=_dtype(settings, device),
        )

    @property
    def memory_steps(self) -> float:
        return self.memory * self.steps

    def averaged_steps(self, epoch: int) -> float:
        """How far back the running average reaches. Early on it must not reach the untrained weights."""
        return max(1.0, self.steps * min(0.3 * epoch, self.averaged_epochs))

    def missing_share(self, feature: Feature) -> float:
        """Values are hidden at random, unless the log itself shows often enough what missing means."""
        return max(0.0, 0.002 - feature.rates.missing)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def device_named(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if name != "cuda":
        raise SettingsError(f"the device must be cpu or cuda, not {name!r}")
    if not torch.cuda.is_available():
        raise SettingsError(
            "--device cuda needs a GPU and a CUDA build of PyTorch, and this machine lacks one"
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


def _dtype(settings: TrainingSettings, device: torch.device) -> torch.dtype:
    if settings.arithmetic != "auto":
        return torch.bfloat16 if settings.arithmetic == "bfloat16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if native else torch.float32
