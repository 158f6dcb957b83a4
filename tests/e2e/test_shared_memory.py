"""Tensors in system shared memory, through tritonclient's own utilities."""

import os
import queue
import secrets
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, serialize_byte_tensor, shared_memory

from tests.e2e.rest_client import ROW, call
from tests.e2e.serving_models import count_request, counter, refused, scale, send
from tests.support.engine import text_model
from tests.support.server import Server, triton_inputs, wait_until

X = np.array([[1, 2, 3]], np.float32)
ROUTES = "/v2/systemsharedmemory"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store"), "--allow-client-shm=true") as running:
        running.add("double", scale(2))
        graph = "g (float[N,3] a, float[N,3] b) => (float[N,3] s, float[N,3] d)"
        running.add("both", text_model(graph + "{ s = Add(a, b) \n d = Sub(a, b) }"))
        running.add("echo", text_model("g (string[N] x) => (string[N] y) { y = Identity(x) }"))
        yield running


@pytest.fixture
def create(server):
    """create(size) gives the key and the handle of a new object."""
    handles = []

    def create_object(size):
        key = f"/onnxd-test-{secrets.token_hex(8)}"
        handles.append(shared_memory.create_shared_memory_region(key, key, size))
        return key, handles[-1]

    yield create_object
    server.client.unregister_system_shared_memory()
    for handle in handles:
        shared_memory.destroy_shared_memory_region(handle)


@pytest.fixture(params=[tritonclient.grpc, tritonclient.http], ids=["grpc", "http"])
def module(request):
    return request.param


@pytest.fixture
def client(server, module):
    address = server.grpc_address if module is tritonclient.grpc else server.http_address
    with module.InferenceServerClient(address) as connected:
        yield connected


def shared_input(module, name, shape, size, offset=0, datatype="FP32", region="r"):
    tensor = module.InferInput(name, shape, datatype)
    tensor.set_shared_memory(region, size, offset)
    return tensor


def shared_output(module, name, size, offset=0):
    tensor = module.InferRequestedOutput(name)
    tensor.set_shared_memory("r", size, offset)
    return tensor


def floats(handle, shape, offset):
    return shared_memory.get_contents_as_numpy(handle, np.float32, shape, offset).copy()


# The larger is copied off the network's threads.
@pytest.mark.parametrize("rows", [1, 300_000])
def test_shared_and_ordinary_tensors_mix(client, module, create, rows):
    a = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)
    size = a.nbytes
    key, handle = create(2 * size + 12)
    client.register_system_shared_memory("r", key, 2 * size + 4, offset=8)
    shared_memory.set_shared_memory_region(handle, [a], offset=12)
    inputs = [shared_input(module, "a", a.shape, size, 4), *triton_inputs({"b": 3 * a}, module)]
    outputs = [shared_output(module, "s", size, size + 4), module.InferRequestedOutput("d")]
    result = client.infer("both", inputs, outputs=outputs)
    np.testing.assert_array_equal(floats(handle, a.shape, size + 12), 4 * a)
    np.testing.assert_array_equal(result.as_numpy("d"), -2 * a)
    if module is tritonclient.grpc:
        assert result.get_response().raw_output_contents[0] == b""
        assert list(result.get_output("s").shape) == [rows, 3]
    else:
        assert "data" not in result.get_output("s") and result.get_output("s")["shape"] == [rows, 3]


def test_strings_pass_both_ways(client, module, create):
    raw = serialize_byte_tensor(np.array([b"one", b"", b"\xff"], object))
    size = len(raw.item())
    key, handle = create(2 * size)
    client.register_system_shared_memory("r", key, 2 * size)
    shared_memory.set_shared_memory_region(handle, [raw])
    tensor = shared_input(module, "x", [3], size, datatype="BYTES")
    client.infer("echo", [tensor], outputs=[shared_output(module, "y", size, size)])
    got = shared_memory.get_contents_as_numpy(handle, np.object_, [3], size)
    assert got.tolist() == [b"one", b"", b"\xff"]


def test_a_stream_reads_regions_too(server, create):
    key, handle = create(12)
    server.client.register_system_shared_memory("r", key, 12)
    shared_memory.set_shared_memory_region(handle, [X])
    replies = queue.Queue()
    server.client.start_stream(lambda result, error: replies.put(error or result))
    server.client.async_stream_infer("double", [shared_input(tritonclient.grpc, "x", [1, 3], 12)])
    server.client.stop_stream()
    np.testing.assert_array_equal(replies.get(timeout=60).as_numpy("y"), 2 * X)


def test_regions_are_listed_and_unregistered(server, client, create):
    key, _ = create(64)
    for name in ("one", "two"):
        client.register_system_shared_memory(name, key, 16, offset=8)
    with pytest.raises(InferenceServerException, match="already"):
        client.register_system_shared_memory("one", key, 16)
    region = {"name": "two", "key": key, "offset": 8, "byte_size": 16}
    assert call(server, "GET", f"{ROUTES}/region/two/status").json == [region]
    client.unregister_system_shared_memory("one")
    assert list(server.client.get_system_shared_memory_status().regions) == ["two"]
    with pytest.raises(InferenceServerException, match="Unable to find"):
        client.get_system_shared_memory_status("one")
    client.unregister_system_shared_memory()
    client.unregister_cuda_shared_memory()
    assert call(server, "GET", f"{ROUTES}/status").json == []
    assert "system_shared_memory" in server.client.get_server_metadata().extensions
    with refused("UNIMPLEMENTED"):
        server.client.get_cuda_shared_memory_status()


