"""OpenTelemetry spans, and Triton's trace settings. Every export goes to a collector made here."""

import secrets
import socket
import ssl
import subprocess
import time

import numpy as np
import pytest
import tritonclient.http

from tests.e2e.mock_collector import Collector
from tests.e2e.pipeline_models import chain, diamond_repository
from tests.e2e.rest_client import ROW, call, write_files
from tests.e2e.serving_models import raw_request, refused, scale
from tests.support.server import Server, wait_until

X = {"x": np.ones((1, 3), np.float32)}
INFER = "/v2/models/double/infer"
PARENT = "00f067aa0ba902b7"
SOON = {"OTEL_BSP_SCHEDULE_DELAY": "5"}


@pytest.fixture
def collector():
    with Collector() as running:
        yield running


@pytest.fixture
def serve(start):
    def serve_double(*flags, **options):
        server = start(*flags, **options)
        server.add("double", scale(2))
        return server

    return serve_double


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    flags = ["--trace-config=mode=opentelemetry", "--trace-config=opentelemetry,resource=team=a=b"]
    with Collector() as sink, Server(tmp_path_factory.mktemp("s"), *flags, *sink.flags()) as server:
        server.add("double", scale(2))
        yield server, sink


def new_trace(flags="01"):
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{PARENT}-{flags}"}


def post(server, headers=None, path=INFER, **body):
    return call(server, "POST", path, {"inputs": [ROW], **body}, headers)


def over_rest(server, headers):
    assert post(server, headers, id="mine").status == 200


def over_grpc(server, headers):
    message = raw_request("double", "x", X["x"], "FP32")
    message.id = "mine"
    server.rpc("ModelInfer")(message, metadata=list(headers.items()))


def over_a_stream(server, headers):
    message = raw_request("double", "x", X["x"], "FP32")
    message.id = "mine"
    (reply,) = server.rpc("ModelStreamInfer")(iter([message]), metadata=list(headers.items()))
    assert not reply.error_message


def as_a_table(server, headers):
    headers |= {"X-Request-Id": "mine"}
    reply = call(server, "POST", "/v1/models/double:predict", {"instances": [[1, 2, 3]]}, headers)
    assert reply.status == 200


def calls_traced(server, collector):
    """Stops the server, which sends what it has left."""
    assert server.stop() == 0
    return [span for span in collector.spans if span.name == "InferRequest"]


@pytest.mark.parametrize("send", [over_rest, over_grpc, over_a_stream, as_a_table])
def test_a_call_continues_its_callers_trace(traced, send):
    server, collector = traced
    trace, headers = new_trace()
    before = time.time_ns()
    send(server, headers | {"tracestate": "vendor=7"})
    spans = {span.name: span for span in collector.trace(trace)}
    assert sorted(spans) == ["InferRequest", "compute", "double", "queue"]
    root, model, queue, compute = (spans[n] for n in ["InferRequest", "double", "queue", "compute"])
    assert [span.parent for span in (root, model, queue)] == [PARENT, root.id, model.id]
    assert compute.parent == model.id and len({span.id for span in spans.values()}) == 4
    times = [root.start, model.start, queue.start, queue.end, compute.start, compute.end]
    times += [model.end, root.end]
    assert times == sorted(times) and abs(root.start - before) < 60e9
    assert (root.kind, model.kind, root.state, root.error) == (2, 1, "vendor=7", None)
    assert root.attributes["triton.request_id"] == "mine"
    assert model.attributes == {"triton.model_name": "double", "triton.model_version": 1}
    assert (root.resource["service.name"], root.resource["team"]) == ("onnxd", "a=b")
    path, sent = collector.posts[0]
    assert (path, sent["Content-Type"]) == ("/v1/traces", "application/x-protobuf")


def test_each_step_of_an_ensemble_has_its_spans(start, collector, tmp_path):
    write_files(
        tmp_path / "store", diamond_repository() | {"outer/config.pbtxt": chain("triple", "inner")}
    )
    inner = chain("double").replace('"IN"', '"x"').replace('"OUT"', '"y"')
    write_files(tmp_path / "store", {"inner/config.pbtxt": inner})
    server = start(*collector.flags())

    def tree(model):
        trace, headers = new_trace()
        path = f"/v2/models/{model}/infer"
        assert post(server, headers, path, inputs=[ROW | {"name": "IN"}]).status == 200
        spans = collector.trace(trace)

        def below(parent):
            return {span.name: below(span.id) for span in spans if span.parent == parent}

        return below(PARENT)["InferRequest"]

    run = {"queue": {}, "compute": {}}
    assert tree("a-diamond") == {"a-diamond": {"double": run, "triple": run, "add": run}}
    assert tree("outer") == {"outer": {"triple": run, "inner": {"double": run}}}


