"""Runs onnxd's tokenizers through tokenizer_driver, and compares them with `tokenizers`."""

import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

BUILD = Path(os.environ.get("ONNXD_BUILD_DIR", Path(__file__).parents[2] / "build"))
Json = dict[str, Any]
Input = str | tuple[str, str]


def ask(file: Path | bytes | Json, requests: Iterable[Json] = (), **load: Any) -> list[Json]:
    """Loads a tokenizer in a new process. Gives the reply to that, and one for each request.

    Loading takes `bert_config`, which makes the file a vocab.txt, and `memory_budget`.
    """
    with tempfile.NamedTemporaryFile() as copy:
        if not isinstance(file, Path):
            copy.write(file if isinstance(file, bytes) else json.dumps(file).encode())
            copy.flush()
            file = Path(copy.name)
        lines = "".join(json.dumps(r) + "\n" for r in [{"path": str(file), **load}, *requests])
        driver = BUILD / "tests" / "tokenizer_driver"
        output = subprocess.check_output([driver], input=lines, text=True)
    replies = [json.loads(line) for line in output.splitlines()]
    for reply in replies:
        for key in reply.keys() & {"error", "text"}:
            reply[key] = bytes.fromhex(reply[key]).decode()
    return replies


def encoding(text: Input | bytes, **options: Any) -> Json:
    """A request to encode, with the fields of EncodeOptions, `timeout_ms` or `repeat`."""
    if isinstance(text, tuple):
        return encoding(text[0], pair=text[1].encode().hex(), **options)
    return {"text": (text if isinstance(text, bytes) else text.encode()).hex(), **options}


def load_reference(file: Path | Json) -> tokenizers.Tokenizer:
    text = file.read_text() if isinstance(file, Path) else json.dumps(file)
    reference = tokenizers.Tokenizer.from_str(text)
    reference.no_padding()
    return reference


def _byte_offsets(text: str) -> Sequence[int]:
    if text.isascii():
        return range(len(text) + 1)
    return [0, *itertools.accumulate(map(len, map(str.encode, text)))]


def _expected_tokens(encoded: tokenizers.Encoding, text: Input) -> list[list[int]]:
    """As the driver gives them: id, type id, first byte, end byte, and whether it is special."""
    starts = [_byte_offsets(part) for part in ([text] if isinstance(text, str) else text)]
    columns = encoded.ids, encoded.type_ids, encoded.offsets, encoded.special_tokens_mask
    return [
        [token, type_id, starts[which or 0][begin], starts[which or 0][end], special]
        for token, type_id, (begin, end), special, which in zip(
            *columns, encoded.sequence_ids, strict=True
        )
    ]


def assert_encodes_alike(
    file: Path | bytes | Json,
    reference: tokenizers.Tokenizer,
    texts: Sequence[Input],
    load: Json | None = None,
    **options: Any,
) -> None:
    loaded, *replies = ask(file, (encoding(text, **options) for text in texts), **(load or {}))
    assert "error" not in loaded, loaded
    reference.no_truncation()
    if "max_tokens" in options:
        direction = "left" if options.get("truncate_left") else "right"
        reference.enable_truncation(options["max_tokens"], direction=direction)
    wrong = []
    for text, reply in zip(texts, replies, strict=True):
        first, second = (text, None) if isinstance(text, str) else text
        special = options.get("add_special_tokens", True)
        encoded = reference.encode(first, second, add_special_tokens=special)
        expected = _expected_tokens(encoded, text)
        if reply.get("tokens") != expected:
            wrong.append((len(expected), ascii(text), reply.get("tokens", reply), expected))
    shortest = min(wrong, key=lambda entry: entry[0], default=None)
    assert shortest is None, "{} differ, such as {}:\nours   {}\ntheirs {}".format(
        len(wrong), *shortest[1:]
    )


def assert_decodes_alike(
    file: Path | Json, reference: tokenizers.Tokenizer, id_lists: Sequence[list[int]]
) -> None:
    _, *replies = ask(file, ({"ids": ids} for ids in id_lists))
    for ids, reply in zip(id_lists, replies, strict=True):
        assert reply == {"text": reference.decode(ids, skip_special_tokens=False)}, ids
