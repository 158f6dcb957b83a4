"""Canaries and shadows: the split, the comparison, the record, and the ways that a trial ends."""

import collections
import json

import numpy as np
import pytest

from tests.e2e import task_models as tiny
from tests.e2e.rest_client import ROW, call, factor_of, onnxd, write_files
from tests.e2e.serving_models import (
    FOREVER,
    count_request,
    counter,
    raw_request,
    refused,
    scale,
    send,
)
from tests.support.engine import text_model
from tests.support.server import request, wait_until

X = np.array([[1, 2, 3]], np.float32)
MODES = pytest.mark.parametrize("mode", ["auto", "on-demand"])


def try_out(server, name, model, files=None, **trial):
    content = {"model.onnx": model.SerializeToString(), **(files or {})}
    messages = (
        request("UploadModel", name=name, chunk={"path": path, "data": data}, **trial)
        for path, data in content.items()
    )
    return server.rpc("UploadModel")(messages)


def versions_of(server, count, name="m"):
    replies = server.rpc("ModelStreamInfer")(iter([raw_request(name, "x", X, "FP32")] * count))
    return collections.Counter(int(reply.infer_response.model_version) for reply in replies)


def trial_of(server, name="m"):
    return next((each.trial for each in server.models(name) if each.HasField("trial")), None)


def record_of(server):
    return (server.repository / ".onnxd/models/m").read_text()


def pin_as_first_release_reads_it(record):
    """That release takes the record's first four words, and ignores the rest."""
    highest, number, pin, version = record.split()[:4]
    assert (highest, pin) == ("highest", "pin")
    assert int(number) >= int(version)
    return int(version)


def sum_and_product(added):
    return text_model(
        "g (float[N,3] x) => (float[N,3] twice, float[N,3] more) "
        "{ twice = Add(x, x) more = Add(x, added) }",
        initializers={"added": np.float32(added)},
    )


def compare_one(server, ask):
    """Repeats a request until a copy of it has been compared, and not dropped."""
    before = trial_of(server).candidate.requests
    wait_until(lambda: (ask(), trial_of(server).candidate.requests > before)[1])


def test_a_canary_gets_its_share_across_a_restart_and_two_replicas(start):
    first, second = start(), start()
    first.add("m", scale(1))
    assert try_out(first, "m", scale(2), canary_percent=7).trial.percent == 7
    wait_until(lambda: second.models() and trial_of(second))
    answers = versions_of(first, 2_550) + versions_of(second, 4_999)
    assert first.stop() == 0
    answers += versions_of(start(), 2_451)
    assert answers.total() == 10_000
    assert answers[2] == pytest.approx(700, abs=3)
    assert trial_of(second).candidate.requests == pytest.approx(350, abs=1)
    assert second.metric("onnxd_canary_percent", model="m", version=2) == 7


@MODES
def test_only_requests_that_name_no_version_are_split(start, mode):
    server = start(f"--model-control-mode={mode}")
    server.add("m", scale(1))
    try_out(server, "m", scale(2), canary_percent=50)
    assert {factor_of(server, "m", 1) for _ in range(4)} == {(1, 1)}
    assert {factor_of(server, "m", 2) for _ in range(4)} == {(2, 2)}
    answers = []
    for _ in range(4):
        server.client.get_model_metadata("m")
        answers.append(factor_of(server, "m"))
    assert sorted(answers) == [(1, 1), (1, 1), (2, 2), (2, 2)]
    rows = [call(server, "POST", "/v1/models/m:predict", {"instances": [[1, 1, 1]]}) for _ in "ab"]
    assert sorted(row.json["predictions"][0][0] for row in rows) == [1, 2]


def test_a_task_route_answers_with_the_labels_of_the_version_that_ran(start):
    server, files = start(), tiny.classifier()
    tiny.add_folder(server, "m", files)
    config = json.loads(files["config.json"])
    config["id2label"] = {key: f"new {label}" for key, label in config["id2label"].items()}
    others = {"tokenizer.json": files["tokenizer.json"], "config.json": json.dumps(config)}
    others = {path: text.encode() for path, text in others.items()}
    try_out(server, "m", files["model.onnx"], others, canary_percent=50)
    best = [call(server, "POST", "/predict", {"inputs": "a dog"}).json[0]["label"] for _ in "ab"]
    assert best[1] == f"new {best[0]}"


@pytest.mark.parametrize(
    ("trial", "line"), [({"canary_percent": 10}, "canary 2 10"), ({"shadow": True}, "shadow 2")]
)
def test_the_first_release_reads_a_trial_as_a_pin_until_the_promotion(start, trial, line):
    server = start()
    server.add("m", scale(1))
    try_out(server, "m", scale(2), **trial)
    assert (server.repository / ".onnxd/format").read_text() == "1\n"
    assert record_of(server) == f"highest 2\npin 1\n{line}\n"
    assert pin_as_first_release_reads_it(record_of(server)) == 1
    assert onnxd("promote", "m", server=server).stdout == '"m" serves version 2.\n'
    assert record_of(server) == "highest 2\npin 0\n"
    assert versions_of(server, 20) == {2: 20}


@pytest.mark.parametrize("line", ["canary 3 50", "canary 2 100", "canary 2", "bluegreen 2", ""])
def test_a_line_whose_version_is_missing_or_that_is_unknown_leaves_the_pin(start, tmp_path, line):
    files = {"m/1/model.onnx": scale(1), "m/2/model.onnx": scale(2)}
    write_files(tmp_path / "store", {**files, ".onnxd/models/m": f"highest 3\npin 1\n{line}\n"})
    server = start()
    assert versions_of(server, 10) == {1: 10}
    assert server.add("m", scale(4)) == 4


