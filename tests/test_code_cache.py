"""Compiled code is reused where nothing can be written, and never once it is out of date or damaged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import dcn

LOOP = """
from dcn.compiled import compiled
from dcn.features import STEPS

@compiled
def steps():
    return STEPS
"""
# Root may write anywhere, so the script itself makes every folder refuse.
READ_ONLY = """
import builtins, errno, tempfile
def refuse(*arguments, **options):
    raise OSError(errno.EROFS, "Read-only file system")
real_open, tempfile.TemporaryFile = open, refuse
def open_to_read(path, mode="r", *rest, **options):
    return (refuse if "w" in mode else real_open)(path, mode, *rest, **options)
builtins.open = open_to_read
"""


def test_the_cache_is_read_when_read_only_and_dropped_when_an_import_changes(tmp_path):
    core = shutil.copytree(
        Path(dcn.__file__).parent, tmp_path / "dcn", ignore=shutil.ignore_patterns("__pycache__")
    )
    (core / "loop.py").write_text(LOOP)
    env = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}

    def value_and_hits(prelude=""):
        script = prelude + "from dcn.loop import steps; print(steps(), sum(steps.stats.cache_hits.values()))"
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    steps, hits = value_and_hits()
    assert hits == "0"
    assert value_and_hits(READ_ONLY) == [steps, "1"]
    with (core / "features.py").open("a") as features:
        features.write("STEPS = 12345\n")
    assert value_and_hits(READ_ONLY) == ["12345", "0"]

    (index,) = core.glob("__pycache__/loop.*.nbi")
    index.write_bytes(index.read_bytes()[:-9])
    runs = value_and_hits(READ_ONLY), value_and_hits(), value_and_hits()
    assert runs == (["12345", "0"], ["12345", "0"], ["12345", "1"])
