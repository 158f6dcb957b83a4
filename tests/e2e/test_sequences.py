"""Stateful models: control inputs, implicit state, order, expiry and versions."""

import json
import time

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2

from tests.e2e.pipeline_models import accumulator, chain, nested, stateful
from tests.e2e.rest_client import ROW, call, onnxd, write_files
from tests.e2e.serving_models import (
    FOREVER,
    counter,
    occupied,
    refused,
    scale,
    send,
    wait_for_queue,
)
from tests.support.engine import text_model
from tests.support.server import request, wait_until

X = np.array([[1, 2, 3]], np.float32)
NO_START = "must specify the START flag on the first request of the sequence"
ECHO = """g (int32[N,1] s, float[N,1] e, bool[N,1] r, {0}[N,1] id, float[N,3] x)
    => (int32[N,1] start, float[N,1] end, bool[N,1] ready, {0}[N,1] name, float[N,3] y)
    {{ start = Identity(s) end = Identity(e) ready = Identity(r) name = Identity(id)
       y = Neg(x) }}"""
CONTROLS = """sequence_batching {{ max_sequence_idle_microseconds: 600000000 control_input [
    {{ name: "s" control {{ kind: CONTROL_SEQUENCE_START int32_false_true: [ 5, 7 ] }} }},
    {{ name: "e" control {{ kind: CONTROL_SEQUENCE_END fp32_false_true: [ 0, 0.5 ] }} }},
    {{ name: "r" control {{ kind: CONTROL_SEQUENCE_READY bool_false_true: [ false, true ] }} }},
    {{ name: "id" control {{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_{0} }} }} ] }}"""


def step(server, model, sequence, start=False, end=False, name="x", **options):
    """The first element of the answer."""
    flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return next(iter(server.infer(model, {name: X}, **flags, **options).values()))[0, 0]


def message(model, sequence, array, start=False, end=False, name="x", datatype="FP32"):
    return service_pb2.ModelInferRequest(
        model_name=model,
        inputs=[{"name": name, "datatype": datatype, "shape": array.shape}],
        raw_input_contents=[array.tobytes()],
        parameters={
            "sequence_id": {"uint64_param": sequence},
            "sequence_start": {"bool_param": start},
            "sequence_end": {"bool_param": end},
        },
    )


def add_sum(server, name="sum", decay=1.0, **options):
    return server.add(name, accumulator(decay), {"config.pbtxt": stateful(**options)})


def test_a_thousand_interleaved_sequences_give_the_answers_that_they_give_alone(server):
    add_sum(server, "decay", decay=0.5, more="oldest { max_queue_delay_microseconds: 200 }")
    random = np.random.default_rng(0)
    lengths = random.integers(1, 8, 1000)
    order = random.permutation(np.repeat(np.arange(1000), lengths))
    states, seen = np.zeros((1000, 1, 3), np.float32), np.zeros(1000, int)
    messages, expected = [], []
    for i in order:
        x = random.standard_normal((1, 3), np.float32)
        seen[i] += 1
        messages.append(message("decay", i + 1, x, bool(seen[i] == 1), bool(seen[i] == lengths[i])))
        states[i] = states[i] * np.float32(0.5) + x
        expected.append(states[i].tobytes())
    replies = list(server.rpc("ModelStreamInfer")(iter(messages)))
    assert {reply.error_message for reply in replies} == {""}
    assert [reply.infer_response.raw_output_contents[0] for reply in replies] == expected


def test_the_requests_of_one_sequence_run_in_order_and_those_of_several_are_merged(start):
    server = start("--threads=1")
    add_sum(server, more="direct { max_queue_delay_microseconds: 1000 }")
    with occupied(server):
        first = [send(server, message("sum", i, i * X, start=True)) for i in (1, 2, 3)]
        wait_for_queue(server, 3)
    assert [each.result().raw_output_contents[0] for each in first] == [
        (i * X).tobytes() for i in (1, 2, 3)
    ]
    assert server.client.get_inference_statistics("sum").model_stats[0].execution_count == 1
    replies = server.rpc("ModelStreamInfer")(iter([message("sum", 1, X)] * 200))
    totals = [np.frombuffer(r.infer_response.raw_output_contents[0], "f")[0] for r in replies]
    assert totals == list(range(2, 202))


def test_the_server_fills_the_control_inputs_and_hides_them(server):
    server.add(
        "echo", text_model(ECHO.format("uint64")), {"config.pbtxt": CONTROLS.format("UINT64")}
    )
    server.add(
        "text", text_model(ECHO.format("string")), {"config.pbtxt": CONTROLS.format("STRING")}
    )

    def controls(model, sequence, **flags):
        outputs = server.infer(model, {"x": X}, sequence_id=sequence, **flags)
        return [outputs[name].item() for name in ("start", "end", "ready", "name")]

    assert controls("echo", 9, sequence_start=True) == [7, 0, True, 9]
    assert controls("echo", 9) == [5, 0, True, 9]
    assert controls("echo", 9, sequence_end=True) == [5, 0.5, True, 9]
    assert controls("text", "a", sequence_start=True, sequence_end=True) == [7, 0.5, True, b"a"]
    reply = send(server, message("echo", 2**64 - 1, X, start=True)).result()
    assert reply.raw_output_contents[3] == b"\xff" * 8
    with refused("INVALID_ARGUMENT", "TYPE_UINT64"):
        controls("echo", "a", sequence_start=True)
    assert [tensor.name for tensor in server.client.get_model_metadata("echo").inputs] == ["x"]
    config = call(server, "GET", "/v2/models/echo/config").json
    assert config["max_batch_size"] == 4 and "dynamic_batching" not in config
    assert len(config["sequence_batching"]["control_input"]) == 4


