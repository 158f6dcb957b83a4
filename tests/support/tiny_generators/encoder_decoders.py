"""T5 and Whisper, as Optimum exports them: with a merged decoder, or with a pair of decoders."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnx import helper

from tests.support.tiny_generators import vocabularies
from tests.support.tiny_generators.builder import (
    BOOL,
    FLOAT,
    HEAD_SIZE,
    HEADS,
    INT64,
    LOWEST,
    WIDTH,
    Builder,
    write_json,
)

LAYERS, INNER = 2, 96
SOURCE = "batch_size", "encoder_sequence_length"
TARGET = "batch_size", "decoder_sequence_length"
LANGUAGES = "en", "zh", "de", "fr"


def _heads(g: Builder, x: str, name: str, scale: float, bias: bool = False) -> str:
    return g.split_heads(g.linear(x, name, scale=scale, bias=bias))


class _DecoderGraph(Builder):
    """The first step's graph, or the one that takes the past."""

    def __init__(self, seed: int, with_past: bool) -> None:
        super().__init__(seed)
        self.with_past = with_past
        self.input("input_ids", INT64, *TARGET)
        if not with_past:
            self.input("encoder_hidden_states", FLOAT, *SOURCE, WIDTH)

    def positions(self) -> tuple[str, str]:
        """Those of the first new token, and of the token after the last."""
        past = self.size("past_key_values.0.decoder.key", 2) if self.with_past else self.constant(0)
        return past, self.Add(past, self.size("input_ids", 1))

    def cached(self, layer: int, side: str, x: str, scale: float, bias: bool = False) -> list[str]:
        """The keys and values of the "decoder" or the "encoder"."""
        length = "past_decoder_sequence_length" if side == "decoder" else SOURCE[1]
        results = []
        for kind in "key", "value":
            name = f"{layer}.{side}.{kind}"
            past = f"past_key_values.{name}"
            if self.with_past:
                self.input(past, FLOAT, "batch_size", HEADS, length, HEAD_SIZE)
                if side == "encoder":
                    results.append(past)
                    continue
            new = _heads(self, x, name, scale, bias and kind == "value")
            joined = self.Concat(past, new, axis=-2) if self.with_past else new
            shape = "batch_size", HEADS, f"{length}_out", HEAD_SIZE
            results.append(self.output(joined, f"present.{name}", *shape))
        return results

    def causal_mask(self) -> str:
        start, end = self.positions()
        later = self.Greater(
            self.Range(0, end, 1), self.Reshape(self.Range(start, end, 1), [-1, 1])
        )
        return self.Unsqueeze(self.Mul(self.Cast(later, to=FLOAT), LOWEST), [0, 1])

    def finish(self, hidden: str, head: np.ndarray) -> None:
        logits = self.MatMul(hidden, self.store("lm_head.weight", head))
        self.output(logits, "logits", *TARGET, head.shape[1])
        self.outputs.insert(0, self.outputs.pop())


def _save_decoders(
    folder: Path, seed: int, merged: bool, build: Callable[[_DecoderGraph], None]
) -> None:
    first, later = _DecoderGraph(seed, False), _DecoderGraph(seed, True)
    build(first)
    build(later)
    if not merged:
        first.save(folder / "decoder_model.onnx")
        later.save(folder / "decoder_with_past_model.onnx")
        return
    g = Builder(seed)
    g.inputs = list({value.name: value for value in first.inputs + later.inputs}.values())
    g.outputs, g.weights = first.outputs, first.weights | later.weights
    names = [value.name for value in first.outputs]
    # The branch with the past gives empty tensors for the encoder's keys and values.
    for name in names:
        if ".encoder." in name:
            empty = later.constant(np.zeros((0, HEADS, 1, HEAD_SIZE)))
            later.output(empty, name, 0, HEADS, 1, HEAD_SIZE)
    later.outputs.sort(key=lambda value: names.index(value.name))
    g.If(
        g.input("use_cache_branch", BOOL, 1),
        outputs=names,
        then_branch=helper.make_graph(later.nodes, "with_past", [], later.outputs),
        else_branch=helper.make_graph(first.nodes, "no_past", [], first.outputs),
    )
    g.save(folder / "decoder_model_merged.onnx")


