"""Decoder-only models. `llama` and `llama_genai` compute the same function."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.tiny_generators import vocabularies
from tests.support.tiny_generators.builder import (
    BOOL,
    FLOAT,
    HEAD_SIZE,
    HEADS,
    INT32,
    INT64,
    LOWEST,
    WIDTH,
    Builder,
    write_json,
)

KV_HEADS = 2
FREQUENCIES = (10000.0 ** (-np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)).astype(np.float32)
TOKENS = "batch_size", "sequence_length"
KINDS = "key", "value"


@dataclass
class _Llama:
    """The slow one takes about a millisecond a token, and never picks its end token."""

    slow: bool
    context: int

    def __post_init__(self) -> None:
        self.layers, self.inner = (8, 8192) if self.slow else (2, 96)
        self.context = self.context or (8192 if self.slow else 512)
        self.vocabulary = vocabularies.byte_pairs(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
        self.ids = {
            "bos_token_id": self.vocabulary.ids["<|im_start|>"],
            "eos_token_id": self.vocabulary.ids["<|im_end|>"],
            "pad_token_id": self.vocabulary.ids["<|im_end|>"],
        }
        self.vocabulary.strengths[self.ids["eos_token_id"]] = 0 if self.slow else 1.15
        self.size = len(self.vocabulary.ids)

    def projections(self, g: Builder, layer: int) -> list[np.ndarray]:
        """Those of the queries, keys and values."""
        widths = {"q": WIDTH, "k": KV_HEADS * HEAD_SIZE, "v": KV_HEADS * HEAD_SIZE}
        return [g.matrix(f"{layer}.{name}", WIDTH, width, 1.3) for name, width in widths.items()]

    def feed_forward(self, g: Builder, x: str, layer: int) -> str:
        # The slow model's layers share these weights, which keeps its file small.
        name = "mlp" if self.slow else f"{layer}.mlp"
        gate = g.linear(x, f"{name}.gate", WIDTH, self.inner)
        gated = g.Mul(g.Mul(gate, g.Sigmoid(gate)), g.linear(x, f"{name}.up", WIDTH, self.inner))
        return g.linear(gated, f"{name}.down", self.inner, WIDTH, 2.0)

    def save_tokenizer(self, folder: Path) -> None:
        self.vocabulary.save(
            folder, bos_token="<|im_start|>", eos_token="<|im_end|>", model_max_length=self.context
        )
        (folder / "chat_template.jinja").write_text(vocabularies.CHAT_TEMPLATE)


def _declare_inputs(
    g: Builder, layers: int, heads: int, head_size: int | str = HEAD_SIZE, positions: bool = True
) -> None:
    g.input("input_ids", INT64, *TOKENS)
    g.input("attention_mask", INT64, "batch_size", "total_sequence_length")
    if positions:
        g.input("position_ids", INT64, *TOKENS)
    for layer in range(layers):
        for kind in KINDS:
            shape = "batch_size", heads, "past_sequence_length", head_size
            g.input(f"past_key_values.{layer}.{kind}", FLOAT, *shape)


def _append(g: Builder, new: str, name: str, heads: int) -> str:
    joined = g.Concat(f"past_key_values.{name}", new, axis=-2)
    shape = "batch_size", heads, "past_sequence_length + sequence_length", HEAD_SIZE
    return g.output(joined, f"present.{name}", *shape)


def _finish(g: Builder, hidden: str, head: str, size: int) -> None:
    g.output(g.MatMul(hidden, head), "logits", *TOKENS, size)
    g.outputs.insert(0, g.outputs.pop())


def _visible(g: Builder) -> str:
    """Which keys each query sees: bool [batch,1,queries,keys]."""
    past = g.size("past_key_values.0.key", 2)
    total = g.Add(past, g.size("input_ids", 1))
    keys = g.Unsqueeze(g.Range(0, total, 1), [0, 1, 2])
    causal = g.LessOrEqual(keys, g.Unsqueeze(g.Range(past, total, 1), [0, 1, 3]))
    samples = g.Unsqueeze(g.Range(0, g.size("input_ids", 0), 1), [1, 2, 3])
    places = g.Add(keys, g.Mul(samples, g.size("attention_mask", 1)))
    unpadded = g.Gather(g.Reshape(g.Cast("attention_mask", to=BOOL), [-1]), places, axis=0)
    return g.And(causal, unpadded)


def _rotate(g: Builder, x: str, cos: str, sin: str) -> str:
    half = g.Unsqueeze(g.Div(g.size(x, 3), 2), [0])
    low, high = g.Slice(x, [0], half, [3], [1]), g.Slice(x, half, [2**63 - 1], [3], [1])
    return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(high), low, axis=-1), sin))


def _repeat_heads(g: Builder, x: str) -> str:
    batch, heads, length, size = (g.size(x, axis) for axis in range(4))
    repeats = HEADS // KV_HEADS
    repeated = g.Expand(g.Unsqueeze(x, [2]), g.sizes(batch, heads, repeats, length, size))
    return g.Reshape(repeated, g.sizes(batch, g.Mul(heads, repeats), length, size))


def llama(folder: Path, *, seed: int = 0, slow: bool = False, context: int = 0) -> Path:
    """As Optimum exports it, with attention spelled out. It has a chat template."""
    model, g = _Llama(slow, context), Builder(seed)
    _declare_inputs(g, model.layers, KV_HEADS)
    table = g.embedding(model.vocabulary.strengths)
    x = g.Gather(g.store("model.embed_tokens.weight", table), "input_ids")
    visible = _visible(g)
    frequencies = g.Expand(FREQUENCIES[None, :, None], g.sizes(g.size("position_ids", 0), 1, 1))
    angles = g.MatMul(frequencies, g.Cast(g.Unsqueeze("position_ids", [1]), to=FLOAT))
    angles = g.Transpose(angles, perm=[0, 2, 1])
    angles = g.Concat(angles, angles, axis=-1)
    cos, sin = (g.Unsqueeze(g.Mul(wave(angles), 1.0), [1]) for wave in (g.Cos, g.Sin))
    for layer in range(model.layers):
        normal = g.rms_norm(x, f"{layer}.input_norm")
        q, k, v = (
            g.split_heads(g.MatMul(normal, g.store(f"{layer}.{name}.weight", weights)))
            for name, weights in zip("qkv", model.projections(g, layer), strict=True)
        )
        k = _repeat_heads(g, _append(g, _rotate(g, k, cos, sin), f"{layer}.key", KV_HEADS))
        v = _repeat_heads(g, _append(g, v, f"{layer}.value", KV_HEADS))
        mask = g.Where(g.Slice(visible, [0], g.sizes(g.size(k, 2)), [3], [1]), [0.0], [-np.inf])
        attended = g.attention(_rotate(g, q, cos, sin), k, v, mask, guard_nan=True)
        x = g.Add(x, g.linear(attended, f"{layer}.o", scale=0.6))
        x = g.Add(x, model.feed_forward(g, g.rms_norm(x, f"{layer}.post_norm"), layer))
    hidden = g.Slice(g.rms_norm(x, "norm"), [0], [2**63 - 1], [1], [1])
    _finish(g, hidden, g.store("lm_head.weight", table.T), model.size)
    g.save(folder / "model.onnx")

    model.save_tokenizer(folder)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "head_dim": HEAD_SIZE,
        "hidden_size": WIDTH,
        "max_position_embeddings": model.context,
        "num_attention_heads": HEADS,
        "num_hidden_layers": model.layers,
        "num_key_value_heads": KV_HEADS,
        "tie_word_embeddings": True,
        "vocab_size": model.size,
    }
    write_json(folder / "config.json", config | model.ids)
    write_json(folder / "generation_config.json", model.ids)
    return folder


def _genai_config(model: _Llama) -> dict:
    decoder = {
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
        "filename": "model.onnx",
        "head_size": HEAD_SIZE,
        "hidden_size": WIDTH,
        "inputs": {
            "input_ids": "input_ids",
            "attention_mask": "attention_mask",
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
        "num_attention_heads": HEADS,
        "num_hidden_layers": model.layers,
        "num_key_value_heads": KV_HEADS,
    }
    sizes = {"context_length": model.context, "vocab_size": model.size}
    search: dict[str, float] = {"do_sample": False, "max_length": model.context, "num_beams": 1}
    search |= {"repetition_penalty": 1.0, "temperature": 1.0, "top_k": 50, "top_p": 1.0}
    return {"model": {"type": "llama", "decoder": decoder} | sizes | model.ids, "search": search}


def llama_genai(folder: Path, *, seed: int = 0, slow: bool = False, context: int = 0) -> Path:
    """As ONNX Runtime GenAI's builder writes it: GroupQueryAttention, and no config.json."""
    model, g = _Llama(slow, context), Builder(seed)
    _declare_inputs(g, model.layers, KV_HEADS, "kv_cache_dim", positions=False)
    last = g.Cast(g.Sub(g.ReduceSum("attention_mask", [1], keepdims=0), [1]), to=INT32)
    total = g.Cast(g.size("attention_mask", 1), to=INT32)
    angles = np.arange(model.context, dtype=np.float32)[:, None] * FREQUENCIES
    tables = g.store("cos_cache", np.cos(angles)), g.store("sin_cache", np.sin(angles))
    head = g.store("lm_head.MatMul.weight", g.embedding(model.vocabulary.strengths).T)
    x = g.Gather(g.Transpose(head, perm=[1, 0]), "input_ids")

    def add_and_normalize(x: str, y: str, name: str) -> tuple[str, str]:
        outputs = [f"/{name}/output_0", "", "", f"/{name}/output_3"]
        g.SkipSimplifiedLayerNormalization(
            x, y, g.gain(name), outputs=outputs, domain="com.microsoft", epsilon=1e-5
        )
        return outputs[3], outputs[0]

    normal = g.SimplifiedLayerNormalization(
        x, g.gain("0.input_norm"), epsilon=1e-5, axis=-1, stash_type=1
    )
    presents = {}
    for layer in range(model.layers):
        packed = g.store(f"{layer}.qkv.weight", np.hstack(model.projections(g, layer)))
        pasts = (f"past_key_values.{layer}.{kind}" for kind in KINDS)
        attended, presents[layer, "key"], presents[layer, "value"] = g.GroupQueryAttention(
            *(g.MatMul(normal, packed), "", "", *pasts, last, total, *tables),
            outputs=3,
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            scale=HEAD_SIZE**-0.5,
            local_window_size=-1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )
        mixed = g.linear(attended, f"{layer}.o", scale=0.6)
        x, normal = add_and_normalize(x, mixed, f"{layer}.post_norm")
        next_norm = f"{layer + 1}.input_norm" if layer + 1 < model.layers else "norm"
        x, normal = add_and_normalize(x, model.feed_forward(g, normal, layer), next_norm)
    for kind in KINDS:
        for layer in range(model.layers):
            shape = "batch_size", KV_HEADS, "total_sequence_length", "kv_cache_dim"
            g.output(presents[layer, kind], f"present.{layer}.{kind}", *shape)
    _finish(g, normal, head, model.size)
    (folder / "model.onnx.data").unlink(missing_ok=True)
    g.save(folder / "model.onnx", 22, save_as_external_data=True, location="model.onnx.data")

    model.save_tokenizer(folder)
    write_json(folder / "genai_config.json", _genai_config(model))
    return folder


