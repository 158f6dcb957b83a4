"""com.microsoft's GroupQueryAttention and SparseAttention, against ONNX Runtime."""

import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import normal

HEADS, KV_HEADS, SIZE = 4, 2, 32
INPUTS = ["query", "key", "value", "past_key", "past_value", "seqlens_k", "total", "cos", "sin"]
INPUTS += ["position_ids", "bias", "head_sink", "k_scale", "v_scale", "q_norm", "k_norm"]
INPUTS += ["query_seqlens"]
TABLES = {"cos": np.cos(normal(700, 8)), "sin": np.sin(normal(700, 8))}


def step(new, totals, capacity=None, packed=False):
    """Inputs with `new` tokens for each sample. By default the past is as long as it must be."""
    batch, total = len(totals), max(totals)
    past = total - new if capacity is None else capacity
    query, key = normal(batch, new, HEADS * SIZE), normal(batch, new, KV_HEADS * SIZE)
    value = normal(batch, new, KV_HEADS * SIZE, seed=1)
    qkv = {"query": query, "key": key, "value": value}
    return {
        **({"query": np.concatenate([query, key, value], -1)} if packed else qkv),
        "past_key": normal(batch, KV_HEADS, past, SIZE),
        "past_value": normal(batch, KV_HEADS, past, SIZE, seed=1),
        "seqlens_k": np.int32(totals) - 1,
        "total": np.array(total, np.int32),
    }


def model_of(inputs, outputs=3, **attributes):
    order = [name if name in inputs else "" for name in INPUTS]
    options = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "domain": "com.microsoft"}
    return engine.node_model(
        "GroupQueryAttention", inputs, outputs=outputs, order=order, **options, **attributes
    )


def check(inputs, **options):
    oracle.assert_agrees(model_of(inputs, **options), inputs, atol=1e-4)