def test_failures_are_marked(traced):
    server, collector = traced
    trace, headers = new_trace()
    assert post(server, headers, inputs=[ROW | {"name": "z"}]).status == 400
    errors = {span.name: span.error for span in collector.trace(trace)}
    assert sorted(errors) == ["InferRequest", "double"] and '"z"' in errors["double"]
    trace, headers = new_trace()
    assert post(server, headers, "/v2/models/%FF%0A/infer").status == 404
    (root,) = collector.trace(trace)
    assert "unknown model" in root.error


def test_only_a_valid_and_sampled_parent_is_followed(traced):
    server, collector = traced
    trace = "ab" * 16
    for header in [
        f"00-{trace}-{PARENT}-00",
        f"00-{trace.upper()}-{PARENT}-01",
        f"00-{'0' * 32}-{PARENT}-01",
        f"00-{trace}-{'0' * 16}-01",
        f"ff-{trace}-{PARENT}-01",
        f"00-{trace}-{PARENT}-01-more",
        f"00-{trace}-{PARENT}",
    ]:
        assert post(server, {"traceparent": header}).status == 200
    last, headers = new_trace("03")
    post(server, headers)
    collector.trace(last)
    assert not {trace, "0" * 32} & {span.trace for span in collector.spans}


def test_rate_and_count_choose_among_calls_without_a_parent(serve, collector):
    server = serve(*collector.flags(), "--trace-rate=3", "--trace-count=2")
    for number in range(1, 13):
        post(server, id=str(number))
    assert server.client.get_trace_settings().settings["trace_count"].value == ["0"]
    wait_until(lambda: len(collector.spans) == 8)
    roots = calls_traced(server, collector)
    assert [(s.attributes["triton.request_id"], s.parent) for s in roots] == [("3", ""), ("6", "")]
    assert roots[0].trace != roots[1].trace


def test_the_variables_alone_turn_tracing_on(serve, collector):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/base/",
        "OTEL_EXPORTER_OTLP_HEADERS": "api-key=a%20b, broken=x%0D%0Ay",
        "OTEL_SERVICE_NAME": "ranker",
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=loses,zone=b",
    }
    post(serve(env=env | SOON))
    wait_until(lambda: collector.spans)
    path, headers = collector.posts[0]
    assert (path, headers["api-key"], headers["broken"]) == ("/base/v1/traces", "a b", None)
    assert collector.spans[0].resource.items() >= {"service.name": "ranker", "zone": "b"}.items()


def test_a_ratio_decides_by_the_trace_id(serve, collector):
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/exact", **SOON}
    server = serve(
        env=env | {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": ".5"}
    )
    for trace, flags in [("f" * 32, "01"), ("1" * 32, "00")]:
        post(server, {"traceparent": f"00-{trace}-{PARENT}-{flags}"})
    collector.trace("1" * 32)
    assert {span.trace for span in collector.spans} == {"1" * 32}
    assert collector.posts[0][0] == "/exact"


@pytest.mark.parametrize(
    "off", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}]
)
def test_variables_that_turn_it_off(serve, collector, off):
    server = serve(env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, **SOON, **off})
    post(server, new_trace()[1])
    assert "onnxd_exported_spans_total" not in server.metrics_text()
    assert ("http/protobuf" in server.log) == ("OTEL_EXPORTER_OTLP_PROTOCOL" in off)
    assert calls_traced(server, collector) == []


def test_the_mode_alone_means_the_usual_endpoint(start):
    # The level is off and no model is asked, so there is nothing to send.
    server = start("--trace-config=mode=opentelemetry", "--trace-config=level=OFF")
    assert "exporting spans to http://localhost:4318" in server.log


