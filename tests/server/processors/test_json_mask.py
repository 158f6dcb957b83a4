"""JSON mode, compared with Python's json."""

import json
import re

import numpy as np
import pytest

from tests.support import small_tokenizers
from tests.support.generation_driver import ask
from tests.support.small_tokenizers import added, byte_level, numbered, part
from tests.support.tokenizer import load_reference

SINGLE = b'{}[]:,"\\/ \n\t\r-+.019eEtrufalsnbcdDNx'
SINGLE += b"\x00\x1f\x7f\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xed\xf0\xf4\xf5"
LONGER = [b'{"', b'":', b'": ', b'",', b'"}', b"}\n", b"}}", b"],", b"[]", b" 1", b" ,", b"  "]
LONGER += [b"true", b" null", b"nul", b"word", b"1e", b"01", b"\\n", b"\\u", "é".encode(), b'\xa9"']
TOKENS = [bytes([byte]) for byte in SINGLE] + LONGER
END, SPECIAL = len(TOKENS), len(TOKENS) + 1


def spelled(token):
    """In the byte-level alphabet."""
    hidden = [b for b in range(256) if b <= 0x20 or 0x7F <= b <= 0xA0 or b == 0xAD]
    return "".join(chr(256 + hidden.index(b) if b in hidden else b) for b in token)


FILE = {
    "model": part("BPE", vocab=numbered([*map(spelled, TOKENS), "END"]), merges=[]),
    "added_tokens": [added("<s>", special=True)],
    "decoder": byte_level(),
}


def is_object(text):
    try:
        value = json.loads(text.decode(), parse_constant=int, object_pairs_hook=tuple)
        json.dumps(value, ensure_ascii=False).encode()  # Fails for a lone surrogate.
    except ValueError:
        return False
    return isinstance(value, tuple)


# One of these finishes whatever has been begun, but for the brackets.
IN_STRING = [b"", b"n", b"\x80", b"\x80\x80", b"\xa0\x80", b"\x80\x80\x80", b"\x90\x80\x80"]
IN_STRING += [(b"0000\\udc00")[at:] for at in range(10)] + [b"0" * n for n in range(1, 5)]
ENDINGS = [b"", b"0", b":0", b'"":0', b"{}", b"rue", b"ue", b"e", b"alse", b"ull", b"ll", b"l"]
ENDINGS += [rest + end for rest in IN_STRING for end in (b'"', b'":0')]


def begins_an_object(text):
    closers = b""
    for mark in re.sub(rb'"(\\.|[^"\\])*("|\\?$)', b"", text, flags=re.DOTALL):
        closers = {ord("{"): b"}", ord("["): b"]"}.get(mark, b"") + closers[mark in b"]}" :]
    return any(is_object(text + ending + closers) for ending in ENDINGS)


def test_exactly_the_tokens_that_can_lead_to_an_object_are_allowed():
    text = r' {"é":[-0.5e+1, 12E3,true,{},[]],"b" :{"":"\n\u00e9\ud83d\ude00😀ࠀ퟿"},"c":null} '
    prefixes = [text.encode()[:size] for size in range(len(text.encode()) + 1)]
    requests = [{"tokenizer": FILE, "end_tokens": [END]}, *({"json": [*p]} for p in prefixes)]
    for prefix, reply in zip(prefixes, ask(requests)[1:], strict=True):
        assert reply["complete"] == is_object(prefix)
        assert not {END, SPECIAL} & {*reply["allowed"]}
        expected = [token for token in TOKENS if begins_an_object(prefix + token)]
        assert [TOKENS[i] for i in reply["allowed"]] == expected, prefix


def test_white_space_and_depth_are_bounded():
    texts = [b"{" + b" " * 63, b"{" + b" " * 64, b'{"":' + b"[" * 62, b'{"":' + b"[" * 63]
    replies = ask([{"tokenizer": FILE}, *({"json": [*text]} for text in texts)])[1:]
    allowed = [{TOKENS[i] for i in reply["allowed"]} for reply in replies]
    assert allowed[0] - allowed[1] == {b" ", b"\n", b"\t", b"\r"}
    assert allowed[2] - allowed[3] == {b"[", b"{", b'{"', b"[]"}
    deepest = b'{"":' + b"[" * 63 + b"]" * 63 + b"}"
    assert ask([{"tokenizer": FILE}, {"json": [*deepest]}])[1]["complete"]


@pytest.mark.parametrize("family", ["qwen2", "llama2"])
def test_random_choices_under_the_mask_decode_to_objects(family):
    file = small_tokenizers.families()[family]
    reference = load_reference(file)
    bias = np.zeros(reference.get_vocab_size())
    for token in range(len(bias)):
        bias[token] = {'"': 4, ",": 2}.get(reference.decode([token]), 0)
    requests = ({"bias": bias.tolist(), "seed": seed} for seed in range(100))
    complete = [reply for reply in ask([{"tokenizer": file}, *requests])[1:] if reply["complete"]]
    texts = [reference.decode(reply["ids"]) for reply in complete]
    assert sum(len(json.loads(text)) > 0 for text in texts) > 30
    assert all(is_object(text.encode()) and "\ufffd" not in text for text in texts)
