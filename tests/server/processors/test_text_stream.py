"""The incremental detokenizer, compared with `tokenizers`."""

import itertools
import random

import pytest

from tests.support import small_tokenizers
from tests.support.generation_driver import ask
from tests.support.small_tokenizers import added, part
from tests.support.tokenizer import load_reference

FILES = small_tokenizers.families()
FILES["llama2"]["added_tokens"].append(added("<s>", special=True))
FILES["no decoder"] = FILES["bert"] | {"decoder": None}
FILES["suffixes"] = FILES["bert"] | {"decoder": part("BPEDecoder", suffix="e")}
TEXT = "the café isn't  open . 你好 ½\n\nनमस्ते the end"


def stream(file, requests):
    loaded, *replies = ask([{"tokenizer": file}, *requests])
    assert loaded == {}
    return replies


def id_lists(reference):
    """Real text with random tokens in it, some of them unknown or special."""
    dice = random.Random(0)
    real = reference.encode(TEXT).ids
    others = [*range(reference.get_vocab_size() + 3), *[*reference.get_added_tokens_decoder()] * 20]
    for _ in range(300):
        ids = real[dice.randrange(len(real)) :][: dice.randrange(30)]
        for _ in range(dice.randrange(5)):
            ids.insert(dice.randint(0, len(ids)), dice.choice(others))
        yield ids


@pytest.mark.parametrize("family", FILES)
def test_the_pieces_join_to_the_whole_decoding(family):
    reference = load_reference(FILES[family])
    lists = list(id_lists(reference))
    if family == "suffixes":
        # BPEDecoder takes the suffix for a space anywhere in a token, and fails on no tokens.
        inner = {i for token, i in reference.get_vocab().items() if "e" in token[:-1]}
        lists = [[*(i for i in ids if i not in inner), 0] for ids in lists]
    for ids, reply in zip(lists, stream(FILES[family], ({"ids": i} for i in lists)), strict=True):
        assert "".join(reply["pieces"]) == reference.decode(ids), ids


@pytest.mark.parametrize("family", ["qwen2", "llama2", "t5", "bert"])
def test_text_ends_before_the_first_stop_string_to_be_completed(family):
    reference = load_reference(FILES[family])
    ids = reference.encode(TEXT).ids
    whole = reference.decode(ids)
    dice = random.Random(1)
    starts = range(len(whole))
    requests = [
        {
            "ids": ids,
            "stop": [whole[at:][: dice.randint(1, 6)] + end for at in dice.sample(starts, 2)],
        }
        for end in ["", "", "", "#"] * 50
    ]
    texts = [reference.decode(ids[: count + 1]) for count in range(len(ids))]
    for request, reply in zip(requests, stream(FILES[family], requests), strict=True):
        found = ([text.find(stop) for stop in request["stop"] if stop in text] for text in texts)
        end = next((min(places) for places in found if places), None)
        assert "".join(reply["pieces"]) == whole[:end], request["stop"]
        assert reply["stopped"] == (end is not None)


def test_only_what_may_change_is_held_back():
    reference = load_reference(FILES["qwen2"])
    ids = [token for character in "a😀<e<en!" for token in reference.encode(character).ids]
    (reply,) = stream(FILES["qwen2"], [{"ids": ids, "stop": ["<end>"]}])
    assert reply["pieces"] == ["a", "", "", "", "😀", "", "", "<e", "", "", "<en!", ""]


@pytest.mark.parametrize("family", ["llama2", "t5", "bert"])
def test_a_continuation_keeps_its_first_space(family):
    reference = load_reference(FILES[family])
    ids = reference.encode("the the the", add_special_tokens=False).ids
    requests = [{"previous": ids[cut - 1], "ids": ids[cut:]} for cut in range(1, len(ids))]
    for cut, reply in zip(itertools.count(1), stream(FILES[family], requests)):
        assert reference.decode(ids[:cut]) + "".join(reply["pieces"]) == reference.decode(ids)
