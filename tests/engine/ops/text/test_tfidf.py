import numpy as np
import pytest

from tests.support.nodes import agrees, fails

POOL = [1, 2, 0, 1, 2, 2, 1, 1, 1, 1, 2, 0]
GRAMS = {
    "ngram_counts": [0, 3, 9],
    "ngram_indexes": [3, 0, 1, 6, 2, 4, 5],
    "weights": [0.5, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 0,
    "mode": "TF",
}
X = np.random.default_rng(0).integers(0, 4, (3, 30))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(
    "options", [{}, {"max_skip_count": 2}, {"min_gram_length": 2, "max_gram_length": 2}]
)
def test_counts(mode, options):
    attributes = GRAMS | options | {"mode": mode}
    agrees("TfIdfVectorizer", X, pool_int64s=POOL, **attributes)
    agrees(
        "TfIdfVectorizer",
        X[0].astype(str).tolist(),
        pool_strings=list(map(str, POOL)),
        **attributes,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ngram_counts": [0, 2, 9]}, "whole n-grams"),
        ({"ngram_counts": [0, 99]}, "whole n-grams"),
        ({"ngram_indexes": [0]}, "a column for each"),
        ({"weights": [1.0], "mode": "IDF"}, "as many as the 7"),
        ({"min_gram_length": 0}, "rise from 1"),
    ],
)
def test_faults_are_named(options, message):
    fails(message, "TfIdfVectorizer", X, pool_int64s=POOL, **GRAMS | options)
