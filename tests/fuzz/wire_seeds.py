"""The models that the protocol fuzzers are served, and good requests for them to start from."""

import base64
import gzip
import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper
from tritonclient.grpc import service_pb2

from tests.e2e.rest_client import write_files
from tests.e2e.serving_models import counter, scale
from tests.support import tiny_generators
from tests.support.engine import text_model
from tests.support.server import method, request

# By the protocol's name: ONNX's, the field of InferTensorContents, the width, and two values.
TYPES: dict[str, tuple[str, str, int, list[Any]]] = {
    "BOOL": ("bool", "bool_contents", 1, [True, False]),
    "INT8": ("int8", "int_contents", 1, [-128, 127]),
    "UINT16": ("uint16", "uint_contents", 2, [0, 65535]),
    "INT64": ("int64", "int64_contents", 8, [-1, 2**62]),
    "UINT64": ("uint64", "uint64_contents", 8, [1, 2**63]),
    "FP16": ("float16", "", 2, [0.5, 1e-3]),
    "BF16": ("bfloat16", "", 2, [0.5, -2]),
    "FP32": ("float", "fp32_contents", 4, [1.5e10, float("nan")]),
    "FP64": ("double", "fp64_contents", 8, [-0.25, float("-inf")]),
    "BYTES": ("string", "bytes_contents", 4, ['a"\n', "\u00e9\U0001f600"]),
}
CONFIG = """name: "scale" platform: "onnxruntime_onnx" max_batch_size: 8  # Rows.
input [{ name: "x" data_type: TYPE_FP32 dims: [3] reshape { shape: [3] } }]
output { name: "y" data_type: TYPE_FP32 dims: [-1] label_filename: "labels.txt" }
dynamic_batching { max_queue_delay_microseconds: 10 preferred_batch_size: [2] }
version_policy { latest { num_versions: 1 } }
"""
CONFIG_JSON = json.dumps({"max_batch_size": 4, "output": [{"name": "y", "dims": [3]}]})
MODEL = scale().SerializeToString()
ROW = np.array([[1, 2, 3]], np.float32)
UPLOAD = {
    "model.onnx": MODEL,
    "config.pbtxt": CONFIG.replace('name: "scale"', "").encode(),
    "labels.txt": b"\xef\xbb\xbfone\r\ntwo\r\nthree",
    "test_data_set_0/input_0.pb": numpy_helper.from_array(ROW).SerializeToString(),
    "test_data_set_0/output_0.pb": numpy_helper.from_array(2 * ROW).SerializeToString(),
}
X = {"name": "x", "datatype": "FP32", "shape": [1, 3]}


def write_models(folder: Path) -> Path:
    files: dict[str, Any] = {"scale/1/model.onnx": MODEL, "counter/1/model.onnx": counter()}
    files |= {"scale/config.pbtxt": CONFIG, "scale/labels.txt": "one\ntwo\nthree\n"}
    for name, (kind, *_) in TYPES.items():
        graph = f"g ({kind}[N,M] x) => ({kind}[N,M] y) {{ y = Identity(x) }}"
        files[f"{name}/1/model.onnx"] = text_model(graph)
    tiny_generators.llama_genai(folder / "llama" / "1", context=96)
    return write_files(folder, files)


def _raw_pair(datatype: str) -> bytes:
    return (
        struct.pack("<I1sI", 1, b"a", 0) if datatype == "BYTES" else bytes(2 * TYPES[datatype][2])
    )


def _http(line: str, body: Any = b"", *headers: str) -> bytes:
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = [f"{line} HTTP/1.1", "Host: localhost", *headers, f"Content-Length: {len(body)}"]
    return "\r\n".join([*head, "", ""]).encode() + body


def _http_inference() -> Iterator[bytes]:
    for datatype, (*_, values) in TYPES.items():
        line = f"POST /v2/models/{datatype}/infer"
        x = {"name": "x", "datatype": datatype, "shape": [1, 2]}
        yield _http(line, {"id": "7", "inputs": [{**x, "data": [values]}]})
        raw = _raw_pair(datatype)
        head = {
            "inputs": [{**x, "parameters": {"binary_data_size": len(raw)}}],
            "outputs": [{"name": "y", "parameters": {"binary_data": True}}],
        }
        text = json.dumps(head).encode()
        yield _http(line, text + raw, f"Inference-Header-Content-Length: {len(text)}")
    line = "POST /v2/models/scale/versions/1/infer"
    body = json.dumps(
        {
            "parameters": {"priority": 1, "timeout": 1000000, "binary_data_output": False},
            "inputs": [{**X, "data": [1, 2, 3]}],
            "outputs": [{"name": "y", "parameters": {"classification": 2}}],
        }
    ).encode()
    yield _http(line, body, "Expect: 100-continue", "Accept-Encoding: deflate;q=0.5, gzip")
    yield _http(line, gzip.compress(body, 0, mtime=0), "Content-Encoding: gzip")
    yield _http(line, zlib.compress(body), "Content-Encoding: deflate")
    yield _http(line, ROW.tobytes(), "Inference-Header-Content-Length: 0")
    chunked = f"{line} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{len(body):x};a=b\r\n"
    yield chunked.encode() + body + b"\r\n0\r\nTrailer: x\r\n\r\n" + _http("GET /v2")
    count = {"name": "n", "datatype": "INT64", "shape": [], "data": [3]}
    yield _http("POST /v2/models/counter/infer", {"inputs": [count]})


