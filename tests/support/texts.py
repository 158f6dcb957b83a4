"""Seeded strings that are hard for tokenizers."""

import random
from collections.abc import Sequence

_WORDS = (
    "the a of and to in is was server model tokens unbelievably running Hello World HTTP gRPC "
    "don't I'm we've THEY'RE it's you'll he'd do not 3.14 1,000,000 2026 x86_64 e-mail #tag @you "
    "https://example.org/a?b=c naïve café Ångström İstanbul Straße ΟΔΟΣ ǅ ſ 'ſ Việt привет "
    "你好世界 東京 こんにちは ｶﾞｷﾞ ＡＢＣ 안녕하세요 مرحبا שָׁלוֹם नमस्ते क्षि สวัสดี "
    "ﬁ ½ ² ㍿ ﷺ ™ … — “ ” ▁ Ġ ## "
    "😀 👩‍👩‍👧‍👦 👍🏽 🇩🇪🇫🇷 ❤️ 1️⃣ e\u0301 a\u0323\u0307 o\u0307\u0323 \u1112\u1161\u11ab \u0344 \u0f73"
)
WORDS = _WORDS.split()
SPACES = [" "] * 24 + [""] * 8 + ["  ", "   ", "\t", "\n", "\r\n", "\n\n", " \n", "\xa0", "\u3000"]
BLOCKS = [
    (0x00, 0x20),  # Controls
    (0x20, 0x7F),
    (0x20, 0x7F),
    (0x7F, 0x250),  # Latin
    (0x300, 0x370),  # Combining marks
    (0x370, 0x530),  # Greek and Cyrillic
    (0x530, 0x900),  # Armenian to Arabic
    (0x900, 0x1100),  # India and South-East Asia
    (0x1100, 0x1200),  # Hangul's letters
    (0x1200, 0x2000),
    (0x2000, 0x2070),  # Spaces, format characters and punctuation
    (0x2070, 0x3000),  # Symbols
    (0x3000, 0x3400),  # Kana
    (0x3400, 0xA000),  # Han
    (0xA000, 0xD800),  # Yi to Hangul
    (0xF800, 0x10000),  # Private use and compatibility forms
    (0x10000, 0x1F000),  # Historic scripts and mathematics
    (0x1F000, 0x1FB00),  # Emoji
    (0x20000, 0x34000),  # Rare Han
    (0xE0000, 0xE0200),  # Tags and variation selectors
    (0x34000, 0x110000),
]
BROKEN_UTF8 = [
    b"\x80",
    b"caf\xe9",
    b"\xc0\xaf",
    b"\xe0\x80\xaf",
    b"\xe2\x82",
    b"\xed\xa0\x80",
    b"\xf0\x9f\x98",
    b"\xf4\x90\x80\x80",
    b"\xff\xfea\x00",
]


def _word(dice: random.Random, extra: Sequence[str]) -> str:
    kind = dice.random()
    if kind < 0.5:
        return dice.choice(WORDS)
    if kind < 0.57:
        return dice.choice("0.-=!a 哈") * dice.randint(2, 12)
    if kind < 0.65 and extra:
        return dice.choice(extra)
    block = dice.choice(BLOCKS)
    return "".join(chr(dice.randrange(*block)) for _ in range(dice.randint(1, 4)))


def seeded_texts(count: int, seed: int = 0, extra: Sequence[str] = ()) -> list[str]:
    """`extra` has more words to use, such as a tokenizer's added tokens."""
    dice = random.Random(seed)
    texts = ["", " ", "a" * 100, "a" * 101, "é" * 100]
    while len(texts) < count:
        parts = [dice.choice(SPACES) if dice.random() < 0.2 else ""]
        for _ in range(dice.randint(1, 8)):
            parts += _word(dice, extra), dice.choice(SPACES)
        texts.append("".join(parts if dice.random() < 0.3 else parts[:-1]))
    return texts


def seeded_pairs(count: int, extra: Sequence[str] = ()) -> list[tuple[str, str]]:
    seconds = seeded_texts(count, 2, extra)[::-1]
    return [("", ""), *zip(seeded_texts(count, 1, extra), seconds, strict=True)]
