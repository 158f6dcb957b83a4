"""Streamed replies on the wire: framing, disconnects, slow readers and shutdown."""

import contextlib
import http.client
import queue
import signal
import ssl
import time

import grpc
import numpy as np
import pytest

from tests.e2e.event_streams import (
    ENDLESS,
    FLOOD,
    STORY,
    OpenStream,
    completion_text,
    oracle,
    outcomes,
    parse_events,
    wire,
    write_store,
)
from tests.e2e.rest_client import call, connect, read_to_end
from tests.e2e.serving_models import make_identity, scale
from tests.support.server import Server, request, wait_until

PATH = "/v1/completions"
TELL = {"model": "llama", "prompt": STORY, "max_tokens": 100, "stream": True}
WORDY = {"model": "wordy", "prompt": STORY}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("store"), "llama", "slow", "wordy")


@pytest.fixture(scope="module")
def server(store):
    with Server(store, "--threads=2") as running:
        running.add("double", scale(2))
        yield running


@pytest.fixture(scope="module")
def story(server):
    return oracle(server, "llama").complete(STORY, 100).text


@contextlib.contextmanager
def cancels_one(server, model):
    successes, failures = outcomes(server, model)
    yield
    wait_until(lambda: sum(outcomes(server, model)) > successes + failures)
    assert outcomes(server, model) == (successes, failures + 1)


def whole_flood(server):
    """Its text. A flood that began before it would have ended too, had that not been paused."""
    successes, failures = outcomes(server, "wordy")
    text = call(server, "POST", PATH, WORDY | FLOOD).json["choices"][0]["text"]
    assert len(text) > 10e6
    assert outcomes(server, "wordy") == (successes + 1, failures)
    return text


class TestHttp:
    def test_chunks_are_not_compressed_and_the_connection_goes_on(self, server, story):
        with connect(server) as connection:
            for _ in range(2):
                connection.sendall(wire(PATH, TELL, "Accept-Encoding: gzip"))
                response = http.client.HTTPResponse(connection)
                response.begin()
                assert response.headers["Transfer-Encoding"] == "chunked"
                assert response.headers["Cache-Control"] == "no-cache"
                assert not {"Content-Length", "Content-Encoding"} & set(response.headers)
                assert completion_text(parse_events(response.read())) == story

    def test_a_pipelined_request_is_answered_after_the_stream(self, server):
        connection = connect(server)
        probe = b"GET /v2/health/live HTTP/1.1\r\nConnection: close\r\n\r\n"
        connection.sendall(wire(PATH, TELL) + probe)
        stream, after = read_to_end(connection).split(b"data: [DONE]\n\n\r\n0\r\n\r\n")
        assert stream.startswith(b"HTTP/1.1 200") and after.endswith(b'{"live":true}')

    def test_http_1_0_gets_no_chunks(self, server, story):
        connection = connect(server)
        connection.sendall(wire(PATH, TELL, "Connection: keep-alive", version="1.0"))
        head, body = read_to_end(connection).split(b"\r\n\r\n", 1)
        assert b"Connection: close" in head and b"chunked" not in head and b"Length" not in head
        assert completion_text(parse_events(body)) == story

    def test_events_come_as_they_are_made_and_a_disconnect_cancels(self, server):
        with cancels_one(server, "slow"), OpenStream(server, ENDLESS) as stream:
            assert next(stream.events())["choices"][0]["text"]

    @pytest.mark.parametrize("unread", [b"", b"GET /v2 HTTP/1.1\r\n\r\n"], ids=["", "pipelined"])
    def test_a_disconnect_cancels_a_request_that_does_not_stream(self, server, unread):
        with cancels_one(server, "slow"), connect(server) as connection:
            connection.sendall(wire(PATH, ENDLESS))
            for part in unread[:4], unread[4:]:
                # The server reads what has come while it answers this.
                assert call(server, "POST", PATH, TELL).status == 200
                connection.sendall(part)

    def test_tls(self, start, store, tmp_path, story):
        certificate, key = make_identity(tmp_path, "server")
        secure = start(f"--tls-cert-file={certificate}", f"--tls-key-file={key}", repository=store)
        tls = ssl.create_default_context(cafile=certificate)
        with OpenStream(secure, TELL, tls) as stream:
            assert completion_text(list(stream.events())) == story
        with cancels_one(secure, "slow"), OpenStream(secure, ENDLESS, tls) as stream:
            next(stream.events())

    def test_a_slow_reader_pauses_its_request_and_misses_nothing(self, server):
        with OpenStream(server, WORDY | FLOOD) as stream:
            whole = whole_flood(server)
            is_same = completion_text(parse_events(stream.response.read())) == whole
        assert is_same

    def test_the_idle_timeout_ends_only_a_stream_that_is_not_read(self, start, store):
        strict = start("--idle-timeout-seconds=1", repository=store)
        with cancels_one(strict, "wordy"), OpenStream(strict, WORDY | FLOOD) as unread:
            with OpenStream(strict, ENDLESS) as healthy:
                end = time.monotonic() + 1.5
                for event in healthy.events():
                    if event == "[DONE]" or time.monotonic() > end:
                        break
                assert outcomes(strict, "slow")[1] == 0
            wait_until(lambda: outcomes(strict, "wordy")[1] == 1)
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                unread.response.read()

    def test_shutdown_lets_a_stream_finish(self, start, store):
        stopping = start(repository=store)
        with OpenStream(stopping, ENDLESS | {"max_tokens": 150}) as stream:
            stopping.process.send_signal(signal.SIGTERM)
            *_, last, done = stream.events()
            assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
            assert stopping.process.wait(60) == 0

    def test_a_late_error_is_the_last_event(self, start, store):
        stopping = start("--exit-timeout-secs=0", repository=store)
        with OpenStream(stopping, ENDLESS) as stream:
            stopping.process.send_signal(signal.SIGTERM)
            first, *_, last = stream.events()
            stopping.process.wait(60)
        assert first["choices"] and last["error"]["type"] == "server_error"


