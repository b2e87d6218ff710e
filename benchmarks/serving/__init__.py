"""The serving benchmark: dcn beside other model servers, on one core, with the same network and requests."""

import os

# onnxruntime reads this when it is imported. Every server that the benchmark starts inherits it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
