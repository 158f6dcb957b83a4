"""Published tokenizers, and every code point, give what they give in `tokenizers`."""

import functools
import random

import pytest

from tests.models.hub_tokenizers import REPOSITORIES, download
from tests.support import small_tokenizers as small
from tests.support.small_tokenizers import part
from tests.support.texts import BROKEN_UTF8, seeded_pairs, seeded_texts
from tests.support.tokenizer import (
    ask,
    assert_decodes_alike,
    assert_encodes_alike,
    encoding,
    load_reference,
)

pytestmark = pytest.mark.slow
ADDED_TOKENS = ["[MASK]", "[SEP]", "<mask>", "<s>", "</s>", "<unk>", "<extra_id_7>", "<|im_end|>"]
# Every code point of the planes that have characters, and a sample of the others.
CODES = [
    *range(0xD800),
    *range(0xE000, 0x34000),
    *range(0xE0000, 0xE1000),
    *range(0x34000, 0x110000, 251),
]


@functools.cache
def texts():
    return seeded_texts(100_000, extra=ADDED_TOKENS)


def sweep(form):
    """Texts that together have each code point in the place of `@` in `form`."""
    words = [form.replace("@", chr(code)) for code in CODES]
    return ["".join(words[i : i + 16]) for i in range(0, len(words), 16)]


@pytest.mark.parametrize("family", REPOSITORIES)
def test_a_published_tokenizer(family):
    file = download(REPOSITORIES[family], "tokenizer.json")
    reference = load_reference(file)
    assert_encodes_alike(file, reference, [*texts(), *sweep("@ ")])

    dice = random.Random(0)
    id_lists = [dice.choices(range(reference.get_vocab_size()), k=8) for _ in range(2000)]
    id_lists += [reference.encode(text).ids for text in texts()[:2000]]
    assert_decodes_alike(file, reference, id_lists)

    pairs = seeded_pairs(1000, ADDED_TOKENS)
    assert_encodes_alike(file, reference, pairs, max_tokens=33)

    loaded, *refusals = ask(file, map(encoding, BROKEN_UTF8))
    assert loaded["size"] == reference.get_vocab_size()
    assert all("not UTF-8" in reply["error"] for reply in refusals)


def test_berts_vocabulary_gives_what_its_tokenizer_file_does():
    reference = load_reference(download(REPOSITORIES["bert"], "tokenizer.json"))
    vocabulary = download(REPOSITORIES["bert"], "vocab.txt")
    assert_encodes_alike(vocabulary, reference, texts()[:5000], {"bert_config": {}})


@pytest.mark.parametrize(
    "normalizer",
    [*map(part, ["NFC", "NFKD", "Lowercase", "StripAccents", "Nmt"]), small.bert_normalizer()],
    ids=lambda normalizer: normalizer["type"],
)
def test_a_normalizer_knows_the_same_characters(normalizer):
    file = small.spelling(normalizer=normalizer)
    # The mark shows whether the character has a combining class.
    form = "\u0345@" if normalizer["type"] == "NFKD" else "@"
    assert_encodes_alike(file, load_reference(file), sweep(form))


@pytest.mark.parametrize(
    ("pre_tokenizer", "form"),
    [
        (part("BertPreTokenizer"), "a@"),
        (part("Whitespace"), "a@"),
        (part("Digits", individual_digits=True), "a@"),
        (small.byte_level(), "a@!"),
        (small.byte_level(), "1@"),
        (small.split(r"\w+|\s+"), "a@"),
    ],
)
def test_a_pre_tokenizer_knows_the_same_characters(pre_tokenizer, form):
    file = small.splitting(pre_tokenizer=pre_tokenizer)
    assert_encodes_alike(file, load_reference(file), sweep(form))
