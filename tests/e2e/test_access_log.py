"""The access log, request ids, and Triton's log settings."""

import json
import re

import numpy as np
import pytest
import tritonclient.http

from tests.e2e.event_streams import STORY, write_store
from tests.e2e.rest_client import ROW, call
from tests.e2e.serving_models import (
    FOREVER,
    count_request,
    counter,
    raw_request,
    refused,
    scale,
    send,
)
from tests.support.server import Server, request, wait_until

X = np.ones((1, 3), np.float32)
INFER = "/v2/models/double/infer"
SERVICE = "/inference.GRPCInferenceService"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = write_store(tmp_path_factory.mktemp("store"), "llama")
    with Server(store, "--access-log", "--log-format=json", "--log-level=error") as running:
        running.add("double", scale(2))
        yield running


def lines(server, **wanted):
    """Waits for a line that has these fields, and gives all that do."""

    def found():
        every = map(json.loads, server.log.split("\n")[:-1])
        return [line for line in every if line.items() >= wanted.items()]

    wait_until(found)
    return found()


def test_a_rest_call_has_one_line_with_all_its_fields(server):
    body = json.dumps({"id": "loses", "inputs": [ROW]})
    headers = {"X-Request-Id": "r-1", "traceparent": f"00-0{'a' * 31}-{'b' * 16}-01"}
    reply = call(server, "POST", f"{INFER}?secret=1", body, headers)
    (line,) = lines(server, request_id="r-1")
    assert reply.headers["X-Request-Id"] == "r-1"
    assert (line["route"], line["model"], line["version"]) == (f"POST {INFER}", "double", "1")
    assert (line["status"], line["trace_id"]) == ("200", "0" + "a" * 31)
    assert (line["bytes_in"], line["bytes_out"]) == (len(body), len(reply.body))
    assert line["total_us"] >= line["queue_us"] + line["compute_us"]
    assert line["peer"].startswith("127.0.0.1:") and line["time"].endswith("Z")


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v2/health/live", "200"),
        ("GET", "/nowhere", "404"),
        ("GET", "/onnxd/v1/models", "200"),
        ("POST", INFER, "400"),
    ],
)
def test_every_route_is_logged_under_an_id_of_its_own(server, method, path, status):
    made_up = call(server, method, path).headers["X-Request-Id"]
    (line,) = lines(server, request_id=made_up)
    assert (line["route"], line["status"]) == (f"{method} {path}", status)
    assert ("error" in line) == (status != "200")


def test_grpc_calls_are_logged(server):
    message = raw_request("double", "x", X, "FP32")
    message.id = "g-1"
    reply, done = server.rpc("ModelInfer").with_call(message)
    (line,) = lines(server, request_id="g-1")
    assert ("x-request-id", "g-1") in done.trailing_metadata()
    assert (line["route"], line["status"], line["version"]) == (f"{SERVICE}/ModelInfer", "OK", "1")
    assert (line["bytes_in"], line["bytes_out"]) == (message.ByteSize(), reply.ByteSize())
    with refused("NOT_FOUND"):
        server.client.get_model_config("absent", headers={"x-request-id": "g-2"})
    lines(server, request_id="g-2", model="absent", status="NOT_FOUND")
    lines(server, route="/onnxd.v1.Admin/UploadModel", status="OK")
    with refused("UNIMPLEMENTED"):
        server.channel.unary_unary("/no.Such/Method")(b"")
    lines(server, route="/no.Such/Method", status="UNIMPLEMENTED")


def test_a_grpc_stream_has_a_line_for_each_request_and_one_for_itself(server):
    good, bad = raw_request("double", "x", X, "FP32"), raw_request("double", "z", X, "FP32")
    good.id, bad.id = "s-1", "s-2"
    replies = list(server.rpc("ModelStreamInfer")(iter([good, bad])))
    lines(server, request_id="s-1", status="OK", bytes_out=replies[0].ByteSize())
    lines(server, request_id="s-2", status="INVALID_ARGUMENT", model="double")
    lines(server, route=f"{SERVICE}/ModelStreamInfer", bytes_in=good.ByteSize() + bad.ByteSize())


