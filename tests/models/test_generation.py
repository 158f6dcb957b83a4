"""Exported language models, against transformers' greedy decoding."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.models import generator_samples as samples
from tests.models import generator_zoo
from tests.models.uploading import uploaded
from tests.support.server import NO_PROXY

pytestmark = pytest.mark.slow

# Two logits this close may swap places through float32 rounding alone.
NEAR_TIE = 2e-3
FLOAT32 = ["smollm2", "smollm2-genai", "distilgpt2", "flan-t5-small"]


class Model:
    def __init__(self, server, name):
        self.server, self.name, self.expected = server, name, generator_zoo.answers(name)

    def open(self, route, **body):
        options = {"model": self.name, "temperature": 0, "max_tokens": samples.NEW_TOKENS}
        url = f"http://{self.server.http_address}/v1/{route}"
        return urllib.request.build_opener(NO_PROXY).open(url, json.dumps(options | body).encode())

    def post(self, route, **body):
        with self.open(route, **body) as reply:
            return json.load(reply)

    def complete(self, prompt):
        return self.post("completions", prompt=prompt)["choices"][0]["text"]

    def stream(self, prompt):
        with self.open("completions", prompt=prompt, stream=True) as reply:
            events = [line[6:] for line in reply if line.startswith(b"data: {")]
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    name = request.param
    with uploaded(generator_zoo.folder(name), tmp_path_factory.mktemp(name)) as server:
        yield Model(server, name)


def using(*names):
    return pytest.mark.parametrize("model", names, indirect=True)


def assert_greedy(text, expected):
    """The text is transformers', or leaves it only at a near-tie."""
    if text == expected["texts"][-1]:
        return
    ties = [step for step, margin in enumerate(expected["margins"]) if margin < NEAR_TIE]
    assert ties, (text, expected["texts"][-1])
    assert text.startswith(expected["texts"][ties[0]].rstrip("\ufffd"))


@using(*FLOAT32)
def test_greedy_text_is_the_same_among_others_alone_and_streamed(model):
    with ThreadPoolExecutor(len(samples.PROMPTS)) as pool:
        together = list(pool.map(model.complete, samples.PROMPTS))
    cases = zip(samples.PROMPTS, together, model.expected["prompts"], strict=True)
    for prompt, among_others, expected in cases:
        for text in (among_others, model.complete(prompt), model.stream(prompt)):
            assert_greedy(text, expected)


@using(*FLOAT32)
def test_token_counts_and_log_probabilities(model):
    expected = model.expected["prompts"][1]
    reply = model.post("completions", prompt=samples.PROMPTS[1], logprobs=1, max_tokens=6)
    assert reply["usage"]["prompt_tokens"] == len(expected["prompt"])
    found = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert found == pytest.approx(expected["logprobs"][: max(1, len(found))], abs=NEAR_TIE)


@using("smollm2", "smollm2-genai")
def test_a_chat_follows_the_template_and_reuses_its_prefix(model):
    for messages, expected in zip(samples.CONVERSATIONS, model.expected["chats"], strict=True):
        first, again = (model.post("chat/completions", messages=messages) for _ in range(2))
        for reply in (first, again):
            assert reply["usage"]["prompt_tokens"] == len(expected["prompt"])
            assert_greedy(reply["choices"][0]["message"]["content"], expected)
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


@using("smollm2-int4")
def test_four_bits_are_as_close_to_float32_as_in_genai(model):
    ours, theirs = [], []
    for case in model.expected:
        reply = model.post(
            "completions", prompt=case["prompt"], logprobs=20, max_tokens=1, ignore_eos=True
        )
        (likeliest,) = reply["choices"][0]["logprobs"]["top_logprobs"]
        ours.append(likeliest.get(case["token"], min(likeliest.values())) - case["float32"])
        theirs.append(case["genai"] - case["float32"])
    errors = [np.abs(differences).mean() for differences in (ours, theirs)]
    print(f"mean error of the best token's log probability, ours and GenAI's: {errors}")
    assert errors[0] <= 1.05 * errors[1]


@using("smollm2-int4")
def test_four_bit_text_is_the_same_among_others_and_alone(model):
    with ThreadPoolExecutor(len(samples.PROMPTS)) as pool:
        together = list(pool.map(model.complete, samples.PROMPTS))
    assert together == [model.complete(prompt) for prompt in samples.PROMPTS]
