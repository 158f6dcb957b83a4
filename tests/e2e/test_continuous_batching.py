"""Requests that share a generator: its steps, its queue, its prefixes and its memory."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import onnx
import pytest
from tritonclient.utils import InferenceServerException

from tests.e2e.generating import STORY, Stream, generate, place
from tests.e2e.rest_client import call, factor_of, onnxd
from tests.e2e.serving_models import scale
from tests.support import tiny_generators as tiny
from tests.support.server import wait_until

PROMPTS = [f"{i} {'the quick brown fox ' * (2 * i)}" for i in range(8)]
PREAMBLE = "Answer in few words, and say so if you do not know. " * 4


def text(folder, prompt, max_tokens=24):
    return tiny.Oracle(folder).complete(prompt, max_tokens, ignore_eos=True).text


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def complete(server, model, prompt, max_tokens=24):
    """The text, and how many of the prompt's tokens were reused."""
    body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    reply = call(server, "POST", "/v1/completions", body)
    assert reply.status == 200, reply.body
    usage = reply.json["usage"]
    return reply.json["choices"][0]["text"], usage["prompt_tokens_details"]["cached_tokens"]


def gauges(server, model):
    names = "running_sequences", "queued_requests", "cache_used_bytes"
    return [server.metric(f"onnxd_{name}", model=model) for name in names]


@pytest.fixture
def slow(tmp_path):
    """The model "slow", in the store of `start`."""
    return tiny.llama_genai(tmp_path / "store" / "slow" / "1", slow=True)


@pytest.mark.parametrize("make", [tiny.llama, tiny.llama_genai, tiny.gpt2, tiny.t5])
def test_the_text_is_the_same_alone_streamed_and_among_others(server, make):
    name = make.__name__
    folder = place(server, name, make)
    wanted = [text(folder, prompt, 40) for prompt in PROMPTS]
    assert generate(server, name, PROMPTS[1], 40) == wanted[1]
    with Stream(server, name, PROMPTS[2], 40) as stream:
        assert stream.finish() == wanted[2]
    assert together(lambda prompt: generate(server, name, prompt, 40), PROMPTS) == wanted
    assert gauges(server, name) == [0, 0, 0]
    assert server.metric("onnxd_generated_tokens_total", model=name) == 10 * 40
    assert server.metric("onnxd_time_to_first_token_seconds_count", model=name) == 10
    assert server.metric("onnxd_time_between_tokens_seconds_count", model=name) == 10 * 39


@pytest.mark.parametrize("make", [tiny.llama, tiny.llama_genai])
def test_a_finished_request_lends_its_prefix(server, make):
    name = f"prefix-{make.__name__}"
    oracle = tiny.Oracle(place(server, name, make))
    shared = oracle.tokenizer.encode(PREAMBLE).ids
    first, second = [*shared, 40], [*shared, 41]
    reply = oracle.greedy(first, 24, ignore_eos=True)
    next_turn = [*first, *reply, 42]
    cases = [(first, 0), (second, len(shared)), (next_turn, len(first) + 23), (first, len(shared))]
    for prompt, cached in cases:
        wanted = oracle.tokenizer.decode(oracle.greedy(prompt, 24, ignore_eos=True))
        assert complete(server, name, prompt) == (wanted, cached)
    assert server.metric("onnxd_cached_tokens_total", model=name) == sum(c for _, c in cases)
    assert server.metric("onnxd_prompt_tokens_total", model=name) == sum(len(p) for p, _ in cases)
    assert server.metric("onnxd_cache_idle_bytes", model=name) > 0


def test_a_running_request_lends_its_prefix_and_a_disconnect_frees_all(start, slow):
    server = start("--threads=2")
    with Stream(server, "slow", PREAMBLE + STORY) as stream:
        stream.read()
        assert gauges(server, "slow")[2] > 0
    wait_until(lambda: gauges(server, "slow") == [0, 0, 0])
    assert server.metric("onnxd_cache_idle_bytes") == 0

    with Stream(server, "slow", PREAMBLE + STORY) as stream:
        stream.read()
        answer, cached = complete(server, "slow", PREAMBLE + "Why?")
    assert answer == text(slow, PREAMBLE + "Why?")
    assert cached >= len(tiny.Oracle(slow).tokenizer.encode(PREAMBLE).ids) - 1


def test_a_long_prompt_lets_streams_and_other_models_through_one_worker(start, slow):
    server = start("--threads=1")
    server.add("double", scale(2))
    words = 8000 * 100 // len(tiny.Oracle(slow).tokenizer.encode(" fox" * 100).ids)
    with Stream(server, "slow", " fox" * words):
        wait_until(lambda: gauges(server, "slow")[2] > 0)
        assert factor_of(server, "double") == (1, 2)
        assert generate(server, "slow", STORY, 3) == text(slow, STORY, 3)
        assert server.metric("onnxd_generated_tokens_total") == 3


