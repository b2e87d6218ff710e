"""Metrics, logs, the request log, and the files in deploy/ that read them."""

import json
import re
import shutil
import stat
import subprocess

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from benchmarks.soak.monitoring import DEPLOY, drift
from commands import dcn
from dcn import Predictor
from dcn.requests import RequestReader
from dcn_service.loading import fingerprint_of, load
from dcn_service.metrics import MOST_EXTRA_FEATURES, SCORES, Monitor
from dcn_service.request_log import RequestLog
from dcn_service.settings import ServiceSettings
from servers import eventually, running_server
from shelves import demo_requests

needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")

AWKWARD = [
    {
        "context": {"user_id": 'a "quoted"\nline\u2028é', "country": "US", "holiday": True},
        "instances": [
            {"ad_id": 1001, "price": 2.5, "tags": ["food", "holiday"]},
            {"ad_id": "1002", "price": "3", "tags": "food"},
            {"ad_id": 1003.0, "price": -1e300, "tags": []},
            {"ad_id": 2**64 - 1, "price": "NA", "tags": [7, None, "sport"]},
            {"ad_id": 2.5, "price": None},
        ],
    },
    {"columns": {"ad_id": list(range(1000, 1700)), "holiday": ["True", False] * 350}},
]


@pytest.fixture(scope="module")
def requests_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "requests"


@pytest.fixture(scope="module")
def server(demo_model, requests_folder):
    flags = ["--request-log", requests_folder, "--request-log-share", 1, "--extra-features", "ignore"]
    with running_server(demo_model, "--workers", 2, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        yield client


def logged(server, client, folder, requests, name):
    """The scores of `requests`, and their lines in the request log."""
    before, scores = server.metric("dcn_request_log_total", result="written"), []
    for at, request in enumerate(requests):
        reply = client.post("/predict", json=request, headers={"X-Request-Id": f"{name}-{at}"})
        scores += reply.json()["predictions"]
    eventually(lambda: server.metric("dcn_request_log_total", result="written") >= before + len(requests))
    lines = [
        line for path in sorted(folder.iterdir()) for line in path.read_bytes().splitlines(keepends=True)
    ]
    mine = [line for line in lines if json.loads(line)["dcn_request_id"].startswith(name)]
    return scores, sorted(mine, key=lambda line: int(json.loads(line)["dcn_request_id"].rpartition("-")[2]))


def test_each_features_state_and_each_score_is_counted(server, client):
    def counts():
        states = [
            ("country", "unknown"),
            ("ad_id", "missing"),
            ("price", "out_of_range"),
            ("price", "missing"),
        ]
        return np.array(
            [server.metric("dcn_feature_values_total", feature=name, state=state) for name, state in states]
            + [
                server.metric(name)
                for name in ("dcn_candidates_sum", "dcn_candidates_count", "dcn_score_sum")
            ]
            + server.samples("dcn_score_bucket", role="active")
        )

    before = counts()
    instances = [{"ad_id": 1001, "price": 1e9}, {"price": 2}, {}]
    reply = client.post("/predict", json={"context": {"country": "nowhere"}, "instances": instances})
    scores = np.array(reply.json()["predictions"])
    buckets = [(scores <= bound).sum() for bound in (*SCORES, 1)]
    assert counts() - before == pytest.approx([3, 2, 1, 1, 3, 1, scores.sum(), *buckets], abs=1e-5)


def test_training_rates_stand_beside_the_live_ones(server, demo_model):
    age = next(feature for feature in Predictor.load(demo_model).manifest.features if feature.name == "age")
    assert server.metric("dcn_feature_training_rate", feature="age", state="missing") == age.rates.missing > 0


def test_the_request_log_replays_to_the_same_scores(server, client, requests_folder, demo_model, tmp_path):
    scores, lines = logged(server, client, requests_folder, AWKWARD, "replay")
    rows = [json.loads(line) for line in lines]
    assert [row["dcn_candidate"] for row in rows] == [*range(5), *range(700)]
    assert {row["dcn_version"] for row in rows} == {1}
    assert [row["dcn_prediction"] for row in rows] == pytest.approx(scores, abs=1e-6)
    (tmp_path / "log.jsonl").write_bytes(b"".join(lines))
    dcn("predict", demo_model, tmp_path / "log.jsonl", "--out", tmp_path / "scores.parquet")
    assert pq.read_table(tmp_path / "scores.parquet")["prediction"].to_pylist() == pytest.approx(
        scores, abs=1e-5
    )
    assert not any(
        path.stat().st_mode & stat.S_IRWXO for path in (requests_folder, *requests_folder.iterdir())
    )


def test_the_request_log_trains_once_it_has_labels(server, client, requests_folder, demo_model, tmp_path):
    _, lines = logged(server, client, requests_folder, demo_requests(20, 50), "train")
    clicks = np.random.default_rng(0).random(len(lines)) < 0.3
    rows = [json.loads(line) | {"click": int(click)} for line, click in zip(lines, clicks, strict=True)]
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    dcn("train", tmp_path / "log.jsonl", "--label", "click", "--out", tmp_path / "next")
    assert set(Predictor.load(tmp_path / "next").names) == set(Predictor.load(demo_model).names)


def test_the_request_log_stays_within_its_size_and_deletes_only_its_own_files(demo_model, tmp_path):
    version = demo_model / "1"
    loaded = load(version, "demo", 1, fingerprint_of(version))
    batches = list(RequestReader(loaded.predictor.names, ()).read_objects(**demo_requests()[0]))
    (tmp_path / "requests-of-mine.jsonl").write_text("kept")
    settings = ServiceSettings(model=demo_model, workers=1, request_log=tmp_path, request_log_bytes=100_000)
    log = RequestLog(settings, Monitor())
    log.start()
    for number in range(100):
        log.record(str(number), loaded, batches, loaded.predictor.score(batches))
    log.stop()
    files = sorted(tmp_path.glob("requests-2*"))
    assert 50_000 < sum(path.stat().st_size for path in files) <= 100_000
    assert json.loads(files[-1].read_text().splitlines()[-1])["dcn_request_id"] == "99"
    assert (tmp_path / "requests-of-mine.jsonl").exists()


def test_logs_are_json_and_hold_no_feature_values(server, client):
    request = {"instances": [{"price": "a private value"}]}
    assert client.post("/predict", json=request).status_code == 422
    text = server.log_path.read_text()
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in text.splitlines())
    assert "a private value" not in text


