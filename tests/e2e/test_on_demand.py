"""--model-control-mode on-demand: what loads, what is evicted, and who waits."""

import contextlib
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from tests.e2e import task_models as tiny
from tests.e2e.generating import STORY, Stream
from tests.e2e.pipeline_models import ensemble, tensor
from tests.e2e.rest_client import call, factor_of, onnxd, write_files
from tests.e2e.serving_models import (
    FOREVER,
    counter,
    raw_request,
    refused,
    scale,
    send,
)
from tests.support import tiny_generators
from tests.support.engine import text_model
from tests.support.server import triton_inputs, wait_until

MIB = 1 << 20
MODE = "--model-control-mode=on-demand"
INDEX = np.array([5], np.int64)


def table(number, mebibytes):
    """Looks up rows of a table in four parts. Each answer is 4 * number + 6."""
    parts = {f"t{i}": np.full(mebibytes * MIB // 16, number + i, np.float32) for i in range(4)}
    lookups = " ".join(f"g{i} = Gather(t{i}, i)" for i in range(4))
    return text_model(
        f"g (int64[N] i) => (float[N] y) {{ {lookups} y = Sum(g0, g1, g2, g3) }}",
        initializers=parts,
    )


def write_tables(root, count, mebibytes):
    for number in range(count):
        write_files(root, {f"m{number}/1/model.onnx": table(4 * number, mebibytes)})


def ask(server, number):
    assert server.infer(f"m{number}", {"i": INDEX})["y"] == [16 * number + 6]


def resident(server):
    return {each.name for each in server.models() if each.state == "READY" and not each.reason}


def heavy_counter(mebibytes):
    """`counter`, with weights, and an input that must be there to keep them."""
    model, weights = counter(), table(1000, mebibytes).graph
    for field in ("node", "initializer", "input", "output"):
        getattr(model.graph, field).extend(getattr(weights, field))
    return model


def count_to(n):
    message = raw_request("busy", "n", np.array(n, np.int64), "INT64")
    message.MergeFrom(raw_request("busy", "i", INDEX, "INT64"))
    return message


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def test_only_inference_load_and_a_first_description_load_a_model(start, store):
    write_files(store, {f"{name}/1/model.onnx": scale() for name in "abcdef"})
    server = start(MODE, "--load-model=a", "--strict-readiness")
    assert server.client.is_server_ready()
    assert server.client.is_model_ready("b")
    assert server.client.get_inference_statistics("b").model_stats[0].inference_count == 0
    assert len(call(server, "GET", "/v1/models").json["data"]) == 6
    index = server.client.get_model_repository_index().models
    assert [(each.state, each.reason) for each in index[:2]] == [
        ("READY", ""),
        ("READY", "on demand"),
    ]
    assert resident(server) == {"a"}

    assert factor_of(server, "b") == (1, 2)
    assert server.client.get_model_metadata("c").inputs[0].name == "x"
    assert call(server, "GET", "/v2/models/d/config").json["input"][0]["name"] == "x"
    server.client.load_model("e")
    assert resident(server) == set("abcde")
    assert server.metric("onnxd_loaded_models") == 5
    reply = call(server, "POST", "/v1/models/f:predict", {"instances": [[1, 2, 3]]})
    assert reply.json["predictions"] == [[2, 4, 6]]


def test_the_least_recently_used_is_evicted_and_stays_described(start, store):
    write_tables(store, 4, 8)
    # Three fit and four do not, whether the headroom is the least or the most.
    server = start(MODE, "--memory-budget=36MiB")
    for number in (0, 1, 2, 0, 3):
        ask(server, number)
    assert {"m0", "m3"} <= resident(server)
    assert "m1" not in resident(server)
    assert server.client.get_model_metadata("m1").inputs[0].name == "i"
    assert server.client.get_model_config("m1").config.output[0].name == "y"
    assert server.client.get_inference_statistics("m1").model_stats[0].inference_count == 1
    assert "on demand" in onnxd("models", "m1", server=server).stdout
    assert "m1" not in resident(server)
    ask(server, 1)
    assert server.metric("onnxd_requests_total", model="m1", outcome="ok") == 2


def test_models_that_each_need_most_of_the_budget_take_turns(start, store):
    write_tables(store, 3, 10)
    server = start(MODE, "--memory-budget=16MiB")
    with ThreadPoolExecutor(9) as pool:
        list(pool.map(lambda i: [ask(server, i % 3) for _ in range(15)], range(9)))
    assert server.metric("onnxd_requests_total", outcome="ok") == 135


def test_a_load_waits_for_running_requests_and_its_own_wait_within_their_limits(start, store):
    write_tables(store, 1, 10)
    write_files(store, {"busy/1/model.onnx": heavy_counter(10), "small/1/model.onnx": scale()})
    server = start(MODE, "--memory-budget=16MiB", "--threads=2")
    endless = send(server, count_to(FOREVER))
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 1)
    lookup = raw_request("m0", "i", INDEX, "INT64")
    patient, gone = send(server, lookup), send(server, lookup)
    with refused("DEADLINE_EXCEEDED"):
        send(server, lookup, timeout=0.2).result()
    with refused("UNAVAILABLE", "Request timeout expired"):
        send(server, raw_request("m0", "i", INDEX, "INT64", timeout=1000)).result()
    gone.cancel()
    wait_until(lambda: server.metric("onnxd_requests_total", model="") == 3)
    assert factor_of(server, "small") == (1, 2)
    assert not patient.done()
    assert not endless.done()
    endless.cancel()
    assert np.frombuffer(patient.result(60).raw_output_contents[0], np.float32) == [6]


@contextlib.contextmanager
def steady_traffic(server):
    """Keeps the model "busy" from being idle. None of those requests may fail."""
    done, message = threading.Event(), count_to(500 if server.is_sanitized else 20_000)

    def keep_busy():
        while not done.is_set():
            send(server, message).result()

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_busy) for _ in range(4)]
        try:
            wait_until(lambda: server.metric("onnxd_requests_total", model="busy") > 4)
            yield
        finally:
            done.set()
    for client in clients:
        client.result()


