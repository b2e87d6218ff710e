"""The examples in the README and the docs, run as they are written. Those of the serving page are run
with its routes, and those for Docker and Kubernetes with the deployment files."""

import json
import re
import shutil
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.command import free_port
from commands import dcn
from dcn import Predictor, store
from dcn_training import Settings, synthetic
from examples import PAGES, ROOT, blocks, run
from servers import running_server

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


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


@pytest.mark.skipif(not all(map(shutil.which, ["rclone", "rsync"])), reason="rclone or rsync is missing")
def test_the_sync_from_object_storage_carries_versions_and_their_rollout(demo_model, tmp_path):
    """A local folder stands in for the bucket."""
    (code,) = (code for _, code in blocks("docs/operations.md", "sh") if "rclone" in code)
    source, copy = tmp_path / "models" / "ads", tmp_path / "volume" / "ads"
    remote = {"RCLONE_CONFIG_REMOTE_TYPE": "alias", "RCLONE_CONFIG_REMOTE_REMOTE": str(tmp_path / "bucket")}
    for number, change, versions, active in [
        (1, "rollout models/ads --pin 1", [1], 1),
        (2, "inspect models/ads", [1, 2], 1),
        (3, "rollout models/ads --unpin && dcn prune models/ads --keep 1", [3], 3),
    ]:
        shutil.copytree(demo_model / "1", source / str(number))
        script = f"dcn {change}\n" + code.replace("/volume", str(copy.parent))
        run("sh", script, tmp_path, RCLONE_CONFIG=str(tmp_path / "rclone.conf"), **remote)
        assert store.versions(copy) == versions
        assert Predictor.load(copy).path == copy / str(active)


def test_the_command_for_two_machines(tmp_path):
    """Both are this one."""
    (code,) = (code for _, code in blocks("docs/training.md", "text") if code.startswith("torchrun"))
    (tmp_path / "clicks").mkdir()
    (tmp_path / "training").symlink_to(ROOT / "training")
    synthetic.write_log(tmp_path / "clicks" / "day.csv", 1000)
    code = code.replace("HOST", "127.0.0.1").replace("29500", str(free_port()))

    def machine(rank):
        run("sh", code.replace("--node-rank 0", f"--node-rank {rank}"), tmp_path, **LOOPBACK)

    with ThreadPoolExecutor(2) as machines:
        list(machines.map(machine, range(2)))
    assert store.versions(tmp_path / "models" / "ads") == [1]


def test_settings_examples_are_valid():
    examples = [code for page in PAGES for _, code in blocks(page, "toml")]
    assert examples
    for code in examples:
        Settings.parse(tomllib.loads(code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_release_is_the_changelogs_and_the_manifests():
    release = dcn("--version").out.split()[1]
    assert re.search(r"## (\S+)", (ROOT / "CHANGELOG.md").read_text())[1] == release
    manifests = (ROOT / "deploy" / "kubernetes" / "kustomization.yaml").read_text()
    assert set(re.findall(r'newTag: "(.*)"', manifests)) == {release}
