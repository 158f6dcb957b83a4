"""Each component of tokenizer.json gives the ids, type ids and offsets that `tokenizers` gives."""

import random
import string

import numpy as np
import pytest
from tokenizers import BertWordPieceTokenizer, pre_tokenizers

from tests.support import small_tokenizers as small
from tests.support.small_tokenizers import added, byte_level, metaspace, part, replace, split
from tests.support.texts import seeded_pairs, seeded_texts
from tests.support.tokenizer import (
    ask,
    assert_decodes_alike,
    assert_encodes_alike,
    encoding,
    load_reference,
)

FAMILIES = small.families()
FAMILIES["llama3"] = FAMILIES["qwen2"] | {
    "normalizer": None,
    "pre_tokenizer": small.part(
        "Sequence",
        pretokenizers=[
            small.split(small.QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
            small.byte_level(use_regex=False),
        ],
    ),
    "post_processor": small.part(
        "Sequence",
        processors=[
            small.byte_level(add_prefix_space=True, trim_offsets=False),
            small.template("S:0 A:0", "S:0 A:0 S:1 B:1", S=[1]),
        ],
    ),
}
FAMILIES["mistral"] = FAMILIES["llama2"] | {
    "normalizer": None,
    "pre_tokenizer": small.metaspace("first", split=False),
}
TEXTS = seeded_texts(300)
BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
MARKS = {"cls": ["<s>", 1], "sep": ["</s>", 2]}


def check(file, texts=TEXTS, **options):
    assert_encodes_alike(file, load_reference(file), texts, **options)


def added_words(file):
    return [token["content"] for token in file["added_tokens"]]


def name(component):
    return component["type"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_encodes_texts_and_pairs(family):
    file = FAMILIES[family]
    texts = [*seeded_texts(500, extra=added_words(file)), *seeded_pairs(50, added_words(file))]
    check(file, texts)
    check(file, texts[-80:], add_special_tokens=False)


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("max_tokens", [4, 5, 12, 25])
@pytest.mark.parametrize("left", [False, True])
def test_truncation_counts_special_tokens_and_cuts_the_longer_text(family, max_tokens, left):
    texts = [*TEXTS[:20], *seeded_pairs(40), ("the a of " * 9, "the a of " * 9)]
    check(FAMILIES[family], texts, max_tokens=max_tokens, truncate_left=left)


def test_full_length_is_the_length_before_truncation():
    pair = "the server " * 20, "a model " * 30
    _, reply = ask(FAMILIES["bert"], [encoding(pair, max_tokens=8)])
    assert len(reply["tokens"]) == 8
    assert reply["full_length"] == len(load_reference(FAMILIES["bert"]).encode(*pair))


def test_the_files_padding_and_truncation_are_ignored():
    limits = {"truncation": {"max_length": 4}, "padding": {"strategy": {"Fixed": 128}}}
    assert_encodes_alike(FAMILIES["bert"] | limits, load_reference(FAMILIES["bert"]), TEXTS[:30])


@pytest.mark.parametrize(
    "normalizer",
    [
        *map(part, ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "ByteLevel"]),
        small.bert_normalizer(),
        small.bert_normalizer(lowercase=False),
        small.bert_normalizer(lowercase=False, strip_accents=True, clean_text=False),
        small.bert_normalizer(strip_accents=False, handle_chinese_chars=False),
        part("Strip", strip_left=True, strip_right=False),
        part("Strip", strip_left=False, strip_right=True),
        part("Prepend", prepend="▁x"),
        replace("", String="a"),
        replace("«»", String="."),
        replace("_", Regex=r"\s+"),
        replace("!", Regex=r"(?<=\d)"),
        FAMILIES["t5"]["normalizer"],
        part(
            "Sequence",
            normalizers=[
                part("NFKD"),
                part("Strip", strip_left=True, strip_right=True),
                part("Sequence", normalizers=[part("Lowercase"), part("NFC")]),
            ],
        ),
    ],
    ids=name,
)
def test_normalizer(normalizer):
    check(small.spelling(normalizer=normalizer), [*TEXTS, "\x01ab", "ﬁ\x01\x01a", "ｶﾞe\u0301"])


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        *map(part, ["BertPreTokenizer", "Whitespace", "WhitespaceSplit"]),
        *(part("Digits", individual_digits=flag) for flag in (False, True)),
        *(part("Punctuation", behavior=behavior) for behavior in BEHAVIORS),
        *(split(r"[a0]|\s+", b, invert) for b in BEHAVIORS for invert in (False, True)),
        part("Split", pattern={"String": "."}, behavior="MergedWithNext", invert=False),
        part("CharDelimiterSplit", delimiter="哈"),
        byte_level(),
        byte_level(add_prefix_space=True),
    ],
    ids=name,
)
def test_pre_tokenizer_cuts(pre_tokenizer):
    check(small.splitting(pre_tokenizer=pre_tokenizer))


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        *(metaspace(s, cut) for s in ("always", "first", "never") for cut in (False, True)),
        part("Sequence", pretokenizers=[part("WhitespaceSplit"), metaspace("first")]),
        part("Metaspace", replacement="_", add_prefix_space=True),
        byte_level(add_prefix_space=True, use_regex=False),
    ],
    ids=name,
)
def test_pre_tokenizer_rewrites(pre_tokenizer):
    components = {"pre_tokenizer": pre_tokenizer, "added_tokens": [added("the")]}
    check(small.spelling(**components), TEXTS[:100])
    check(small.splitting(**components), TEXTS[:100])


