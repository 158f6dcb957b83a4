import numpy as np
import pytest

from tests.support.nodes import agrees, fails, gives

TEXTS = ["a b,c", "", "  Ünï  côde, x  ", ",,", "one"]
TOKENIZER = {"domain": "com.microsoft", "pad_value": "#", "mark": 0, "mincharnum": 1}


def test_concat_broadcasts():
    gives(
        [["ax", "ay"], ["é\0x", "é\0y"]],
        "StringConcat",
        np.array([["a"], ["é\0"]], object),
        ["x", "y"],
    )


@pytest.mark.parametrize(
    "options", [{}, {"maxsplit": 1}, {"delimiter": ","}, {"delimiter": ", ", "maxsplit": 0}]
)
def test_split(options):
    agrees("StringSplit", [text for text in TEXTS if text], outputs=2, **options)


def test_split_of_empty_text():
    gives(([["", ""], ["a", "b"]], [1, 2]), "StringSplit", ["", "a,b"], delimiter=",")
    gives((np.empty((1, 0), object), [0]), "StringSplit", [" "])


def test_normalizer():
    words = ["The", "École", "ПРИВЕТ", "a b"]
    gives(["the", "école", "привет", "a b"], "StringNormalizer", words, case_change_action="LOWER")
    gives(
        [["ПРИВЕТ", "A B"]],
        "StringNormalizer",
        [words],
        case_change_action="UPPER",
        stopwords=["the", "éCOLE", "a"],
    )
    gives(words[1:], "StringNormalizer", words, stopwords=["The", "école"], is_case_sensitive=1)
    gives(["GRÜßE", "ΟΔΟΣ"], "StringNormalizer", ["grüße", "οδος"], case_change_action="UPPER")
    gives([""], "StringNormalizer", ["a"], stopwords=["a"])
    fails("case rules", "StringNormalizer", words, locale="tr_TR")
    fails("UTF-8", "StringNormalizer", np.array([b"\xff"], object), case_change_action="LOWER")


def test_regex():
    agrees("RegexFullMatch", TEXTS, pattern=r"\w*|.*ô.*")
    fails("RE2 expression", "RegexFullMatch", TEXTS, pattern="(")


@pytest.mark.parametrize(
    "options",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": "[^ ]*", "mincharnum": 3, "mark": 1},
        {"tokenexp": "."},
        {"separators": [" ", ",+"]},
        {"separators": [","], "mincharnum": 2, "mark": 1},
        {"separators": [""]},
    ],
)
def test_tokenizer(options):
    agrees("Tokenizer", TEXTS, **TOKENIZER | options)
    agrees("Tokenizer", [TEXTS[:2], TEXTS[2:4]], **TOKENIZER | options)


def test_tokenizer_needs_one_rule():
    fails("exactly one", "Tokenizer", TEXTS, **TOKENIZER)
