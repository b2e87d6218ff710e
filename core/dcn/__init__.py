"""What training and serving must agree on. `Predictor` is the public way in."""

import os
from typing import TYPE_CHECKING, Any

from dcn.errors import BadValue, DataError, DcnError, ModelError, SettingsError

if TYPE_CHECKING:
    from dcn.predictor import Predictor

# onnxruntime reports to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["BadValue", "DataError", "DcnError", "ModelError", "Predictor", "SettingsError"]


def __getattr__(name: str) -> Any:
    if name == "Predictor":  # imported late, so that `dcn --help` does not wait for Numba
        from dcn.predictor import Predictor

        return Predictor
    raise AttributeError(f"module 'dcn' has no attribute {name!r}")