def test_a_region_must_lie_in_an_existing_object(server, create):
    key, _ = create(64)
    for wrong in (f"{key}-absent", f"/../shm{key}", f"{key}\0", "/", ""):
        with refused("INVALID_ARGUMENT"):
            server.client.register_system_shared_memory("r", wrong, 8)
    for offset, size in [(0, 65), (64, 1), (2**64 - 1, 2), (2, 2**64 - 1)]:
        with refused("INVALID_ARGUMENT", "only 64"):
            server.client.register_system_shared_memory("r", key, size, offset)
    body = {"key": key, "offset": -1, "byte_size": 8}
    call(server, "POST", f"{ROUTES}/region/r/register", body).assert_error(400, "offset")
    assert not server.client.get_system_shared_memory_status().regions


def test_a_tensor_must_lie_in_its_region(client, module, create):
    key, handle = create(64)
    client.register_system_shared_memory("r", key, 32)
    good = shared_input(module, "x", [1, 3], 12)
    for tensor, output, words in [
        (shared_input(module, "x", [1, 3], 12, 21), None, "do not fit"),
        (shared_input(module, "x", [1, 3], 12, 2**63 - 1), None, "do not fit"),
        (shared_input(module, "x", [1, 3], 12, -4), None, "shared_memory_offset"),
        (shared_input(module, "x", [1, 3], 8), None, "needs 12 bytes"),
        (shared_input(module, "x", [1, 3], 12, region="absent"), None, "Unable to find"),
        (good, shared_output(module, "y", 8, 16), "at least 12 bytes"),
        (good, shared_output(module, "y", 12, 24), "do not fit"),
    ]:
        shared_memory.set_shared_memory_region(handle, [X])
        with pytest.raises(InferenceServerException, match=words):
            client.infer("double", [tensor], outputs=output and [output])
    assert not floats(handle, [13], 12).any()


def test_a_truncated_object_fails_the_request_and_stays_short(server, create):
    key, _ = create(4096)
    server.client.register_system_shared_memory("r", key, 4096)
    file = Path("/dev/shm" + key)
    os.truncate(file, 0)
    with refused("INVALID_ARGUMENT", "truncated"):
        server.client.infer("double", [shared_input(tritonclient.grpc, "x", [1, 3], 12)])
    with refused("INVALID_ARGUMENT", "only 0"):
        server.infer("double", {"x": X}, outputs=[shared_output(tritonclient.grpc, "y", 12)])
    assert file.stat().st_size == 0


def test_a_request_keeps_a_region_that_is_unregistered_meanwhile(start, create):
    server = start("--allow-client-shm", "--threads=1")
    server.add("counter", counter())
    key, handle = create(8)
    server.client.register_system_shared_memory("r", key, 8)
    blocker = send(server, count_request(2**62))
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 1)
    message = count_request(7)
    place = {"shared_memory_region": {"string_param": "r"}}
    message.outputs.add(
        name="total", parameters=place | {"shared_memory_byte_size": {"int64_param": 8}}
    )
    waiting = send(server, message)
    wait_until(lambda: server.metric("onnxd_queued_requests") == 1)
    server.client.unregister_system_shared_memory()
    blocker.cancel()
    waiting.result()
    assert shared_memory.get_contents_as_numpy(handle, np.int64, [1]).tolist() == [7]


def test_the_number_of_regions_and_the_copies_are_bounded(start, create):
    server = start("--allow-client-shm", "--memory-budget=32MiB")
    server.add("double", scale(2))
    size = 48 << 20
    key, _ = create(size)
    for name in ["r", *map(str, range(1023))]:
        server.client.register_system_shared_memory(name, key, size)
    with refused("RESOURCE_EXHAUSTED", "1024"):
        server.client.register_system_shared_memory("more", key, size)
    with refused("RESOURCE_EXHAUSTED", "--memory-budget"):
        server.client.infer("double", [shared_input(tritonclient.grpc, "x", [size // 12, 3], size)])


def test_it_needs_the_flag_and_registering_needs_the_admin_token(start, create):
    key, _ = create(12)
    server = start(env={"ONNXD_ADMIN_TOKEN": "secret"}, token="secret")
    server.add("double", scale(2))
    register = (server, "POST", f"{ROUTES}/region/r/register", {"key": key, "byte_size": 12})
    call(*register).assert_error(401, "admin")
    call(*register, {"Authorization": "Bearer secret"}).assert_error(501, "--allow-client-shm")
    place = {"shared_memory_region": "r", "shared_memory_byte_size": 12}
    body = {"inputs": [ROW], "outputs": [{"name": "y", "parameters": place}]}
    call(server, "POST", "/v2/models/double/infer", body).assert_error(501, "--allow-client-shm")
    assert "system_shared_memory" not in server.client.get_server_metadata().extensions
