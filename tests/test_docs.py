"""The examples in the README and the docs, run as they are written. Those of the serving page are run
with its routes. Only what needs Docker, Kubernetes, rclone or a second machine is left out."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from dcn import store
from dcn_training import Settings, synthetic
from servers import running_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "no_proxy": "127.0.0.1",
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def run(language, code, folder):
    command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, f"{code}\n{done.stderr}"
    return done.stdout


@pytest.mark.parametrize(
    ("page", "made"), [("docs/training.md", "models/ads/3/model.onnx"), ("docs/evaluation.md", "scores.csv")]
)
def test_a_page_runs_from_top_to_bottom(page, made, tmp_path):
    for language, code in blocks(page, "sh", "python"):
        run(language, code, tmp_path)
    assert (tmp_path / made).exists()


def test_the_readmes_request_gets_the_readmes_reply(demo_model, tmp_path):
    (curl,) = (code for _, code in blocks("README.md", "sh") if code.startswith("curl"))
    ((_, shown),) = blocks("README.md", "json")
    with running_server(demo_model) as server:
        reply = json.loads(run("sh", curl.replace(":8000", f":{server.port}"), tmp_path))
    expected = json.loads(shown)
    assert reply == expected | {"predictions": pytest.approx(expected["predictions"], abs=0.005)}


def test_the_readmes_own_log_trains_and_serves(tmp_path):
    (code,) = (code for _, code in blocks("README.md", "sh") if "dcn train" in code)
    training, serving = (line for line in code.splitlines() if line.startswith("dcn"))
    synthetic.write_log(tmp_path / "clicks.csv", 2000)
    run("sh", training, tmp_path)
    with running_server(tmp_path / serving.split()[2]) as server:
        assert server.get("/model").json()["model"] == "ads"


def test_the_operations_pages_commands(demo_model, tmp_path):
    for number in range(1, 8):
        shutil.copytree(demo_model / "1", tmp_path / "models" / "ads" / str(number))
    (tmp_path / "clicks").mkdir()
    (tmp_path / "requests").mkdir()
    synthetic.write_log(tmp_path / "clicks" / "day.csv", 30_000, seed=1)
    rows = synthetic.click_log(30_000, seed=2).drop_columns(synthetic.TRUTH).to_pylist()
    for name in ("requests/sample.jsonl", "labelled.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    for _, code in blocks("docs/operations.md", "sh"):
        if code.startswith("dcn"):  # the gate may well prefer the demo, which had more rows
            run("sh", re.sub(r"(?m)^(dcn train[^#]*)", r"\1|| [ $? = 3 ] ", code), tmp_path)
    assert store.versions(tmp_path / "models" / "ads") == list(range(2, 10))
    assert store.active_version(tmp_path / "models" / "ads") == 7


def test_settings_examples_are_valid():
    examples = [code for page in PAGES for _, code in blocks(page, "toml")]
    assert examples
    for code in examples:
        Settings.parse(tomllib.loads(code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