@MODES
def test_a_rollback_ends_the_trial_on_every_replica(start, tmp_path, mode):
    server, other = (start(f"--model-control-mode={mode}") for _ in "ab")
    server.add("m", scale(1))
    server.add("m", scale(2))
    model = write_files(tmp_path, {"m.onnx": scale(3)}) / "m.onnx"
    assert "a canary at 50%" in onnxd("upload", model, "--canary=50", server=server).stdout
    wait_until(lambda: other.models() and trial_of(other))
    assert "serves version 2" in onnxd("rollback", "m", server=other).stdout
    assert record_of(server) == "highest 3\npin 2\n"
    wait_until(lambda: trial_of(server) is None)
    assert versions_of(server, 10) == {2: 10}
    with refused("FAILED_PRECONDITION", "no canary or shadow"):
        server.call("PromoteModel", name="m")


def test_what_a_trial_refuses(start, tmp_path):
    server = start()
    with refused("FAILED_PRECONDITION", "needs an active version"):
        try_out(server, "m", scale(2), shadow=True)
    server.add("m", scale(1))
    with refused("INVALID_ARGUMENT", "1 to 99"):
        try_out(server, "m", scale(2), canary_percent=100)
    for query in ("canary=0", "canary=ten", "canary", "shadow=maybe", "canary=5&shadow"):
        call(server, "PUT", f"/onnxd/v1/models/m?{query}", scale(2)).assert_error(400)
    onnxd("upload", tmp_path / "m.onnx", "--canary=5", "--shadow", server=server, code=2)
    assert (
        call(server, "PUT", "/onnxd/v1/models/m?canary=5", scale(2)).json["trial"]["percent"] == 5
    )
    with refused("FAILED_PRECONDITION", "version 2", "onnxd promote"):
        server.add("m", scale(3))
    with refused("FAILED_PRECONDITION", "while version 2 is tried"):
        server.delete("m", 1)
    assert server.delete("m", 2) == [2]
    assert record_of(server) == "highest 2\npin 1\n"


def test_retention_and_policies_leave_both_versions(start, tmp_path):
    server = start("--keep-versions=1")
    server.add("m", scale(1))
    policy = "version_policy { specific { versions: [1] } }"
    write_files(tmp_path / "store", {"m/config.pbtxt": policy})
    try_out(server, "m", scale(2), canary_percent=50)
    assert versions_of(server, 10) == {1: 5, 2: 5}
    assert call(server, "POST", "/onnxd/v1/models/m/promote").json == {"name": "m", "version": 2}
    assert versions_of(server, 10) == {2: 10}

    server.add("plain", scale(1))
    try_out(server, "plain", scale(2), shadow=True)
    assert [each.version for each in server.models("plain")] == [1, 2]
    server.call("PromoteModel", name="plain")
    assert [each.version for each in server.models("plain")] == [2]


@MODES
def test_a_canary_that_does_not_load_leaves_its_share(start, tmp_path, mode):
    files = {"m/1/model.onnx": scale(1), "m/2/model.onnx": b"broken"}
    write_files(tmp_path / "store", {**files, ".onnxd/models/m": "highest 2\npin 1\ncanary 2 50\n"})
    server = start(f"--model-control-mode={mode}")
    assert versions_of(server, 10) == {1: 10}
    with refused("FAILED_PRECONDITION", "did not load"):
        server.call("PromoteModel", name="m")


@MODES
def test_a_shadow_changes_no_answer_and_names_the_output_that_differs(start, mode):
    server = start(f"--model-control-mode={mode}")
    server.add("m", sum_and_product(1))
    assert call(server, "PUT", "/onnxd/v1/models/m?shadow", sum_and_product(5)).status == 200

    def ask():
        np.testing.assert_array_equal(server.infer("m", {"x": X})["more"], X + 1)

    compare_one(server, ask)
    trial = trial_of(server)
    assert trial.mismatches == trial.candidate.requests == trial.active.requests
    assert [output.name for output in trial.outputs] == ["more"]
    assert trial.candidate.mean_seconds > 0
    shown = onnxd("models", "m", server=server).stdout
    assert 'output "more" differs' in shown
    assert "a difference of 4" in shown
    assert server.metric("onnxd_shadow_mismatches_total", version=2, output="more") >= 1
    assert server.metric("onnxd_requests_total", version=2) == 0


def test_a_shadow_within_the_tolerance_matches_and_its_errors_are_counted(start):
    server = start()
    server.add("m", scale(2))
    one_row = text_model(
        "g (float[1,3] x) => (float[1,3] y) { y = Mul(x, factor) }",
        initializers={"factor": np.float32(2.0001)},
    )
    try_out(server, "m", one_row, shadow=True)
    compare_one(server, lambda: call(server, "POST", "/v2/models/m/infer", {"inputs": [ROW]}))
    wait_until(lambda: server.infer("m", {"x": X.repeat(2, 0)}) and trial_of(server).last_error)
    trial = trial_of(server)
    assert (trial.mismatches, trial.active.failures) == (0, 0)
    assert 0 < trial.candidate.failures < trial.candidate.requests


def test_a_shadow_gives_way_to_live_requests(start):
    server = start("--threads=1")
    quick = text_model("g (int64 n) => (int64 total) { total = Identity(n) }")
    server.add("m", quick)
    try_out(server, "m", counter(), shadow=True)

    def shadow_runs():
        send(server, count_request(FOREVER, "m")).result()
        return server.metric("onnxd_runs_in_progress") == 1

    server.add("blocker", counter())
    wait_until(shadow_runs)
    # Its endless run has the only thread, which this request gets all the same.
    assert send(server, count_request(3, "blocker")).result(60)
    wait_until(lambda: trial_of(server).dropped > 0)
    assert trial_of(server).candidate.requests == 0