def test_the_queue_has_a_size_priorities_and_timeouts(start, slow):
    server = start("--threads=2", "--max-sequences=1", "--max-queue-size=2")
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as first:
        first.enter_context(Stream(server, "slow")).read()
        with pytest.raises(InferenceServerException, match="timeout expired"):
            generate(server, "slow", STORY, timeout=1000)
        with Stream(server, "slow"):
            wait_until(lambda: gauges(server, "slow")[:2] == [1, 1])
            last = pool.submit(generate, server, "slow", STORY)
            wait_until(lambda: gauges(server, "slow")[:2] == [1, 2])
            with pytest.raises(InferenceServerException, match="--max-queue-size"):
                generate(server, "slow", STORY)
            urgent = pool.submit(generate, server, "slow", STORY, priority=1)
            assert "--max-queue-size" in str(last.exception())
            first.close()
            assert urgent.result() == text(slow, STORY)
    wait_until(lambda: gauges(server, "slow") == [0, 0, 0])


def test_a_deadline_bounds_a_request_and_max_run_seconds_a_step(start, slow):
    server = start("--threads=2")
    with pytest.raises(InferenceServerException, match="(?i)deadline"):
        generate(server, "slow", STORY, 8000, client_timeout=0.2)
    wait_until(lambda: gauges(server, "slow") == [0, 0, 0])
    server = start("--max-run-seconds=0.000001")
    with pytest.raises(InferenceServerException, match="--max-run-seconds"):
        generate(server, "slow", STORY)


def test_a_request_that_fails_leaves_its_neighbours_alone(server):
    folder = tiny.llama(server.repository / ".poisoned")
    wanted = text(folder, STORY, 100)
    oracle = tiny.Oracle(folder)
    used = oracle.complete(STORY, 100, ignore_eos=True)
    poison = max(set(range(256)) - {*used.tokens, *used.prompt_tokens})
    # That token's embedding becomes NaN. The head has its own copy of the table.
    model = onnx.load(folder / "model.onnx")
    table = next(t for t in model.graph.initializer if t.name == "model.embed_tokens.weight")
    values = onnx.numpy_helper.to_array(table).copy()
    values[poison] = np.nan
    table.CopyFrom(onnx.numpy_helper.from_array(values, table.name))
    onnx.save(model, folder / "model.onnx")
    folder.rename(server.repository / "poisoned")
    server.client.load_model("poisoned")

    def ask(prompt):
        body = {"model": "poisoned", "prompt": prompt, "max_tokens": 100, "ignore_eos": True}
        reply = call(server, "POST", "/v1/completions", body)
        return reply.json["choices"][0]["text"] if reply.status == 200 else None

    assert ask(STORY) == wanted
    assert together(ask, [STORY, [5, poison], STORY, [10**6]] * 3) == [wanted, None] * 6


def test_a_swap_lets_a_stream_finish_on_its_version(start, slow, tmp_path):
    server = start("--threads=2")
    newer = tiny.llama(tmp_path / "newer")
    with Stream(server, "slow", max_tokens=1000) as stream:
        stream.read()
        onnxd("upload", newer, "--name=slow", server=server)
        assert generate(server, "slow", STORY) == text(newer, STORY)
        assert stream.finish().startswith(text(slow, STORY)[:-3])


def test_sigterm_ends_running_and_waiting_requests(start, slow):
    server = start("--threads=2", "--max-sequences=1", "--exit-timeout-secs=0")
    with Stream(server, "slow") as running:
        running.read()
        with Stream(server, "slow") as waiting:
            wait_until(lambda: gauges(server, "slow")[1] == 1)
            assert server.stop() == 0
            for stream in (running, waiting):
                with pytest.raises((RuntimeError, grpc.RpcError)):
                    stream.finish()


@pytest.mark.parametrize("models", [["a"], ["a", "b"]])
def test_with_little_memory_requests_take_turns(start, tmp_path, models):
    for name in models:
        folder = tiny.llama_genai(tmp_path / "store" / name, context=8192)
    probe = start("--threads=2", "--memory-budget=256MiB")
    loaded = probe.metric("onnxd_memory_used_bytes")
    probe.stop()
    server = start("--threads=2", f"--memory-budget={int(loaded) + (2 << 20)}")
    answers = together(lambda name: generate(server, name, STORY, 1000), (models * 8)[:8])
    assert answers == [text(folder, STORY, 1000)] * 8
    assert server.metric("onnxd_preemptions_total") > 0
    with pytest.raises(InferenceServerException, match="--memory-budget"):
        generate(server, "a", STORY, 8000)
    assert generate(server, "a", STORY) == text(folder, STORY)
    assert server.metric("onnxd_cache_used_bytes") == 0
