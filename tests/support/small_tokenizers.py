"""Small tokenizer.json files, as dictionaries, for tests and as seeds of the fuzzer."""

import base64
import json
import struct
from collections import Counter
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.support.texts import WORDS

Json = dict[str, Any]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def part(kind: str, **members: Any) -> Json:
    return {"type": kind, **members}


def byte_level(**members: bool) -> Json:
    return part("ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True) | members


def metaspace(scheme: str = "always", split: bool = True) -> Json:
    return part("Metaspace", replacement="▁", prepend_scheme=scheme, split=split)


def split(regex: str, behavior: str = "Isolated", invert: bool = False) -> Json:
    return part("Split", pattern={"Regex": regex}, behavior=behavior, invert=invert)


def replace(content: str, **pattern: str) -> Json:
    return part("Replace", pattern=pattern, content=content)


def bert_normalizer(**members: bool) -> Json:
    defaults = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    return part("BertNormalizer", strip_accents=None, **defaults) | members


def added(content: str, **flags: bool) -> Json:
    names = "single_word", "lstrip", "rstrip", "normalized", "special"
    return {"id": 0, "content": content, **dict.fromkeys(names, False), **flags}


def template(single: str, pair: str, **special_ids: list[int]) -> Json:
    """A template's pieces are written as NAME:TYPE_ID."""

    def pieces(text: str) -> list[Json]:
        return [
            {"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": int(type_id)}}
            for name, type_id in (piece.split(":") for piece in text.split())
        ]

    tokens = {k: {"id": k, "ids": v, "tokens": [k] * len(v)} for k, v in special_ids.items()}
    return part(
        "TemplateProcessing", single=pieces(single), pair=pieces(pair), special_tokens=tokens
    )


def character_map(rules: dict[str, str]) -> bytes:
    """SentencePiece's compiled form, with a block of 256 units for each node of the trie."""
    prefixes = {key.encode()[:size] for key in rules for size in range(len(key.encode()) + 1)}
    blocks = {prefix: 256 * (i + 1) for i, prefix in enumerate(sorted(prefixes))}
    units = [0] * (256 * (len(blocks) + 1))
    units[0] = blocks[b""] << 10
    replacements = b""
    for prefix in sorted(prefixes - {b""}):
        place = blocks[prefix[:-1]] ^ prefix[-1]
        units[place] = (place ^ blocks[prefix]) << 10 | prefix[-1]
        if (replacement := rules.get(prefix.decode(errors="replace"))) is not None:
            units[place] |= 1 << 8
            units[blocks[prefix]] = 1 << 31 | len(replacements)
            replacements += replacement.encode() + b"\0"
    return struct.pack(f"<I{len(units)}I", 4 * len(units), *units) + replacements


def precompiled(compiled: bytes) -> Json:
    return part("Precompiled", precompiled_charsmap=base64.b64encode(compiled).decode())


def numbered(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def spelling(**components: Any) -> Json:
    """Has a token for each byte, so its ids show the normalized text."""
    model = part("BPE", vocab=numbered(BYTE_TOKENS), merges=[], byte_fallback=True)
    return {"model": model, **components}


def splitting(**components: Any) -> Json:
    """Has one token for every word, so its offsets show the pre-tokenizer's cuts."""
    return {"model": part("WordLevel", vocab={"?": 0, "the": 1}, unk_token="?"), **components}


def _substrings(words: list[str], count: int) -> list[tuple[str, int]]:
    pieces = (w[i : i + n] for w in words for n in (1, 2, 3, 5) for i in range(len(w) - n + 1))
    return Counter(pieces).most_common(count)


def word_piece() -> Json:
    pieces = [piece for piece, _ in _substrings([word.lower() for word in WORDS], 250)]
    tokens = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *(f"##{p}" for p in pieces[:200])]
    settings = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return part("WordPiece", vocab=numbered(tokens), unk_token="[UNK]", **settings)