def test_a_collector_is_verified_against_the_given_authority(serve, tmp_path):
    request = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1
        -subj /CN=collector -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"""
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    with Collector(tls) as collector:
        wary = serve(*collector.flags())
        post(wary, new_trace()[1])
        wait_until(lambda: "not trusted" in wary.log)
        trust = {"OTEL_EXPORTER_OTLP_CERTIFICATE": str(tmp_path / "tls.crt")}
        trace, headers = new_trace()
        post(serve(*collector.flags(), env=trust), headers)
        assert collector.trace(trace) == collector.spans


@pytest.mark.parametrize(
    ("statuses", "reply", "posts", "dropped"),
    [([503, 429], b"", 3, 0), ([500], b"", 1, 4), ([], b"\x0a\x02\x08\x03", 1, 3)],
)
def test_only_passing_failures_are_retried(serve, collector, statuses, reply, posts, dropped):
    collector.statuses, collector.reply = list(statuses), reply
    batch = ["bsp_schedule_delay=600000", "bsp_max_export_batch_size=4"]
    server = serve(*collector.flags(), *(f"--trace-config=opentelemetry,{s}" for s in batch))
    post(server, new_trace()[1])
    names = ["onnxd_exported_spans_total", "onnxd_dropped_spans_total"]
    wait_until(lambda: [server.metric(name) for name in names] == [4 - dropped, dropped])
    assert len(collector.posts) == posts


def test_a_stalled_collector_holds_up_neither_requests_nor_the_exit(serve, collector):
    collector.answering.clear()
    # Longer than this test may wait for the exit.
    env = {"OTEL_EXPORTER_OTLP_TIMEOUT": "600000", "OTEL_BSP_MAX_QUEUE_SIZE": "8"}
    server = serve(*collector.flags(), "--trace-rate=1", env=env)
    for _ in range(20):
        assert post(server).status == 200
    # One batch is on its way, and the queue is full.
    assert 80 - 16 <= server.metric("onnxd_dropped_spans_total") <= 80 - 8
    assert server.stop() == 0


def test_a_dead_collector_is_reported_once(serve):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        server = serve(env=env | SOON)
        post(server)
        wait_until(lambda: "cannot export spans" in server.log)
        assert post(server).status == 200
        assert server.stop() == 0 and server.log.count("cannot export spans") == 1


def test_trace_settings_change_what_is_traced(serve, collector):
    server = serve(*collector.flags(), "--trace-level=OFF")
    server.add("other", scale(3))
    with tritonclient.http.InferenceServerClient(server.http_address) as rest:
        initial = {"trace_level": ["OFF"], "trace_rate": "1000", "trace_count": "-1"}
        initial["trace_mode"] = "opentelemetry"
        assert rest.get_trace_settings() == initial
        post(server, new_trace()[1], id="off")

        own = {"trace_level": ["TIMESTAMPS"], "trace_rate": "1"}
        changed = server.client.update_trace_settings("double", own)
        assert changed.settings["trace_rate"].value == ["1"]
        assert (rest.get_trace_settings("double"), rest.get_trace_settings()) == (
            initial | own,
            initial,
        )
        post(server, id="on")
        post(server, path="/v2/models/other/infer", id="other")

        rest.update_trace_settings(settings={"trace_rate": "7"})
        assert rest.update_trace_settings("double", {"trace_rate": None})["trace_rate"] == "7"
        server.client.update_trace_settings("double", {"trace_level": None})
        server.client.update_trace_settings(settings={"trace_rate": None})
        assert rest.get_trace_settings("double") == initial
    wait_until(lambda: len(collector.spans) == 4)
    assert [s.attributes["triton.request_id"] for s in calls_traced(server, collector)] == ["on"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"trace_file": "out.json"},
        {"trace_level": ["TENSORS"]},
        {"trace_mode": "triton"},
        {"trace_rate": "-1"},
        {"rate": "1"},
    ],
)
def test_a_wrong_setting_changes_nothing(traced, wrong):
    server, _ = traced
    before = server.client.get_trace_settings()
    with refused("INVALID_ARGUMENT", *wrong):
        server.client.update_trace_settings(settings={"trace_count": "5", **wrong})
    call(server, "POST", "/v2/trace/setting", wrong).assert_error(400, *wrong)
    call(server, "GET", "/v2/models/absent/trace/setting").assert_error(404, "absent")
    assert server.client.get_trace_settings() == before