@pytest.mark.parametrize(
    "regex",
    [
        small.QWEN2_PATTERN,
        r" ?[^(\s|[.,!?…。，、।۔،])]+",
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t)?|\p{N}{1,3}",
        r"[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+",
        r"\d{2}?0|(?:a|0){2,}?",
        r"\p{Han}+|\p{Hiragana}+|\p{^Latin}\P{L}",
        r"\w+|\W\W",
        r"[\w&&[^a-m]]+|[^\W\d]",
        r"\b",
        r"\B.",
        r"\b[\w'-]+|(?<=[\h\s])\W",
        r"^.|.$",
        r"\A..|..\z|(?m:\n.)",
        r"\h+|[\v\t]|\x41|\x{1F600}|[\u4e00-\u9fa5]+",
        r"[[:alpha:]]+|[[:digit:][:space:]]+",
        r"[]|~~||+--]+|a{|{,}",
        r"(?i)the|world",
        r"a*",
        r"",
    ],
)
def test_a_regular_expression_means_what_it_does_in_oniguruma(regex):
    texts = [*TEXTS, "a\n\nb\n", "1234567 000", "a{ {,} ~|],", "、。ー々", "x\u180ey"]
    check(small.splitting(pre_tokenizer=split(regex)), texts)


def test_a_repeated_group_matches_a_long_text():
    check(small.splitting(pre_tokenizer=split("(?:ab|c)+")), ["abc" * 5000 + " abc"])


def affixed_bpe(**affixes):
    return small.bpe(pre_tokenizers.WhitespaceSplit(), [], [], **affixes) | {"unk_token": "<unk>"}


@pytest.mark.parametrize(
    ("model", "pre_tokenizer"),
    [
        (affixed_bpe(), part("WhitespaceSplit")),
        (affixed_bpe(continuing_subword_prefix="##"), part("WhitespaceSplit")),
        (affixed_bpe(end_of_word_suffix="</w>") | {"fuse_unk": True}, part("Whitespace")),
        (small.byte_level_bpe(full_alphabet=False), byte_level()),
        (small.unigram(byte_fallback=True), metaspace()),
        (small.unigram(), None),
        (small.word_piece() | {"max_input_chars_per_word": 5}, part("WhitespaceSplit")),
        (small.word_piece() | {"continuing_subword_prefix": ""}, part("WhitespaceSplit")),
    ],
)
def test_model(model, pre_tokenizer):
    check({"model": model, "pre_tokenizer": pre_tokenizer}, [*TEXTS, "<unk>", "a<unk>☃"])


def test_unigram_breaks_ties_as_tokenizers_does():
    # Sums of float32 scores are exact, so only the way in which they are read sets an order.
    scores = np.random.default_rng(0).uniform(-14, -8, (26, 2)).astype(np.float32).tolist()
    vocabulary = [["?", -9.0]]
    for letter, (one, three) in zip(string.ascii_lowercase, scores, strict=True):
        vocabulary += [letter, one], [letter * 3, three]
    texts = ["?" * before + c * 7 for c in string.ascii_lowercase for before in range(4)]
    check({"model": part("Unigram", vocab=vocabulary, unk_id=0)}, texts)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_old_file_has_no_model_type_and_merges_as_lines(family):
    model = {key: value for key, value in FAMILIES[family]["model"].items() if key != "type"}
    if "merges" in model:
        model["merges"] = [" ".join(pair) for pair in model["merges"]]
    check(FAMILIES[family] | {"model": model}, TEXTS[:50])


