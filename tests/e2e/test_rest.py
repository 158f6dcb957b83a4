"""The V2 routes, with the stock clients and with bodies written out by hand."""

import asyncio
import gzip
import json
import struct
import zlib

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException

from tests.e2e.rest_client import ROW, call, factor_of, shell, write_files
from tests.e2e.serving_models import scale
from tests.support.engine import text_model
from tests.support.server import triton_inputs

X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
INFER = "/v2/models/double/infer"
JSON_SIZE = "Inference-Header-Content-Length"
VALUES = {
    "bool": np.array([True, False]),
    **{
        name: np.array([np.iinfo(name).min, np.iinfo(name).max], name)
        for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
    },
    "float16": np.array([-0.5, 65504], np.float16),
    "float": np.array([0.1, -3.4028235e38, 1e-45, -0.0, np.inf, -np.inf, np.nan], np.float32),
    "double": np.array([0.1, 1.7976931348623157e308, 5e-324]),
    "string": np.array([b"", 'é "q" \\ \n \x1b \x85 😀'.encode()], object),
}


@pytest.fixture(scope="module")
def client(server):
    server.add("double", scale(2))
    for name in VALUES:
        server.add(
            f"same_{name}", text_model(f"g ({name}[N] x) => ({name}[N] y) {{ y = Identity(x) }}")
        )
    with triton.InferenceServerClient(server.http_address) as stock:
        yield stock


def test_describes_the_server_and_its_models(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("double", "1") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("double")
    assert metadata["versions"] == ["1"] and metadata["platform"] == "onnxruntime_onnx"
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    config = client.get_model_config("double")
    assert config["max_batch_size"] == 0 and config["input"][0]["dims"] == [-1, 3]
    assert (
        config["input"][0]["data_type"] == "TYPE_FP32" and config["input"][0]["optional"] is False
    )
    assert {"name": "double", "version": "1", "state": "READY", "reason": ""} in (
        client.get_model_repository_index()
    )
    assert call(server, "GET", "/v2/health/ready").json == {"live": True, "ready": True}
    assert call(server, "GET", "/v2/models/double/ready").json == {"name": "double", "ready": True}


def test_statistics_are_numbers_with_every_key(server, client):
    server.add("counted", scale())
    client.infer("counted", triton_inputs({"x": X}, triton))
    (stats,) = client.get_inference_statistics("counted", "1")["model_stats"]
    assert stats["inference_stats"]["success"]["count"] == 1
    assert stats["inference_stats"]["cache_hit"] == {"count": 0, "ns": 0}
    assert stats in client.get_inference_statistics()["model_stats"]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("name", VALUES)
def test_every_datatype_comes_back_unchanged(client, name, binary):
    for values in (VALUES[name], VALUES[name][:0]):
        (tensor,) = triton_inputs({"x": values}, triton)
        tensor.set_data_from_numpy(values, binary_data=binary)
        outputs = [triton.InferRequestedOutput("y", binary_data=binary)]
        got = client.infer(f"same_{name}", [tensor], outputs=outputs).as_numpy("y")
        if name == "string":
            assert [v if binary else v.encode() for v in got] == list(values)
        else:
            assert got.dtype == values.dtype and got.tobytes() == values.tobytes()


def test_json_and_binary_tensors_mix(server, client):
    graph = "g (float[2] a, float[2] b) => (float[2] s, float[2] d) { s = Add(a, b) d = Sub(a, b) }"
    server.add("pair", text_model(graph))
    a, b = triton_inputs({"a": X[0, :2], "b": X[1, :2]}, triton)
    a.set_data_from_numpy(X[0, :2], binary_data=False)
    outputs = [triton.InferRequestedOutput("d"), triton.InferRequestedOutput("s", False)]
    result = client.infer("pair", [a, b], outputs=outputs, request_id="r-1")
    assert result.get_response()["id"] == "r-1"
    assert result.get_output("s")["data"] == [5, 7] and "data" not in result.get_output("d")
    assert result.as_numpy("d").tolist() == [-3, -3]


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression_both_ways(server, client, coding):
    rows = np.tile(X, (50_000, 1))
    result = client.infer(
        "double",
        triton_inputs({"x": rows}, triton),
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    np.testing.assert_array_equal(result.as_numpy("y"), rows * 2)
    reply = call(server, "POST", INFER, {"inputs": [ROW]}, {"Accept-Encoding": coding})
    assert reply.headers["Content-Encoding"] == coding
    assert b"[2.0,4.0,6.0]" in {"gzip": gzip, "deflate": zlib}[coding].decompress(reply.body)


def test_the_asyncio_client(server, client):
    async def run():
        async with triton_aio.InferenceServerClient(server.http_address) as stock:
            inputs = [triton_inputs({"x": X * i}, triton_aio) for i in range(20)]
            return await asyncio.gather(*(stock.infer("double", each) for each in inputs))

    for i, result in enumerate(asyncio.run(run())):
        np.testing.assert_array_equal(result.as_numpy("y"), X * i * 2)


def test_a_body_may_be_one_raw_input(server, client):
    reply = call(server, "POST", INFER, X.tobytes(), {JSON_SIZE: 0})
    assert reply.body[int(reply.headers[JSON_SIZE]) :] == (X * 2).tobytes()
    call(server, "POST", INFER, bytes(13), {JSON_SIZE: 0}).assert_error(400, "12", "13")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
        lambda text: json.dumps(json.loads(text), sort_keys=True),
        lambda text: json.dumps(
            {"inputs": [{**ROW, "shape": [1.0, 3.0], "data": [[1.0, 2e0, 30e-1]]}], "outputs": None}
        ),
    ],
)
def test_json_as_people_save_it(server, client, saved):
    body = saved(json.dumps({"inputs": [ROW]}, indent=2)).encode()
    assert call(server, "POST", INFER, body).json["outputs"][0]["data"] == [2, 4, 6]


