"""`/predict` and the routes that describe the model, on a real server."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from callers import candidates, client_of, columns_of, fault_of
from commands import dcn
from dcn import Predictor
from servers import running_server

DOCS = (Path(__file__).parent.parent / "docs" / "serving.md").read_text()
EXAMPLES = re.findall(r"```(sh|python|java)\n(.*?)```", DOCS, re.DOTALL)
PADDING = " " * 2**20


@pytest.fixture(scope="module")
def predictor(demo_model):
    return Predictor.load(demo_model)


def scores(client, request):
    reply = client.post("/predict", content=request if isinstance(request, str) else json.dumps(request))
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


@pytest.mark.parametrize("count", [1, 7, 1000, 10_000])
def test_every_layout_gives_the_scores_of_the_python_api(client, predictor, count):
    context = {"user_id": "u42", "country": "US", "tags": ["food"]}
    rows = [{name: value for name, value in row.items() if name not in context} for row in candidates(count)]
    whole = [row | context for row in rows]
    expected = predictor.predict(whole)
    for request in (
        {"instances": whole},
        {"columns": columns_of(whole)},
        {"context": context, "instances": rows},
        {"context": context, "columns": columns_of(rows)},
    ):
        np.testing.assert_allclose(scores(client, request), expected, atol=1e-5, strict=True)


def test_the_reply_names_the_version_and_what_was_absent(client):
    reply = client.post("/predict", json={"instances": candidates(2)})
    assert reply.json() | {"predictions": None} == {"predictions": None, "model": "demo", "version": 1}
    row = {name: value for name, value in candidates(1)[0].items() if name != "country"}
    assert client.post("/predict", json={"instances": [row]}).json()["absent"] == ["country"]
    assert "absent" not in client.post("/predict", json={"instances": [row | {"country": None}]}).json()


@pytest.mark.parametrize("layout", [{"instances": []}, {"columns": {}}, {"columns": {"ad_id": []}}])
def test_no_candidates_give_no_predictions(client, layout):
    assert scores(client, layout | {"context": {"country": "US"}}) == []


@pytest.mark.parametrize("padding", ["", PADDING], ids=["small", "large"])
def test_spellings_of_a_value_score_alike(client, padding):
    def score(members):
        return scores(client, '{"instances": [{' + members + "}]}" + padding)[0]

    assert score('"ad_id": 1024') == score('"ad_id": "1024"') == score('"ad_id": 1024.0') != score("")
    assert (
        score('"price": NaN')
        == score('"price": null')
        == score('"click": 1')
        == score("")
        != score('"price": 0')
    )
    assert score('"ad_id": "never seen"') == score('"ad_id": "a\\u0000b"') == score(f'"ad_id": {"9" * 400}')
    assert score('"price": 1e300') == score('"price": 1e9')
    assert score(f'"price": {"9" * 400}') == score(f'"price": {"9" * 5000}') == score('"price": 1e9')
    assert 0 < score('"price": -3') < 1


BAD = [
    ('{"instances": [{}, {"price": "cheap"}]}', ["instances", 1, "price"], "not a number"),
    ('{"instances": [{"price": NaN}, {"price": Infinity}]}', ["instances", 1, "price"], "finite"),
    ('{"instances": [{"ad_id": -Infinity}]}', ["instances", 0, "ad_id"], "finite"),
    ('{"instances": [{"price": 1e400}]}', ["instances", 0, "price"], "finite"),
    ('{"instances": [{"ad_id": [1, 2]}]}', ["instances", 0, "ad_id"], "single value"),
    ('{"instances": [{"tags": [["a"]]}]}', ["instances", 0, "tags"], "flat list"),
    ('{"instances": [{"contry": "US"}]}', ["instances", 0, "contry"], "'country'.*--extra-features"),
    ('{"instances": [{}, 3]}', ["instances", 1], "object"),
    ('{"instances": {"price": [1]}}', ["instances"], "list"),
    ('{"columns": {"price": [1, "x"]}}', ["columns", "price", 1], "not a number"),
    ('{"columns": {"price": [1, {}]}}', ["columns", "price", 1], "must be text"),
    ('{"columns": {"ad_id": [1, 2], "price": [1]}}', ["columns", "price"], "1 values, but 'ad_id' has 2"),
    ('{"columns": {"ad_id": [1, 2], "price": 1}}', ["columns", "price"], "context"),
    ('{"columns": {"prize": [1]}}', ["columns", "prize"], "'price'"),
    ('{"columns": [1]}', ["columns"], "object"),
    ('{"context": {"price": "x"}, "instances": [{}]}', ["context", "price"], "not a number"),
    (
        '{"context": {"price": 1}, "instances": [{}, {"price": 2}]}',
        ["instances", 1, "price"],
        "also in the context",
    ),
    ('{"context": [], "instances": [{}]}', ["context"], "object"),
    ('{"instances": [], "columns": {}}', [], "either"),
    ("{}", [], "either"),
    ("[]", [], "object"),
    ("", [], "not valid JSON"),
    ('{"instances": [{}', [], "not valid JSON"),
    ('{"instances": [{"tags": ' + "[" * 50_000 + "]" * 50_000 + "}]}", [], "nested too deeply"),
]


@pytest.mark.parametrize(("body", "place", "reason"), BAD, ids=[body[:60] for body, _, _ in BAD])
def test_a_bad_request_is_told_where_and_why(client, body, place, reason):
    for padding in ("", PADDING + " "):
        fault = fault_of(client.post("/predict", content=body + padding))
        assert fault["loc"] == ["body", *place]
        assert re.search(reason, fault["msg"])


def test_text_that_is_not_unicode_is_refused_without_being_echoed(client):
    fault = fault_of(client.post("/predict", content=rb'{"instances": [{}, {"country": "\ud800"}]}'))
    assert fault["loc"] == ["body", "instances", 1, "country"]
    assert (
        fault_of(client.post("/predict", content=rb'{"instances": [{"\udc00": 1}]}'))["type"]
        == "extra_forbidden"
    )
    assert (
        "UTF-8" in fault_of(client.post("/predict", content=b'{"instances": [{"country": "\xff"}]}'))["msg"]
    )


def test_a_body_saved_with_a_byte_order_mark_is_scored(client):
    body = json.dumps({"instances": candidates(2)})
    assert (
        scores(client, "\ufeff" + body) == scores(client, "\ufeff" + body + PADDING) == scores(client, body)
    )


def test_the_limits(client):
    assert len(scores(client, {"instances": [{"tags": ["food"] * 1000}]})) == 1
    fault = fault_of(client.post("/predict", json={"instances": [{}, {"tags": ["food"] * 1001}]}), 413)
    assert fault["loc"] == ["body", "instances", 1, "tags"]
    assert "10,000" in fault_of(client.post("/predict", json={"instances": [{}] * 10_001}), 413)["msg"]


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_bodies(client, encoding, compress):
    body, headers = json.dumps({"instances": candidates(3000)}), {"Content-Encoding": encoding}
    packed = compress(body.encode(), 0)
    for content in (packed, compress(body.encode())):
        assert client.post("/predict", content=content, headers=headers).json()["predictions"] == scores(
            client, body
        )
    for content in (packed[:-9], packed + packed, body):
        assert "compressed" in fault_of(client.post("/predict", content=content, headers=headers))["msg"]
    fault_of(client.post("/predict", content=packed, headers={"Content-Encoding": "br"}), 415)


def test_headers(client):
    def post(name, value):
        return client.post("/predict", json={"instances": [{}]}, headers={name: value})

    assert post("X-Request-Id", "page 7").headers["x-request-id"] == "page 7"
    made = {post("X-Request-Id", given).headers["x-request-id"] for given in ("", "x" * 129, b"\xff")}
    assert len(made) == 3
    assert all(re.fullmatch(r"[0-9a-f-]+", each) for each in made)
    assert post("X-Model-Version", "1").json()["version"] == 1
    assert "these are: 1" in fault_of(post("X-Model-Version", "2"), 404)["msg"]
    assert fault_of(post("X-Model-Version", "new"))["loc"] == ["header", "x-model-version"]
    assert post("X-Deadline-Ms", "60000").is_success
    for spent in ("0", "0.000001"):
        reply = post("X-Deadline-Ms", spent)
        assert (fault_of(reply, 503)["type"], reply.headers["retry-after"]) == ("deadline_exceeded", "1")
    for wrong in ("nan", "-5", "soon"):
        assert fault_of(post("X-Deadline-Ms", wrong))["loc"] == ["header", "x-deadline-ms"]


def test_a_canary_is_sticky_and_any_loaded_version_can_be_named(demo_model, tmp_path):
    for version in "12":
        shutil.copytree(demo_model / "1", tmp_path / version)
    dcn("rollout", tmp_path, "--canary", 2, "--share", 0.5)
    with running_server(tmp_path, "--name", "ads") as server, client_of(server) as client:

        def version_for(**headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            return client.post("/predict", json={"instances": [{}]}, headers=headers).json()["version"]

        sides = [version_for(X_Routing_Key=f"u{user}") for user in range(40)]
        assert set(sides) == {1, 2}
        assert [version_for(X_Routing_Key=f"u{user}") for user in range(40)] == sides
        assert {version_for(X_Model_Version="2", X_Routing_Key=f"u{user}") for user in range(10)} == {2}
        assert {client.get("/model").json()["version"] for _ in range(20)} == {1}
        reply = client.post("/v1/models/ads/versions/2:predict", json={"instances": [{}]})
        assert reply.headers["x-model-version"] == "2"


def test_the_debug_route_shows_each_state_and_stays_out_of_the_metrics(server, client):
    before = server.metric("dcn_candidates_count")
    rows = [
        {"ad_id": " 1001.0 ", "price": 1e9, "tags": ["food", "nothing"]},
        {"ad_id": "new", "price": "2.5"},
    ]
    request = {"context": {"country": "US"}, "instances": rows}
    shown = client.post("/debug/encoding", json=request).json()["candidates"]
    assert server.metric("dcn_candidates_count") == before
    assert [each["prediction"] for each in shown] == scores(client, request)
    first, second = (each["features"] for each in shown)
    assert (first["ad_id"]["state"], first["ad_id"]["value"]) == ("known", "1001")
    assert second["ad_id"] == {"state": "unknown", "value": "new", "row": 1}
    assert (first["price"]["state"], second["price"]["state"], second["price"]["value"]) == (
        "out_of_range",
        "known",
        2.5,
    )
    assert [(tag["value"], tag["state"]) for tag in first["tags"]] == [
        ("food", "known"),
        ("nothing", "unknown"),
    ]
    assert second["tags"] == second["device"] == second["age"] == {"state": "missing"}
    assert first["country"] == second["country"]
    assert second["country"]["state"] == "known"
    fault_of(client.post("/debug/encoding", json={"instances": [{}] * 101}), 413)


def test_the_model_describes_itself(client, predictor):
    model = client.get("/model").json()
    kinds = {feature["name"]: feature["kind"] for feature in model["features"]}
    assert (model["model"], model["version"], list(kinds)) == ("demo", 1, predictor.names)
    assert (kinds["ad_id"], kinds["price"], kinds["tags"]) == ("categorical", "numeric", "multi")
    assert model["metrics"] == predictor.manifest.metrics
    assert scores(client, model["example"])
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert set(schemas["Features"]["properties"]) == {*kinds, *model["accepted"]}
    page = client.get("/docs").text
    assert all(f"<td>{name}</td>" in page for name in kinds)
    assert "://" not in page


def test_paths_that_callers_make_up_share_one_label_and_values_stay_out_of_the_log(server, client):
    for number in range(3):
        fault_of(client.get(f"/made/up/{number}"), 404)
    assert client.get("/predict").headers["allow"] == "POST"
    client.post("/predict", json={"instances": [{"price": "a secret"}]})
    assert server.metric("dcn_requests_total", route="other", status="404") == 3
    assert "made" not in client.get("/metrics").text
    assert any(line["message"] == "Refused a request" and line["request_id"] for line in server.logs())
    assert not re.search("secret|cheap", server.log_path.read_text())


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=[language for language, _ in EXAMPLES])
def test_the_examples_in_the_docs(server, tmp_path, language, code):
    program, needed = {"sh": ("sh", "curl"), "python": (sys.executable,) * 2, "java": ("java", "javac")}[
        language
    ]
    if not shutil.which(needed):
        pytest.skip(f"{needed} is not installed")
    file = tmp_path / f"Rank.{language}"
    file.write_text(code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"))
    environment = {"PATH": os.environ["PATH"]}  # no proxy
    printed = json.loads(
        subprocess.run([program, file], capture_output=True, check=True, env=environment).stdout
    )
    if "/debug/" in code:
        states = [
            printed["candidates"][0]["features"][name]["state"] for name in ("ad_id", "country", "price")
        ]
        assert states == ["known", "unknown", "out_of_range"]
    else:
        first, second = (
            printed if isinstance(printed, list) else printed.get("predictions") or printed["outputs"]
        )
        assert 0 < first < 1
        assert 0 < second < 1
