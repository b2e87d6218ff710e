"""`dcn demo` from start to finish, and what it and `dcn train` say when PyTorch is not installed."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from servers import DCN, eventually

WITHOUT_TRAINING = """
import sys
sys.modules.update(torch=None, onnx=None, safetensors=None)
from dcn_cli.main import run
run()
"""


def test_the_demo_answers_the_request_that_it_prints_and_leaves_nothing_behind(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.startswith("DCN_")}
    env |= {"TMPDIR": str(tmp_path), "no_proxy": "127.0.0.1"}
    command = [DCN, "demo", "--rows", "3000", "--port", str(port)]
    with subprocess.Popen(
        command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as demo:
        try:
            curl = demo.stdout.readline()
            assert curl.startswith("curl ")
            reply = eventually(
                lambda: subprocess.run(curl, shell=True, env=env, capture_output=True).stdout, 120
            )
            demo.terminate()
            assert demo.wait(60) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(demo.pid, signal.SIGKILL)
    reply = json.loads(reply)
    assert set(reply) == {"predictions", "model", "version"}
    assert [0 < score < 1 for score in reply["predictions"]] == [True, True]
    assert not list(tmp_path.glob("dcn-*"))


def test_a_port_in_use_is_named_before_anything_is_trained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [DCN, "demo", "--out", tmp_path / "model", "--port", str(taken.getsockname()[1])]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "is in use" in done.stderr
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "command", ["train log.csv --label click --out model", "demo --no-serve --out model"]
)
def test_without_the_train_extra_training_says_what_to_install(command, tmp_path):
    (tmp_path / "log.csv").write_text("ad,click\na,1\nb,0\n")
    arguments = [sys.executable, "-c", WITHOUT_TRAINING, *command.split()]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip install '.[train]'" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "model").exists()