def with_data(data, **fields):
    return json.dumps({"inputs": [{**ROW, **fields, "data": "DATA"}]}).replace('"DATA"', data)


WRONG_BODIES = [
    ("", "empty"),
    ("[1]", "expected an object"),
    ('{"inputs": [', "malformed JSON"),
    ('{"inputs": [],}', "malformed JSON"),
    ('{"inputs": []} {}', "malformed JSON"),
    ("{'inputs': []}", "malformed JSON"),
    ('{"inputs": [], "extra": [tru]}', '"tru"'),
    ('{"inputs": [], "inputs": []}', "twice"),
    (json.dumps({"inputs": [ROW]}).encode("utf-16"), "UTF-16"),
    (b'{"id": "\xff"}', "not UTF-8"),
    ('{"a":' * 200 + "1" + "}" * 200, "nested more than 100"),
    (with_data("[" * 5000 + "]" * 5000), "nested more than 100"),
    ("{}", '"inputs" is missing'),
    ('{"inputs": [3]}', "inputs[0]: expected an object"),
    ('{"inputs": [], "id": 7}', '"id" is an integer; expected a string'),
    (with_data("[[1, 2, 3], [4, 5]]", shape=[2, 3]), "ragged"),
    (with_data("[1, [2, 3]]"), "ragged"),
    (with_data("[[1, 2], 3]"), "ragged"),
    (with_data("[[1, 2], [3, 4], [5, 6]]", shape=[2, 3]), "nested as [3,2]"),
    (with_data("[1, 2]"), "3"),
    (with_data("[1, 2, 3,]"), "malformed JSON"),
    (with_data("[1 2 3]"), "malformed JSON"),
    (with_data("[1, 2, 0x3]"), '"0x3"'),
    (with_data('[1, "2", 3]'), 'element 1 of the data is the string "2"'),
    (with_data("[1, null, 3]"), "null"),
    (with_data("[1, {}, 3]"), "object"),
    (with_data("[1, 2, 1e39]"), "FP32 cannot hold"),
    (with_data("[1, 2, 256]", datatype="UINT8"), "256"),
    (with_data("[1, 2, 2.5]", datatype="INT64"), "2.5"),
    (with_data("[1, 2, 3]", datatype="float32"), "FP32"),
    (with_data("[1, 2, 3]", shape=[-1, 3]), "-1"),
    (with_data("[1, 2, 3]", shape=[1.5, 3]), "integers"),
    (with_data("[1, 2, 3]", shape=[2**40, 3]), "3"),
    (with_data("null"), "neither"),
    (with_data("[1, 2, 3]", parameters={"binary_data_size": 12}), "both"),
    (with_data("[1, 2, 3]", name="z"), '"x"'),
]


