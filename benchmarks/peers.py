"""The pinned requirements of the training libraries that both the accuracy and training benchmarks run."""

import json
import subprocess
from pathlib import Path

from benchmarks.environments import ROOT, TORCH, environment, installed_versions

REQUIREMENTS = {
    "torch-rechub": [TORCH, "torch-rechub==0.9.0", "pyarrow==27.0.0", "pandas==3.1.2", "scikit-learn==1.9.1"],
    "catboost": ["catboost==1.2.10", "pyarrow==27.0.0", "scikit-learn==1.9.1"],
    # FuxiCTR 2.3.10 starts Ray, which contacts cloud metadata addresses.
    "fuxictr": [TORCH, "fuxictr==2.3.9", "numpy<2", "pandas<3", "polars<2", "pyarrow<21"],
}
REPORTED = ["torch", "torch-rechub", "fuxictr", "catboost", "scikit-learn", "numpy"]


def run_peer(peer: str, module: str, job: dict, folder: Path) -> dict:
    """Run a module in the peer's environment. Its arguments name a job file and a result file."""
    python = environment(peer, REQUIREMENTS[peer])
    versions = installed_versions(python, [*REPORTED, "ray"])
    if "ray" in versions:
        raise SystemExit(
            f"The {peer} environment holds Ray, which reaches for the network. Delete and rebuild it."
        )
    job_file, result_file = folder / "job.json", folder / "result.json"
    job_file.write_text(json.dumps(job))
    result_file.unlink(missing_ok=True)
    subprocess.run([python, "-m", module, job_file, result_file], check=True, cwd=ROOT, stdout=2)
    return json.loads(result_file.read_text()) | {"versions": versions}
