"""Each limit, just past it and far past it, on a server whose memory and time are capped.

The limits on queues, runs, uploads and idle connections are tested with what they belong to.
"""

import contextlib
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.e2e.rest_client import ROW, call, connect, factor_of, read_to_end
from tests.e2e.serving_models import raw_request, refused, scale, send
from tests.e2e.stalled_grpc import send_all_but_the_end
from tests.support.engine import text_model
from tests.support.oversized import TERABYTES, chain_of_functions, nested_branches, sparse_model
from tests.support.server import request

pytestmark = pytest.mark.timeout(120)

INFER = "/v2/models/m/infer"
BODY = json.dumps({"inputs": [ROW]}).encode()


@pytest.fixture
def capped(start):
    """capped(*flags) gives a server with a budget of 100 MB, and `scale` as its model m.

    The system kills it if it runs away. Afterwards it must still answer, and must never have grown
    by more than `growth` bytes.
    """
    started = []

    def start_capped(*flags, growth=100e6):
        server = start("--threads=2", "--memory-budget=100MB", *flags)
        server.add("m", scale(2))
        server.cap(memory_bytes=2 << 30, cpu_seconds=100)
        started.append((server, server.memory("VmHWM") + growth))
        return server

    yield start_capped
    for server, most in started:
        assert factor_of(server, "m") == (1, 2)
        assert server.memory("VmHWM") <= most or server.is_sanitized


def errors_of(server, model, files=None):
    findings = server.upload("subject", model, files).report.findings
    return [(found.code, found.message) for found in findings if found.severity == "error"]


def chain_of_nodes(count):
    nodes = " ".join(f"v{i + 1} = Neg (v{i})" for i in range(count))
    return text_model(f"g (float[2] v0) => (float[2] v{count}) {{ {nodes} }}")


def of_rank(rank):
    shape = [1] * rank
    return text_model(f"g (float{shape} x) => (float{shape} y) {{ y = Neg (x) }}")


@pytest.mark.parametrize(
    ("flag", "build"),
    [
        ("--max-nodes", chain_of_nodes),
        ("--max-rank", of_rank),
        ("--max-function-depth", lambda depth: chain_of_functions(depth, 1)),
        ("--max-subgraph-depth", nested_branches),
    ],
)
def test_a_model_limit_admits_its_value_and_names_its_flag_just_past_it(capped, flag, build):
    server = capped(f"{flag}=5")
    assert errors_of(server, build(5)) == []
    assert flag in errors_of(server, build(6))[0][1]


def test_tiny_files_that_ask_for_terabytes_are_refused(capped):
    server = capped()
    for model in [*TERABYTES.values(), sparse_model([1, 2], dims=(2**20, 2**21))]:
        ((code, message),) = errors_of(server, model)
        assert model.ByteSize() < 1000 and code == "limit-memory" and "--memory-budget" in message


