"""Faulty and hostile tokenizers and texts get an error that names the cause."""

import struct

import pytest

from tests.support import small_tokenizers as small
from tests.support.small_tokenizers import added, part, replace, split
from tests.support.texts import BROKEN_UTF8
from tests.support.tokenizer import ask, encoding

FAMILIES = small.families()
MIB = 1 << 20
ONE_RULE = small.character_map({"é": "e"})


def first_error(file, text="a", **options):
    return next(r["error"] for r in ask(file, [encoding(text, **options)]) if "error" in r)


def test_every_component_that_is_lacking_is_named_at_once():
    file = {
        "normalizer": part("Sequence", normalizers=[part("Rot13"), part("NFC"), part("Upper")]),
        "pre_tokenizer": part("Sequence", pretokenizers=[part("UnicodeScripts"), split(r"(a)\1")]),
        "model": FAMILIES["roberta"]["model"] | {"dropout": 0.1},
        "post_processor": part("Wrap"),
        "decoder": part("Morse"),
    }
    error = first_error(file)
    assert error.startswith("UNIMPLEMENTED")
    for name in ["Rot13", "Upper", "UnicodeScripts", r"\1", "dropout", "Wrap", "Morse"]:
        assert name in error
    assert "NFC" not in error


def word_level(**vocabulary):
    return {"model": part("WordLevel", vocab=vocabulary, unk_token="?")}


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ({}, '"model" is missing'),
        (word_level(a=-1), 'the token "a": an id is -1'),
        (word_level(a=2**31), "an id is 2147483648"),
        (word_level(a="1"), "an id is a string"),
        (word_level(b=0), "needs the unknown token"),
        ({"model": part("BPE", vocab={"a": 0}, merges=["a a"])}, 'merge 1: "aa" is not in'),
        ({"model": part("BPE", vocab={"a": 0}, merges=[["a"]])}, "merge 1: expected two tokens"),
        ({"model": part("Unigram", vocab=[["a", 0]], unk_id=1)}, '"unk_id" is 1'),
        ({"model": part("Unigram", vocab=[["a", float("nan")]])}, "finite score"),
        ({"model": part("Unigram", vocab=[["b", 0]])}, "needs the unknown token"),
        (small.splitting(pre_tokenizer=split("(a")), "missing closing parenthesis"),
        (small.splitting(pre_tokenizer=split("a" * 9000)), "at most 8192"),
        (small.splitting(pre_tokenizer=part("Metaspace", replacement="")), "one character"),
        (small.splitting(normalizer=part("Sequence", normalizers=[part("NFC")] * 65)), "64 parts"),
        (small.splitting(post_processor=small.template("S:0 A:0", "A:0 B:0")), '"S" is not in'),
        (small.splitting(post_processor=small.template("B:0", "A:0 B:0")), 'sequence "B"'),
        (small.splitting(post_processor=small.template("A:0 " * 300, "A:0")), "256 tokens"),
        (small.splitting(post_processor=small.template("A:0 " * 5, "A:0")), "4 sequences"),
        (small.splitting(pre_tokenizer=split(r"\u1}\1")), "four hexadecimal digits"),
        (small.splitting(added_tokens=[{"id": 1}]), '"content" is missing'),
    ],
)
def test_a_fault_in_the_file_is_named(file, cause):
    error = first_error(file)
    assert error.startswith("INVALID_ARGUMENT")
    assert cause in error


@pytest.mark.parametrize(
    ("compiled", "cause"),
    [
        (b"", "cut short"),
        (ONE_RULE[:100], "cut short"),
        (ONE_RULE[:-2] + b"\xff\0", "not UTF-8"),
        (ONE_RULE[:-2], "points at no replacement"),
        (struct.pack("<II", 4, 0x7FFFFE00), "points outside itself"),
    ],
    ids=range(5),
)
def test_a_corrupt_character_map_is_named(compiled, cause):
    assert cause in first_error(small.splitting(normalizer=small.precompiled(compiled)), "é")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"[UNK]\n[CLS]\ncaf\xe9\n[SEP]", "line 3 of the vocabulary is not UTF-8"),
        ("[UNK]\n[CLS]\n[SEP]".encode("utf-16"), "line 1 of the vocabulary is not UTF-8"),
        (b"[UNK]\n[SEP]", 'lacks the cls_token "[CLS]"'),
        (b"", 'lacks the unk_token "[UNK]"'),
    ],
)
def test_a_fault_in_berts_vocabulary_is_named(saved, cause):
    assert cause in ask(saved, bert_config={})[0]["error"]


