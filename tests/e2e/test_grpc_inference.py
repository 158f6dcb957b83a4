"""The inference protocol over gRPC, through the stock client and as bare messages."""

import asyncio
import json
import queue

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.e2e.serving_models import count_request, counter, raw_request, refused, scale, send
from tests.support.engine import text_model
from tests.support.server import services, triton_inputs

X = np.arange(6, dtype=np.float32).reshape(2, 3)
# By the protocol's name: ONNX's name, the typed field, and values at the type's edges.
DATATYPES = {
    "BOOL": ("bool", "bool_contents", np.array([True, False])),
    "INT8": ("int8", "int_contents", np.array([-128, 127], np.int8)),
    "INT16": ("int16", "int_contents", np.array([-(2**15), 2**15 - 1], np.int16)),
    "INT32": ("int32", "int_contents", np.array([-(2**31), 2**31 - 1], np.int32)),
    "INT64": ("int64", "int64_contents", np.array([-(2**63), 2**63 - 1], np.int64)),
    "UINT8": ("uint8", "uint_contents", np.array([0, 255], np.uint8)),
    "UINT16": ("uint16", "uint_contents", np.array([0, 2**16 - 1], np.uint16)),
    "UINT32": ("uint32", "uint_contents", np.array([0, 2**32 - 1], np.uint32)),
    "UINT64": ("uint64", "uint64_contents", np.array([0, 2**64 - 1], np.uint64)),
    "FP16": ("float16", None, np.array([-65504, 0.5], np.float16)),
    "BF16": ("bfloat16", None, np.array([-(2.0**100), 0.5], ml_dtypes.bfloat16)),
    "FP32": ("float", "fp32_contents", np.array([-np.inf, 0.1], np.float32)),
    "FP64": ("double", "fp64_contents", np.array([1e300, 0.1])),
    "BYTES": ("string", "bytes_contents", np.array([b"", b"\xff\x00 \xc3\xa9"], object)),
}


@pytest.fixture(scope="module", autouse=True)
def models(server):
    server.add("double", scale(2))
    server.add("counter", counter())
    server.add(
        "lookup",
        text_model("""
            g (float[3] table, int64[N] index) => (float[N] picked, float[3] negated) {
              picked = Gather(table, index)
              negated = Neg(table)
            }"""),
    )


def test_describes_the_server_and_its_models(server):
    client = server.client
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("double") and client.is_model_ready("double", "1")
    assert {"statistics", "classification"} <= set(client.get_server_metadata().extensions)
    assert client.get_model_metadata("double", as_json=True) == {
        "name": "double",
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": ["-1", "3"]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": ["-1", "3"]}],
    }
    config = client.get_model_config("double", as_json=True)["config"]
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": ["-1", "3"]}]
    assert (config["backend"], config.get("max_batch_size", 0)) == ("onnxruntime", 0)


def test_health_and_reflection(server):
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    reflected = ProtoReflectionDescriptorDatabase(server.channel)
    assert set(reflected.get_services()) == set(services())
    for name in services():
        assert reflected.FindFileContainingSymbol(name).service[0].name == name.split(".")[-1]


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_travels_raw_and_typed(server, datatype):
    element, field, values = DATATYPES[datatype]
    graph = f"g ({element}[N] x) => ({element}[M] y) {{ y = Concat <axis = 0> (x, x) }}"
    server.add(datatype, text_model(graph))
    twice = np.concatenate([values, values])
    if datatype == "BF16":
        response = send(server, raw_request(datatype, "x", values, datatype)).result()
        assert response.raw_output_contents == [twice.tobytes()]
    else:
        answer = server.infer(datatype, {"x": values})["y"]
        np.testing.assert_array_equal(answer, twice, strict=True)
        assert server.infer(datatype, {"x": values[:0]})["y"].shape == (0,)
    if field:
        tensor = {
            "name": "x",
            "datatype": datatype,
            "shape": [2],
            "contents": {field: values.tolist()},
        }
        response = server.call("ModelInfer", model_name=datatype, inputs=[tensor])
        assert getattr(response.outputs[0].contents, field) == twice.tolist()
        assert not response.raw_output_contents


def test_echoes_the_id_and_gives_the_outputs_asked_for_in_their_order(server):
    inputs = triton_inputs({"index": np.array([2, 0]), "table": X[0] + 1})
    outputs = [triton.InferRequestedOutput(name) for name in ("negated", "picked")]
    result = server.client.infer("lookup", inputs, outputs=outputs, request_id="a-7")
    response = result.get_response()
    assert (response.id, response.model_name, response.model_version) == ("a-7", "lookup", "1")
    assert [output.name for output in response.outputs] == ["negated", "picked"]
    assert result.as_numpy("picked").tolist() == [3, 1]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_takes_messages_above_grpcs_default_limit(server, compression):
    x = np.tile(X, (250_000, 1))
    y = server.infer("double", {"x": x}, compression_algorithm=compression)["y"]
    np.testing.assert_array_equal(y, 2 * x)


