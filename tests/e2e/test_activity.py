"""The routes that show a model's traffic, and the time of its nodes."""

import json

import numpy as np

from tests.e2e import task_models
from tests.e2e.generating import STORY, generate
from tests.e2e.rest_client import call, onnxd
from tests.e2e.serving_models import scale
from tests.support import tiny_generators
from tests.support.engine import text_model

ROWS = {"x": np.ones((2, 3), np.float32)}


def get(server, path):
    reply = call(server, "GET", f"/onnxd/v1/{path}")
    assert reply.status == 200, reply.body
    return reply.json


def record(server, name):
    return call(server, "POST", f"/onnxd/v1/models/{name}/profile").json


def test_traffic_lists_only_the_versions_that_had_requests(server):
    for name in ("busy", "idle"):
        server.add(name, scale())
    for _ in range(3):
        server.infer("busy", ROWS)
    assert call(server, "POST", "/v2/models/busy/infer", {"inputs": []}).status == 400
    listed = {each["name"]: each for each in get(server, "traffic")["versions"]}
    assert "idle" not in listed
    assert (listed["busy"]["successes"], listed["busy"]["failures"]) == (3, 1)
    named = get(server, "models/busy/traffic")
    (busy,) = named["versions"]
    assert sum(busy["latency_counts"]) == 3
    assert len(busy["latency_counts"]) == len(named["latency_bounds"]) + 1
    assert get(server, "models/idle/traffic")["versions"] == []
    call(server, "GET", "/onnxd/v1/models/absent/traffic").assert_error(404, "absent")


def test_a_recording_times_the_next_200_runs_and_changes_no_result(server):
    weights = np.arange(12, dtype=np.float32).reshape(3, 4)
    body = "g (float[N,3] x) => (float[N,4] y) { y = MatMul(x, w) }"
    server.add("timed", text_model(body, initializers={"w": weights}))
    server.infer("timed", ROWS)
    empty = {"name": "timed", "version": 1, "runs": 0, "nodes": []}
    assert get(server, "models/timed/profile") == empty | {"recording": False}
    assert record(server, "timed") == empty | {"recording": True}
    for _ in range(205):
        np.testing.assert_array_equal(server.infer("timed", ROWS)["y"], ROWS["x"] @ weights)
    profile = get(server, "models/timed/profile")
    (node,) = profile["nodes"]
    # A run that is interrupted and repeated uses up two of the 200.
    assert not profile["recording"] and 150 < profile["runs"] == node["calls"] <= 200
    assert node["flops"] == node["calls"] * 2 * 2 * 3 * 4 and node["seconds"] > 0
    assert node["output"] == "float32[2,4]" and "MatMul" in node["place"]
    assert record(server, "timed")["nodes"] == []
    call(server, "POST", "/onnxd/v1/models/absent/profile").assert_error(404, "absent")


def test_tasks_and_generators_are_profiled_too(server, tmp_path):
    task_models.add_folder(server, "embedder", task_models.embedder())
    onnxd("upload", tiny_generators.llama(tmp_path / "llama"), server=server)
    wanted = generate(server, "llama", STORY, 5)
    for name in ("embedder", "llama"):
        record(server, name)
    server.infer("embedder", {"text": np.array(["a cat"], object)})
    assert generate(server, "llama", STORY, 5) == wanted
    assert any("Gather" in n["place"] for n in get(server, "models/embedder/profile")["nodes"])
    assert get(server, "models/llama/profile")["runs"] >= 5
    assert get(server, "models/llama/traffic")["versions"][0]["generated_tokens"] == 10


def test_neither_route_loads_a_model_on_demand(start, tmp_path):
    folder = tmp_path / "store" / "cold" / "1"
    folder.mkdir(parents=True)
    (folder / "model.onnx").write_bytes(scale().SerializeToString())
    server = start("--model-control-mode=on-demand")
    assert (
        get(server, "traffic")["versions"] == get(server, "models/cold/traffic")["versions"] == []
    )
    assert record(server, "cold")["recording"]
    assert server.metric("onnxd_loaded_models") == 0
    server.infer("cold", ROWS)
    assert get(server, "models/cold/profile")["runs"] == 1


def test_the_config_names_a_tables_columns(server):
    server.add("table", scale(), {"onnxd.json": json.dumps({"columns": ["a", 'b"', "c"]})})
    parameters = call(server, "GET", "/v2/models/table/config").json["parameters"]
    assert json.loads(parameters["columns"]["string_value"]) == ["a", 'b"', "c"]
