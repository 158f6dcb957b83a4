"""What every contender is timed on."""

import random
from dataclasses import dataclass

THREADS = 2
SHORT_PROMPT = 16
LONG_PROMPT = 500
NEW_TOKENS = 64
STREAMS = 8


@dataclass
class Rates:
    """Tokens a second. The two rates of generation leave out the prompt."""

    one_stream: float
    prompt: float
    streams: float


def new_prompt(length: int) -> list[int]:
    """Random tokens, so that no prefix is reused."""
    return random.choices(range(100, 30000), k=length)
