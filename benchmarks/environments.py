"""A virtual environment for each peer, since their requirements conflict with ours and each other's."""

import fcntl
import json
import os
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

TORCH = "torch==2.13.0"
ROOT = Path(__file__).resolve().parent.parent


def peers_folder() -> Path:
    return Path(os.environ.get("DCN_PEERS", ROOT / ".peers")).resolve()


def environment(name: str, requirements: Sequence[str], *, installer: str = "pip") -> Path:
    """Return the Python of the peer's environment, building it unless it already has these requirements.

    `installer="uv"` is for what pip cannot resolve. Keep to pip for PyTorch: it honours a local CPU build.
    """
    folder = peers_folder() / name
    python = folder / "bin" / "python"
    stamp = folder / "requirements.txt"
    wanted = "".join(f"{line}\n" for line in requirements)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == wanted:
            return python
        print(f"Installing {name} in its own environment", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=installer == "pip")
        commands = {
            "pip": [python, "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"],
            "uv": [sys.executable, "-m", "uv", "pip", "install", "--python", python],
        }
        subprocess.run([*commands[installer], "--quiet", *requirements], check=True, stdout=sys.stderr)
        stamp.write_text(wanted)  # last, so that an interrupted install is made again
    return python


def installed_versions(python: Path | str, packages: Sequence[str]) -> dict[str, str]:
    """The versions of those of `packages` that the environment has."""
    script = (
        "import importlib.metadata as m, json, sys;"
        "print(json.dumps({p: d.version for p in sys.argv[1:] for d in m.distributions(name=p)}))"
    )
    return json.loads(subprocess.check_output([python, "-c", script, *packages]))