@pytest.mark.parametrize(
    "processor",
    [
        None,
        part("BertProcessing", **MARKS),
        part("RobertaProcessing", trim_offsets=True, add_prefix_space=True, **MARKS),
        part("RobertaProcessing", trim_offsets=False, add_prefix_space=True, **MARKS),
        byte_level(add_prefix_space=True),
        small.template("A:3 S:2", "S:0 B:0 S:4 A:1", S=[1, 2]),
        part("Sequence", processors=[byte_level(), small.template("S:0 A:0", "A:0 B:1", S=[1])]),
    ],
)
def test_post_processor(processor):
    file = FAMILIES["roberta"] | {"post_processor": processor}
    file["pre_tokenizer"] = byte_level(add_prefix_space=True)
    texts = [*seeded_texts(100, extra=["<mask>"]), "a\u3000<mask>"]
    check(file, texts)
    pairs = [("the  a ", " model"), ("", "a"), ("a <mask>", "")]
    check(file, pairs)
    check(file, pairs, add_special_tokens=False)


@pytest.mark.parametrize(
    "flags", ["", "single_word", "lstrip", "rstrip", "normalized", "normalized lstrip rstrip"]
)
def test_added_tokens(flags):
    words = ["the", "there", "Hello", "<x>", "<x><y>", "é", "哈哈", "a a"]
    tokens = [added(word, **dict.fromkeys(flags.split(), True)) for word in words]
    file = FAMILIES["bert"] | {"added_tokens": [*tokens, added(""), added("World", special=True)]}
    check(file, seeded_texts(300, extra=words))
    size = load_reference(file).get_vocab_size()
    (loaded,) = ask(file)
    assert (loaded["size"], loaded["unknown_id"]) == (size, 0)
    assert_decodes_alike(file, load_reference(file), [list(range(size - 12, size))])


@pytest.mark.parametrize(
    "file",
    [
        *FAMILIES.values(),
        FAMILIES["bert"] | {"decoder": None},
        FAMILIES["bert"] | {"decoder": part("WordPiece", prefix="##", cleanup=False)},
        FAMILIES["bert"]
        | {"decoder": part("CTC", pad_token="[UNK]", word_delimiter_token="e", cleanup=True)},
        FAMILIES["t5"] | {"decoder": metaspace("never")},
        FAMILIES["t5"] | {"decoder": replace("-", Regex="[aeiou]+|$")},
        {
            "model": affixed_bpe(end_of_word_suffix="</w>"),
            "decoder": part("BPEDecoder", suffix="</w>"),
        },
    ],
)
def test_join_gives_what_decode_does(file):
    reference = load_reference(file)
    dice = random.Random(0)
    ids = range(reference.get_vocab_size())
    id_lists = [dice.choices(ids, k=dice.randint(1, 12)) for _ in range(300)]
    id_lists += filter(None, (reference.encode(text).ids for text in TEXTS[:100]))
    assert_decodes_alike(file, reference, id_lists)


VOCABULARY = [*small.word_piece()["vocab"], "[PAD]", "Hello", "café", "<c>", "<s>", "<u>"]


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({}, {}),
        ({"do_lower_case": False, "strip_accents": None}, {"lowercase": False}),
        ({"strip_accents": False}, {"strip_accents": False}),
        ({"tokenize_chinese_chars": False}, {"handle_chinese_chars": False}),
        (
            {"cls_token": "<c>", "sep_token": added("<s>", special=True), "unk_token": "<u>"},
            {"cls_token": "<c>", "sep_token": "<s>", "unk_token": "<u>"},
        ),
    ],
)
def test_berts_tokenizer_follows_its_configuration(config, arguments):
    reference = BertWordPieceTokenizer(small.numbered(VOCABULARY), **arguments)
    texts = [*seeded_texts(200, extra=["[MASK]", "[PAD]", "[CLS]", "<c>"]), *seeded_pairs(10)]
    assert_encodes_alike("\n".join(VOCABULARY).encode(), reference, texts, {"bert_config": config})


def test_berts_tokenizer_has_the_tokens_that_training_added():
    reference = BertWordPieceTokenizer(small.numbered(VOCABULARY))
    reference.add_tokens(["covid", "mRNA"])
    words = enumerate(["covid", "mRNA"], len(VOCABULARY))
    tokens = {str(i): added(word, normalized=True) for i, word in reversed(list(words))}
    load = {"bert_config": {"added_tokens_decoder": tokens}}
    assert_encodes_alike("\n".join(VOCABULARY).encode(), reference, ["COVID mrna a"], load)


@pytest.mark.parametrize(
    ("start", "newline", "end"),
    [("", "\n", "\n"), ("\ufeff", "\r\n", "\r\n"), ("\ufeff", "\n", ""), ("", " \n", "\n\n")],
)
def test_a_vocabulary_reads_the_same_however_it_was_saved(start, newline, end):
    saved = (start + newline.join(VOCABULARY) + end).encode()
    reference = BertWordPieceTokenizer(small.numbered(VOCABULARY))
    assert_encodes_alike(saved, reference, TEXTS[:50], {"bert_config": {}})
    assert ask(saved, bert_config={})[0]["size"] == len(VOCABULARY)
