"""Tiny generators with seeded weights, in folders like those that the exporters write.

    folder = tiny_generators.llama(tmp_path / "llama")
    wanted = tiny_generators.Oracle(folder).complete("Once upon a time", max_tokens=20)

Each maker creates its folder and returns it. Another `seed` gives other weights. The text is
nonsense, but it is varied, depends on the whole context, and often ends within 100 tokens. It has
bytes that are not UTF-8, and characters that are split between tokens: Llama's completion of "Tell
me a story" has three, and ends after 55 tokens.
"""

from tests.support.tiny_generators.decoders import gpt2, llama, llama_genai
from tests.support.tiny_generators.encoder_decoders import t5, whisper
from tests.support.tiny_generators.oracle import Completion, Oracle
from tests.support.tiny_generators.vocabularies import chat_prompt

__all__ = ["Completion", "Oracle", "chat_prompt", "gpt2", "llama", "llama_genai", "t5", "whisper"]
