"""Queues, priorities, timeouts, cancellation, fairness and batching.

No test goes by the clock: an endless run holds the threads while the queue is laid out.
"""

import grpc
import numpy as np
import onnxruntime
import pytest

from tests.e2e.serving_models import (
    FOREVER,
    count_request,
    counter,
    occupied,
    raw_request,
    refused,
    scale,
    send,
    wait_for_queue,
)
from tests.support.engine import text_model
from tests.support.server import wait_until

# With a delay, whatever can be merged is, and a full batch does not wait.
ALWAYS_MERGE = ("--threads=1", "--max-batch-rows=8", "--batch-delay-microseconds=3600000000")


@pytest.fixture
def one_thread(start):
    def with_flags(*flags):
        server = start("--threads=1", *flags)
        server.add("counter", counter())
        return server

    return with_flags


def floats(future):
    response = future.result()
    return np.frombuffer(response.raw_output_contents[0], np.float32).reshape(
        response.outputs[0].shape
    )


def runs(server, model):
    return server.client.get_inference_statistics(model).model_stats[0].execution_count


def test_two_requests_run_at_once_on_two_threads(start):
    server = start("--threads=2")
    with occupied(server) as endless:
        assert server.infer("blocker", {"n": np.array(100_000)})["total"] == 100_000
        assert not endless.done()


def test_a_full_queue_refuses_at_once_and_the_rest_are_served(one_thread):
    server = one_thread("--max-queue-size=3")
    with occupied(server):
        waiting = [send(server, count_request(n)) for n in range(3)]
        wait_for_queue(server, 3)
        with refused("UNAVAILABLE", "Exceeds maximum queue size", "--max-queue-size"):
            send(server, count_request(1)).result()
        assert server.client.is_server_live() and server.client.is_server_ready()
    assert [future.code() for future in waiting] == [grpc.StatusCode.OK] * 3


def test_urgent_requests_go_first_and_push_out_the_least_urgent(one_thread):
    server = one_thread("--max-queue-size=2")
    with occupied(server):
        ordinary = send(server, count_request(1))
        endless = send(server, count_request(FOREVER, priority=2))
        wait_for_queue(server, 2)
        urgent = send(server, count_request(1, priority=1))
        assert ordinary.code() == grpc.StatusCode.UNAVAILABLE
    assert urgent.code() == grpc.StatusCode.OK
    endless.cancel()


def test_expired_and_cancelled_requests_never_run(one_thread):
    server = one_thread()
    with occupied(server):
        with refused("UNAVAILABLE", "Request timeout expired"):
            server.infer("counter", {"n": np.array(1)}, timeout=1000)
        late = send(server, count_request(1), timeout=0.2)
        assert late.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        wait_for_queue(server, 0)
        dropped = send(server, count_request(1))
        wait_for_queue(server, 1)
        dropped.cancel()
        wait_for_queue(server, 0)
    server.infer("counter", {"n": np.array(1)})
    assert runs(server, "counter") == 1


def test_a_run_is_stopped_by_its_deadline_or_the_limit(one_thread):
    server = one_thread()
    assert send(server, count_request(FOREVER), timeout=0.2).code().name == "DEADLINE_EXCEEDED"
    assert server.infer("counter", {"n": np.array(3)})["total"] == 3

    limited = one_thread("--max-run-seconds=0.2")
    # Quick runs earn a model the network's threads, which a slow one must not keep.
    for _ in range(20):
        limited.infer("counter", {"n": np.array(1)})
    with refused("DEADLINE_EXCEEDED", "--max-run-seconds"):
        limited.infer("counter", {"n": np.array(FOREVER)})


def test_a_flooded_model_does_not_starve_another(one_thread):
    server = one_thread()
    server.add("small", scale())
    with occupied(server):
        flood = [send(server, count_request(50_000))]
        wait_for_queue(server, 1)
        flood += [send(server, count_request(FOREVER)) for _ in range(10)]
        wait_for_queue(server, 11)
        small = send(server, raw_request("small", "x", np.ones((1, 3), np.float32), "FP32"))
        wait_for_queue(server, 12)
    assert floats(small).sum() == 6
    for future in flood:
        future.cancel()