@pytest.mark.parametrize("node", ["ConstantOfShape (s)", "Expand (one, s)", "Tile (one, s)"])
def test_tiny_requests_that_ask_for_terabytes_are_refused(capped, node):
    server = capped()
    graph = f"g (int64[1] s) => (float[N] y) {{ y = {node} }}"
    server.add("grow", text_model(graph, initializers={"one": np.ones(1, np.float32)}))
    for count in (100_000_000 // 4 + 1, 2**40):
        with refused("RESOURCE_EXHAUSTED", "--memory-budget"):
            server.infer("grow", {"s": np.array([count])})


def test_functions_that_never_stop_expanding_are_refused(capped):
    server = capped("--max-nodes=50000")
    assert errors_of(server, chain_of_functions(3, 1, last="F0"))[0][0] == "function-recursive"
    ((code, message),) = errors_of(server, chain_of_functions(30, 4))
    assert code == "limit-nodes" and "--max-nodes" in message


def test_folding_that_would_take_minutes_is_stopped(capped):
    def determinants(count, side):
        nodes = " ".join(f"d{i} = Det (m) v{i + 1} = Add (v{i}, d{i})" for i in range(count))
        graph = f"""g (float v0) => (float v{count}) {{
          zeros = ConstantOfShape (shape)
          m = EyeLike (zeros) {nodes}
        }}"""
        return text_model(graph, initializers={"shape": np.array([side, side])})

    server = capped("--max-folding-seconds=1")
    assert errors_of(server, determinants(3, side=2)) == []
    errors = errors_of(server, determinants(10_000, side=1000))
    assert {code for code, _ in errors} == {"limit-folding-time"}
    assert "--max-folding-seconds" in errors[0][1]


def test_constants_past_the_folding_limit_are_computed_in_each_run(capped):
    def filled(count):
        graph = """g (int64[1] i) => (float[1] y) {
          all = ConstantOfShape <value = float[1] {7}> (count)
          y = Gather(all, i)
        }"""
        return text_model(graph, initializers={"count": np.array([count])})

    # Folding adds four bytes for each element, less the eight of the count.
    server = capped(f"--max-folded-bytes={4 * 100_000 - 8}")
    for count, is_folded in [(100_000, True), (100_001, False)]:
        summary = server.upload("filled", filled(count)).report.summary
        assert (summary.activation_bytes < 4 * count) == is_folded
        assert server.infer("filled", {"i": np.array([count - 1])})["y"] == 7


def zeros(size):
    return raw_request("m", "x", np.zeros((size // 12, 3), np.float32), "FP32")


def test_a_grpc_request_just_past_the_size_limit_is_refused(capped):
    message = zeros(999_000)
    server = capped(f"--max-request-bytes={message.ByteSize() + 3}")
    message.id = "a"
    assert send(server, message).code() == grpc.StatusCode.OK
    message.id = "ab"
    for compression in (grpc.Compression.NoCompression, grpc.Compression.Gzip):
        with refused("RESOURCE_EXHAUSTED", "--max-request-bytes"):
            send(server, message, compression=compression).result()
    (answer,) = server.rpc("ModelStreamInfer")(iter([message]))
    assert "--max-request-bytes" in answer.error_message


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_grpc_messages_that_inflate_hugely_are_refused_before_they_have(capped, compression):
    server = capped("--max-request-bytes=1MB", growth=50e6)
    with refused("RESOURCE_EXHAUSTED"):
        send(server, zeros(80_000_000), compression=compression).result()
    chunk = request("UploadModel", name="big", chunk={"data": bytes(80_000_000)})
    with refused("RESOURCE_EXHAUSTED"):
        server.rpc("UploadModel")(iter([chunk]), compression=compression)


def test_a_small_message_that_parses_into_a_large_one_is_refused(capped):
    infer = capped().channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    empty_inputs = b"\x2a\x00" * 2_000_000
    with refused("RESOURCE_EXHAUSTED", "--memory-budget"):
        infer(empty_inputs)


def test_grpc_messages_that_never_end_cannot_fill_the_memory(capped):
    server, size, clients = capped(), 10_000_000, 40
    address = ("127.0.0.1", server.ports["grpc"])
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:

        def stall(_):
            connection = stack.enter_context(socket.create_connection(address, timeout=1))
            return send_all_but_the_end(connection, size)

        sent = list(pool.map(stall, range(clients)))
    assert max(sent) > size / 10


def test_rest_size_limits_hold_after_inflation_and_name_their_setting(capped):
    server = capped("--max-request-bytes=100000", "--max-upload-bytes=200000")
    upload = "/onnxd/v1/models/big"
    assert call(server, "POST", INFER, BODY.ljust(100_000)).status == 200
    assert call(server, "PUT", upload, bytes(200_000)).status == 422
    gigabyte = gzip.compress(bytes(10_000_000)) * 100
    for path, limit, flag in [
        (INFER, 100_000, "--max-request-bytes"),
        (upload, 200_000, "--max-upload-bytes"),
    ]:
        call(server, "POST", path, bytes(limit + 1)).assert_error(413, flag)
        call(server, "POST", path, bytes(20_000_000)).assert_error(413, flag)
        call(server, "POST", path, iter([bytes(limit), b"x"])).assert_error(413, flag)
        for packed in (gzip.compress(bytes(limit + 1)), gigabyte):
            call(server, "POST", path, packed, {"Content-Encoding": "gzip"}).assert_error(413, flag)
        connection = connect(server)
        headers = f"Content-Length: {limit + 1}\r\nExpect: 100-continue\r\n"
        connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n".encode())
        assert read_to_end(connection).startswith(b"HTTP/1.1 413")


def test_json_may_nest_a_hundred_deep_and_hold_200000_values(capped):
    def index(text):
        return call(server, "POST", "/v2/repository/index", f'{{"unknown": {text}}}')

    server = capped()
    assert index("[" * 99 + "]" * 99).status == 200
    index("[" * 100 + "]" * 100).assert_error(400, "more than 100 deep")
    assert index([0] * 199_998).status == 200
    index([0] * 199_999).assert_error(400, "more than 200000 values")


def test_a_config_may_have_four_mebibytes_wherever_it_comes_from(capped):
    def load(size):
        parameters = {"config": "{}".ljust(size)}
        return call(server, "POST", "/v2/repository/models/m/load", {"parameters": parameters})

    server, most = capped(), 4 << 20
    assert errors_of(server, scale(), {"config.pbtxt": " " * most}) == []
    assert "larger than" in errors_of(server, scale(), {"config.pbtxt": " " * (most + 1)})[0][1]
    assert load(most).status == 200
    load(most + 1).assert_error(400, "larger than")


def test_labels_are_limited_for_all_outputs_together(capped):
    names = [f"y{i}" for i in range(100)]
    outputs = ", ".join(f"float[3] {name}" for name in names)
    nodes = " ".join(f"{name} = Neg (x)" for name in names)
    config = "".join(f'output {{ name: "{name}" label_filename: "l" }}' for name in names)
    model = text_model(f"g (float[3] x) => ({outputs}) {{ {nodes} }}")
    files = {"config.pbtxt": config, "l": "a\n" * 1_000_000}
    ((code, message),) = errors_of(capped(growth=200e6), model, files)
    assert code == "labels-unreadable" and "take more than" in message


def test_a_long_label_cannot_be_repeated_past_the_memory_budget(capped):
    server = capped()
    config = 'max_batch_size: 1000 output { name: "y" label_filename: "l" }'
    server.add("labelled", scale(), {"config.pbtxt": config, "l": "a" * 1_000_000})

    def classify(rows):
        message = raw_request("labelled", "x", np.ones((rows, 3), np.float32), "FP32")
        message.outputs.add(name="y", parameters={"classification": {"int64_param": 1}})
        return send(server, message).result()

    assert classify(1).raw_output_contents[0].endswith(b":0:" + b"a" * 1_000_000)
    with refused("RESOURCE_EXHAUSTED", "--memory-budget"):
        classify(1000)


def test_idle_http_connections_leave_descriptors_for_the_store(start):
    server = start(launcher=["prlimit", "--nofile=256"])
    server.add("m", scale(2))
    with contextlib.ExitStack() as stack:
        for port in ["http", "metrics"] * 150:
            stack.enter_context(socket.create_connection(("127.0.0.1", server.ports[port])))
        assert [server.add("m", scale(factor)) for factor in (3, 4, 5)] == [2, 3, 4]
