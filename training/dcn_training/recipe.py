"""The numbers of one training run, from the settings and the size of the data."""

import math
import os
from dataclasses import dataclass

import torch

from dcn.errors import SettingsError
from dcn.features import Feature
from dcn_training.settings import TrainingSettings

LONG_TAIL = 0.1  # known values for each training row
MEMORY_EPOCHS = 0.2  # under the prior, no embedding row forgets faster than this
AVERAGED_EPOCHS = 8.0
DECAY_EPOCHS = 8.0  # the time scale of the network's weight decay
UNKNOWN_SHARE = 0.02  # of the ids, swapped for the unknown row
MISSING_SHARE = 0.002
MOST_ROWS = 30_000_000  # in all epochs together; large logs gain little from more than a few


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int  # in an epoch
    epochs: int
    patience: int
    learning_rate: float
    embedding_rate: float
    prior: float  # on the mean loss
    logit_shift: float  # from the world's odds to those of the sampled rows
    warm: bool
    seed: int
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(
        cls,
        settings: TrainingSettings,
        rows: int,
        values: int,
        kept: float,
        warm: bool,
        ranks: int,
        device: torch.device,
    ) -> "Recipe":
        # A warm start takes few and gentle steps, or one day's noise would undo what many days taught.
        wanted_steps = 25 if warm else 200
        batch_size = settings.batch_size or min(max(1 << (rows // wanted_steps).bit_length(), 32), 4096)
        rate = settings.learning_rate / (10 if warm else 1)
        return cls(
            # Batch norm needs two rows in every rank's share of a batch.
            steps=max(1, min(round(rows / batch_size), rows // (2 * ranks))),
            epochs=settings.epochs or min(max(MOST_ROWS // rows, 3), 50),
            patience=1 if warm else settings.patience,
            learning_rate=rate,
            # Where values are common, large noisy steps keep their rows from overfitting. In a long tail
            # the statistics do the work, and noise only blurs them.
            embedding_rate=rate * (1 if values > LONG_TAIL * rows else 3),
            prior=settings.embedding_prior / rows,
            logit_shift=-math.log(kept),
            warm=warm,
            seed=settings.seed,
            device=device,
            dtype=_dtype(settings, device),
        )

    @property
    def memory_steps(self) -> float:
        return MEMORY_EPOCHS * self.steps

    @property
    def weight_decay(self) -> float:
        """The share that the network's matrices lose in a step."""
        return 1 / max(1000, DECAY_EPOCHS * self.steps)

    def averaged_steps(self, epoch: int) -> float:
        """How far back the running average reaches. Early on it must not reach the untrained weights."""
        return max(1.0, self.steps * min(0.3 * epoch, AVERAGED_EPOCHS))

    def missing_share(self, feature: Feature) -> float:
        """Values are hidden at random, unless the log itself shows often enough what missing means."""
        return max(0.0, MISSING_SHARE - feature.rates.missing)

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