def _position_bias(g: Builder, start: str | int, end: str, both_ways: bool) -> str:
    """T5's 32 buckets: exact for near tokens, and logarithmic up to a distance of 128."""
    offsets = g.Sub(g.Unsqueeze(g.Range(0, end, 1), [0]), g.Unsqueeze(g.Range(start, end, 1), [1]))
    count = 16 if both_ways else 32
    exact = count // 2
    distances = g.Abs(offsets) if both_ways else g.Neg(g.Min(offsets, 0))
    logarithms = g.Div(g.Log(g.Div(g.Cast(distances, to=FLOAT), float(exact))), np.log(128 / exact))
    # The margin keeps distances at the edge of a bucket from depending on Log's last bit.
    far = g.Add(g.Cast(g.Mul(logarithms, exact + 0.001), to=INT64), exact)
    buckets = g.Where(g.Less(distances, exact), distances, g.Min(far, count - 1))
    if both_ways:
        buckets = g.Add(g.Mul(g.Cast(g.Greater(offsets, 0), to=INT64), count), buckets)
    table = g.weight(f"relative_attention_bias.{count}", 32, HEADS)
    return g.Unsqueeze(g.Transpose(g.Gather(table, buckets), perm=[2, 0, 1]), [0])


def _padding_bias(g: Builder, name: str) -> str:
    mask = g.Cast(g.Unsqueeze(g.input(name, INT64, *SOURCE), [1, 2]), to=FLOAT)
    return g.Mul(g.Sub(1.0, mask), LOWEST)


def _t5_attention(g: Builder, x: str, k: str, v: str, bias: str, name: str) -> str:
    """T5 does not scale its scores."""
    scores = g.MatMul(_heads(g, x, f"{name}.q", 0.3), g.Transpose(k, perm=[0, 1, 3, 2]))
    shares = g.Softmax(g.Cast(g.Add(scores, bias), to=FLOAT), axis=-1)
    return g.linear(g.join_heads(g.MatMul(shares, v)), f"{name}.o", scale=0.5)


def _t5_feed_forward(g: Builder, x: str, name: str) -> str:
    normal = g.rms_norm(x, f"{name}.norm")
    gate, up = (g.linear(normal, f"{name}.wi_{index}", WIDTH, INNER) for index in range(2))
    return g.Add(x, g.linear(g.Mul(g.tanh_gelu(gate), up), f"{name}.wo", INNER, WIDTH, 2.0))


