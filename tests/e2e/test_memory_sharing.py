"""Models and requests share one memory budget: they wait or are told to try again."""

import grpc
import numpy as np

from tests.e2e.rest_client import call, write_files
from tests.e2e.serving_models import (
    FOREVER,
    occupied,
    raw_request,
    refused,
    scale,
    send,
    wait_for_queue,
)
from tests.support.engine import text_model
from tests.support.server import wait_until

I = {"i": np.array([1])}  # noqa: E741


def table(megabytes, value):
    graph = "g (int64[1] i) => (float[1] y) { y = Gather(table, i) }"
    return text_model(graph, initializers={"table": np.full(megabytes * 250_000, value, "f4")})


def test_a_model_that_does_not_fit_now_is_loaded_once_it_does(start, tmp_path):
    models = {"a": table(12, 1), "b": table(12, 2)}
    write_files(tmp_path / "store", {f"{name}/1/model.onnx": m for name, m in models.items()})
    server = start("--threads=2", "--memory-budget=20MB")
    (served,) = [name for name in models if server.client.is_model_ready(name)]
    (waiting,) = set(models) - {served}
    with refused("UNAVAILABLE", "--memory-budget"):
        server.infer(waiting, I)
    call(server, "POST", f"/v2/repository/models/{waiting}/load").assert_error(503, "in use")
    call(server, "PUT", "/onnxd/v1/models/c", table(12, 3)).assert_error(503, "--memory-budget")
    # This one can never fit, so trying again is of no use.
    assert call(server, "PUT", "/onnxd/v1/models/c", table(21, 3)).status == 422
    server.client.unload_model(served)
    wait_until(lambda: server.client.is_model_ready(waiting))
    assert server.infer(waiting, I)["y"] == {"a": 1, "b": 2}[waiting]


def test_one_models_queue_leaves_memory_for_the_others(start):
    server = start("--threads=1", "--memory-budget=40MB")
    # Its replies are small, since those that a busy client has yet to read have a limit too.
    model = text_model("g (float[N,3] x) => (float y) { y = ReduceMax <keepdims = 0> (x) }")
    server.add("flooded", model)
    server.add("other", model)
    x = np.ones((100_000, 3), np.float32)
    with occupied(server):
        flood = []
        while not flood or not flood[-1].done():
            flood.append(send(server, raw_request("flooded", "x", x, "FP32")))
            wait_until(
                lambda: flood[-1].done() or server.metric("onnxd_queued_requests") == len(flood)
            )
        with refused("RESOURCE_EXHAUSTED", "other models", "--memory-budget"):
            flood.pop().result()
        assert 10e6 < len(flood) * x.nbytes <= 20e6
        other = send(server, raw_request("other", "x", np.tile(x, (3, 1)), "FP32"))
        wait_for_queue(server, len(flood) + 1)
    assert [future.details() for future in [*flood, other] if future.exception()] == []


def holder():
    """Holds `size` floats while it counts to n."""
    return text_model("""
        g (int64[1] size, int64 n) => (float y) {
          held = ConstantOfShape <value = float[1] {3}> (size)
          zero = Constant <value = int64 {0}> ()
          index = Loop (n, "", zero) <body = step (int64 i, bool go, int64 kept)
                                            => (bool on, int64 next) {
            on = Identity(go)
            next = Identity(kept)
          }>
          y = Gather(held, index)
        }""")


def hold_request(model, megabytes, n):
    request = raw_request(model, "size", np.array([megabytes * 250_000]), "INT64")
    request.MergeFrom(raw_request(model, "n", np.array(n), "INT64"))
    return request


def test_large_runs_take_turns_instead_of_failing_each_other(start):
    server = start("--threads=4", "--memory-budget=40MB")
    for name in "ab":
        server.add(name, holder())
    futures = [send(server, hold_request(name, 25, 20_000)) for name in "ab" * 6]
    assert {future.result().raw_output_contents[0] for future in futures} == {
        np.float32(3).tobytes()
    }


def test_a_run_waits_for_memory_within_its_deadline_while_small_ones_go_on(start):
    server = start("--threads=2", "--memory-budget=40MB")
    server.add("m", holder())
    server.add("small", scale())
    endless = send(server, hold_request("m", 25, FOREVER))
    wait_until(lambda: server.metric("onnxd_memory_used_bytes") > 25e6)
    late = send(server, hold_request("m", 25, 1), timeout=1)
    assert late.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: server.metric("nv_inference_request_failure") == 1)
    patient = send(server, hold_request("m", 25, 1))
    wait_for_queue(server, 1)
    assert server.infer("small", {"x": np.ones((1, 3), np.float32)})["y"].sum() == 6
    assert send(server, hold_request("m", 1, 1)).code() == grpc.StatusCode.OK
    assert not patient.done()
    endless.cancel()
    assert patient.code() == grpc.StatusCode.OK


def test_a_run_that_cannot_fit_beside_the_weights_is_refused(start):
    server = start("--threads=2", "--memory-budget=40MB")
    server.add("weights", table(16, 1))
    server.add("m", holder())
    with refused("RESOURCE_EXHAUSTED", "--memory-budget"):
        send(server, hold_request("m", 30, 1)).result()
    assert send(server, hold_request("m", 20, 1)).code() == grpc.StatusCode.OK


def test_memory_that_was_just_freed_is_returned_before_more_is_used(start):
    # malloc keeps the pages of the small blocks, and cannot make the large one out of them.
    budget, floats = 256 << 20, 4 << 20
    server = start("--threads=1", f"--memory-budget={budget}")
    graph = """g (int64[1] size, int64 blocks) => (float y) {
        none = SequenceEmpty <dtype = 1> ()
        all = Loop (blocks, "", none) <body = step (int64 i, bool go, seq(float) earlier)
                                             => (bool on, seq(float) more) {
            on = Identity(go)
            block = ConstantOfShape <value = float[1] {1}> (size)
            more = SequenceInsert(earlier, block)
        }>
        count = SequenceLength(all)
        total = Mul(size, count)
        large = ConstantOfShape <value = float[1] {3}> (total)
        y = Gather(large, count)
    }"""
    server.add("m", text_model(graph))
    before = server.memory()
    for _ in range(3):
        assert server.infer("m", {"size": np.array([floats]), "blocks": np.array(14)})["y"] == 3
    assert server.memory("VmHWM") - before < 1.1 * budget or server.is_sanitized


def classified(scores, datatype, count):
    request = raw_request("m", "x", scores, datatype)
    request.outputs.add(name="y", parameters={"classification": {"int64_param": count}})
    return request


def test_classification_counts_its_digits_against_the_budget(start):
    server = start("--memory-budget=20MB")
    server.add("m", text_model("g (double[N] x) => (double[N] y) { y = Relu(x) }"))
    assert send(server, classified(np.ones(60_000), "FP64", 60_000)).code() == grpc.StatusCode.OK
    with refused("RESOURCE_EXHAUSTED", "--memory-budget"):
        send(server, classified(np.full(60_000, 1e300), "FP64", 60_000)).result()


def test_classification_counts_toward_the_time_limit(start):
    server = start("--max-run-seconds=0.1")
    server.add("m", text_model("g (float[N] x) => (float[N] y) { y = Relu(x) }"))
    scores = np.random.default_rng(0).random(2_000_000, np.float32)
    with refused("DEADLINE_EXCEEDED", "--max-run-seconds"):
        send(server, classified(scores, "FP32", scores.size)).result()