STEPS = {
    "prompt": (7, [7, 7]),
    "long prompt": (130, [130]),
    "padded prompts": (7, [7, 3]),
    "decoding": (1, [9, 4]),
    "long decoding": (1, [600]),
    "later prompt": (5, [80]),
}
OPTIONS = [
    {},
    {"do_rotary": 1, "scale": 0.3},
    {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
    {"softcap": 2.0, "smooth_softmax": 1},
    {"causal": 0},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_steps_with_a_growing_and_a_fixed_cache(name, options):
    tables = TABLES if "do_rotary" in options else {}
    check(step(*STEPS[name], packed=True) | tables, **options)
    check(step(*STEPS[name], capacity=610) | tables, **options)


@pytest.mark.parametrize("name", ["prompt", "decoding", "later prompt"])
def test_position_ids_bias_and_sinks(name):
    new, totals = STEPS[name]
    inputs = step(new, totals) | TABLES
    inputs["position_ids"] = np.abs(normal(len(totals), new, dtype=np.int64))
    inputs["bias"] = normal(len(totals), 1, new, max(totals))
    check(inputs, do_rotary=1)
    check(inputs | {"head_sink": normal(HEADS)}, do_rotary=1, local_window_size=4)


@pytest.mark.parametrize("mode", [1, 2])
def test_scores_can_be_an_output(mode):
    check(step(5, [12]), outputs=4, qk_output=mode, softcap=3.0, local_window_size=6)


def test_a_prompt_needs_neither_a_past_nor_a_present():
    inputs = {name: value for name, value in step(7, [7]).items() if "past" not in name}
    wanted = oracle.expected(model_of(inputs), inputs)
    oracle.assert_same(engine.load(model_of(inputs, outputs=1)).run(inputs), wanted[:1])


@pytest.mark.parametrize("name", ["prompt", "decoding", "later prompt"])
def test_a_layer_can_read_the_cache_of_another(name):
    new, totals = STEPS[name]
    inputs = step(new, totals, capacity=max(totals)) | TABLES
    check(inputs | {name: inputs[name][:, :0] for name in ("key", "value")}, do_rotary=1)


def test_padded_chunks_add_only_their_valid_tokens():
    inputs = step(4, [9, 2, 6], capacity=16) | TABLES | {"query_seqlens": np.int32([4, 2, 0])}
    model = model_of(inputs, do_rotary=1, local_window_size=5)
    output, *present = engine.load(model).run(inputs)
    wanted, *wanted_present = oracle.expected(model, inputs)
    valid = np.arange(4) < inputs["query_seqlens"][:, None]
    oracle.assert_same([output[valid], *present], [wanted[valid], *wanted_present])


@pytest.mark.parametrize("capacity", [4, 7])
def test_a_windowed_cache_gives_the_results_of_a_full_one(capacity):
    options = {"local_window_size": 4, "sliding_window_cache": 1, "do_rotary": 1}
    ours = theirs = [np.zeros((1, KV_HEADS, capacity, SIZE), np.float32)] * 2
    total = 0
    for new in (3, 1, 1, 9, 1, 1, 2, 1):
        total += new
        inputs = step(new, [total], capacity) | TABLES | {"bias": normal(1, HEADS, new, total)}
        model = model_of(inputs, **options)
        output, *ours = engine.load(model).run(inputs | dict(zip(INPUTS[3:5], ours, strict=True)))
        wanted, *theirs = oracle.expected(
            model, inputs | dict(zip(INPUTS[3:5], theirs, strict=True))
        )
        oracle.assert_same(output, wanted)
        # What follows the cached tokens is unspecified, and they are at least the window.
        for cache, wanted_cache in zip(ours, theirs, strict=True):
            oracle.assert_same(cache[:, :, : min(total, 4)], wanted_cache[:, :, : min(total, 4)])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("scales", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("name", ["prompt", "decoding"])
def test_quantized_cache(name, scales, bits):
    inputs = step(*STEPS[name], capacity=12)
    shape = (1, KV_HEADS, 1, SIZE) if scales == "PER_CHANNEL" else (1,)
    random = np.random.default_rng(0)
    for part in ("key", "value"):
        stored = random.integers(0, 256, (2, KV_HEADS, 12, SIZE * bits // 8), np.uint8)
        inputs[f"past_{part}"] = stored.view(np.int8 if bits == 8 else np.uint8)
        inputs[f"{part[0]}_scale"] = np.float32(random.uniform(3, 5, shape) / 2**bits)
    check(inputs, k_quant_type=scales, v_quant_type=scales, kv_cache_bit_width=bits)


def test_float16():
    inputs = {
        name: value.astype(np.float16) if value.dtype == np.float32 else value
        for name, value in (step(1, [9, 4]) | TABLES).items()
    }
    oracle.assert_agrees(model_of(inputs, do_rotary=1), inputs, rtol=1e-2, atol=1e-2)


def test_queries_and_keys_can_be_normalized_first():
    def normalized(x, weights, epsilon):
        heads = x.reshape(*x.shape[:2], -1, SIZE)
        scaled = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + np.float32(epsilon))
        return (scaled * weights).reshape(x.shape)

    inputs, norms = step(3, [8]) | TABLES, {"q_norm": normal(SIZE), "k_norm": normal(SIZE, seed=1)}
    model = model_of(inputs | norms, do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=0.1)
    ours = engine.load(model).run(inputs | norms)
    inputs["query"] = normalized(inputs["query"], norms["q_norm"], 0.5)
    inputs["key"] = normalized(inputs["key"], norms["k_norm"], 0.1)
    oracle.assert_same(ours, oracle.expected(model_of(inputs, do_rotary=1), inputs))


def test_later_prompts_of_unequal_lengths_match_their_runs_alone():
    inputs = step(3, [9, 5]) | TABLES
    output = engine.load(model_of(inputs, do_rotary=1)).run(inputs)[0]
    for sample in range(2):
        alone = inputs | {name: inputs[name][sample : sample + 1] for name in INPUTS[:6]}
        wanted = oracle.expected(model_of(alone, do_rotary=1), alone)[0]
        oracle.assert_same(output[sample : sample + 1], wanted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqlens_k": np.int32([9])}, "has 10 tokens in all.*total_sequence_length is 6"),
        ({"seqlens_k": np.int32([0])}, "has 1 tokens in all, but 2 are new"),
        ({"seqlens_k": np.int32([2**31 - 1])}, "has 2147483648 tokens in all"),
        ({"total": np.array(-3, np.int32)}, "total_sequence_length is negative"),
        ({"seqlens_k": np.int32([8]), "total": np.array(9, np.int32)}, "past_key holds only 4"),
        ({"query_seqlens": np.int32([3])}, r"query_seqlens holds 3, which is outside \[0, 2\]"),
        ({"position_ids": np.int64([[1, 700]])}, r"position 700 is outside \[0, 699\]"),
        ({"bias": normal(1, 1, 2, 5)}, "attention_bias must broadcast"),
    ],
)
def test_lengths_that_do_not_fit_fail_the_request(changes, message):
    inputs = step(2, [6]) | TABLES | changes
    with pytest.raises(engine.RunError, match=message):
        engine.load(model_of(inputs, do_rotary=1)).run(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do_rotary": 1}, "needs the inputs cos_cache"),
        ({"sliding_window_cache": 1, "local_window_size": 5}, "cannot hold a window of 5"),
        ({"k_quant_type": "PER_TENSOR"}, "both be quantized"),
        ({"outputs": 4}, "output_qk needs qk_output"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(options, message):
    with pytest.raises(engine.Refused, match=message):
        engine.load(model_of(step(2, [6]), **options))


BLOCK = 16
LAYOUTS = np.array(
    [
        [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [0, 1, 0, 1]],
        [[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1]],
    ]
)


def sparse_model(inputs, columns=None):
    rows = np.int32([[0, *layout.sum(1).cumsum()] for layout in LAYOUTS])
    if columns is None:
        columns = np.int32([[*layout.nonzero()[1], -1][:7] for layout in LAYOUTS])
    constants = {"rows": rows, "columns": columns, "lengths": inputs["seqlens_k"] + 1}
    order = [name if name in inputs else "" for name in INPUTS[:5]]
    order += ["rows", "columns", "total", "lengths", "cos", "sin"]
    options = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1, "outputs": 3}
    options |= {"sparse_block_size": BLOCK, "domain": "com.microsoft", "order": order}
    return engine.node_model("SparseAttention", inputs, constants=constants, **options)


@pytest.mark.parametrize(("new", "totals"), [(60, [60]), (1, [50, 33]), (20, [55])])
def test_sparse_attention_is_attention_with_its_blocks_as_a_mask(new, totals):
    inputs = step(new, totals, capacity=64, packed=new == 1) | TABLES
    ours = engine.load(sparse_model(inputs), threads=2).run(inputs)
    visible = np.tile(LAYOUTS, (2, 1, 1)).repeat(BLOCK, 1).repeat(BLOCK, 2)
    rows = [visible[:, total - new : total, : max(totals)] for total in totals]
    inputs["bias"] = np.where(rows, np.float32(0), np.float32(-1e30))
    wanted = oracle.expected(model_of(inputs, do_rotary=1), inputs)
    for index, past in ((1, "past_key"), (2, "past_value")):
        for sample, total in enumerate(totals):
            wanted[index][sample, :, total:] = inputs[past][sample, :, total:]
    oracle.assert_same(ours, wanted)


def test_sparse_attention_checks_its_blocks():
    inputs = step(1, [50], capacity=64) | TABLES
    with pytest.raises(engine.RunError, match="block_col_indices of row 0 must ascend"):
        engine.load(sparse_model(inputs, np.full((2, 7), -1, np.int32))).run(inputs)
    inputs = step(1, [70], capacity=80) | TABLES
    with pytest.raises(engine.RunError, match="70 tokens need 5 rows of blocks"):
        engine.load(sparse_model(inputs)).run(inputs)