@needs_prometheus
def test_unknown_values_fire_the_drift_alert_and_the_dashboard_has_data(server, tmp_path):
    outcome = drift(server, demo_requests(), "country", tmp_path)
    assert not outcome.failed, outcome.figures


def test_callers_cannot_grow_the_metrics(server, client):
    def series():
        return len(server.get("/metrics").text.splitlines())

    def make_up(numbers):
        for number in numbers:
            client.get(f"/no-such-route-{number}")
            client.post("/predict", json={"instances": [{f'name "{number}"\n': 1}]})

    make_up(range(MOST_EXTRA_FEATURES + 1))
    before = series()
    make_up(range(100, 150))
    assert series() == before


@needs_prometheus
def test_promtool_passes_the_metrics_the_config_and_the_alert_rules(server):
    for arguments in (
        ["check", "config", "--syntax-only", "prometheus.yml"],
        ["test", "rules", "alerts_test.yml"],
    ):
        subprocess.run(["promtool", *arguments], cwd=DEPLOY / "prometheus", check=True)
    subprocess.run(["promtool", "check", "metrics"], input=server.get("/metrics").content, check=True)


def test_every_alert_is_tested_documented_and_made_of_real_metrics(server):
    rules = (DEPLOY / "prometheus/alerts.yml").read_text()
    alerts = set(re.findall(r"alert: (\w+)", rules))
    assert alerts == set(re.findall(r"alertname: (\w+)", (DEPLOY / "prometheus/alerts_test.yml").read_text()))
    assert alerts == set(re.findall(r"`(Dcn\w+)`", (DEPLOY.parent / "docs/operations.md").read_text()))
    assert set(re.findall(r"dcn_\w+", rules)) <= set(re.findall(r"dcn_\w+", server.get("/metrics").text))


def test_the_pod_probes_real_routes_and_has_time_to_drain(server):
    _, deployment = yaml.safe_load_all((DEPLOY / "kubernetes/service.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.get(container[probe]["httpGet"]["path"]).status_code == 200
    delay = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > delay + ServiceSettings(model="ads").drain_seconds
