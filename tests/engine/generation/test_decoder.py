"""Both kinds of decoder, against the same graphs in ONNX Runtime."""

import functools
import gc
from dataclasses import dataclass

import numpy as np
import pytest

from tests.support import decoder, engine, tiny_generators

MAKERS = {
    "llama": tiny_generators.llama,
    "genai": tiny_generators.llama_genai,
    "gpt2": tiny_generators.gpt2,
    "t5": tiny_generators.t5,
    "t5-pair": functools.partial(tiny_generators.t5, merged=False),
    "whisper": tiny_generators.whisper,
}
MAX_LENGTHS = {"llama": 0, "genai": 512, "gpt2": 256, "t5": 0, "t5-pair": 0, "whisper": 448}
TOKENS = np.random.default_rng(0).integers(0, 100, 200).tolist()


@dataclass
class Subject:
    name: str
    resident: bool
    model: decoder.Decoder
    oracle: tiny_generators.Oracle

    def source(self, variant=0):
        rng = np.random.default_rng(variant)
        if self.model.source == "tokens":
            return rng.integers(0, 50, 5 + 70 * variant)
        if self.model.source == "audio_features":
            return rng.normal(size=(80, 3000)).astype(np.float32)
        return None

    def start(self, variant=0):
        source = self.source(variant)
        return self.model.start(None if source is None else source[None])

    def expected(self, tokens, variant=0):
        return self.oracle.logits(tokens, self.source(variant))


@pytest.fixture(scope="module", params=MAKERS)
def folder(request, tmp_path_factory):
    return MAKERS[request.param](tmp_path_factory.mktemp("generator") / request.param)


@pytest.fixture(scope="module", params=["resident", "copying"])
def subject(request, folder):
    resident = request.param == "resident"
    model = decoder.load_folder(folder, rewrites=resident, threads=3 if resident else 1)
    return Subject(folder.name, resident, model, tiny_generators.Oracle(folder))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-4)


def test_the_graph_describes_the_decoder(subject):
    model = subject.model
    assert model.report.findings == []
    assert (model.obstacle == "") == subject.resident, model.obstacle
    assert model.vocabulary_size == subject.expected([1]).shape[1]
    assert model.max_length == MAX_LENGTHS[subject.name]
    heads = 2 if subject.name in ("llama", "genai") else 4
    assert model.cache_bytes_per_token == 2 * 2 * heads * 16 * 4
    assert 0 < model.flops_per_token < model.weight_bytes


@pytest.mark.parametrize("chunk", [1, 7, 150])
def test_chunks_of_any_size_give_the_logits_of_one_run(subject, chunk):
    tokens = TOKENS[:150]
    expected, cache = subject.expected(tokens), subject.start()
    for start in range(0, len(tokens), chunk):
        logits = cache.feed(tokens[start : start + chunk])
        assert cache.length == min(start + chunk, len(tokens))
        assert_close(logits, expected[cache.length - 1])


def test_sequences_of_different_lengths_share_steps(subject):
    texts = [TOKENS[10 * i :] for i in range(3)]
    expected = [subject.expected(text, i) for i, text in enumerate(texts)]
    caches = [subject.start(i) for i in range(3)]
    for counts, wanted in [
        ((70, 1, 3), (True, True, True)),
        ((1, 40, 2), (False, False, False)),
        ((1, 30, 1), (True, False, True)),
        ((1, 1, 1), (True, True, True)),
    ]:
        parts = zip(caches, texts, counts, strict=True)
        logits = subject.model.step([(c, text[c.length :][:n]) for c, text, n in parts], wanted)
        for i in np.flatnonzero(wanted):
            assert_close(logits[i], expected[i][caches[i].length - 1])


@pytest.mark.parametrize("length", [0, 5, 64, 70])
def test_a_fork_and_its_origin_go_separate_ways(subject, length):
    origin = subject.start()
    origin.feed(TOKENS[:130])
    fork = origin.fork(length)
    assert fork.length == length
    assert_close(origin.feed([7]), subject.expected([*TOKENS[:130], 7])[-1])
    origin.truncate(3)
    assert_close(origin.feed([9] * 80), subject.expected(TOKENS[:3] + [9] * 80)[-1])
    assert_close(fork.feed([8, 8]), subject.expected([*TOKENS[:length], 8, 8])[-1])
    fork.truncate(min(length, 2))
    fork.feed([6] * 5)
    assert_close(origin.feed([5]), subject.expected(TOKENS[:3] + [9] * 80 + [5])[-1])


def test_bad_steps_are_refused_and_change_nothing(subject):
    model, good, bad = subject.model, subject.start(), subject.start()
    good.feed(TOKENS[:4])
    faults = [([-1], "vocabulary"), ([model.vocabulary_size], "vocabulary"), ([], "one token")]
    if model.max_length:
        faults.append(([1] * (model.max_length + 1), f"positions for {model.max_length}"))
    for tokens, cause in faults:
        with pytest.raises(engine.RunError, match=f"INVALID_ARGUMENT.*{cause}"):
            model.step([(good, [1]), (bad, tokens)])
    with pytest.raises(engine.RunError, match="one cache"):
        model.step([(good, [1]), (good, [2])])
    with pytest.raises(engine.RunError, match="DEADLINE_EXCEEDED"):
        model.step([(good, [1]), (bad, TOKENS)], timeout=1e-9)
    with pytest.raises(engine.RunError, match="forked at 5"):
        good.fork(5)
    assert (good.length, bad.length) == (4, 0)
    assert_close(good.feed([3]), subject.expected([*TOKENS[:4], 3])[-1])


def test_the_last_position_of_a_table_is_usable(subject):
    tokens = (TOKENS * 3)[: subject.model.max_length or 600]
    cache = subject.start()
    cache.feed(tokens[:-1])
    assert_close(cache.feed(tokens[-1:]), subject.expected(tokens)[-1])


def test_a_cache_counts_against_the_budget(subject):
    cache, per_token = subject.start(), subject.model.cache_bytes_per_token
    cache.feed(TOKENS[:4])
    gc.collect()
    held, in_use = cache.bytes, engine.memory_in_use()
    with (
        engine.memory_budget(in_use + 100 * per_token),
        pytest.raises(engine.RunError, match="RESOURCE_EXHAUSTED"),
    ):
        cache.reserve(10**7)
    with pytest.raises(engine.RunError, match="RESOURCE_EXHAUSTED"):
        cache.reserve(2**63 - 1)
    assert (cache.bytes, cache.length) == (held, 4)
    in_use = engine.memory_in_use()
    cache.reserve(256)
    assert cache.bytes - held >= (256 - 64) * per_token
    assert engine.memory_in_use() - in_use >= cache.bytes - held
    with engine.memory_budget(1), pytest.raises(engine.RunError, match="RESOURCE_EXHAUSTED"):
        cache.feed(TOKENS[:90])
    assert_close(cache.feed([3]), subject.expected([*TOKENS[:4], 3])[-1])
    held, in_use = cache.bytes, engine.memory_in_use()
    del cache
    gc.collect()
    assert in_use - engine.memory_in_use() >= held


def test_a_bad_input_of_the_encoder_is_refused(tmp_path):
    model = decoder.load_folder(tiny_generators.t5(tmp_path))
    for source in None, np.array([1, 2]), np.zeros((1, 0), int), np.ones((1, 2), np.float32):
        with pytest.raises(engine.RunError, match="INVALID_ARGUMENT.*encoder's input"):
            model.start(source)
    for token in -1, 10**6, 2**40:
        with pytest.raises(engine.RunError, match="INVALID_ARGUMENT.*encoder"):
            model.start(np.array([[1, token]]))