def test_takes_tritons_forms_of_scalars_and_vectors(server):
    assert server.infer("counter", {"n": np.array([4])})["total"].tolist() == 4
    column = {"table": X[1], "index": np.array([[0], [2]])}
    assert server.infer("lookup", column)["picked"].tolist() == [3, 5]


def x_input(**changes):
    return {"name": "x", "datatype": "FP32", "shape": [1, 3], **changes}


RAW = bytes(12)
WRONG_REQUESTS = {
    "name": ([x_input(name="z")], [RAW], ['"z"', '"x"']),
    "type": ([x_input(datatype="INT32")], [RAW], ["float32", "int32"]),
    "unknown type": ([x_input(datatype="FLOAT")], [RAW], ["FP32", '"FLOAT"']),
    "rank": ([x_input(shape=[3])], [RAW], ["[N,3]", "[3]"]),
    "size": ([x_input(shape=[3, 1])], [RAW], ["[N,3]", "[3,1]"]),
    "negative size": ([x_input(shape=[-1, 3])], [RAW], ["0 or more", "[-1,3]"]),
    "overflowing size": ([x_input(shape=[2**62, 2**62])], [b""], ['"x"']),
    "byte count": ([x_input()], [bytes(11)], ['"x"', "12 bytes", "11"]),
    "missing": ([], [], ['"x"']),
    "repeated": ([x_input(), x_input()], [RAW, RAW], ['"x"']),
    "raw count": ([x_input()], [RAW, RAW], ["expected 1", "got 2"]),
    "mixed": ([x_input(contents={"fp32_contents": [1, 2, 3]})], [RAW], ["both"]),
    "typed count": ([x_input(contents={"fp32_contents": [1]})], [], ["3 elements", "1 came"]),
    "typed field": ([x_input(contents={"int_contents": [1, 2, 3]})], [], ["fp32_contents"]),
    "typed range": (
        [x_input(datatype="INT8", contents={"int_contents": [1, 200, 3]})],
        [],
        ["INT8", "200"],
    ),
    "string length": ([x_input(datatype="BYTES")], [b"\x09\0\0\0ab"], ["length 9", "2 bytes"]),
    "many strings": ([x_input(datatype="BYTES", shape=[2**40])], [bytes(4)], ["1 came"]),
}


@pytest.mark.parametrize("fault", WRONG_REQUESTS)
def test_wrong_inputs_are_explained_and_the_server_lives_on(server, fault):
    inputs, raw, words = WRONG_REQUESTS[fault]
    with refused("INVALID_ARGUMENT", *words):
        server.call("ModelInfer", model_name="double", inputs=inputs, raw_input_contents=raw)
    np.testing.assert_array_equal(server.infer("double", {"x": X})["y"], 2 * X)


def test_other_wrong_requests_are_explained(server):
    with refused("NOT_FOUND", "Request for unknown model", "triple"):
        server.infer("triple", {"x": X})
    with refused("NOT_FOUND", "Request for unknown model", "9"):
        server.infer("double", {"x": X}, model_version="9")
    with refused("NOT_FOUND"):
        server.client.is_model_ready("triple")
    with refused("INVALID_ARGUMENT", "version", "-1"):
        server.infer("double", {"x": X}, model_version="-1")
    with refused("INVALID_ARGUMENT", '"z"', '"y"'):
        server.infer("double", {"x": X}, outputs=[triton.InferRequestedOutput("z")])
    with refused("INVALID_ARGUMENT", "Gather", "17"):
        server.infer("lookup", {"table": X[0], "index": np.array([17])})
    with refused("UNIMPLEMENTED", "sequence_id"):
        server.infer("double", {"x": X}, sequence_id=5)
    with refused("UNIMPLEMENTED"):
        server.client.get_system_shared_memory_status()
    with refused("INVALID_ARGUMENT", "ModelInferRequest"):
        server.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
    assert server.infer("double", {"x": X}, parameters={"unheard_of": 1})["y"].sum() == 30


def top(server, model, inputs, output, count):
    asked = [triton.InferRequestedOutput(output, class_count=count)]
    return server.infer(model, inputs, outputs=asked)[output].tolist()


def test_classification_is_flat_without_a_batch_size(server):
    x = np.array([[1, np.nan, 4], [4, -1, 0]], np.float32)
    assert top(server, "double", {"x": x}, "y", 2) == [b"8.000000:2", b"8.000000:3"]
    assert top(server, "double", {"x": x}, "y", 99)[4:] == [b"-2.000000:4", b"nan:1"]