def test_merged_requests_each_get_their_own_rows(start):
    server = start(*ALWAYS_MERGE)
    assert server.upload("m", scale(2)).report.summary.batching.rows_independent
    inputs = [np.full((rows, 3), rows, np.float32) for rows in (1, 3, 4)]
    futures = [send(server, raw_request("m", "x", x, "FP32")) for x in inputs]
    for x, future in zip(inputs, futures, strict=True):
        np.testing.assert_array_equal(floats(future), 2 * x)
    assert runs(server, "m") == 1


def test_one_bad_request_does_not_fail_its_batch(start):
    server = start(*ALWAYS_MERGE)
    table = {"table": np.arange(10, dtype=np.float32)}
    graph = "g (int64[N] i) => (float[N] y) { y = Gather(table, i) }"
    report = server.upload("m", text_model(graph, initializers=table)).report
    assert report.summary.batching.rows_independent
    indices = [0, 1, 2, 99, 4, 5, 6, 7]
    futures = [send(server, raw_request("m", "i", np.array([i]), "INT64")) for i in indices]
    for index, future in zip(indices, futures, strict=True):
        if index == 99:
            assert future.code() == grpc.StatusCode.INVALID_ARGUMENT
        else:
            assert floats(future).tolist() == [index]


def test_waiting_requests_are_merged_with_no_config_if_their_shapes_agree(start):
    server = start("--threads=1")
    server.add("m", text_model("g (float[N,L] x) => (float[N,L] y) { y = Softmax <axis = 1> (x) }"))
    with occupied(server):
        inputs = [np.zeros((1, 2 + i % 2), np.float32) for i in range(40)]
        futures = [send(server, raw_request("m", "x", x, "FP32")) for x in inputs]
        wait_for_queue(server, 40)
    for x, future in zip(inputs, futures, strict=True):
        np.testing.assert_allclose(floats(future), np.full_like(x, 1 / x.size), rtol=1e-6)
    assert runs(server, "m") < 40


ROW_MIXERS = {
    "Softmax": "y = Softmax <axis = 0> (x)",
    "ReduceMean": "mean = ReduceMean <axes = [0]> (x) y = Sub(x, mean)",
    "DynamicQuantizeLinear": "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
}


@pytest.mark.parametrize("mixer", ROW_MIXERS)
def test_models_that_mix_rows_answer_each_client_as_if_alone(start, mixer):
    server = start(*ALWAYS_MERGE)
    model = text_model(f"g (float[N,3] x) => (float[N,3] y) {{ {ROW_MIXERS[mixer]} }}")
    batching = server.upload("m", model).report.summary.batching
    assert not batching.rows_independent and mixer in batching.obstacle
    alone = onnxruntime.InferenceSession(model.SerializeToString())
    random = np.random.default_rng(0)
    inputs = [(random.random((2, 3)) * 3**i).astype(np.float32) for i in range(8)]
    with occupied(server):
        futures = [send(server, raw_request("m", "x", x, "FP32")) for x in inputs]
        wait_for_queue(server, 8)
    for x, future in zip(inputs, futures, strict=True):
        np.testing.assert_allclose(floats(future), alone.run(None, {"x": x})[0], 1e-4, 1e-5)


def test_waiting_requests_count_against_the_memory_budget(start):
    server = start("--threads=1", "--memory-budget=40MB", "--max-request-bytes=20MB")
    server.add("m", scale())
    large = raw_request("m", "x", np.ones((1_000_000, 3), np.float32), "FP32")
    idle = server.metric("onnxd_memory_used_bytes")
    with occupied(server):
        waiting = []
        for length in (1, 2, 3):
            waiting.append(send(server, large))
            wait_for_queue(server, length)
        with refused("RESOURCE_EXHAUSTED", "--memory-budget"):
            send(server, large).result()
        for future in waiting:
            future.cancel()
        wait_until(lambda: server.metric("onnxd_memory_used_bytes") < idle + 1e6)
    assert floats(send(server, large)).mean() == 2
