"""MurmurHash3 and NGramRepeatBlock."""

import numpy as np
import pytest

from tests.support import nodes
from tests.support.one_node import normal

MICROSOFT = {"domain": "com.microsoft"}
WORDS = np.array([["", "a", "é", "€"], ["four", "fünf", "seventh", "a longer sentence"]], object)
NUMBERS = [normal(2, 3, dtype=dtype) for dtype in ["i4", "u4", "i8", "u8", "f4", "f8"]]


@pytest.mark.parametrize("keys", [WORDS, *NUMBERS])
@pytest.mark.parametrize("attributes", [{}, {"positive": 0, "seed": 42}, {"seed": 2**32 - 1}])
def test_hashes(keys, attributes):
    nodes.agrees("MurmurHash3", keys, **attributes, **MICROSOFT)


def test_a_narrow_number_is_not_hashed_as_a_wider_one():
    nodes.fails("but is int16", "MurmurHash3", np.int16([1]), **MICROSOFT)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 9])
def test_tokens_that_would_repeat_an_ngram_are_blocked(size):
    ids = np.array([[1, 2, 3, 4, 2, 1, 2], [0, 0, 0, 4, 0, 0, 0]])
    nodes.agrees("NGramRepeatBlock", ids, normal(2, 5), ngram_size=size, **MICROSOFT)


@pytest.mark.parametrize("token", [-1, 5])
def test_a_blocked_token_must_be_in_the_vocabulary(token):
    nodes.fails(
        r"outside \[0, 4\]", "NGramRepeatBlock", [[token]], normal(1, 5), ngram_size=1, **MICROSOFT
    )