def test_a_streamed_response_is_logged_at_its_end(server):
    body = {"model": "llama", "prompt": STORY, "max_tokens": 5, "stream": True}
    reply = call(server, "POST", "/v1/completions", body)
    (line,) = lines(server, request_id=reply.headers["X-Request-Id"])
    assert (line["model"], line["status"], line["bytes_out"]) == ("llama", "200", len(reply.body))


def test_a_cancelled_call_is_logged(server):
    server.add("counter", counter())
    running = send(server, count_request(FOREVER))
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 1)
    running.cancel()
    lines(server, model="counter", status="CANCELLED")


def test_users_text_cannot_forge_a_line_a_field_or_a_header(start):
    server = start("--access-log")
    server.add("double", scale(2))
    forged = 'é" status="1"\r\nEvil: \x1b[2J\\'
    reply = call(server, "POST", INFER, {"id": forged, "inputs": [ROW]})
    assert reply.json["id"] == forged and "Evil" not in reply.headers
    message = raw_request("double", "x", X, "FP32")
    message.id = forged
    server.rpc("ModelInfer")(message)
    assert server.stop() == 0
    logged = [line for line in server.log.splitlines() if 'model="double" version="1"' in line]
    fields = [dict(re.findall(r' (\w+)=("(?:[^"\\]|\\.)*"|\d+)', line)) for line in logged]
    assert [json.loads(each["request_id"]) for each in fields] == [forged, forged]
    assert [each["status"] for each in fields] == ['"200"', '"OK"']


def test_without_the_flag_there_is_no_line_and_no_id(start):
    server = start()
    assert "X-Request-Id" not in call(server, "GET", "/v2").headers
    assert server.stop() == 0 and "access:" not in server.log


def test_log_settings_take_effect(start):
    server = start()
    server.add("double", scale(2))
    wrong = {"inputs": [ROW | {"name": "z"}]}
    with tritonclient.http.InferenceServerClient(server.http_address) as rest:
        initial = {"log_info": True, "log_warning": True, "log_error": True, "log_file": ""}
        initial |= {"log_verbose_level": 0, "log_format": "default"}
        assert rest.get_log_settings() == initial
        call(server, "POST", INFER, wrong)
        assert "failed a request" not in server.log
        changes = {"log_verbose_level": 1, "log_info": False}
        assert server.client.update_log_settings(changes).settings["log_verbose_level"].uint32_param
        assert rest.update_log_settings({"log_format": "ISO8601"}) == (
            initial | changes | {"log_format": "ISO8601"}
        )
    call(server, "POST", INFER, wrong)
    server.add("quiet", scale(3))
    assert "failed a request" in server.log and "quiet" not in server.log
    assert "action=log-settings result=ok info=false" in server.log
    for key, value in [("log_file", "other"), ("log_info", 1), ("log_format", "xml"), ("x", 1)]:
        call(server, "POST", "/v2/logging", {"log_error": False, key: value}).assert_error(400, key)
    assert server.client.get_log_settings().settings["log_error"].bool_param


def test_reading_settings_is_open_but_changing_them_is_an_admin_call(start):
    server = start(env={"ONNXD_ADMIN_TOKEN": "secret"})
    admin = {"Authorization": "Bearer secret"}
    for path, change in [
        ("/v2/logging", {"log_info": True}),
        ("/v2/trace/setting", {"trace_rate": "5"}),
    ]:
        assert call(server, "GET", path).status == call(server, "POST", path, {}).status == 200
        call(server, "POST", path, change).assert_error(401, "admin")
        assert call(server, "POST", path, change, admin).json.items() >= change.items()
    assert server.rpc("TraceSetting")(request("TraceSetting")).settings["trace_rate"].value == ["5"]
    with refused("UNAUTHENTICATED"):
        server.client.update_trace_settings(settings={"trace_rate": "6"})
    with refused("UNAUTHENTICATED"):
        server.client.update_log_settings({"log_info": False})