def unigram(byte_fallback: bool = False) -> Json:
    words = [f"▁{word}" for word in [*WORDS, "0000", "....", "aaaa"]]
    scores = [[piece, -7 / (count + 0.3) - 2] for piece, count in _substrings(words, 400)]
    scores += [[token, 0.0] for token in BYTE_TOKENS[:0xF0] if byte_fallback]
    vocabulary = [["<unk>", 0.0], ["</s>", 0.0], *scores]
    return part("Unigram", vocab=vocabulary, unk_id=0, byte_fallback=byte_fallback)


def bpe(pre_tokenizer: Any, alphabet: list[str], extra: list[str], **affixes: Any) -> Json:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
        **affixes,
    )
    tokenizer.train_from_iterator([" ".join(WORDS[:45]), "aaaaaaa 00000 ......   a"] * 2, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model | {"vocab": numbered([*model["vocab"], *extra])}


def byte_level_bpe(full_alphabet: bool = True) -> Json:
    alphabet = pre_tokenizers.ByteLevel.alphabet() if full_alphabet else []
    return bpe(pre_tokenizers.ByteLevel(), alphabet, ["Ġ½", "ĠâĦ¢"])


def families() -> dict[str, Json]:
    """One tokenizer in the form of each well-known family."""
    marks = {"cls": ["<s>", 1], "sep": ["</s>", 2]}
    rules = {"\t": " ", "\n": " ", "\x01": "", "ﬁ": "fi", "e\u0301": "é", "…": "...", "ｶ": "カ"}
    llama_decoders = [
        replace(" ", String="▁"),
        part("ByteFallback"),
        part("Fuse"),
        part("Strip", content=" ", start=1, stop=0),
    ]
    return {
        "bert": {
            "added_tokens": [added("[MASK]", special=True), added("[SEP]", special=True)],
            "normalizer": bert_normalizer(),
            "pre_tokenizer": part("BertPreTokenizer"),
            "model": word_piece(),
            "post_processor": template("C:0 A:0 S:0", "C:0 A:0 S:0 B:1 S:1", C=[1], S=[2]),
            "decoder": part("WordPiece", prefix="##", cleanup=True),
        },
        "roberta": {
            "added_tokens": [added("<mask>", lstrip=True), added("<s>", special=True)],
            "pre_tokenizer": byte_level(),
            "model": byte_level_bpe(),
            "post_processor": part(
                "RobertaProcessing", trim_offsets=True, add_prefix_space=False, **marks
            ),
            "decoder": byte_level(),
        },
        "qwen2": {
            "added_tokens": [added("<|end|>", special=True), added("你好")],
            "normalizer": part("NFC"),
            "pre_tokenizer": part(
                "Sequence", pretokenizers=[split(QWEN2_PATTERN), byte_level(use_regex=False)]
            ),
            "model": byte_level_bpe() | {"ignore_merges": True},
            "post_processor": byte_level(trim_offsets=False),
            "decoder": byte_level(),
        },
        "llama2": {
            "added_tokens": [added("</s>", normalized=True)],
            "normalizer": part(
                "Sequence", normalizers=[part("Prepend", prepend="▁"), replace("▁", String=" ")]
            ),
            "model": bpe(pre_tokenizers.Metaspace(), [], BYTE_TOKENS[:0xF0])
            | {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
            "post_processor": template("S:0 A:0", "S:0 A:0 S:1 B:1", S=[1]),
            "decoder": part("Sequence", decoders=llama_decoders),
        },
        "t5": {
            "added_tokens": [added("</s>", special=True), added("<extra_id_0>", special=True)],
            "normalizer": part(
                "Sequence",
                normalizers=[precompiled(character_map(rules)), replace(" ", Regex=" {2,}")],
            ),
            "pre_tokenizer": metaspace(),
            "model": unigram(),
            "post_processor": template("A:0 S:0", "A:0 S:0 B:0 S:0", S=[1]),
            "decoder": metaspace(),
        },
    }
