"""Making scores true probabilities: one scale and a shift for each class, folded into the last layer."""

import numpy as np
import torch

from dcn.compiled import Doubles, Ids, Singles
from dcn.evaluation import row_losses
from dcn.predictor import probabilities_of
from dcn_training.blocks import Block
from dcn_training.weights import Model

CALIBRATION_ROWS = 250_000
FEWEST_ROWS = 200
_ROUNDS = 15


def calibrate(
    model: Model, held_out: Block, class_shares: Doubles | None, *, rescale: bool = True
) -> str | None:
    """Adjust the model where the held-out rows clearly ask for it, and say what was done.

    `class_shares` are those of the whole log, if the rows are a random part of it. They are known far
    more exactly than from the held-out labels alone, which matters when clicks are rare.
    """
    if len(held_out) < FEWEST_ROWS:
        return None
    chunks = np.array_split(np.arange(len(held_out)), 1 + len(held_out) // 8192)
    logits = np.concatenate([model.logits(held_out.take(rows).encoded) for rows in chunks])
    labels, weights = held_out.labels, held_out.weights.astype(np.float64)
    observed = np.bincount(labels, weights, max(2, logits.shape[1])).astype(np.float64)
    scale, shift = _fit(logits, labels, weights, observed, 1.0, rescale)
    gains = weights * (_losses(logits, labels) - _losses(scale * logits + shift, labels))
    # The equal of a likelihood-ratio test at about 2%, which also holds for weighted rows.
    if gains.sum() <= np.sqrt((len(shift) + 6) / 4 * np.square(gains).sum()):
        scale, shift = 1.0, np.zeros_like(shift)
    if class_shares is not None and len(class_shares) == 2 and len(labels) >= 1000:
        scale, shift = _fit(logits, labels, weights, class_shares * weights.sum(), scale, rescale=False)
    if scale == 1 and not shift.any():
        return None
    model.network.adjust_logits(scale, torch.from_numpy(shift))
    return "Calibrated on held-out rows" + ("." if scale == 1 else f": logits scaled by {scale:.3f}.")


def _losses(logits: Singles, labels: Ids) -> Doubles:
    probabilities = probabilities_of(logits)
    return row_losses(labels, probabilities[:, 0] if logits.shape[1] == 1 else probabilities)


def _fit(
    logits: Singles, labels: Ids, weights: Doubles, wanted: Doubles, scale: float, rescale: bool
) -> tuple[float, Singles]:
    """Newton steps for the scale, in turn with shifts that give each class its `wanted` total."""
    binary = logits.shape[1] == 1
    full = np.hstack([np.zeros_like(logits), logits]) if binary else logits
    pivot = full.mean(0)  # scaling about the mean keeps the two kinds of step from undoing each other
    centred, shift = full - pivot, scale * pivot
    for _ in range(_ROUNDS):
        scores = probabilities_of(scale * centred + shift)
        shift = shift + np.log((wanted + 0.5) / (weights @ scores + 0.5)).astype(np.float32)
        if rescale:
            scores = probabilities_of(scale * centred + shift)
            mean = np.einsum("ij,ij->i", scores, centred)
            slope = weights @ (mean - centred[np.arange(len(labels)), labels])
            curvature = weights @ (np.einsum("ij,ij,ij->i", scores, centred, centred) - mean**2)
            scale = float(np.clip(scale - np.clip(slope / (curvature + 1e-9), -0.2, 0.2), 0.5, 2.0))
    shift = shift - scale * pivot
    return scale, shift[1:] - shift[0] if binary else shift