def test_each_wrong_request_is_refused_and_leaves_the_state_alone(server):
    add_sum(server)
    assert step(server, "sum", 1, start=True) == 1
    for words, inputs, options in [
        ("non-zero or non-empty correlation ID", {"x": X}, {}),
        (NO_START, {"x": X}, {"sequence_id": 2}),
        (NO_START, {"x": X}, {"sequence_id": "1"}),
        ("batch-size 1", {"x": np.tile(X, (2, 1))}, {"sequence_id": 1}),
        ('"state"', {"x": X, "state": X}, {"sequence_id": 1}),
        ('"next"', {"x": X}, {"sequence_id": 1, "outputs": [triton.InferRequestedOutput("next")]}),
        ("shape", {"x": X[:, :2]}, {"sequence_id": 1, "sequence_start": True}),
        ("shape", {"x": X[:, :2]}, {"sequence_id": 1, "sequence_end": True}),
    ]:
        with refused("INVALID_ARGUMENT", words):
            server.infer("sum", inputs, **options)
    assert step(server, "sum", 1) == 2
    assert step(server, "sum", 1, start=True) == 1
    assert step(server, "sum", 1, end=True, model_version="1") == 2
    with refused("INVALID_ARGUMENT", NO_START):
        step(server, "sum", 1)
    with refused("NOT_FOUND"):
        step(server, "absent", 1, start=True)
    (reply,) = server.rpc("ModelStreamInfer")(iter([message("sum", 1, X)]))
    assert NO_START in reply.error_message


def test_rest_carries_sequences(server):
    add_sum(server, "rest")

    def post(**parameters):
        body = {"inputs": [ROW], "parameters": parameters}
        return call(server, "POST", "/v2/models/rest/infer", body)

    for name in ["call-7", 2**64 - 1]:
        assert post(sequence_id=name, sequence_start=True).json["outputs"][0]["data"] == [1, 2, 3]
        (output,) = post(sequence_id=name, sequence_end=True).json["outputs"]
        assert output["data"] == [2, 4, 6]
        post(sequence_id=name).assert_error(400, NO_START)
    post(sequence_id=1.5).assert_error(400, "sequence_id")
    post(sequence_id=1, sequence_start="yes").assert_error(400, "sequence_start")


def test_the_first_state_may_come_from_a_file_and_a_listed_state_is_shown(server, tmp_path):
    initial = 'initial_state { data_type: TYPE_FP32 dims: [ 3 ] data_file: "first" name: "n" }'
    files = {
        "model.onnx": accumulator(1.0),
        "config.pbtxt": 'output [ { name: "next" } ]' + stateful(initial=initial),
        "initial_state/first": (10 * X).tobytes(),
    }
    onnxd("upload", write_files(tmp_path, files), "--name=seeded", server=server)
    outputs = server.infer("seeded", {"x": X}, sequence_id=1, sequence_start=True)
    assert {name: value.tolist() for name, value in outputs.items()} == {"next": [[11, 22, 33]]}
    assert step(server, "seeded", 1) == 12


def test_a_state_may_grow(server):
    grow = """g (float[N,3] x, float[N,L] state) => (float[N,M] y, float[N,M] next)
        { y = Concat <axis = 1> (state, x) next = Identity(y) }"""
    server.add("grow", text_model(grow), {"config.pbtxt": stateful(size=-1)})
    step(server, "grow", 1, start=True)
    assert server.infer("grow", {"x": X}, sequence_id=1)["y"].tolist() == [[0, 1, 2, 3, 1, 2, 3]]


@pytest.mark.parametrize(
    ("config", "code", "words"),
    [
        (stateful(more="iterative_sequence: true"), "unsupported-config", "iterative_sequence"),
        (stateful(size=4), "config-mismatch", '"state"'),
        (stateful().replace('"next"', '"other"'), "config-mismatch", '"other"'),
        (stateful(more='control_input { name: "c" control {} }'), "config-malformed", "two values"),
        (
            stateful(initial="initial_state { data_type: TYPE_FP32 dims: -1 zero_data: true }"),
            "config-malformed",
            "fixed dims",
        ),
        (
            stateful(initial='initial_state { data_type: TYPE_FP32 dims: 3 data_file: "short" }'),
            "config-mismatch",
            "12 bytes",
        ),
        (
            stateful(initial='initial_state { data_type: TYPE_FP32 dims: 3 data_file: "../x" }'),
            "config-malformed",
            "data_file",
        ),
    ],
    ids=range(7),
)
def test_a_wrong_config_is_explained(tmp_path, config, code, words):
    files = {"model.onnx": accumulator(), "config.pbtxt": config, "initial_state/short": b"1234"}
    report = json.loads(onnxd("check", write_files(tmp_path, files), "--json", code=1).stdout)
    assert any(f["code"] == code and words in f["message"] for f in report["findings"]), report