def generate(model, name, **parameters):
    kinds = {bool: "bool_param", int: "int64_param"}
    return request(
        "ModelInfer",
        model_name=model,
        id=name,
        inputs=[{"name": "text_input", "datatype": "BYTES", "shape": [1]}],
        raw_input_contents=[len(STORY).to_bytes(4, "little") + STORY.encode()],
        parameters={
            key: {kinds[type(value)]: value}
            for key, value in ({"stream": True} | parameters).items()
        },
    )


def double(name, **parameters):
    return request(
        "ModelInfer",
        model_name="double",
        id=name,
        inputs=[{"name": "x", "datatype": "FP32", "shape": [1, 3]}],
        raw_input_contents=[np.ones(3, np.float32).tobytes()],
        parameters=parameters,
    )


def text_of(responses):
    return "".join(r.raw_output_contents[0][4:].decode() for r in responses if r.outputs)


def is_final(response):
    assert "triton_final_response" in response.parameters
    return response.parameters["triton_final_response"].bool_param


def answers(server, *requests):
    return [message.infer_response for message in server.rpc("ModelStreamInfer")(iter(requests))]


def open_call(server, *requests):
    """A call on a channel with a fixed window, which fills soon if nobody reads."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
    usual, server.channel = server.channel, grpc.insecure_channel(server.grpc_address, options)
    try:
        return server.rpc("ModelStreamInfer")(iter(requests))
    finally:
        server.channel = usual


class TestGrpc:
    def test_only_the_last_piece_of_each_request_is_final(self, server, story):
        responses = answers(server, *(generate("llama", name) for name in "abc"))
        for name in "abc":
            *pieces, last = own = [response for response in responses if response.id == name]
            assert text_of(own) == story
            assert len(pieces) > 10 and not any(map(is_final, pieces)) and is_final(last)
            assert [output.name for output in last.outputs] == ["text_output", "finish_reason"]

    def test_an_empty_final_response(self, server, story):
        wanted = generate("llama", "a", triton_enable_empty_final_response=True)
        *pieces, last = answers(server, wanted)
        assert text_of(pieces) == story and not any(map(is_final, pieces))
        assert (last.id, is_final(last), list(last.outputs)) == ("a", True, [])

    def test_one_reply_without_a_stream(self, server, story):
        (response,) = answers(server, generate("llama", "a", stream=False))
        assert (text_of([response]), is_final(response)) == (story, True)
        assert text_of([server.rpc("ModelInfer")(generate("llama", "a"))]) == story

    def test_a_graph_ignores_the_parameter(self, server):
        asks = {"stream": {"bool_param": True}}
        slow = generate("slow", "a", stream=False, max_tokens=50)
        responses = answers(server, slow, double("b", **asks), double("c", **asks))
        assert [(r.id, is_final(r)) for r in responses] == [(name, True) for name in "abc"]

    def test_streams_hold_back_no_other_request_and_are_cancelled_with_the_call(self, server):
        with cancels_one(server, "slow"):
            requests = [generate("slow", "endless"), generate("llama", "short")]
            requests += [double(str(index)) for index in range(100)]
            call = server.rpc("ModelStreamInfer")(iter(requests))
            ended = []
            while len(ended) < 101:
                response = next(call).infer_response
                ended += [response.id] if is_final(response) else []
            call.cancel()
        ended.remove("short")
        assert ended == [str(index) for index in range(100)]

    def test_an_error_ends_only_its_request(self, server, story):
        requests = generate("llama", "bad", n=2), generate("llama", "good")
        failed, *rest = server.rpc("ModelStreamInfer")(iter(requests))
        assert "not supported" in failed.error_message
        assert failed.infer_response.id == "bad" and is_final(failed.infer_response)
        assert text_of(message.infer_response for message in rest) == story
        metadata = [("triton_grpc_error", "true")]
        with pytest.raises(grpc.RpcError) as ended:
            list(server.rpc("ModelStreamInfer")(iter(requests), metadata=metadata))
        assert ended.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    def test_a_slow_reader_pauses_its_request_and_misses_nothing(self, server):
        call = open_call(server, generate("wordy", "a", **FLOOD))
        first = next(call)
        whole = whole_flood(server)
        is_same = text_of(message.infer_response for message in [first, *call]) == whole
        assert is_same

    def test_the_idle_timeout_ends_a_call_that_is_not_read(self, start, store):
        strict = start("--idle-timeout-seconds=1", repository=store)
        with cancels_one(strict, "wordy"):
            call = open_call(strict, generate("wordy", "a", **FLOOD))
        assert "does not read its reply" in strict.log
        call.cancel()

    def test_shutdown_lets_a_stream_finish(self, start, store):
        stopping, requests, responses = start(repository=store), queue.Queue(), []
        requests.put(generate("slow", "a", max_tokens=150))
        call = stopping.rpc("ModelStreamInfer")(iter(requests.get, None))
        next(call)
        stopping.process.send_signal(signal.SIGTERM)
        with pytest.raises(grpc.RpcError) as ended:
            responses.extend(call)
        requests.put(None)
        assert ended.value.code() == grpc.StatusCode.UNAVAILABLE
        assert is_final(responses[-1].infer_response) and not responses[-1].error_message
        assert stopping.process.wait(60) == 0