def test_a_model_under_steady_traffic_makes_room_too(start, store):
    write_tables(store, 1, 10)
    write_files(store, {"busy/1/model.onnx": heavy_counter(10)})
    server = start(MODE, "--memory-budget=16MiB", "--threads=1")
    with steady_traffic(server):
        ask(server, 0)


def spread():
    """Its run needs four bytes for each of n."""
    return text_model("""g (int64[1] n) => (float[1] total) {
        ones = ConstantOfShape <value = float[1] {1}> (n)
        axis = Constant <value = int64 {0}> ()
        counts = CumSum(ones, axis)
        total = ReduceMin(counts) }""")


def test_a_run_evicts_for_its_own_memory(start, store):
    write_tables(store, 3, 8)
    write_files(store, {"spread/1/model.onnx": spread()})
    server = start(MODE, "--memory-budget=48MiB")
    for number in range(3):
        ask(server, number)
    assert server.infer("spread", {"n": np.array([4 * MIB])})["total"] == 1
    assert "m0" not in resident(server)


@pytest.mark.parametrize("kind", ["tensors", "sequence", "table"])
def test_a_run_waits_for_a_busy_model_to_end(start, store, kind):
    write_files(store, {"busy/1/model.onnx": heavy_counter(10), "spread/1/model.onnx": spread()})
    if kind == "sequence":
        config = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
        write_files(store, {"spread/config.pbtxt": config})
    server, n = start(MODE, "--memory-budget=20MiB", "--threads=2"), 3 * MIB // 2
    place = {"sequence_id": 1} if kind == "sequence" else {}
    server.infer("spread", {"n": np.array([1])}, **place, sequence_start=bool(place))
    with steady_traffic(server):
        if kind == "table":
            reply = call(server, "POST", "/v1/models/spread:predict", {"instances": [1, n]})
            assert reply.json == {"predictions": [1, 1]}
        else:
            assert server.infer("spread", {"n": np.array([n])}, **place)["total"] == 1
    assert server.metric("nv_inference_request_failure") == 0