def t5(folder: Path, *, seed: int = 0, merged: bool = True) -> Path:
    """Like flan-T5, with a Unigram tokenizer. The decoder starts from the padding token."""
    vocabulary = vocabularies.sentence_pieces()
    vocabulary.strengths[vocabulary.ids["</s>"]] = 1.15
    size = len(vocabulary.ids)

    g = Builder(seed)
    x = g.Gather(g.weight("shared.weight", size, WIDTH), g.input("input_ids", INT64, *SOURCE))
    bias = g.Add(_position_bias(g, 0, g.size(x, 1), True), _padding_bias(g, "attention_mask"))
    normal = g.rms_norm(x, "encoder.norm")
    k, v = (_heads(g, normal, f"encoder.{kind}", 1.3) for kind in "kv")
    x = _t5_feed_forward(g, g.Add(x, _t5_attention(g, normal, k, v, bias, "encoder")), "encoder.ff")
    g.output(g.rms_norm(x, "encoder.final_norm"), "last_hidden_state", *SOURCE, WIDTH)
    g.save(folder / "encoder_model.onnx")

    def decoder(g: _DecoderGraph) -> None:
        x = g.Gather(g.weight("shared.weight", size, WIDTH), "input_ids")
        cross_bias = _padding_bias(g, "encoder_attention_mask")
        self_bias = g.Add(_position_bias(g, *g.positions(), False), g.causal_mask())
        for layer in range(LAYERS):
            normal = g.rms_norm(x, f"{layer}.self.norm")
            k, v = g.cached(layer, "decoder", normal, 1.3)
            x = g.Add(x, _t5_attention(g, normal, k, v, self_bias, f"{layer}.self"))
            normal = g.rms_norm(x, f"{layer}.cross.norm")
            k, v = g.cached(layer, "encoder", "encoder_hidden_states", 1.3)
            x = g.Add(x, _t5_attention(g, normal, k, v, cross_bias, f"{layer}.cross"))
            x = _t5_feed_forward(g, x, f"{layer}.ff")
        g.finish(g.rms_norm(x, "final_norm"), g.embedding(vocabulary.strengths).T)

    _save_decoders(folder, seed, merged, decoder)
    vocabulary.save(folder, eos_token="</s>", pad_token="<pad>", model_max_length=512)
    ids = {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    config = {"architectures": ["T5ForConditionalGeneration"], "model_type": "t5"}
    sizes = {"d_kv": HEAD_SIZE, "d_model": WIDTH, "num_heads": HEADS, "n_positions": 512}
    sizes |= {"num_layers": 1, "num_decoder_layers": LAYERS, "vocab_size": size}
    write_json(folder / "config.json", config | {"is_encoder_decoder": True} | sizes | ids)
    write_json(folder / "generation_config.json", ids)
    return folder


def _whisper_attention(g: Builder, x: str, k: str, v: str, name: str, mask: str = "") -> str:
    q = _heads(g, x, f"{name}.q", 1.5, bias=True)
    return g.linear(g.attention(q, k, v, mask), f"{name}.out", scale=0.5, bias=True)


def _whisper_feed_forward(g: Builder, x: str, name: str) -> str:
    wide = g.linear(g.layer_norm(x, f"{name}.norm"), f"{name}.fc1", WIDTH, INNER, bias=True)
    return g.Add(x, g.linear(g.gelu(wide), f"{name}.fc2", INNER, WIDTH, bias=True))


def _whisper_encoder(seed: int, bands: int) -> Builder:
    g = Builder(seed)
    x = g.input("input_features", FLOAT, "batch_size", bands, 3000)
    for name, channels, stride in ("conv1", bands, 1), ("conv2", WIDTH, 2):
        weights = g.weight(f"{name}.weight", WIDTH, channels, 3, scale=channels**-0.5)
        bias = g.weight(f"{name}.bias", WIDTH, scale=0.05)
        x = g.gelu(g.Conv(x, weights, bias, kernel_shape=[3], pads=[1, 1], strides=[stride]))
    x = g.Add(g.Transpose(x, perm=[0, 2, 1]), g.weight("encoder.positions", 1500, WIDTH))
    normal = g.layer_norm(x, "encoder.norm")
    k, v = (_heads(g, normal, f"encoder.{kind}", 1.0, bias=kind == "v") for kind in "kv")
    x = g.Add(x, _whisper_attention(g, normal, k, v, "encoder"))
    x = g.layer_norm(_whisper_feed_forward(g, x, "encoder.ff"), "encoder.final_norm")
    g.output(x, "last_hidden_state", "batch_size", 1500, WIDTH)
    return g


def _whisper_generation_config(ids: dict[str, int], multilingual: bool, context: int) -> dict:
    end, no_timestamps = ids["<|endoftext|>"], ids["<|notimestamps|>"]
    suppressed = ['"', "#", "!", "Ġcat", "Ġred", "<|startoftranscript|>", "<|translate|>"]
    suppressed += ["<|transcribe|>", "<|startoflm|>", "<|startofprev|>", "<|nocaptions|>"]
    config = {
        "begin_suppress_tokens": [ids["Ġ"], end],
        "bos_token_id": end,
        "decoder_start_token_id": ids["<|startoftranscript|>"],
        "eos_token_id": end,
        "forced_decoder_ids": [[1, no_timestamps]],
        "is_multilingual": multilingual,
        "max_initial_timestamp_index": 50,
        "max_length": context,
        "no_timestamps_token_id": no_timestamps,
        "pad_token_id": end,
        "prev_sot_token_id": ids["<|startofprev|>"],
        "return_timestamps": False,
        "suppress_tokens": sorted(ids[token] for token in suppressed),
    }
    if multilingual:
        config["forced_decoder_ids"] = [[1, None], [2, ids["<|transcribe|>"]]]
        config["lang_to_id"] = {f"<|{code}|>": ids[f"<|{code}|>"] for code in LANGUAGES}
        config["task_to_id"] = {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")}
    return config


def whisper(
    folder: Path,
    *,
    seed: int = 0,
    merged: bool = True,
    multilingual: bool = True,
    bands: int = 80,
    context: int = 448,
) -> Path:
    """Hears windows of 30 seconds, and has Whisper's language, task and timestamp tokens."""
    special = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe"]
    special += ["startoflm", "startofprev", "nocaptions", "notimestamps"]
    timestamps = [f"<|{index / 50:.2f}|>" for index in range(1501)]
    vocabulary = vocabularies.byte_pairs([f"<|{name}|>" for name in special], timestamps)
    size = len(vocabulary.ids)
    vocabulary.strengths[vocabulary.ids["<|endoftext|>"]] = 1.15
    vocabulary.strengths[-len(timestamps) :] = 0.25
    _whisper_encoder(seed, bands).save(folder / "encoder_model.onnx")

    def decoder(g: _DecoderGraph) -> None:
        table = g.embedding(vocabulary.strengths)
        positions = g.weight("embed_positions.weight", context, WIDTH, scale=0.7)
        x = g.Gather(g.store("embed_tokens.weight", table), "input_ids")
        x = g.Add(x, g.Gather(positions, g.Unsqueeze(g.Range(*g.positions(), 1), [0])))
        mask = g.causal_mask()
        for layer in range(LAYERS):
            normal = g.layer_norm(x, f"{layer}.self.norm")
            k, v = g.cached(layer, "decoder", normal, 1.3, bias=True)
            x = g.Add(x, _whisper_attention(g, normal, k, v, f"{layer}.self", mask))
            normal = g.layer_norm(x, f"{layer}.cross.norm")
            k, v = g.cached(layer, "encoder", "encoder_hidden_states", 2.0, bias=True)
            x = g.Add(x, _whisper_attention(g, normal, k, v, f"{layer}.cross"))
            x = _whisper_feed_forward(g, x, f"{layer}.ff")
        g.finish(g.layer_norm(x, "final_norm"), table.T)

    _save_decoders(folder, seed, merged, decoder)
    vocabulary.save(folder, bos_token="<|endoftext|>", eos_token="<|endoftext|>")
    generation = _whisper_generation_config(vocabulary.ids, multilingual, context)
    write_json(folder / "generation_config.json", generation)
    config = {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "is_encoder_decoder": True,
        "d_model": WIDTH,
        "decoder_attention_heads": HEADS,
        "decoder_layers": LAYERS,
        "decoder_start_token_id": generation["decoder_start_token_id"],
        "eos_token_id": generation["eos_token_id"],
        "max_source_positions": 1500,
        "max_target_positions": context,
        "num_mel_bins": bands,
        "vocab_size": size,
    }
    write_json(folder / "config.json", config)
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": bands}
    sizes = {"chunk_length": 30, "hop_length": 160, "n_fft": 400, "sampling_rate": 16000}
    sizes |= {"n_samples": 480000, "nb_max_frames": 3000}
    write_json(folder / "preprocessor_config.json", features | sizes)
    return folder