def test_a_config_sets_the_shapes_on_the_wire_and_the_labels(server):
    model = text_model("""
        g (float[N,3] x) => (float[N,3] y, int64[N] best) {
          y = Neg(x)
          best = ArgMax <axis = 1, keepdims = 0> (y)
        }""")
    config = """max_batch_size: 2
        input [{ name: "x" data_type: TYPE_FP32 dims: [3] }]
        output [{ name: "y" data_type: TYPE_FP32 dims: [3] label_filename: "labels.txt" },
                { name: "best" data_type: TYPE_INT64 dims: [1] reshape { shape: [] } }]"""
    server.add("pets", model, {"config.pbtxt": config, "labels.txt": "cat\ndog\nnewt\n"})
    x = np.array([[3, 2, 1], [-5, 0, 0]], np.float32)
    assert server.client.get_model_metadata("pets").outputs[1].shape == [-1, 1]
    assert server.client.get_model_config("pets").config.max_batch_size == 2
    assert server.infer("pets", {"x": x})["best"].tolist() == [[2], [0]]
    assert top(server, "pets", {"x": x}, "y", 1) == [[b"-1.000000:2:newt"], [b"5.000000:0:cat"]]
    with refused("INVALID_ARGUMENT", "max_batch_size", "got 4"):
        server.infer("pets", {"x": np.tile(x, (2, 1))})


def test_zipmap_labels_reach_clients(server):
    model = text_model("""
        g (float[N,3] x) => (seq(map(string, float)) odds) {
          odds = ai.onnx.ml.ZipMap <classlabels_strings = ["ash", "elm", "oak"]> (x)
        }""")
    trees = ["ash", "elm", "oak"]
    assert server.upload("trees", model).report.summary.outputs[0].class_labels == trees
    config = server.client.get_model_config("trees").config
    assert json.loads(config.parameters["class_labels.odds"].string_value) == trees
    result = server.client.infer("trees", triton_inputs({"x": X}))
    np.testing.assert_array_equal(result.as_numpy("odds"), X)
    assert json.loads(result.get_output("odds").parameters["class_labels"].string_param) == trees
    assert top(server, "trees", {"x": X}, "odds", 2) == [b"5.000000:5:oak", b"4.000000:4:elm"]


def test_an_output_whose_name_is_not_utf8_does_not_spoil_the_answer(server):
    model = text_model("g (float[N,3] x) => (float[N,3] cafe) { cafe = Neg(x) }")
    server.add("latin", model.SerializeToString().replace(b"cafe", "café".encode("latin-1")))
    assert server.client.get_model_metadata("latin").outputs[0].name == r"caf\xe9"
    assert server.client.get_model_config("latin").config.output[0].name == r"caf\xe9"
    np.testing.assert_array_equal(server.infer("latin", {"x": X})[r"caf\xe9"], -X)


def test_a_stream_answers_in_order_and_outlives_a_bad_request(server):
    answers = queue.Queue()
    counts = [200_000, *range(100)]
    server.client.start_stream(lambda result, error: answers.put(error or result))
    for i, n in enumerate(counts):
        inputs = triton_inputs({"n": np.array(n)})
        server.client.async_stream_infer(
            "nothing" if i == 5 else "counter", inputs, request_id=str(i)
        )
    server.client.stop_stream()
    for i, n in enumerate(counts):
        answer = answers.get_nowait()
        if i == 5:
            assert "Request for unknown model" in answer.message()
        else:
            assert (answer.get_response().id, answer.as_numpy("total")) == (str(i), n)
            assert answer.get_response().parameters["triton_final_response"].bool_param


def test_a_stream_ends_with_the_status_if_asked_to(server):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
    requests = [count_request(1), service_pb2.ModelInferRequest(model_name="nothing", id="bad")]
    assert list(stub.ModelStreamInfer(iter(requests)))[1].infer_response.id == "bad"
    strict = stub.ModelStreamInfer(iter(requests), metadata=[("triton_grpc_error", "true")])
    assert not next(strict).error_message
    with refused("NOT_FOUND", "nothing"):
        next(strict)


def test_the_asyncio_client(server):
    async def requests():
        yield {"model_name": "double", "inputs": triton_inputs({"x": X + 1})}

    async def call():
        async with tritonclient.grpc.aio.InferenceServerClient(server.grpc_address) as client:
            single = await client.infer("double", triton_inputs({"x": X}))
            return [single] + [result async for result, _ in client.stream_infer(requests())]

    assert [result.as_numpy("y").sum() for result in asyncio.run(call())] == [30, 42]
