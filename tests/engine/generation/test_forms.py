"""The forms of attention that get a resident cache, their near misses, and what is refused."""

import gc
import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from tests.support import decoder, engine, tiny_generators
from tests.support.tiny_generators.builder import (
    FLOAT,
    HEAD_SIZE,
    HEADS,
    INT32,
    INT64,
    LOWEST,
    WIDTH,
    Builder,
)

TOKENS = np.random.default_rng(1).integers(0, 50, 80).tolist()
PAST = "past_key_values.0.key", "past_key_values.0.value"
MICROSOFT = {"domain": "com.microsoft"}


@dataclass
class Layer:
    """One layer's graph so far, and its [batch,tokens,width] projections."""

    g: Builder
    q: str
    k: str
    v: str
    kv_heads: int

    def lengths(self):
        past = self.g.size(PAST[0], 2)
        return past, self.g.Add(past, self.g.size("input_ids", 1))

    def distances(self):
        """From each key to each query: [queries,keys]."""
        g, (past, total) = self.g, self.lengths()
        return g.Sub(g.Unsqueeze(g.Range(past, total, 1), [1]), g.Range(0, total, 1))

    def visible(self):
        return self.g.GreaterOrEqual(self.distances(), 0)

    def mask(self):
        return self.g.Where(self.visible(), 0.0, LOWEST)

    def present(self, keys, values):
        shape = "batch", self.kv_heads, "total", HEAD_SIZE
        names = "present.0.key", "present.0.value"
        return [
            self.g.output(x, name, *shape) for x, name in zip((keys, values), names, strict=True)
        ]

    def cached(self, reverse=False):
        g = self.g
        pairs = zip(PAST, map(g.split_heads, (self.k, self.v)), strict=True)
        return self.present(*(g.Concat(*pair[:: -1 if reverse else 1], axis=2) for pair in pairs))

    def attend(self, edit, cached=None):
        """`edit` turns the scaled scores into what the softmax takes."""
        g, (k, v) = self.g, cached or self.cached()
        scores = g.Div(g.MatMul(g.split_heads(self.q), g.Transpose(k, perm=[0, 1, 3, 2])), 4.0)
        return g.join_heads(g.MatMul(g.Softmax(edit(scores), axis=-1), v))

    def masked(self, scores):
        return self.g.Add(scores, self.mask())

    def group_query(self, *others, **attributes):
        g = self.g
        total = g.Cast(self.lengths()[1], to=INT32)
        operands = self.q, self.k, self.v, *PAST, g.Sub(g.Unsqueeze(total, [0]), np.int32(1)), total
        heads = {"num_heads": HEADS, "kv_num_heads": self.kv_heads}
        y, *caches = g.GroupQueryAttention(
            *operands, *others, outputs=3, **heads, **MICROSOFT, **attributes
        )
        self.present(*caches)
        return y


def build(attention, kv_heads=HEADS, ids=INT64, vocabulary=50):
    g = Builder(0)
    g.input("input_ids", ids, "batch", "tokens")
    for name in PAST:
        g.input(name, FLOAT, "batch", kv_heads, "past_length", HEAD_SIZE)
    x = g.Gather(g.weight("table", vocabulary, WIDTH), "input_ids")
    widths = {"q": WIDTH, "k": kv_heads * HEAD_SIZE, "v": kv_heads * HEAD_SIZE}
    layer = Layer(
        g, *(g.linear(x, name, WIDTH, size, 1.5) for name, size in widths.items()), kv_heads
    )
    logits = g.linear(attention(layer), "head", WIDTH, vocabulary)
    g.output(logits, "logits", "batch", "tokens", vocabulary)
    return g