def test_a_stream_that_outgrows_the_free_memory_waits_for_a_busy_model_to_end(start, store):
    write_files(store, {"busy/1/model.onnx": heavy_counter(10)})
    folder = tiny_generators.llama_genai(store / "writer", context=8192)
    server = start(MODE, "--memory-budget=12800KiB", "--threads=2")
    with steady_traffic(server), Stream(server, "writer", STORY, 4000) as stream:
        text = stream.finish()
    # The oracle's text may end within a character.
    assert text.startswith(tiny_generators.Oracle(folder).complete(STORY, 8).text[:-1])
    assert server.metric("onnxd_generated_tokens_total") == 4000
    assert server.metric("onnxd_preemptions_total") > 0


def test_a_sequence_that_cannot_fit_alone_is_refused_and_goes_on(start, store):
    config = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    write_files(store, {"spread/1/model.onnx": spread(), "spread/config.pbtxt": config})
    server = start(MODE, "--memory-budget=20MiB")
    server.infer("spread", {"n": np.array([1])}, sequence_id=1, sequence_start=True)
    with refused("RESOURCE_EXHAUSTED", "memory-budget"):
        server.infer("spread", {"n": np.array([3 * MIB])}, sequence_id=1)
    assert server.infer("spread", {"n": np.array([2])}, sequence_id=1)["total"] == 1


def test_only_a_model_that_cannot_fit_alone_is_refused(start, store):
    write_tables(store, 1, 4)
    write_files(store, {"huge/1/model.onnx": table(100, 20)})
    server = start(MODE, "--memory-budget=16MiB")
    ask(server, 0)
    with pytest.raises(Exception, match="memory-budget"):
        server.client.infer("huge", triton_inputs({"i": INDEX}))
    assert server.models("huge")[0].state == "UNAVAILABLE"
    ask(server, 0)
    assert server.upload("other", table(200, 20)).report.verdict == "rejected"
    assert server.add("m1", table(4, 10)) == 1
    ask(server, 1)


def test_a_version_that_does_not_load_leaves_the_one_before_it(start, store):
    write_files(store, {"m/1/model.onnx": scale(1), "m/2/model.onnx": "?", "bad/1/model.onnx": "?"})
    server = start(MODE)
    assert [each.state for each in server.models()] == ["READY", "UNAVAILABLE", "READY"]
    assert factor_of(server, "m") == (1, 1)
    call(server, "GET", "/v2/models/bad").assert_error(404, "did not load")
    assert [each.state for each in server.models()] == ["UNAVAILABLE", "READY", "UNAVAILABLE"]


def test_uploads_polls_pins_and_deletes(start, store):
    server = start(MODE)
    server.add("m", scale(1))
    assert factor_of(server, "m") == (1, 1)
    write_files(store, {"new/model.onnx": scale(2)})
    (store / "new").rename(store / "m/2")
    wait_until(lambda: factor_of(server, "m") == (2, 2))
    onnx.save(scale(5), store / "next.tmp")
    (store / "next.tmp").rename(store / "m/2/model.onnx")
    wait_until(lambda: factor_of(server, "m") == (2, 5))
    onnxd("rollback", "m", server=server)
    assert factor_of(server, "m") == (1, 1)
    server.client.unload_model("m")
    assert not server.client.is_model_ready("m")
    assert server.add("m", scale(3)) == 3
    assert factor_of(server, "m") == (3, 3)
    server.delete("m")
    call(server, "GET", "/v2/models/m").assert_error(404)


def test_damage_after_an_eviction_is_found(start, store):
    server = start(MODE)
    server.add("m", scale(1))
    write_files(store, {"m/1/model.onnx": scale(2)})
    call(server, "POST", "/v2/models/m/infer", {"inputs": []}).assert_error(404, "did not load")
    assert server.models("m")[0].findings[0].code == "store-file-damaged"


def run_endlessly(server):
    endless = send(server, count_to(FOREVER))
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 1)
    return endless


def wait_for_room(server, model):
    """Sends a request, and gives its load the time to begin waiting."""
    lookup = raw_request(model, "i", INDEX, "INT64")
    waiting = send(server, lookup)
    with refused("DEADLINE_EXCEEDED"):
        send(server, lookup, timeout=0.3).result()
    return waiting


