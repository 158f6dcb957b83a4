"""Seeds for tokenizer_fuzzer: every component, in files small enough to mutate well."""

import itertools
import json
from collections.abc import Iterator

from tests.support import small_tokenizers as small
from tests.support.small_tokenizers import added, byte_level, metaspace, part, replace, split
from tests.support.texts import seeded_texts

TOKENS = small.numbered(
    [
        "?",
        "<s>",
        "t",
        "h",
        "e",
        "th",
        "the",
        "##h",
        "##e",
        "##e$",
        "Ġ",
        "▁",
        "é",
        "<0x61>",
        "<0x23>",
    ]
)
MARKS = {"cls": ["<s>", 1], "sep": ["?", 0]}
BPE = part("BPE", vocab=TOKENS, unk_token="?", byte_fallback=True)
# Each seed takes the next of each list.
COMPONENTS: dict[str, list[object]] = {
    "model": [
        BPE | {"merges": ["t h", ["th", "e"]], "fuse_unk": True},
        BPE
        | {"merges": [["t", "##h"]], "continuing_subword_prefix": "##", "end_of_word_suffix": "$"},
        part("WordPiece", vocab=TOKENS, unk_token="?", max_input_chars_per_word=20),
        part("WordLevel", vocab=TOKENS, unk_token="?"),
        part("Unigram", vocab=[[t, -1.5] for t in TOKENS], unk_id=0, byte_fallback=True),
    ],
    "normalizer": [
        small.bert_normalizer(),
        part("Sequence", normalizers=[*map(part, ["NFKD", "StripAccents", "Lowercase"])]),
        part("Sequence", normalizers=[*map(part, ["Nmt", "NFKC", "Strip"])]),
        part("Sequence", normalizers=[part("Prepend", prepend="▁"), replace("▁", String=" ")]),
        replace("é", Regex=r"\s{2,}|^|\b"),
        small.precompiled(small.character_map({"é": "ee", "a": ""})),
        part("ByteLevel"),
    ],
    "pre_tokenizer": [
        part("BertPreTokenizer"),
        byte_level(add_prefix_space=True),
        part("Sequence", pretokenizers=[part("WhitespaceSplit"), metaspace("first")]),
        part(
            "Sequence", pretokenizers=[part("Digits"), part("Punctuation", behavior="Contiguous")]
        ),
        part(
            "Sequence",
            pretokenizers=[part("CharDelimiterSplit", delimiter="a"), part("Whitespace")],
        ),
        split(small.QWEN2_PATTERN, "MergedWithPrevious"),
        split(r"[^(\w|[.,&&[:alpha:]])]{1,3}+|\x{41}\u0042|(?m:.)(?=\p{Han})", "Removed", True),
        None,
    ],
    "post_processor": [
        part("RobertaProcessing", **MARKS),
        part("BertProcessing", **MARKS),
        part(
            "Sequence", processors=[byte_level(), small.template("S:0 A:0", "A:0 S:0 B:1", S=[1])]
        ),
    ],
    "decoder": [
        *map(part, ["WordPiece", "ByteLevel", "BPEDecoder", "CTC"]),
        part("Sequence", decoders=[part("ByteFallback"), metaspace(), part("Fuse")]),
        part("Sequence", decoders=[replace(" ", Regex="e+"), part("Strip", content="t", start=1)]),
    ],
    "added_tokens": [
        [added("<s>", lstrip=True, rstrip=True), added(" ")],
        [added("The", normalized=True, single_word=True)],
    ],
}


def files_and_texts() -> Iterator[bytes]:
    texts = seeded_texts(60, extra=["<s>", "the"])[4:]
    choices = zip(*map(itertools.cycle, COMPONENTS.values()), strict=False)
    for index, (text, choice) in enumerate(zip(texts, choices, strict=False)):
        file = json.dumps(dict(zip(COMPONENTS, choice, strict=True)), ensure_ascii=False)
        yield "\0".join([file, f"the  <s> {text}", *texts[index - 1 : index][: index % 2]]).encode()
    yield "\r\n".join(["\ufeff[UNK]", "[CLS]", "[SEP]", *TOKENS, "\0The thé [SEP]"]).encode()