def assert_matches_onnx_runtime(path, model, tolerance=2e-4):
    """Both are given the same chunks."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    types = {"int32": np.int32, "int64": np.int64, "float": np.float32, "float16": np.float16}
    inputs = {x.name: (types[x.type[7:-1]], x.shape) for x in session.get_inputs()}
    state = {
        name: np.zeros((1, shape[1], 0, HEAD_SIZE))
        for name, (_, shape) in inputs.items()
        if name.startswith("past")
    }
    cache = model.start()
    for start, end in (0, 9), (9, 10), (10, 75), (75, 76):
        state["input_ids"], state["attention_mask"] = [TOKENS[start:end]], np.ones((1, end))
        state["position_ids"] = [range(start, end)]
        feeds = {name: np.asarray(state[name], dtype) for name, (dtype, _) in inputs.items()}
        for output, value in zip(session.get_outputs(), session.run(None, feeds), strict=True):
            state[output.name.replace("present", "past_key_values")] = value
        actual = cache.feed(TOKENS[start:end])
        np.testing.assert_allclose(actual, state["logits"][0, -1], rtol=0, atol=tolerance)


def check(folder, g, opset=18):
    """Returns the obstacle."""
    g.save(folder / "model.onnx", opset)
    model = decoder.load_folder(folder)
    assert_matches_onnx_runtime(folder / "model.onnx", model)
    return model.obstacle


def sliding_window(x):
    near = x.g.And(x.visible(), x.g.Less(x.distances(), 20))
    return x.attend(lambda scores: x.g.Where(near, scores, -np.inf))


def alibi(x):
    slopes = -(0.5 ** np.arange(1, HEADS + 1)).reshape(-1, 1, 1)
    bias = x.g.Mul(x.g.Cast(x.distances(), to=FLOAT), slopes)
    return x.attend(lambda scores: x.g.Where(x.g.Not(x.visible()), -1e4, x.g.Add(bias, scores)))


def capped(x):
    return x.attend(lambda scores: x.masked(x.g.Mul(x.g.Tanh(x.g.Div(scores, 2.0)), 2.0)))


def stacked_heads(x):
    """As BART and OPT were exported: the matmuls have three axes, and the mask has four."""
    g, tokens = x.g, x.g.size("input_ids", 1)
    q, k, v = (g.Reshape(y, [HEADS, -1, HEAD_SIZE]) for y in (g.split_heads(x.q), *x.cached()))
    scores = g.MatMul(g.Mul(q, 0.25), g.Transpose(k, perm=[0, 2, 1]))
    scores = g.Max(x.masked(g.Reshape(scores, g.sizes(1, HEADS, tokens, -1))), LOWEST)
    weights = g.Softmax(g.Reshape(scores, g.sizes(HEADS, tokens, -1)), axis=-1)
    return g.join_heads(g.Reshape(g.MatMul(weights, v), [1, HEADS, -1, HEAD_SIZE]))


def one_shared_head(x):
    return x.attend(x.masked)


def sliced_positions(x):
    past, total = (x.g.Unsqueeze(size, [0]) for size in x.lengths())
    x.q = x.g.Add(x.q, x.g.Slice(x.g.weight("positions", 90, WIDTH), past, total, [0]))
    return x.attend(x.masked)


def standard_with_past(x):
    heads = {"q_num_heads": HEADS, "kv_num_heads": x.kv_heads}
    y, *caches = x.g.Attention(x.q, x.k, x.v, "", *PAST, outputs=3, is_causal=1, **heads)
    x.present(*caches)
    return y


def standard_after_concat(x):
    return x.g.join_heads(x.g.Attention(x.g.split_heads(x.q), *x.cached(), x.visible(), scale=0.3))


def multi_head(x):
    operands = x.q, x.k, x.v, "", "", x.g.Unsqueeze(x.mask(), [0, 1]), *PAST
    y, *caches = x.g.MultiHeadAttention(*operands, outputs=3, num_heads=HEADS, **MICROSOFT)
    x.present(*caches)
    return y


def _tables(pairs):
    angles = np.arange(90)[:, None] * 0.6 ** np.arange(pairs)
    return np.cos(angles), np.sin(angles)


def group_query_window(x):
    return x.group_query(local_window_size=20, softcap=2.0, smooth_softmax=1)


def group_query_interleaved(x):
    return x.group_query(*_tables(8), do_rotary=1, rotary_interleaved=1, scale=0.2)


def group_query_sinks(x):
    bias = x.g.Unsqueeze(x.g.Sin(x.g.Cast(x.distances(), to=FLOAT)), [0, 1])
    positions = x.g.Unsqueeze(x.g.Add(x.g.Range(*x.lengths(), 1), 3), [0])
    return x.group_query(*_tables(8), positions, bias, np.arange(4.0), do_rotary=1)


def group_query_norms(x):
    norms = (x.g.weight(name, HEAD_SIZE) for name in ("q_norm", "k_norm"))
    return x.group_query(*_tables(8), *[""] * 5, *norms, do_rotary=1)


@pytest.mark.parametrize(
    ("attention", "kv_heads"),
    [
        (sliding_window, HEADS),
        (alibi, HEADS),
        (capped, HEADS),
        (stacked_heads, HEADS),
        (one_shared_head, 1),
        (sliced_positions, HEADS),
        (standard_with_past, 2),
        (standard_after_concat, 2),
        (multi_head, HEADS),
        (group_query_window, 2),
        (group_query_interleaved, 1),
        (group_query_sinks, 2),
    ],
)
def test_a_form_of_attention_gets_a_resident_cache(tmp_path, attention, kv_heads):
    assert check(tmp_path, build(attention, kv_heads, ids=INT32), opset=23) == ""


def test_normalized_heads_match_the_operator(tmp_path):
    """ONNX Runtime has no CPU kernel for them. The operator has tests of its own."""
    build(group_query_norms, 2).save(tmp_path / "model.onnx")
    resident, copying = (decoder.load_folder(tmp_path, rewrites=on) for on in (True, False))
    assert resident.obstacle == ""
    np.testing.assert_allclose(*(m.start().feed(TOKENS) for m in (resident, copying)), atol=2e-4)


def test_a_sliced_table_limits_the_length(tmp_path):
    build(sliced_positions).save(tmp_path / "model.onnx")
    assert decoder.load_folder(tmp_path).max_length == 90


@pytest.mark.parametrize(
    ("op_type", "operand", "limit"), [("Min", 15, 0), ("Mod", 16, 0), ("Add", 2, 14)]
)
def test_a_gathered_table_limits_the_length_if_the_index_leaves_it(
    tmp_path, op_type, operand, limit
):
    def gathered_positions(x):
        index = getattr(x.g, op_type)(x.g.Range(*x.lengths(), 1), operand)
        x.q = x.g.Add(x.q, x.g.Gather(x.g.weight("positions", 16, WIDTH), index))
        return x.attend(x.masked)

    build(gathered_positions).save(tmp_path / "model.onnx")
    model = decoder.load_folder(tmp_path)
    assert model.max_length == limit
    if limit == 0:
        assert_matches_onnx_runtime(tmp_path / "model.onnx", model)


def unmasked(x):
    return x.attend(lambda scores: scores)


def causal_between_blocks(x):
    g, (past, total) = x.g, x.lengths()
    queries, keys = (g.Div(g.Range(start, total, 1), 4) for start in (past, 0))
    visible = g.GreaterOrEqual(g.Unsqueeze(queries, [1]), keys)
    return x.attend(lambda scores: g.Where(visible, scores, LOWEST))


def causal_after_the_prompt(x):
    visible = x.g.Or(x.visible(), x.g.Equal(x.lengths()[0], 0))
    return x.attend(lambda scores: x.g.Where(visible, scores, LOWEST))


def scaled_after_mask(x):
    return x.attend(lambda scores: x.g.Mul(x.g.Where(x.visible(), scores, -1e9), 0.5))


def mask_from_tokens(x):
    bias = x.g.ReduceMean(x.g.split_heads(x.q), [-1])
    return x.attend(lambda scores: x.masked(x.g.Add(scores, bias)))


def newest_first(x):
    mask = x.g.Slice(x.mask(), [-1], [-(2**62)], [1], [-1])
    return x.attend(lambda scores: x.g.Add(scores, mask), x.cached(reverse=True))


def alternating_heads(x):
    return x.attend(x.masked, [x.g.Tile(y, [1, 2, 1, 1]) for y in x.cached()])


def decaying_cache(x):
    g = x.g
    k, v = (g.Concat(p, g.split_heads(y), axis=2) for p, y in zip(PAST, (x.k, x.v), strict=True))
    x.present(g.Mul(k, 0.9), v)
    return x.attend(x.masked, (k, "present.0.value"))


def second_reader(x):
    attended = x.attend(x.masked)
    first_value = x.g.Gather("present.0.value", 0, axis=2)
    return x.g.Add(attended, x.g.ReduceMean(first_value, keepdims=0))


def shared_scale(x):
    quantized, scale, _ = x.g.DynamicQuantizeLinear(x.attend(x.masked), outputs=3)
    return x.g.Mul(x.g.Mul(x.g.Cast(quantized, to=FLOAT), scale), 1e-3)


def running_sum(x):
    return x.g.Mul(x.g.CumSum(x.attend(x.masked), 1), 0.1)


def mean_of_tokens(x):
    return x.g.Add(x.attend(x.masked), x.g.ReduceMean(x.q, [1]))


def _along_tokens(x, apply):
    channels_first = x.g.Transpose(x.attend(x.masked), perm=[0, 2, 1])
    return x.g.Transpose(apply(channels_first), perm=[0, 2, 1])


def causal_convolution(x):
    taps = x.g.weight("taps", WIDTH, 1, 4)
    return _along_tokens(x, lambda y: x.g.Conv(y, taps, group=WIDTH, pads=[3, 0]))


def causal_pooling(x):
    return _along_tokens(x, lambda y: x.g.MaxPool(y, kernel_shape=[2], pads=[1, 0]))


@pytest.mark.parametrize(
    ("attention", "kv_heads", "obstacle"),
    [
        (unmasked, HEADS, "later tokens"),
        (causal_between_blocks, HEADS, "later tokens"),
        (causal_after_the_prompt, HEADS, "later tokens"),
        (scaled_after_mask, HEADS, "reads a past"),
        (mask_from_tokens, HEADS, "later tokens"),
        (newest_first, HEADS, "Softmax|reads a past"),
        (alternating_heads, 2, "reads a past"),
        (decaying_cache, HEADS, "reads a past"),
        (second_reader, HEADS, "reads a past"),
        (shared_scale, HEADS, "DynamicQuantizeLinear"),
        (running_sum, HEADS, "CumSum.* mix the tokens"),
        (mean_of_tokens, HEADS, "ReduceMean.* mix the tokens"),
        (causal_convolution, HEADS, "Conv.* mix the tokens"),
        (causal_pooling, HEADS, "MaxPool.* mix the tokens"),
    ],
)
def test_a_near_miss_runs_as_written(tmp_path, attention, kv_heads, obstacle):
    assert re.search(obstacle, check(tmp_path, build(attention, kv_heads)))


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.parametrize("make", [tiny_generators.llama, tiny_generators.llama_genai])
def test_float16_caches_and_logits(tmp_path, make, rewrites):
    path = make(tmp_path) / "model.onnx"
    halved = convert_float_to_float16(onnx.load(path), disable_shape_infer=True, op_block_list=[])
    onnx.save(halved, path)
    model = decoder.load_folder(tmp_path, rewrites=rewrites)
    assert (model.obstacle == "") == rewrites, model.obstacle
    assert_matches_onnx_runtime(path, model, tolerance=0.15)


def test_names_may_come_from_a_config_file(tmp_path):
    g = build(one_shared_head, 1)
    g.save(tmp_path / "model.onnx")
    expected = decoder.load_folder(tmp_path).start().feed(TOKENS)
    names = {"input_ids": "ids", "logits": "y", "past_key": "k%d", "past_value": "v%d"}
    names |= {"present_key": "k%d_out", "present_value": "v%d_out"}
    old = ["input_ids", "logits", *PAST, "present.0.key", "present.0.value"]
    renamed = {a: b.replace("%d", "0") for a, b in zip(old, names.values(), strict=True)}
    for node in g.nodes:
        for values in node.input, node.output:
            values[:] = [renamed.get(name, name) for name in values]
    for value in g.inputs + g.outputs:
        value.name = renamed[value.name]
    g.save(tmp_path / "model.onnx")
    actual = decoder.load_folder(tmp_path, names=names).start().feed(TOKENS)
    np.testing.assert_array_equal(actual, expected)


def test_every_cause_of_a_refusal_is_named(tmp_path):
    g = build(one_shared_head, 1)
    g.input("pixel_values", FLOAT, 1, 3)
    g.input("position_ids", FLOAT, "batch", "tokens")
    g.input("attention_mask", INT64, 1, 128)
    g.input("encoder_hidden_states", FLOAT, 1, "source", 8)
    g.input("past_conv.0", FLOAT, "batch", 8, 3)
    del g.outputs[0]
    g.save(tmp_path / "model.onnx")
    with pytest.raises(engine.Refused) as refusal:
        decoder.load_folder(tmp_path)
    report = refusal.value.report
    assert set(report.codes) == {"unsupported-decoder"}
    for cause in [
        'pixel_values": onnxd does not know',
        'position_ids": it must hold int32 or int64',
        'attention_mask": it must take one sequence of any length',
        'encoder_hidden_states": it needs an encoder',
        'past_conv.0": a past must be',
        'output "present.0.key"',
    ]:
        assert cause in report.text


def test_a_graph_without_a_past_is_refused(tmp_path):
    folder = tiny_generators.t5(tmp_path, merged=False)
    with pytest.raises(engine.Refused, match=r"decoder_model.onnx, graph: .*no inputs for past"):
        decoder.Decoder(folder / "decoder_model.onnx", encoder=folder / "encoder_model.onnx")
    with pytest.raises(engine.Refused, match=r"missing.onnx"):
        decoder.Decoder(folder / "decoder_model.onnx", folder / "missing.onnx")


def test_a_present_that_does_not_grow_is_refused(tmp_path):
    def forgetful(x):
        return x.attend(lambda s: s, x.present(*map(x.g.split_heads, (x.k, x.v))))

    g = build(forgetful)
    g.save(tmp_path / "model.onnx")
    with pytest.raises(engine.Refused, match=r"present of .* must be float32\[1,4,2,16\]"):
        decoder.load_folder(tmp_path)


@pytest.mark.parametrize("stored", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_a_tied_embedding_is_held_once(tmp_path, stored):
    g = build(one_shared_head, 1, vocabulary=8003)
    table = g.weights["table"].astype(helper.tensor_dtype_to_np_dtype(stored))
    g.store("table", table.astype(np.float32))
    g.store("head.weight", table.T.astype(np.float32))
    g.save(tmp_path / "model.onnx")
    gc.collect()
    before = engine.memory_in_use()
    model = decoder.load_folder(tmp_path)
    assert engine.memory_in_use() - before < 1.2 * table.nbytes
    assert_matches_onnx_runtime(tmp_path / "model.onnx", model)


def test_a_step_is_one_run_with_logits_for_last_tokens_only(tmp_path):
    model = decoder.load_folder(tiny_generators.llama(tmp_path))
    steps = model.profile([(model.start(), TOKENS[:30]), (model.start(), TOKENS[:4])])
    rows = [step.output.split("[")[1].split(",")[0] for step in steps if step.op_type == "MatMul"]
    # Only the first layer, and the second one's queries, keys and values, need all the tokens.
    assert rows == ["34"] * 10 + ["2"] * 5


def test_attention_has_the_same_bits_in_any_company(tmp_path):
    """Without matmuls, whose kernels for few rows and for many may round differently."""
    g = Builder(0)
    g.input("input_ids", INT64, "batch", "tokens")
    for name in PAST:
        g.input(name, FLOAT, "batch", 2, "past_length", HEAD_SIZE)
    widths = {"q": WIDTH, "k": 2 * HEAD_SIZE, "v": 2 * HEAD_SIZE}
    qkv = (g.Gather(g.weight(name, 50, width), "input_ids") for name, width in widths.items())
    attended = Layer(g, *qkv, 2).group_query(local_window_size=700)
    g.output(attended, "logits", "batch", "tokens", WIDTH)
    g.save(tmp_path / "model.onnx")
    tokens = np.random.default_rng(2).integers(0, 50, 900).tolist()
    alone, shared = (decoder.load_folder(tmp_path, threads=threads) for threads in (1, 4))
    assert alone.obstacle == ""
    expected = alone.start().feed(tokens)
    cache = shared.start()
    cache.feed(tokens[:-1])
    np.testing.assert_array_equal(cache.fork(899).feed(tokens[-1:]), expected)
    np.testing.assert_array_equal(cache.fork(763).feed(tokens[763:]), expected)
    together = shared.step([(shared.start(), tokens[:300]), (cache, tokens[-1:])])
    np.testing.assert_array_equal(together[1], expected)
