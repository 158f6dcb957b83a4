"""The tiny generators' tokenizers and chat template."""

import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.small_tokenizers import added, byte_level, metaspace, numbered, part, template
from tests.support.tiny_generators.builder import write_json

_TEXT = (
    "the a of and to in is it was for on with as by at from this that not or but we you they one "
    "two red blue old new cat dog sun sea sky day night rain wind tree road door light stone bird "
    "fish runs sees finds holds makes over under near far very"
)
WORDS = _TEXT.split()
PUNCTUATION = [b".", b",", b"!", b"?", b"\n", b'{"', b'":', b'"}', b"ing", b"ed", b"s"]
# Any of the first list followed by any of the second completes a character.
UNFINISHED = [b" caf\xc3", b" \xc3", b" \xd0", b"\xe4\xbd", b"\xe5\xa5", b"\xf0\x9f\x99"]
CONTINUATIONS = [b"\xa9", b"\xbc", b"\xa0", b"\xb6", b"\xa4 ", b"\x82"]
PIECES = [f" {word}".encode() for word in WORDS] + PUNCTUATION + UNFINISHED + CONTINUATIONS

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if loop.first and message['role'] != 'system' %}"
    "{{ '<|im_start|>system\\nBe brief.<|im_end|>\\n' }}"
    "{% endif %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def chat_prompt(messages: list[dict[str, str]]) -> str:
    """What CHAT_TEMPLATE gives."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "Be brief."}, *messages]
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    return turns + "<|im_start|>assistant\n"


@dataclass
class Vocabulary:
    tokenizer: dict[str, Any]
    ids: dict[str, int]
    # See Builder.embedding.
    strengths: np.ndarray

    def save(self, folder: Path, **config: Any) -> None:
        write_json(folder / "tokenizer.json", self.tokenizer)
        write_json(
            folder / "tokenizer_config.json", {"clean_up_tokenization_spaces": False} | config
        )


def spell(data: bytes) -> str:
    """In GPT-2's alphabet, which has a printable character for each byte."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in data)


def byte_pairs(special: list[str], ordinary: list[str] | None = None) -> Vocabulary:
    """Byte-level BPE. The added tokens come last, the `special` ones before the `ordinary` ones."""
    pieces = [spell(piece) for piece in PIECES]
    prefixes = numbered([piece[:size] for piece in pieces for size in range(2, len(piece) + 1)])
    vocabulary = numbered([*spell(bytes(range(256))), *prefixes])
    ids = numbered([*vocabulary, *special, *(ordinary or [])])
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            added(token, special=token in special) | {"id": ids[token]}
            for token in list(ids)[len(vocabulary) :]
        ],
        "pre_tokenizer": byte_level(),
        "model": part("BPE", vocab=vocabulary, merges=[[p[:-1], p[-1]] for p in prefixes]),
        "decoder": byte_level(),
    }
    strengths = dict.fromkeys(ids, 0.2) | dict.fromkeys(vocabulary, 0.5) | dict.fromkeys(pieces, 1)
    strengths |= {spell(piece): 1.15 for piece in UNFINISHED + CONTINUATIONS}
    return Vocabulary(tokenizer, ids, np.array(list(strengths.values())))


def sentence_pieces() -> Vocabulary:
    """T5's kind: a Unigram model that ends each text with </s>."""
    special = ["<pad>", "</s>", "<unk>"]
    pieces = [f"▁{word}" for word in [*WORDS, "café", "你好"]] + [".", ",", "ing", "ed", "▁"]
    ids = numbered([*special, *pieces, *string.ascii_letters, *string.digits, *"!?:'"])
    scores = [[token, 0.0 if token in special else -5 - index / 64] for token, index in ids.items()]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [added(token, special=True) | {"id": ids[token]} for token in special],
        "pre_tokenizer": metaspace(),
        "model": part("Unigram", vocab=scores, unk_id=2, byte_fallback=False),
        "post_processor": template("A:0 </s>:0", "A:0 </s>:0 B:0 </s>:0", **{"</s>": [1]}),
        "decoder": metaspace(),
    }
    strengths = [1.0 if token in pieces else 0.2 if token in special else 0.5 for token in ids]
    return Vocabulary(tokenizer, ids, np.array(strengths))
