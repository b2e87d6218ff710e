"""A real Prometheus scrapes the service, with the shipped rules on a faster clock."""

import json
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.command import free_port
from benchmarks.soak.load import Load, post
from benchmarks.soak.outcome import Outcome
from tests.servers import Server, eventually

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
SPEED = 300  # five minutes pass in a second


class Prometheus:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def query(self, expression: str) -> list[dict]:
        with suppress(httpx.ConnectError):  # it is still starting
            reply = self._client.get("/api/v1/query", params={"query": expression})
            if reply.status_code != 503:
                return reply.raise_for_status().json()["data"]["result"]
        return []

    def drifting(self, state: str) -> set[str]:
        alerts = self.query(f'ALERTS{{alertname="DcnFeatureDrift", alertstate=~"{state}"}}')
        return {alert["metric"]["feature"] for alert in alerts}


@contextmanager
def scraping(port: int, folder: Path) -> Iterator[Prometheus]:
    def faster(minutes: re.Match) -> str:
        return f"{minutes[1]}{int(minutes[2]) * 60_000 // SPEED}ms"

    rules = re.sub(r"(\[|for: )(\d+)m\b", faster, (DEPLOY / "prometheus/alerts.yml").read_text())
    config = (DEPLOY / "prometheus/prometheus.yml").read_text().replace("15s", "200ms")
    config = config.replace("dcn:8000", f"127.0.0.1:{port}").replace("/run/dcn/api-key", str(folder / "key"))
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {"alerts.yml": rules, "prometheus.yml": config, "key": "none"}.items():
        (folder / name).write_text(text)
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(["prometheus", *flags, f"--web.listen-address={address}"], stderr=log) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as client,
    ):
        try:
            yield Prometheus(client)
        finally:
            process.kill()


def dashboard_queries(feature: str) -> list[str]:
    dashboard = json.loads((DEPLOY / "grafana/dashboards/dcn.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [each["query"] for each in dashboard["templating"]["list"] if each["type"] == "query"]
    queries += [re.sub(r"label_values\((.*), (\w+)\)", r"count by (\2) (\1)", query) for query in variables]
    return [
        query.replace("$job", "dcn").replace("$feature", feature).replace("$__rate_interval", "3s")
        for query in queries
    ]


def drift(server: Server, requests: Sequence[dict], feature: str, folder: Path) -> Outcome:
    """`requests` are in columns, and like the training log. The server logs requests and ignores extras."""
    usual = [post(request | {"context": {"a_new_feature": 1}}) for request in requests]
    renamed = [
        post({"columns": columns | {feature: [f"renamed {value}" for value in columns[feature]]}})
        for columns in (request["columns"] for request in requests)
    ]
    with scraping(server.port, folder) as prometheus, Load(server.port, usual, rate=50):
        eventually(
            lambda: prometheus.query("count_over_time(dcn:feature_rate:5m[1m]) > 3"), 60, "scrapes", 0.1
        )
        before = prometheus.drifting("pending|firing")
        with Load(server.port, renamed, rate=50):  # a second caller
            began = time.monotonic()
            firing = eventually(lambda: prometheus.drifting("firing"), 60, "the drift alert", 0.1)
            seconds = time.monotonic() - began
        queries = dashboard_queries(feature)
        empty = [query for query in queries if not prometheus.query(query)]
    figures = {
        "minutes until the alert fires, on the rules' clock": round(seconds * SPEED / 60),
        "dashboard queries": len(queries),
        "queries without data": empty or "none",
    }
    checks = {
        "ordinary traffic raises no drift alert": not before,
        "unknown values fire it, for that feature alone": firing == {feature},
        "every dashboard query has data": not empty,
    }
    return Outcome(figures, checks)
