"""Writes the tokenizer's tables of character classes, by asking `tokenizers` about each character.

Run it with the tests' Python after that package's version changes.
"""

import textwrap
from pathlib import Path

import tokenizers
from tokenizers import normalizers, pre_tokenizers

TARGET = Path(__file__).parents[1] / "server/processors/text/base/unicode_tables.inc"
# Planes 3 to 13 had no characters in the Unicode versions that these classes come from.
CODES = [*range(0xD800), *range(0xE000, 0x30000), *range(0xE0000, 0x110000)]
# No normalizer changes it, or makes it of another character.
SEPARATOR = "\u2603"
CHARACTERS = [chr(code) for code in CODES if chr(code) != SEPARATOR]
# The only mark of the highest combining class, so NFD moves any other mark before it.
LAST_MARK = "\u0345"


def normalized(normalizer: normalizers.Normalizer, prefix: str = "") -> dict[str, str]:
    text = normalizer.normalize_str(SEPARATOR.join(prefix + c for c in CHARACTERS))
    return dict(zip(CHARACTERS, text.split(SEPARATOR), strict=True))


def dropped(normalizer: normalizers.Normalizer) -> set[str]:
    return {c for c, result in normalized(normalizer).items() if not result}


def table(name: str, members: set[str]) -> str:
    codes = {ord(c) for c in members}
    edges = sorted(codes ^ {code + 1 for code in codes})
    rows = textwrap.wrap(" ".join(f"0x{edge:X}," for edge in edges), 96)
    return f"constexpr char32_t {name}[] = {{\n" + "".join(f"    {r}\n" for r in rows) + "};\n"


def main() -> None:
    words = pre_tokenizers.Punctuation("removed").pre_tokenize_str("".join(CHARACTERS))
    decomposed = normalized(normalizers.NFKD(), LAST_MARK)
    tables = {
        "kPunctuation": set(CHARACTERS) - {c for word, _ in words for c in word},
        "kBertControls": dropped(normalizers.BertNormalizer(True, False, False, False)),
        "kNonspacingMarks": dropped(normalizers.BertNormalizer(False, False, True, False)),
        "kMarks": dropped(normalizers.StripAccents()),
        "kWithNormalizationData": {LAST_MARK}
        | {c for c, result in decomposed.items() if result != LAST_MARK + c},
    }
    heading = (
        f"// Written by scripts/unicode_tables.py from tokenizers {tokenizers.__version__}.\n"
        "// Each table holds the first code point of each range, and the one after its last.\n"
    )
    TARGET.write_text("\n".join([heading, *(table(*item) for item in tables.items())]))


if __name__ == "__main__":
    main()
