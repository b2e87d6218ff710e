"""The Open Inference Protocol, with Triton's own client, and TensorFlow Serving's REST API."""

import base64
import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from callers import binary_request, candidates, columns_of, packed
from dcn import Predictor

INFER, PREDICT = "/v2/models/demo/infer", "/v1/models/demo:predict"
PADDING = " " * 2**20


@pytest.fixture(scope="module")
def real(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


@pytest.fixture(scope="module")
def predictor(demo_model):
    return Predictor.load(demo_model)


def arrays_of(rows):
    columns = columns_of(rows)
    arrays = {name: np.array(columns[name], object) for name in ("user_id", "country", "device", "site")}
    arrays |= {name: np.array(columns[name], float) for name in ("age", "price")}
    arrays |= {name: np.array(columns[name]) for name in ("holiday", "ad_id", "position")}
    return arrays | {"tags": np.array([[*tags, "", "", "", ""][:4] for tags in columns["tags"]], object)}


def inputs_of(arrays, is_binary=lambda at: True):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, is_binary(at)
        )
        for at, (name, array) in enumerate(arrays.items())
    ]


def error_of(reply, status=400):
    assert reply.status_code == status, reply.text[:500]
    return reply.json()["error"]


def test_triton_reads_health_and_metadata(real, predictor):
    assert real.is_server_live()
    assert real.is_server_ready()
    assert [real.is_model_ready(*model) for model in (["demo"], ["demo", "1"], ["demo", "2"], ["x"])] == [
        1,
        1,
        0,
        0,
    ]
    assert real.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = real.get_model_metadata("demo", "1")
    assert [tensor["name"] for tensor in metadata["inputs"]] == predictor.names
    assert metadata["outputs"] == [{"name": "predictions", "datatype": "FP32", "shape": [-1]}]


@pytest.mark.parametrize("count", [1, 7, 10_000])
@pytest.mark.parametrize("binary", ["all", "none", "some"])
def test_triton_gets_the_scores_of_the_python_api(real, predictor, count, binary):
    rows = [row | {"country": "DE", "age": 31.0} for row in candidates(count)]
    arrays = arrays_of(rows) | {"click": np.zeros(count, np.int8)}
    arrays |= {
        "country": arrays["country"][:1],
        "age": arrays["age"][:1, None],
        "ad_id": arrays["ad_id"][:, None],
    }
    inputs = inputs_of(arrays, lambda at: {"all": True, "none": False, "some": at % 2 == 0}[binary])
    outputs = [triton.InferRequestedOutput("predictions", binary_data=False)] if binary == "none" else None
    result = real.infer("demo", inputs, outputs=outputs, request_id="r1")
    np.testing.assert_allclose(result.as_numpy("predictions"), predictor.predict(rows), atol=1e-6)
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("r1", "1")
    assert ("data" in result.get_output("predictions")) == (binary == "none")


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_triton_may_compress(real, predictor, algorithm):
    rows = candidates(50)
    compression = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    result = real.infer("demo", inputs_of(arrays_of(rows)), model_version="1", **compression)
    np.testing.assert_allclose(result.as_numpy("predictions"), predictor.predict(rows), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "arrays", "output", "reason"),
    [
        ("other", {"price": [1.0]}, "predictions", "has the model 'demo'"),
        ("demo", {"prize": [1.0]}, "predictions", "did you mean 'price'"),
        ("demo", {"price": [1.0]}, "logits", "unknown output 'logits'"),
        ("demo", {"price": [1.0, np.inf]}, "predictions", r"inputs\.price\.1: inf is not a finite"),
        ("demo", {"price": [1.0, 2.0], "age": [1, 2, 3]}, "predictions", "2 rows, but 'age' has 3"),
        ("demo", {"price": [[1.0, 2.0]]}, "predictions", "single value"),
        ("demo", {"ad_id": np.float32([2**24 + 2])}, "predictions", "too large to be an exact id"),
        ("demo", {"country": np.array([b"\xff"], object)}, "predictions", "not UTF-8"),
        ("demo", {"price": np.zeros(10_001)}, "predictions", "10,000 candidates"),
        ("demo", {"tags": np.zeros((1, 1001))}, "predictions", "1,000 values"),
    ],
)
def test_triton_is_told_what_is_wrong(real, model, arrays, output, reason):
    inputs = inputs_of({name: np.asarray(array) for name, array in arrays.items()})
    with pytest.raises(InferenceServerException, match=reason):
        real.infer(model, inputs, outputs=[triton.InferRequestedOutput(output)])