@pytest.mark.parametrize(("body", "word"), WRONG_BODIES, ids=range(len(WRONG_BODIES)))
def test_a_wrong_body_gets_a_400_that_names_the_cause(server, client, body, word):
    call(server, "POST", INFER, body).assert_error(400, word)


def test_no_cut_or_changed_byte_upsets_the_parser(server, client):
    body = with_data("[[1, -2.5e1, NaN]]", parameters={"note": ["a", None, {"b": True}]}).encode()
    for at in range(len(body)):
        call(server, "POST", INFER, body[:at] + b"}" * (at < len(body) - 1)).assert_error(400)
        changed = body[:at] + b'[]{},:"\\'[at % 8 :][:1] + body[at + 1 :]
        status = call(server, "POST", INFER, changed).status
        assert status in (200, 400)
        if status == 200:
            json.loads(changed)


@pytest.mark.parametrize(
    ("size", "sent", "json_size", "words"),
    [
        (12, 8, None, ["binary_data_size is 12", "8 bytes"]),
        (12, 16, None, ["add up to 12", "16 bytes"]),
        (8, 8, None, ["12", "8"]),
        (-1, 12, None, ["-1"]),
        (12, 12, 9999, [JSON_SIZE, "9999"]),
        (12, 12, "many", [JSON_SIZE, "many"]),
    ],
)
def test_wrong_binary_sizes_are_named(server, client, size, sent, json_size, words):
    head = with_data("null", parameters={"binary_data_size": size}).encode()
    reply = call(server, "POST", INFER, head + bytes(sent), {JSON_SIZE: json_size or len(head)})
    reply.assert_error(400, *words)


def test_bytes_that_json_cannot_hold_are_not_mangled(server, client):
    raw = struct.pack("<I", 1) + b"\xff"
    head = with_data("null", datatype="BYTES", shape=[1], parameters={"binary_data_size": 5})
    reply = call(
        server, "POST", "/v2/models/same_string/infer", head.encode() + raw, {JSON_SIZE: len(head)}
    )
    reply.assert_error(400, "not UTF-8", "binary_data")


def test_other_failures_have_tritons_statuses(server, client):
    body = {"inputs": [ROW]}
    call(server, "POST", "/v2/models/no/infer", body).assert_error(404, "Request for unknown model")
    call(server, "POST", "/v2/models/double/versions/9/infer", body).assert_error(404, "version 9")
    call(server, "GET", "/v2/models/%zz").assert_error(400, "%")
    call(server, "GET", "/v3").assert_error(404, "no route")
    call(server, "GET", INFER).assert_error(405, "POST")
    assert call(server, "POST", "/v2/models/stats").headers["Allow"] == "GET"
    call(server, "POST", INFER, body, {"Content-Encoding": "br"}).assert_error(415, "gzip")
    call(server, "POST", INFER, body, {"Content-Encoding": "gzip"}).assert_error(400, "compressed")
    cut = gzip.compress(json.dumps(body).encode())[:-9]
    call(server, "POST", INFER, cut, {"Content-Encoding": "gzip"}).assert_error(400, "too early")
    with pytest.raises(InferenceServerException, match="shared memory") as refusal:
        client.get_system_shared_memory_status()
    assert refusal.value.status() == "501"


