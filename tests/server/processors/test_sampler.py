"""The sampler, compared with NumPy."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from tests.support.generation_driver import ask


def sample(logits, **options):
    return ask([{"logits": np.asarray(logits, np.float32).tolist(), **options}])[0]


def random_logits(size, spread=3.0):
    return (spread * np.random.default_rng(size).standard_normal(size)).astype(np.float32)


def probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits.astype(np.float64) / temperature
    if 0 < top_k < len(scores):
        scores[scores < np.sort(scores)[-top_k]] = -np.inf
    p = scipy.special.softmax(scores)
    order = np.argsort(-p)
    likelier = np.cumsum(p[order]) - p[order]
    p[order[1:][likelier[1:] >= top_p]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


@pytest.mark.parametrize("size", [1, 5, 127, 128, 129, 5003])
def test_greedy_takes_the_first_of_the_largest(size):
    logits = random_logits(size)
    assert sample(logits)["ids"] == [logits.argmax()]
    logits[-1] = logits.max()
    assert sample(logits)["ids"] == [logits.argmax()]
    logits[-1] += 1
    assert sample(logits)["ids"] == [size - 1]


@pytest.mark.parametrize("size", [37, 3001])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 2, "top_k": 5},
        {"temperature": 2, "top_k": 200},
        {"temperature": 1.5, "top_p": 0.8},
        {"temperature": 3, "top_p": 0.3},
        {"temperature": 1.5, "min_p": 0.1},
        {"temperature": 2, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(size, options):
    draws = 10_000
    logits = random_logits(size)
    logits[::7] = -np.inf
    expected = draws * probabilities(logits, **options)
    counts = np.bincount(sample(logits, draws=draws, **options)["ids"], minlength=size)
    assert not counts[expected == 0].any()
    common = expected >= 10
    assert counts[common].all()
    # The rare tokens are counted together.
    seen = np.append(counts[common], counts[~common].sum())
    wanted = np.append(expected[common], expected[~common].sum())
    assert scipy.stats.chisquare(seen[wanted > 0], wanted[wanted > 0]).pvalue > 1e-4


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-25}], ids=str
)
def test_the_narrowest_settings_are_greedy(options):
    logits = random_logits(1000)
    assert set(sample(logits, draws=50, **{"temperature": 5, **options})["ids"]) == {
        logits.argmax()
    }


def test_a_seed_gives_the_draws_of_splitmix64():
    # The published outputs for the seed 1234567. With 256 equal logits, the top byte is the token.
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    drawn = sample(np.zeros(256), temperature=1, seed=1234567, draws=4)["ids"]
    assert drawn == [output >> 56 for output in outputs]


@pytest.mark.parametrize(
    "penalties", [(1.3, 0, 0), (0.8, 0, 0), (1, 0.4, 0), (1, 0, 1.5), (1.2, 0.3, -0.5)]
)
@pytest.mark.parametrize("shift", [0, -9])
def test_penalties(penalties, shift):
    repetition, frequency, presence = penalties
    logits = random_logits(200, spread=1) + shift
    prompt = np.argsort(-logits)[[0, 2, 2, 5]].tolist()
    expected = []
    for _ in range(40):
        scores = logits.astype(np.float64)
        seen = list({*prompt, *expected})
        scores[seen] *= np.where(scores[seen] > 0, 1 / repetition, repetition)
        counts = np.bincount(expected, minlength=len(logits))
        expected.append(int((scores - frequency * counts - presence * (counts > 0)).argmax()))
    names = "repetition_penalty", "frequency_penalty", "presence_penalty"
    options = dict(zip(names, penalties, strict=True))
    assert sample(logits, prompt=prompt, draws=40, **options)["ids"] == expected


@pytest.mark.parametrize("size", [3, 5003])
def test_the_likeliest_tokens_and_their_logprobs(size):
    logits = random_logits(size).round(1)
    logits[1] = -np.inf
    ids, logprobs = zip(*sample(logits, logprobs=20)["likeliest"], strict=True)
    assert list(ids) == np.argsort(-logits, kind="stable")[: min(20, size - 1)].tolist()
    np.testing.assert_allclose(logprobs, scipy.special.log_softmax(logits)[list(ids)], atol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_with_no_answer_are_errors(temperature):
    for place in (0, 200, 299):
        for value in (np.nan, np.inf):
            logits = random_logits(300)
            logits[place] = value
            assert "NaN or infinity" in sample(logits, temperature=temperature)["error"]
    assert "no token" in sample([-np.inf] * 300, temperature=temperature)["error"]
