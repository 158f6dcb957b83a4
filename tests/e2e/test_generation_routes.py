"""The forms of the routes that generate text, and `onnxd infer`. ONNX Runtime gives the text."""

import json
import os
import pty
import signal
import subprocess
import wave

import numpy as np
import pytest

from tests.e2e.event_streams import (
    QUESTION,
    STORY,
    completion_text,
    lengthen_words,
    oracle,
    outcomes,
    parse_events,
    write_store,
)
from tests.e2e.rest_client import CLEAN_ENV, call, onnxd
from tests.e2e.serving_models import scale
from tests.support.server import ONNXD, Server, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# A good request for each route.
REQUESTS = {
    CHAT: {"messages": QUESTION},
    COMPLETIONS: {"prompt": STORY},
    f"/models/llama{CHAT}": {"messages": QUESTION},
    f"/models/llama{COMPLETIONS}": {"prompt": STORY},
    "/v2/models/llama/generate": {"text_input": STORY},
    "/v2/models/llama/versions/1/generate_stream": {"text_input": STORY},
    "/models/llama": {"inputs": STORY},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = write_store(tmp_path_factory.mktemp("store"), "llama", "gpt2", "slow", "whisper")
    with Server(store, "--threads=2") as running:
        running.add("double", scale(2))
        yield running


@pytest.fixture(scope="module")
def story(server):
    return oracle(server, "llama").complete(STORY, 100)


@pytest.fixture(scope="module")
def answer(server):
    return oracle(server, "llama").chat(QUESTION, 24)


def post(server, path, **body):
    reply = call(server, "POST", path, {"model": "llama"} | body)
    assert reply.status == 200, reply.body
    is_stream = reply.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    return parse_events(reply.body) if is_stream else reply.json


def refusal(server, path, status=400, **body):
    reply = call(server, "POST", path, {"model": "llama"} | body)
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/json"), reply.body
    return reply.json["error"]


def assert_usage(usage, wanted):
    prompt, written = len(wanted.prompt_tokens), len(wanted.tokens)
    assert 0 <= usage.pop("prompt_tokens_details")["cached_tokens"] <= prompt
    assert usage == {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
    }


class TestChat:
    def test_a_whole_reply(self, server, answer):
        reply = post(server, CHAT, messages=QUESTION, max_completion_tokens=24, user="u", n=1)
        assert (reply["object"], reply["model"]) == ("chat.completion", "llama")
        assert reply["id"].startswith("chatcmpl-") and reply["created"] > 1.7e9
        message = {"role": "assistant", "content": answer.text}
        choice = {"index": 0, "message": message, "logprobs": None}
        assert reply["choices"] == [choice | {"finish_reason": answer.finish_reason}]
        assert_usage(reply["usage"], answer)

    def test_a_stream_has_the_role_the_text_and_the_reason(self, server, answer):
        *events, done = post(server, CHAT, messages=QUESTION, max_tokens=24, stream=True)
        assert done == "[DONE]"
        assert len({(event["id"], event["created"]) for event in events}) == 1
        assert {event["object"] for event in events} == {"chat.completion.chunk"}
        assert not any("usage" in event for event in events)
        first, *middle, last = (event["choices"][0] for event in events)
        assert first["delta"] == {"role": "assistant", "content": ""}
        assert len(middle) > 1
        assert "".join(choice["delta"]["content"] for choice in middle) == answer.text
        assert {choice["finish_reason"] for choice in [first, *middle]} == {None}
        assert (last["delta"], last["finish_reason"]) == ({}, answer.finish_reason)

    def test_usage_can_end_a_stream(self, server, answer):
        options = {"max_tokens": 24, "stream": True, "stream_options": {"include_usage": True}}
        *events, last, _ = post(server, CHAT, messages=QUESTION, **options)
        assert {event["usage"] for event in events} == {None}
        assert last["choices"] == []
        assert_usage(last["usage"], answer)

    def test_content_may_be_parts_and_hold_any_character(self, server):
        text = 'a "b" \\ \t é 東京 \x01'
        parts = [{"role": "user", "content": [{"type": "text", "text": text}], "name": None}]
        wanted = oracle(server, "llama").chat([{"role": "user", "content": text}], 8)
        reply = post(server, CHAT, messages=parts, max_tokens=8)
        assert reply["choices"][0]["message"]["content"] == wanted.text
        assert_usage(reply["usage"], wanted)

    def test_the_next_turn_reports_cached_tokens(self, server):
        messages = [{"role": "user", "content": "the old road " * 30}]
        post(server, CHAT, messages=messages, max_tokens=1)
        messages += [{"role": "assistant", "content": "far"}, *QUESTION]
        usage = post(server, CHAT, messages=messages, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 64

    def test_streamed_logprobs_equal_whole_ones(self, server):
        options = {"messages": QUESTION, "max_tokens": 24, "logprobs": True, "top_logprobs": 2}
        whole = post(server, CHAT, **options)["choices"][0]["logprobs"]["content"]
        parts = [
            e["choices"][0]["logprobs"] for e in post(server, CHAT, stream=True, **options)[:-1]
        ]
        streamed = [item for part in parts if part for item in part["content"]]
        assert whole and {len(item["top_logprobs"]) for item in whole} == {2}
        assert [item["bytes"] for item in streamed] == [item["bytes"] for item in whole]

    def test_a_model_with_no_template_points_to_completions(self, server):
        assert "completions" in refusal(server, CHAT, model="gpt2", messages=QUESTION)["message"]


class TestCompletions:
    def test_sixteen_tokens_by_default(self, server):
        wanted = oracle(server, "llama").complete(STORY, 16)
        reply = post(server, COMPLETIONS, prompt=STORY, model="some-org/llama")
        assert reply["object"] == "text_completion" and reply["id"].startswith("cmpl-")
        choice = {"index": 0, "text": wanted.text, "logprobs": None, "finish_reason": "length"}
        assert reply["choices"] == [choice]
        assert_usage(reply["usage"], wanted)

    def test_every_form_of_one_prompt(self, server, story):
        for prompt in [STORY], story.prompt_tokens, [story.prompt_tokens]:
            (choice,) = post(server, COMPLETIONS, prompt=prompt, max_tokens=100)["choices"]
            assert (choice["text"], choice["finish_reason"]) == (story.text, "stop")

    def test_a_stream_equals_the_whole(self, server, story):
        events = post(server, COMPLETIONS, prompt=STORY, max_tokens=100, stream=True)
        assert completion_text(events) == story.text
        *reasons, last = [event["choices"][0]["finish_reason"] for event in events[:-1]]
        assert (set(reasons), last) == ({None}, "stop")

    @pytest.mark.parametrize("stream", [False, True])
    def test_logprobs_come_as_columns(self, server, stream):
        model = oracle(server, "llama")
        wanted = model.complete(STORY, 12)
        logits = model.logits(wanted.prompt_tokens + wanted.tokens[:-1])[-12:].astype(np.float64)
        best = logits.max(1) - np.log(np.exp(logits).sum(1))
        reply = post(server, COMPLETIONS, prompt=STORY, max_tokens=12, logprobs=3, stream=stream)
        parts = [event["choices"][0]["logprobs"] for event in (reply[:-1] if stream else [reply])]
        columns = {key: [value for part in parts for value in part[key]] for key in parts[0]}
        assert columns["tokens"] == [model.tokenizer.decode([token]) for token in wanted.tokens]
        np.testing.assert_allclose(columns["token_logprobs"], best, atol=1e-3)
        for token, logprob, others in zip(
            columns["tokens"], columns["token_logprobs"], columns["top_logprobs"], strict=True
        ):
            assert others[token] == logprob == max(others.values()) and len(others) <= 3
        assert columns["text_offset"][:2] == [0, len(columns["tokens"][0])]
        assert columns["text_offset"] == sorted(columns["text_offset"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "word"),
    [
        (CHAT, {}, "messages"),
        (CHAT, {"messages": "hello"}, "messages"),
        (CHAT, {"messages": QUESTION, "n": 2}, '"n"'),
        (CHAT, {"messages": QUESTION, "tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"messages": QUESTION, "stream_options": {"include_usage": 1}}, "include_usage"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 2**20 + "a"}]}, "--max-text-bytes"),
        (CHAT, {"messages": QUESTION, "model": "double"}, "generates text"),
        (CHAT, {"messages": QUESTION, "model": None}, '"gpt2", "llama"'),
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": 5}, "token ids"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "2 prompts"),
        (COMPLETIONS, {"prompt": [1, "b"]}, "mixes"),
        (COMPLETIONS, {"prompt": [1, 10**6]}, "vocabulary"),
        (COMPLETIONS, {"prompt": "a", "echo": True}, "echo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_early_error_is_a_plain_one_in_openais_form(server, path, body, word, stream):
    error = refusal(server, path, stream=stream, **body)
    assert word in error.pop("message")
    assert error == {"type": "invalid_request_error", "param": None, "code": None}


@pytest.mark.parametrize("stream", [False, True])
def test_errors_that_have_a_code(server, stream):
    long = "the cat " * 400
    for path, body in [
        (COMPLETIONS, {"prompt": long}),
        (CHAT, {"messages": [{"role": "user", "content": long}]}),
    ]:
        assert refusal(server, path, stream=stream, **body)["code"] == "context_length_exceeded"
        assert refusal(server, path, 404, model="nobody", **body)["code"] == "model_not_found"


class TestTriton:
    @pytest.mark.parametrize(
        "options",
        [
            {"max_tokens": 100},
            {"parameters": {"max_tokens": 100, "stream": True, "priority": 1}},
            {"sampling_parameters": json.dumps({"max_tokens": "100"})},
        ],
    )
    def test_generate_gives_one_reply(self, server, story, options):
        reply = post(server, "/v2/models/llama/generate", text_input=STORY, **options)
        names = {"model_name": "llama", "model_version": "1"}
        assert reply == names | {"text_output": story.text, "finish_reason": "stop"}

    def test_generate_stream(self, server, story):
        path = "/v2/models/llama/versions/1/generate_stream"
        events = post(server, path, text_input=STORY, id="7", parameters={"max_tokens": 100})
        assert len(events) > 10 and {event["id"] for event in events} == {"7"}
        assert "".join(event["text_output"] for event in events) == story.text
        assert [event for event in events if "finish_reason" in event] == events[-1:]

    @pytest.mark.parametrize("verb", ["generate", "generate_stream"])
    def test_errors(self, server, verb):
        assert "text_input" in refusal(server, f"/v2/models/llama/{verb}")
        assert "no task" in refusal(server, f"/v2/models/double/{verb}", text_input="a")
        assert "2" in refusal(server, f"/v2/models/llama/versions/2/{verb}", 404, text_input="a")

    def test_infer_gives_one_reply_even_if_asked_for_a_stream(self, server, story):
        prompt = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [STORY]}
        flag = {"name": "stream", "datatype": "BOOL", "shape": [1], "data": [True]}
        parameters = {"stream": True, "max_tokens": 100}
        reply = post(server, "/v2/models/llama/infer", inputs=[prompt, flag], parameters=parameters)
        assert [output["data"] for output in reply["outputs"]] == [[story.text], ["stop"]]


class TestHuggingFace:
    def test_whole_and_streamed(self, server, story):
        body = {"inputs": STORY, "parameters": {"max_new_tokens": 100, "details": False}}
        assert post(server, "/models/llama", **body) == [{"generated_text": story.text}]
        body["parameters"]["return_full_text"] = True
        events = post(server, "/models/llama", stream=True, **body)
        assert "".join(event["token"]["text"] for event in events) == story.text
        assert events[-1]["generated_text"] == STORY + story.text

    @pytest.mark.parametrize("parameters", [{"details": True}, {"truncate": 5}, {"best_of": 2}])
    def test_what_is_missing_is_refused(self, server, parameters):
        (name,) = parameters
        assert name in refusal(server, "/models/llama", inputs=STORY, parameters=parameters)


def test_every_route_needs_the_token_and_is_counted(start, tmp_path):
    token = "inference-token-for-tests"
    write_store(tmp_path / "store", "llama")
    guarded = start(env={"ONNXD_INFERENCE_TOKEN": token})
    for path, body in REQUESTS.items():
        short = body | {"max_tokens": 2, "stream": True}
        assert call(guarded, "POST", path, short).status == 401
        reply = call(guarded, "POST", path, short, {"Authorization": f"Bearer {token}"})
        assert reply.status == 200, reply.body
    assert outcomes(guarded, "llama") == (len(REQUESTS), 0)


class TestCommand:
    def run(self, server, *arguments, **options):
        command = [ONNXD, "infer", *arguments, f"--server={server.grpc_address}"]
        return subprocess.Popen(command, env=CLEAN_ENV, **{"stdout": subprocess.PIPE} | options)

    def printed(self, server, *arguments):
        with self.run(server, *arguments) as process:
            text = process.stdout.read().decode()
        assert process.returncode == 0
        return text

    def test_a_text_is_a_question_if_the_model_has_a_template(self, server, answer, story):
        def line(text):
            return text.removesuffix("\n") + "\n"

        question = QUESTION[0]["content"]
        assert self.printed(server, "llama", question, "--max-tokens=24") == line(answer.text)
        assert self.printed(server, "llama", f"text_input={STORY}") == line(story.text)
        continued = oracle(server, "gpt2").complete(STORY, 10)
        assert self.printed(server, "gpt2", STORY, "--max-tokens=10") == line(continued.text)

    def test_json_is_one_reply(self, server, story):
        reply = json.loads(self.printed(server, "llama", f"text_input={STORY}", "--json"))
        assert reply["outputs"][0]["data"] == [story.text]

    def test_errors(self, server):
        assert "context" in onnxd("infer", "llama", "the cat " * 400, server=server, code=1).stderr
        assert "quotes" in onnxd("infer", "llama", "two", "words", server=server, code=2).stderr
        assert "no file" in onnxd("infer", "whisper", "lost.wav", server=server, code=2).stderr

    def test_control_characters_do_not_reach_a_terminal(self, start, tmp_path):
        lengthen_words(write_store(tmp_path / "store", "gpt2") / "gpt2" / "1", "\x1b[2J\r\x9b")
        hostile = start()
        arguments = "gpt2", STORY, "--max-tokens=10"
        assert "\x1b[2J\r\x9b" in self.printed(hostile, *arguments)
        screen, terminal = pty.openpty()
        with self.run(hostile, *arguments, stdout=terminal) as process:
            assert process.wait() == 0
        shown = os.read(screen, 4096).decode().replace("\r\n", "\n")
        os.close(screen)
        os.close(terminal)
        assert "\\x1b[2J" in shown and not set(shown) & set("\x1b\r\x9b")

    def test_ctrl_c_cancels(self, server):
        def default_handler():
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        with self.run(server, "slow", STORY, preexec_fn=default_handler) as process:
            assert process.stdout.read(1)
            process.send_signal(signal.SIGINT)
        wait_until(lambda: outcomes(server, "slow") == (0, 1))

    def test_audio_is_sent_as_the_file(self, server, tmp_path):
        path = tmp_path / "tone.wav"
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((8000 * np.sin(np.arange(16000) / 5)).astype("<i2").tobytes())
        audio = np.array([path.read_bytes()], object)
        (wanted,) = server.infer("whisper", {"audio": audio})["text_output"]
        assert wanted and self.printed(server, "whisper", path).strip() == wanted.decode().strip()
