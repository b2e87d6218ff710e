"""Two real processes, on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.command import free_port
from colours import COLOURS, colour_log, save
from dcn import Predictor
from dcn.manifest import Manifest
from trained import fit, small_settings

SCRIPT = Path(__file__).parent.parent / "training" / "train_and_export.py"
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


@pytest.fixture
def files(tmp_path):
    return [save(tmp_path / f"{rows}.parquet", colour_log(rows, rows)) for rows in (9001, 1500)]


def arguments(files, folder, **training):
    (folder / "settings.toml").write_text(small_settings(training=training).to_toml())
    return [SCRIPT, *files, "--out", folder / "m", "--config", folder / "settings.toml"]


def test_two_ranks_on_uneven_files_learn_what_one_does(files, tmp_path):
    launch = ["--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *arguments(files, tmp_path, epochs=3)]
    done = subprocess.run(command, env=LOOPBACK, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in (tmp_path / "m").glob("[0-9]*")] == ["1"]
    one, two = (
        fit(files, tmp_path / "one", training={"epochs": 3}).manifest,
        Manifest.read(tmp_path / "m" / "1"),
    )
    assert two.history.rows == one.history.rows
    assert two.metrics["logloss"] == pytest.approx(one.metrics["logloss"], abs=0.003)
    expected = Predictor.load(tmp_path / "one").predict(COLOURS)
    assert Predictor.load(tmp_path / "m").predict(COLOURS) == pytest.approx(expected, abs=0.03)


def test_a_lost_rank_ends_the_job_and_publishes_nothing(files, tmp_path):
    command = [sys.executable, *arguments(files, tmp_path, epochs=10_000, patience=10_000)]
    job = LOOPBACK | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with (
        subprocess.Popen(command, env=job | {"RANK": "0"}, stderr=subprocess.PIPE, text=True) as leader,
        subprocess.Popen(command, env=job | {"RANK": "1"}) as follower,
    ):
        try:
            assert any(line.startswith("Epoch 1") for line in leader.stderr)
            follower.kill()
            assert leader.wait(60) == 1
            assert "another rank was lost" in leader.stderr.read()
        finally:
            leader.kill()
            follower.kill()
    assert not list((tmp_path / "m").glob("[0-9]*"))
