"""The stock clients of generation, unchanged, against tiny models on a server of our own.

It runs in the clients environment. ONNX Runtime gives the expected text.
"""

import json
import os
import queue
import signal

# The libraries read these when they are imported.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    no_proxy="127.0.0.1",
)

import numpy as np
import openai
import pytest
import tritonclient.grpc
import tritonclient.http
from huggingface_hub import InferenceClient
from langchain_openai import ChatOpenAI

from tests.e2e.event_streams import (
    ENDLESS,
    QUESTION,
    STORY,
    oracle,
    outcomes,
    parse_events,
    write_store,
)
from tests.support.server import Server, triton_inputs, wait_until

pytestmark = pytest.mark.slow

KEY = "inference-token-for-tests"
HEADERS = {"authorization": f"Bearer {KEY}"}
ASK = {"model": "llama", "messages": QUESTION, "max_completion_tokens": 24}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = write_store(tmp_path_factory.mktemp("store"), "llama", "slow")
    with Server(store, env={"ONNXD_INFERENCE_TOKEN": KEY}, token=KEY) as running:
        yield running


@pytest.fixture
def url(server):
    return f"http://{server.http_address}"


@pytest.fixture(scope="module")
def story(server):
    return oracle(server, "llama").complete(STORY, 100)


@pytest.fixture(scope="module")
def answer(server):
    return oracle(server, "llama").chat(QUESTION, 24)


class TestOpenAi:
    @pytest.fixture
    def client(self, url):
        # The client checks each reply against its own schema.
        with openai.OpenAI(
            base_url=f"{url}/v1", api_key=KEY, _strict_response_validation=True
        ) as client:
            yield client

    def test_chat(self, client, answer):
        reply = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2)
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (answer.text, answer.finish_reason)
        assert reply.usage.total_tokens == len(answer.prompt_tokens + answer.tokens)
        assert reply.usage.prompt_tokens_details.cached_tokens >= 0
        written = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
        assert written.decode(errors="replace") == answer.text

    def test_a_streamed_chat(self, client, answer):
        usage = {"include_usage": True}
        *chunks, last = client.chat.completions.create(**ASK, stream=True, stream_options=usage)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer.text
        assert chunks[-1].choices[0].finish_reason == answer.finish_reason
        assert (last.choices, last.usage.completion_tokens) == ([], len(answer.tokens))

    def test_the_helper_that_joins_a_stream(self, client, answer):
        with client.chat.completions.stream(**ASK) as stream:
            message = stream.until_done().current_completion_snapshot.choices[0].message
        assert (message.role, message.content) == ("assistant", answer.text)

    def test_completions(self, client, story):
        tell = {"model": "llama", "max_tokens": 100}
        reply = client.completions.create(**tell, prompt=story.prompt_tokens, logprobs=1)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (story.text, "stop")
        assert len(reply.choices[0].logprobs.tokens) == len(story.tokens) - 1
        # Its schema lacks the null finish_reason that OpenAI's own streams have.
        with openai.OpenAI(base_url=client.base_url, api_key=KEY) as usual:
            chunks = usual.completions.create(**tell, prompt=STORY, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == story.text

    def test_errors(self, client):
        with pytest.raises(openai.BadRequestError) as refused:
            client.completions.create(model="llama", prompt="the cat " * 400, stream=True)
        assert refused.value.code == "context_length_exceeded"
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(**ASK | {"model": "nobody"})
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").chat.completions.create(**ASK)

    def test_closing_a_stream_cancels_it(self, client, server):
        with client.chat.completions.create(model="slow", messages=QUESTION, stream=True) as chunks:
            next(chunks)
        wait_until(lambda: outcomes(server, "slow") == (0, 1))

    def test_a_late_error_is_raised(self, server):
        with (
            Server(server.repository, "--exit-timeout-secs=0") as stopping,
            openai.OpenAI(base_url=f"http://{stopping.http_address}/v1", api_key=KEY) as client,
        ):
            chunks = client.completions.create(**ENDLESS, stream=True)
            stopping.stop(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="stopping"):
                list(chunks)


def test_langchain(url, answer):
    model = ChatOpenAI(model="llama", base_url=f"{url}/v1", api_key=KEY, max_tokens=24)
    question = QUESTION[0]["content"]
    assert model.invoke(question).content == answer.text
    assert "".join(chunk.content for chunk in model.stream(question)) == answer.text


def test_huggingface_hub(url, story, answer):
    client = InferenceClient(model=f"{url}/models/llama", token=KEY)
    assert client.text_generation(STORY, max_new_tokens=100, do_sample=False) == story.text
    assert "".join(client.text_generation(STORY, max_new_tokens=100, stream=True)) == story.text
    chunks = client.chat_completion(QUESTION, max_tokens=24, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer.text


class TestTriton:
    @pytest.mark.parametrize("empty_final", [False, True])
    def test_a_grpc_stream_with_the_inputs_of_vllm(self, server, story, empty_final):
        options = json.dumps({"temperature": "0", "max_tokens": "100"})
        inputs = {"text_input": [STORY], "stream": [True], "sampling_parameters": [options]}
        inputs["exclude_input_in_output"] = [True]
        results, texts, running = queue.Queue(), {"a": [], "b": []}, 2
        with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
            client.start_stream(lambda result, error: results.put(error or result), headers=HEADERS)
            for name in texts:
                client.async_stream_infer(
                    "llama",
                    triton_inputs(inputs),
                    request_id=name,
                    enable_empty_final_response=empty_final,
                )
            while running:
                result = results.get(timeout=120)
                response, text = result.get_response(), result.as_numpy("text_output")
                is_final = response.parameters["triton_final_response"].bool_param
                assert (text is None) == (is_final and empty_final)
                texts[response.id] += [] if text is None else [text[0].decode()]
                running -= is_final
        assert all(len(pieces) > 10 and "".join(pieces) == story.text for pieces in texts.values())

    def test_http(self, server, story):
        inputs = triton_inputs({"text_input": np.array([STORY])}, tritonclient.http)
        body = json.dumps({"text_input": STORY, "parameters": {"max_tokens": 100}})
        with tritonclient.http.InferenceServerClient(server.http_address) as client:
            result = client.infer("llama", inputs, headers=HEADERS, parameters={"stream": True})
            assert result.as_numpy("text_output").tolist() == [story.text.encode()]
            # The client has no method for the generate extension, so this borrows its transport.
            whole = client._post("v2/models/llama/generate", body, HEADERS, None).read()
            stream = client._post("v2/models/llama/generate_stream", body, HEADERS, None).read()
        assert json.loads(whole)["text_output"] == story.text
        assert "".join(event["text_output"] for event in parse_events(stream)) == story.text
