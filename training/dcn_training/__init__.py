"""The trainer. `train` is the public way in."""

import os
from typing import TYPE_CHECKING, Any

from dcn_training.settings import Settings

if TYPE_CHECKING:
    from dcn_training.run import Result, train

# PyTorch's idle threads spin for milliseconds by default, which makes training 20 times slower whenever
# another program wants a core. A short spin costs nothing on an idle machine.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

__all__ = ["Result", "Settings", "train"]


def __getattr__(name: str) -> Any:
    if name not in ("Result", "train"):
        raise AttributeError(f"module 'dcn_training' has no attribute {name!r}")
    require_training_extra()
    from dcn_training import run  # imported late: PyTorch takes seconds

    return getattr(run, name)


def require_training_extra() -> None:
    from importlib.util import find_spec

    from dcn.errors import DcnError

    if missing := [name for name in ("torch", "onnx", "safetensors") if find_spec(name) is None]:
        raise DcnError(
            f"training needs {', '.join(missing)}. Install dcn-ctr with its train extra: "
            "in a clone, pip install '.[train]'"
        )