def test_damage_while_a_load_waits_for_room_is_found(start, store):
    write_files(store, {"busy/1/model.onnx": heavy_counter(10)})
    server = start(MODE, "--memory-budget=16MiB", "--threads=2")
    server.add("m", table(0, 10))
    endless = run_endlessly(server)
    waiting = wait_for_room(server, "m")
    write_files(store, {"m/1/model.onnx": table(100, 10)})
    endless.cancel()
    with pytest.raises(Exception, match="did not load"):
        waiting.result(60)
    assert server.models("m")[0].findings[0].code == "store-file-damaged"


def test_an_ensemble_lets_go_of_a_member_for_the_load_that_it_waits_for(start, store):
    write_tables(store, 2, 10)
    both = ensemble(
        ("m0", {"i": "i"}, {"y": "a"}),
        ("m1", {"i": "i"}, {"y": "b"}),
        inputs=[tensor("i", [-1], "INT64")],
        outputs=[tensor("a", [-1]), tensor("b", [-1])],
    )
    write_files(store, {"busy/1/model.onnx": heavy_counter(10), "both/config.pbtxt": both})
    server = start(MODE, "--memory-budget=16MiB", "--threads=2")
    endless = run_endlessly(server)
    too_large, single = wait_for_room(server, "both"), wait_for_room(server, "m1")
    endless.cancel()
    assert np.frombuffer(single.result(30).raw_output_contents[0], np.float32) == [22]
    with refused("RESOURCE_EXHAUSTED", "beside the other models"):
        too_large.result(30)


@pytest.mark.parametrize("named", [{}, {"model": "words"}])
def test_a_task_route_finds_a_model_that_was_never_loaded(start, store, named):
    write_files(store / "words/1", tiny.embedder())
    write_files(store / "moods/1", tiny.classifier())
    write_files(store, {"plain/1/model.onnx": scale()})
    server = start(MODE)
    reply = call(server, "POST", "/v1/embeddings", json.dumps({"input": "a dog", **named}))
    embedding = reply.json["data"][0]["embedding"]
    np.testing.assert_allclose(embedding, tiny.embedding_of("a dog"), atol=2e-5)
    assert resident(server) == ({"words"} if named else {"words", "moods"})
    assert call(server, "GET", "/models/moods/info").json["model_id"] == "moods"


def test_stopping_answers_the_requests_that_wait(start, store):
    write_tables(store, 1, 10)
    write_files(store, {"busy/1/model.onnx": heavy_counter(10)})
    server = start(MODE, "--memory-budget=16MiB", "--exit-timeout-secs=0")
    endless = send(server, count_to(FOREVER))
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 1)
    waiting = send(server, raw_request("m0", "i", INDEX, "INT64"))
    wait_until(lambda: server.client.is_model_ready("m0"))
    assert server.stop() == 0
    for future in (endless, waiting):
        with refused("UNAVAILABLE"):
            future.result()


SOAK_SECONDS = float(os.environ.get("ON_DEMAND_SECONDS", "300"))


@pytest.mark.slow
@pytest.mark.timeout(SOAK_SECONDS + 300)
def test_500_models_of_ten_times_the_budget(start, store):
    """`make soak` runs this for five minutes, or for ON_DEMAND_SECONDS."""
    budget, count = 200 * MIB, 500
    # They add up to 2,000 MiB.
    for number in range(count):
        size = 22 if number % 10 == 3 else 2
        write_files(store, {f"m{number}/1/model.onnx": table(4 * number, size)})
    server = start(MODE, f"--memory-budget={budget}")
    end = time.monotonic() + SOAK_SECONDS
    zipf = 1 / np.arange(1, count + 1)

    def client(seed):
        random, requests = np.random.default_rng(seed), 0
        while time.monotonic() < end:
            ask(server, random.choice(count, p=zipf / zipf.sum()))
            requests += 1
        return requests

    with ThreadPoolExecutor(16) as pool:
        requests = sum(pool.map(client, range(16)))
    peak = server.memory("VmHWM") / budget
    print(f"{requests} requests, and resident memory of at most {peak:.2f} times the budget")
    assert server.metric("onnxd_requests_total", outcome="ok") == requests
    assert server.is_sanitized or peak < 1.15