def _conv1d(g: Builder, x: str, name: str, rows: int, columns: int, scale: float) -> str:
    """GPT-2's linear layer, which is a Gemm on the flattened tokens."""
    weights = g.store(f"{name}.weight", g.matrix(name, rows, columns, scale))
    flat = g.Reshape(x, g.sizes(-1, g.size(x, 2)))
    y = g.Gemm(flat, weights, g.weight(f"{name}.bias", columns, scale=0.05), alpha=1.0, beta=1.0)
    return g.Reshape(y, g.sizes(g.size(x, 0), g.size(x, 1), columns))


def gpt2(folder: Path, *, seed: int = 0, context: int = 256) -> Path:
    """As Optimum exports it. It has a table of positions, and no chat template."""
    layers, inner, g = 2, 128, Builder(seed)
    vocabulary = vocabularies.byte_pairs(["<|endoftext|>"])
    end, size = vocabulary.ids["<|endoftext|>"], len(vocabulary.ids)
    vocabulary.strengths[end] = 1.15
    _declare_inputs(g, layers, HEADS)
    table = g.embedding(vocabulary.strengths)
    ids = g.Reshape("input_ids", g.sizes(-1, g.size("input_ids", 1)))
    places = g.Gather(g.weight("transformer.wpe.weight", context, WIDTH, scale=0.5), "position_ids")
    x = g.Add(g.Gather(g.store("transformer.wte.weight", table), ids), places)
    mask = g.Where(_visible(g), 0.0, LOWEST)
    for layer in range(layers):
        packed = _conv1d(g, g.layer_norm(x, f"{layer}.ln_1"), f"{layer}.qkv", WIDTH, 3 * WIDTH, 1.3)
        q, k, v = map(g.split_heads, g.Split(packed, [WIDTH] * 3, axis=2, outputs=3))
        k, v = _append(g, k, f"{layer}.key", HEADS), _append(g, v, f"{layer}.value", HEADS)
        x = g.Add(_conv1d(g, g.attention(q, k, v, mask), f"{layer}.o", WIDTH, WIDTH, 0.6), x)
        wide = _conv1d(g, g.layer_norm(x, f"{layer}.ln_2"), f"{layer}.up", WIDTH, inner, 1.0)
        x = g.Add(x, _conv1d(g, g.tanh_gelu(wide), f"{layer}.down", inner, WIDTH, 1.0))
    hidden = g.Reshape(g.layer_norm(x, "ln_f"), g.sizes(-1, g.size("input_ids", 1), WIDTH))
    _finish(g, hidden, g.store("lm_head.weight", table.T), size)
    g.save(folder / "model.onnx")

    marks = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
    vocabulary.save(folder, model_max_length=context, **marks)
    ends = {"bos_token_id": end, "eos_token_id": end}
    config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "vocab_size": size}
    config |= {"n_embd": WIDTH, "n_head": HEADS, "n_layer": layers, "n_positions": context}
    write_json(folder / "config.json", config | ends)
    write_json(folder / "generation_config.json", ends)
    return folder