def test_a_huge_id_takes_no_memory():
    loaded, encoded, decoded = ask(word_level(a=2**31 - 1), [encoding("a"), {"ids": [2**31 - 1]}])
    assert loaded["size"] == 2**31
    assert loaded["bytes"] < 1000
    assert encoded["tokens"] == [[2**31 - 1, 0, 0, 1, 0]]
    assert decoded["text"] == "a"


def test_text_that_is_not_utf8_is_refused():
    requests = [encoding(b"ok " + text) for text in BROKEN_UTF8]
    requests += [encoding("ok", pair=text.hex()) for text in BROKEN_UTF8]
    for reply in ask(FAMILIES["bert"], requests)[1:]:
        assert reply["error"].startswith("INVALID_ARGUMENT")
        assert "text is not UTF-8" in reply["error"]


def test_a_limit_below_the_special_tokens_is_refused():
    assert "less than the 3 special" in first_error(FAMILIES["bert"], ("a", "a"), max_tokens=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mebibyte_of_one_character_is_within_the_limits(family):
    texts = ["a" * MIB, " " * MIB + "a", "a" + "\u0301\u0323" * (MIB // 4)]
    for reply in ask(FAMILIES[family], [encoding(text, max_tokens=3) for text in texts])[1:]:
        assert 0 < len(reply["tokens"]) <= 3


LONG_TOKEN = "a" * 10_000 + "b"


@pytest.mark.parametrize(
    "file",
    [
        small.splitting(pre_tokenizer=split("(a+)+[bc]")),
        small.splitting(pre_tokenizer=split("a*[bc]|a")),
        small.splitting(pre_tokenizer=split("(?=.*!)a")),
        small.splitting(added_tokens=[added(LONG_TOKEN)]),
        {"model": part("Unigram", vocab=[["a", -1], [LONG_TOKEN, -1]], unk_id=0)},
        {
            "model": small.word_piece()
            | {"vocab": {"a": 0, "##a": 1, f"##{LONG_TOKEN}": 2}, "max_input_chars_per_word": MIB}
        },
    ],
)
def test_work_that_is_not_linear_is_stopped(file):
    assert "steps for each byte" in first_error(file, "a" * 10_000 + "!")


@pytest.mark.parametrize(
    "components",
    [
        {"normalizer": part("Sequence", normalizers=[replace("aaaa", String="a")] * 60)},
        {"normalizer": small.precompiled(small.character_map({"a": "b" * 100_000}))},
        {"pre_tokenizer": part("Sequence", pretokenizers=[small.byte_level(use_regex=False)] * 60)},
    ],
)
def test_text_cannot_grow_without_bound(components):
    assert "expands this text" in first_error(small.splitting(**components), "aé")


def test_the_parts_of_a_text_cannot_together_grow_without_bound():
    prefix = part("Prepend", prepend="b" * 500)
    file = small.spelling(normalizer=prefix, added_tokens=[added("|")])
    assert "expands this text" in first_error(file, "a|" * 1000)


def test_a_decoder_cannot_grow_text_without_bound():
    decoder = part("Sequence", decoders=[replace("eeee", String="e")] * 60)
    assert ask(small.splitting(decoder=decoder), [{"ids": [1, 1]}])[1] == {"text": "the the"}


def test_a_text_counts_against_the_memory_budget():
    requests = [encoding("a " * (MIB // 2)), encoding("a")]
    _, large, short = ask(FAMILIES["bert"], requests, memory_budget=12 * MIB)
    assert large["error"].startswith("RESOURCE_EXHAUSTED")
    assert len(short["tokens"]) == 3


def test_a_vocabulary_counts_against_the_memory_budget():
    vocabulary = "\n".join(["[UNK]", "[CLS]", "[SEP]", "a" * MIB]).encode()
    assert ask(vocabulary, bert_config={})[0]["bytes"] > MIB
    assert "needs" in ask(vocabulary, bert_config={}, memory_budget=4 * MIB)[0]["error"]


@pytest.mark.parametrize(
    "file", [FAMILIES["roberta"], small.splitting(pre_tokenizer=split("a*[bc]"))]
)
def test_the_deadline_stops_a_long_text(file):
    assert first_error(file, "a" * (4 * MIB), timeout_ms=1).startswith("DEADLINE_EXCEEDED")