def test_load_and_unload_with_tritons_overrides(server, client):
    server.add("loaded", scale(2))
    client.unload_model("loaded")
    assert not client.is_model_ready("loaded")
    client.load_model("loaded", config='{"max_batch_size": 4, "optimization": {"cuda": {}}}')
    assert client.get_model_config("loaded")["input"][0]["dims"] == [3]
    client.load_model(
        "loaded", "", config="{}", files={"file:7/model.onnx": scale(5).SerializeToString()}
    )
    assert factor_of(server, "loaded") == (7, 5)
    for config, files, cause in [
        ('{"max_batchsize": 4}', None, "max_batchsize"),
        ("{}", {"file:8/model.onnx": b"junk"}, "did not load"),
        ("{}", {"file:../../model.onnx": b"junk"}, r"\.\."),
    ]:
        with pytest.raises(InferenceServerException, match=cause):
            client.load_model("loaded", config=config, files=files)
        assert factor_of(server, "loaded") == (7, 5)
    client.load_model("loaded")
    assert factor_of(server, "loaded") == (1, 2)


def test_curl_is_enough_for_the_whole_life_of_a_model(server, tmp_path):
    write_files(tmp_path, {"two.onnx": scale(2), "three.onnx": scale(3), "bad.onnx": "no model"})
    base = f"http://{server.http_address}/onnxd/v1"

    def curl(arguments):
        body, status = shell(f"curl -sS -w '\\n%{{http_code}}' {arguments}", tmp_path).rsplit(
            "\n", 1
        )
        return int(status), body if "?text" in arguments else json.loads(body)

    assert curl(f"-T two.onnx {base}/check")[1]["verdict"] == "runs"
    assert curl(f"-T bad.onnx {base}/check?text")[1].startswith("The model is rejected")
    status, refusal = curl(f"-T bad.onnx {base}/models/life")
    assert (status, refusal["verdict"]) == (422, "rejected") and refusal["error"]
    assert curl(f"-T two.onnx {base}/models/life")[1]["version"] == 1
    status, report = curl(f"-T - {base}/models/life < three.onnx")
    assert (status, report["version"], report["findings"]) == (200, 2, [])
    assert json.loads(shell(report["snippets"]["curl"]))["model_version"] == "2"
    assert curl(f"-X POST {base}/models/life/rollback")[1]["version"] == 1
    assert [m["pinned"] for m in curl(f"{base}/models/life")[1]["models"]] == [True, False]
    assert curl(f"""-d '{{"unpin": true}}' {base}/models/life/rollback""")[1]["version"] == 2
    assert curl(f"-X DELETE {base}/models/life/versions/0")[0] == 400
    assert curl(f"-X DELETE {base}/models/life/versions/2")[1]["versions"] == [2]
    assert factor_of(server, "life") == (1, 2)
    assert curl(f"-X DELETE {base}/models/life")[1]["versions"] == [1]
    assert curl(f"{base}/models/life")[0] == 404


def test_curl_uploads_several_files_as_a_form(server, tmp_path):
    # The weights hold what looks like the start of a boundary, and span many reads.
    weights = np.frombuffer(b"\r\n------" * 300_000, np.uint8)
    model = text_model(
        "g (int64[1] i) => (uint8[1] y) { y = Gather(w, i) }", initializers={"w": weights}
    )
    (tmp_path / "data").mkdir()
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="data/w.bin")
    form = "-F a=@net.onnx -F 'b=@data/w.bin;filename=data/w.bin'"
    shell(f"curl -f {form} http://{server.http_address}/onnxd/v1/models/form", tmp_path)
    assert (server.repository / "form/1/data/w.bin").read_bytes() == weights.tobytes()
    assert server.infer("form", {"i": np.array([1])})["y"] == 10
    cut = b'--b\r\nContent-Disposition: form-data; name="model.onnx"\r\n\r\nabc'
    kind = {"Content-Type": "multipart/form-data; boundary=b"}
    call(server, "POST", "/onnxd/v1/models/form", cut, kind).assert_error(400, "closing boundary")