def test_a_waiting_request_times_out_and_a_cancelled_one_changes_nothing(server):
    config = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    server.add("slow", counter(), {"config.pbtxt": config})

    def count(n, **flags):
        return message("slow", 1, np.array([n]), name="n", datatype="INT64", **flags)

    send(server, count(1, start=True)).result()
    endless = send(server, count(FOREVER, end=True))
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 1)
    impatient = count(1)
    impatient.parameters["timeout"].int64_param = 1000
    with refused("UNAVAILABLE", "timeout expired"):
        send(server, impatient).result(60)
    behind = send(server, count(2))
    endless.cancel()
    assert behind.result(60).raw_output_contents[0] == np.int64(2).tobytes()


def test_an_idle_sequence_expires(server):
    add_sum(server, "brief", idle_seconds=0.05)
    add_sum(server, "lasting")
    names = "onnxd_stateful_sequences", "onnxd_expired_sequences_total"
    live, expired = map(server.metric, names)
    step(server, "lasting", 1, start=True)
    step(server, "brief", 1, start=True)
    time.sleep(0.1)
    with refused("INVALID_ARGUMENT", NO_START):
        step(server, "brief", 1)
    assert list(map(server.metric, names)) == [live + 1, expired + 1]


def test_states_count_against_the_budget_until_they_end_or_expire(start):
    size = 1 << 21
    large = f"""g (float[N,3] x, float[N,{size}] state) => (float[N,3] y, float[N,{size}] next)
        {{ y = Neg(x) next = Neg(state) }}"""
    server = start(f"--memory-budget={128 << 20}")
    server.add("kept", text_model(large), {"config.pbtxt": stateful(size=size)})
    server.add("brief", text_model(large), {"config.pbtxt": stateful(0.05, size=size)})
    started = 0
    with refused("RESOURCE_EXHAUSTED"):
        while started < 16:
            step(server, "kept", started + 1, start=True)
            started += 1
    assert started >= 8
    full = server.metric("onnxd_memory_used_bytes")
    for sequence in range(1, 7):
        step(server, "kept", sequence)
        step(server, "kept", sequence, end=True)
    rest = server.metric("onnxd_memory_used_bytes")
    assert rest <= full - 5 * 4 * size
    for sequence in range(1, 4):
        step(server, "brief", sequence, start=True)
    wait_until(lambda: server.metric("onnxd_memory_used_bytes") < rest + 4 * size)


@pytest.mark.parametrize("mode", ["auto", "on-demand"])
def test_a_sequence_keeps_its_version_through_a_swap_and_a_canary(start, mode):
    server = start(f"--model-control-mode={mode}")
    add_sum(server)
    step(server, "sum", 100, start=True)
    add_sum(server, decay=10.0)
    reply = send(server, message("sum", 100, X)).result()
    assert (reply.model_version, reply.raw_output_contents[0]) == ("1", (2 * X).tobytes())
    files = {
        "model.onnx": accumulator(100.0).SerializeToString(),
        "config.pbtxt": stateful().encode(),
    }
    server.rpc("UploadModel")(
        request("UploadModel", name="sum", chunk={"path": path, "data": data}, canary_percent=50)
        for path, data in files.items()
    )
    for sequence in range(1, 21):
        step(server, "sum", sequence, start=True)
    totals = [[step(server, "sum", i) for _ in range(2)] for i in range(1, 21)]
    assert (totals.count([11, 111]), totals.count([101, 10101])) == (10, 10)


def test_a_step_of_an_ensemble_may_be_stateful(start, tmp_path):
    files = {"inner/config.pbtxt": nested("sum"), "outer/config.pbtxt": chain("double", "inner")}
    write_files(tmp_path / "store", files | {"plain/config.pbtxt": chain("double")})
    server = start()
    add_sum(server)
    server.add("double", scale(2))
    assert step(server, "outer", 1, start=True, name="IN") == 2
    assert step(server, "outer", 2, start=True, name="IN") == 2
    server.add("double", scale(200))
    assert step(server, "outer", 1, end=True, name="IN") == 4
    assert step(server, "outer", 2, start=True, name="IN") == 200
    with refused("INVALID_ARGUMENT", "in ensemble 'outer'", NO_START):
        step(server, "outer", 1, name="IN")
    place = {"sequence_id": "a", "sequence_start": True, "sequence_end": False}
    body = {"inputs": [{**ROW, "name": "IN"}], "parameters": place}
    assert call(server, "POST", "/v2/models/outer/infer", body).json["parameters"] == place
    reply = send(server, message("outer", 3, X, start=True, name="IN")).result()
    assert reply.parameters["sequence_id"].uint64_param == 3
    assert step(server, "plain", 1, name="IN") == 200
    with refused("UNIMPLEMENTED", "sequence_batching"):
        step(server, "double", 1, start=True)