@pytest.mark.parametrize("shape", [[2], [4], [3, 2], [0], [1], [3, 0], [2**40], [-3], [3, 1, 2], [10**400]])
def test_a_shape_that_lies_is_refused(client, shape):
    for datatype, data in (("BYTES", ["a", "b", "c"]), ("INT32", [1, 2, 3])):
        tensor = {"name": "tags", "datatype": datatype, "shape": shape, "data": data}
        for request in (
            binary_request([("tags", datatype, shape, packed(datatype, data))]),
            {"content": json.dumps({"inputs": [tensor]})},
            {"content": json.dumps({"inputs": [tensor]}) + PADDING},
        ):
            assert "inputs" in error_of(client.post(INFER, **request), 413 if shape == [2**40] else 400)


def test_sizes_that_lie_are_refused(client):
    request = binary_request([("ad_id", "INT64", [2], packed("INT64", [1, 2]))])
    body, headers = request["content"], request["headers"]
    assert client.post(INFER, **request).is_success
    for content in (body[:-1], body + b"x", body[:-16]):
        assert "sizes end" in error_of(client.post(INFER, content=content, headers=headers))
    for length in ("1", "99999", "-1", "x"):
        assert error_of(client.post(INFER, content=body, headers={"Inference-Header-Content-Length": length}))
    twice = binary_request([("ad_id", "INT8", [1], b"x")] * 2)
    assert "same name" in error_of(client.post(INFER, **twice))


@pytest.mark.parametrize("padding", ["", PADDING], ids=["small", "large"])
def test_json_tensors_may_be_flat_or_nested(client, predictor, padding):
    expected = predictor.predict([{"tags": ["food", "cars"]}, {"tags": ["home"]}], {"country": "US"})
    for data in (["food", "cars", "home", ""], [["food", "cars"], ["home", None]]):
        inputs = [
            {"name": "tags", "datatype": "BYTES", "shape": [2, 2], "data": data},
            {"name": "country", "datatype": "BYTES", "shape": [1, 1], "data": [["US"]]},
        ]
        reply = client.post(INFER, content=json.dumps({"inputs": inputs}) + padding).json()
        np.testing.assert_allclose(reply["outputs"][0]["data"], expected, atol=1e-6)
        assert "device" in reply["parameters"]["absent"].split(",")


@pytest.mark.parametrize("padding", ["", PADDING], ids=["small", "large"])
@pytest.mark.parametrize("path", [PREDICT, "/v1/models/demo/versions/1:predict"])
def test_tensorflow_serving_requests(client, predictor, path, padding):
    def post(request):
        reply = client.post(
            path, content=json.dumps(request | {"signature_name": "serving_default"}) + padding
        )
        assert reply.headers["x-model-version"] == "1", reply.text
        return reply.json()

    rows = [row | {"country": "DE", "site": "news"} for row in candidates(5)]
    expected = pytest.approx(predictor.predict(rows).tolist(), abs=1e-5)
    coded = [row | {"device": {"b64": base64.b64encode(row["device"].encode()).decode()}} for row in rows]
    for each in (rows, coded):
        assert post({"instances": each}) == {"predictions": expected}
        assert post({"inputs": columns_of(each)}) == {"outputs": expected}
        shared = {"country": ["DE"], "site": "news", "ad_id": [[row["ad_id"]] for row in rows]}
        assert post({"inputs": columns_of(each) | shared}) == {"outputs": expected}


def test_tensorflow_serving_status_metadata_and_errors(client, predictor):
    for path in ("/v1/models/demo", "/v1/models/demo/versions/1"):
        (status,) = client.get(path).json()["model_version_status"]
        assert (status["version"], status["state"]) == ("1", "AVAILABLE")
        signatures = client.get(path + "/metadata").json()["metadata"]["signature_def"]["signature_def"]
        assert list(signatures["serving_default"]["inputs"]) == predictor.names
    assert "not loaded" in error_of(client.get("/v1/models/demo/versions/2"), 404)
    assert "'demo'" in error_of(client.post("/v1/models/other:predict", json={"instances": []}), 404)
    assert "instances.0.device" in error_of(
        client.post(PREDICT, json={"instances": [{"device": {"b64": "!"}}]})
    )
    assert "inputs.price" in error_of(
        client.post(PREDICT, json={"inputs": {"ad_id": [1, 2], "price": [1, 2, 3]}})
    )
    assert "either" in error_of(client.post(PREDICT, json={}))
