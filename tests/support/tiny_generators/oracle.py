"""Greedy decoding of a tiny generator's own graphs in ONNX Runtime."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from tests.support.tiny_generators.builder import HEAD_SIZE
from tests.support.tiny_generators.vocabularies import chat_prompt

# Two logits this close could change places through rounding alone.
NEAR_TIE = 1e-4

Tensors = dict[str, np.ndarray]
# An encoder's input: token ids, or features [bands,frames].
Source = Sequence[int] | np.ndarray | None


@dataclass
class Completion:
    text: str
    # For an encoder-decoder, the encoder's tokens.
    prompt_tokens: list[int]
    # These include the end token, which `text` lacks.
    tokens: list[int]
    finish_reason: str


def likeliest(logits: np.ndarray) -> int:
    second, first = np.sort(logits)[-2:]
    assert first - second > NEAR_TIE, "a near-tie: use another prompt or seed"
    return int(logits.argmax())


def _session(folder: Path, *names: str) -> onnxruntime.InferenceSession | None:
    """Opens the first of the files that exists."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    paths = [folder / name for name in names if (folder / name).exists()]
    return onnxruntime.InferenceSession(paths[0], options) if paths else None


def _run(session: onnxruntime.InferenceSession, tensors: Tensors) -> Tensors:
    """Feeds the tensors that the graph takes. A past that is missing is empty."""
    feeds = {
        value.name: tensors[value.name]
        if value.name in tensors
        else np.zeros((1, value.shape[1], 0, HEAD_SIZE), np.float32)
        for value in session.get_inputs()
    }
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


class Oracle:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if (folder / "genai_config.json").exists():
            self.config = json.loads((folder / "genai_config.json").read_text())["model"]
        else:
            self.config = json.loads((folder / "generation_config.json").read_text())
        self.end_token: int = self.config["eos_token_id"]
        self._encoder = _session(folder, "encoder_model.onnx")
        self._first = _session(
            folder, "model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"
        )
        self._later = _session(folder, "decoder_with_past_model.onnx") or self._first

    def start(self, source: Source = None) -> Tensors:
        """The state of a sequence with no tokens yet, for `step`. `dict(state)` forks it."""
        if self._encoder is None:
            return {}
        batch = np.asarray(source)[None]
        mask = np.ones(batch.shape, np.int64)
        inputs = {"input_ids": batch, "input_features": batch, "attention_mask": mask}
        hidden = _run(self._encoder, inputs)["last_hidden_state"]
        return {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}

    def step(self, state: Tensors, tokens: Sequence[int]) -> np.ndarray:
        """Appends the tokens to `state`, and returns their logits [tokens,vocabulary]."""
        past = state["attention_mask"].size if "attention_mask" in state else 0
        state["input_ids"] = np.array([tokens], np.int64)
        state["attention_mask"] = np.ones((1, past + len(tokens)), np.int64)
        state["position_ids"] = np.arange(past, past + len(tokens))[None]
        state["use_cache_branch"] = np.array([past > 0])
        outputs = _run(self._later if past else self._first, state)
        for name, value in outputs.items():
            if name.startswith("present") and value.size:
                state[name.replace("present", "past_key_values")] = value
        return outputs["logits"][0]

    def logits(self, tokens: Sequence[int], source: Source = None) -> np.ndarray:
        """Those of every position, from one run with no past."""
        return self.step(self.start(source), tokens)

    def greedy(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        source: Source = None,
        ignore_eos: bool = False,
    ) -> list[int]:
        """The tokens that follow the prompt, up to and including the end token."""
        state = self.start(source)
        tokens: list[int] = []
        while len(tokens) < max_tokens and (ignore_eos or self.end_token not in tokens[-1:]):
            tokens.append(likeliest(self.step(state, tokens[-1:] or prompt)[-1]))
        return tokens

    def complete(self, prompt: str, max_tokens: int, ignore_eos: bool = False) -> Completion:
        ids = self.tokenizer.encode(prompt).ids
        if self._encoder is None:
            tokens = self.greedy(ids, max_tokens, None, ignore_eos)
        else:
            start = [self.config["decoder_start_token_id"]]
            tokens = self.greedy(start, max_tokens, ids, ignore_eos)
        reason = "stop" if tokens[-1] == self.end_token and not ignore_eos else "length"
        return Completion(self.tokenizer.decode(tokens), ids, tokens, reason)

    def chat(
        self, messages: list[dict[str, str]], max_tokens: int, ignore_eos: bool = False
    ) -> Completion:
        return self.complete(chat_prompt(messages), max_tokens, ignore_eos)