def _http_generation() -> Iterator[bytes]:
    parts = [{"type": "text", "text": "a caf\u00e9"}]
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": parts}]
    sampling = {"max_tokens": 4, "temperature": 0.5, "top_p": 0.9, "seed": 1, "stop": [" the"]}
    chat = {"messages": messages, "logprobs": True, "response_format": {"type": "json_object"}}
    for stream in (False, True):
        options = sampling | {"stream": stream, "stream_options": {"include_usage": True}}
        yield _http("POST /v1/chat/completions", {"model": "llama"} | chat | options)
        for prompt in ("the cat", [[1, 2]]):
            body = {"prompt": prompt, "logprobs": 2} | options
            yield _http("POST /models/llama/v1/completions", body)
        parameters = {"max_new_tokens": 4, "return_full_text": True}
        hub = {"inputs": "a", "parameters": parameters, "stream": stream}
        yield _http("POST /models/llama", hub)
    triton = {"id": "7", "text_input": "a", "parameters": sampling, "sampling_parameters": "{}"}
    yield _http("POST /v2/models/llama/generate", triton)
    yield _http("POST /v2/models/llama/versions/1/generate_stream", triton)


def http_requests() -> Iterator[bytes]:
    yield from _http_inference()
    yield from _http_generation()
    for path in """/ /page/main.js /metrics /v2 /v2/health/ready /v2/models/stats /v2/logging
                   /v2/models/%73cale /v2/models/scale/config /v2/models/scale/versions/1/ready
                   /v2/models/scale/stats /onnxd/v1 /onnxd/v1/models/scale""".split():  # noqa: SIM905
        yield _http(f"GET {path}", b"", "Origin: http://localhost", "Authorization: Bearer x")
    yield b"HEAD /v2 HTTP/1.0\r\nConnection: keep-alive\r\n\r\n"
    yield _http("POST /v2/repository/index", {"ready": True})
    files = {"config": CONFIG_JSON, "file:1/model.onnx": base64.b64encode(MODEL).decode()}
    yield _http("POST /v2/repository/models/new/load", {"parameters": files})
    yield _http("POST /v2/repository/models/scale/unload", {"parameters": {}})
    yield _http("POST /onnxd/v1/models/scale/rollback", {"version": 1})
    yield _http("POST /onnxd/v1/models/scale/rollback", {"unpin": True})
    yield _http("DELETE /onnxd/v1/models/scale/versions/1")
    yield _http("PUT /onnxd/v1/check?text", MODEL)
    part = '--cut\r\nContent-Disposition: form-data; name="f"; filename="{}"\r\n\r\n'
    form = b"".join(part.format(name).encode() + data + b"\r\n" for name, data in UPLOAD.items())
    for path in ("check", "models/new"):
        kind = "Content-Type: multipart/form-data; boundary=cut"
        yield _http(f"POST /onnxd/v1/{path}", form + b"--cut--\r\n", kind)


def _call(name: str, *messages: dict[str, Any]) -> bytes:
    parts = [request(name, **fields).SerializeToString(deterministic=True) for fields in messages]
    call = service_pb2.InferTensorContents(bytes_contents=[method(name).full_name.encode(), *parts])
    return call.SerializeToString()


def grpc_calls() -> Iterator[bytes]:
    for datatype, (_, field, _, values) in TYPES.items():
        x = {"name": "x", "datatype": datatype, "shape": [1, 2]}
        raw = {"inputs": [x], "raw_input_contents": [_raw_pair(datatype)]}
        yield _call("ModelInfer", {"model_name": datatype, **raw})
        if field:
            contents = {field: [v.encode() if isinstance(v, str) else v for v in values]}
            typed = {"inputs": [{**x, "contents": contents}]}
            yield _call("ModelInfer", {"model_name": datatype, **typed})
    classify = {
        "model_name": "scale",
        "model_version": "1",
        "id": "7",
        "parameters": {"priority": {"int64_param": 1}, "timeout": {"uint64_param": 1000000}},
        "inputs": [X],
        "raw_input_contents": [ROW.tobytes()],
        "outputs": [{"name": "y", "parameters": {"classification": {"int64_param": 2}}}],
    }
    n = {"name": "n", "datatype": "INT64", "contents": {"int64_contents": [3]}}
    yield _call("ModelInfer", classify)
    yield _call("ModelStreamInfer", classify, {"model_name": "counter", "inputs": [n]}, classify)
    prompt = {"name": "text_input", "datatype": "BYTES", "contents": {"bytes_contents": [b"a"]}}
    flag = {"name": "stream", "datatype": "BOOL", "contents": {"bool_contents": [True]}}
    generate = {
        "model_name": "llama",
        "inputs": [{**each, "shape": [1]} for each in (prompt, flag)],
        "parameters": {"max_tokens": {"int64_param": 4}},
    }
    yield _call("ModelStreamInfer", generate, classify, generate)
    for name in ("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex", "ListModels"):
        yield _call(name, {})
    for name in ("ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics"):
        yield _call(name, {"name": "scale", "version": "1"})
    for name in ("DeleteModel", "RollbackModel"):
        yield _call(name, {"name": "scale", "version": 1})
    files = {"config": {"string_param": CONFIG_JSON}, "file:1/model.onnx": {"bytes_param": MODEL}}
    yield _call("RepositoryModelLoad", {"model_name": "new", "parameters": files})
    yield _call("RepositoryModelUnload", {"model_name": "scale"})
    chunks = [{"chunk": {"path": path, "data": data}} for path, data in UPLOAD.items()]
    size = sum(map(len, UPLOAD.values()))
    yield _call("CheckModel", *chunks)
    yield _call("UploadModel", {"name": "new", "total_bytes": size}, *chunks)
    symbol = {"file_containing_symbol": "onnxd.v1.Admin"}
    file = {"file_by_filename": "inference.proto"}
    yield _call("ServerReflectionInfo", {"list_services": ""}, symbol, file)
