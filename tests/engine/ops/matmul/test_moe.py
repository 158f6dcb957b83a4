"""MoE, QMoE and MoEGroupRouter."""

import numpy as np
import pytest

from tests.support import engine, nodes, oracle
from tests.support.one_node import normal

MICROSOFT = {"domain": "com.microsoft"}
EXPERTS, HIDDEN, INNER = 4, 32, 48
SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "swiglu_limit": 0.8,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
}
ACTIVATIONS = [
    *({"activation_type": name} for name in ["relu", "gelu", "silu", "identity"]),
    SWIGLU,
]


def weights(n, k, seed=0):
    return normal(EXPERTS, n, k, seed=seed) / 6


def float_operands(tokens, fc1_outputs):
    fc1 = [weights(fc1_outputs, HIDDEN), normal(EXPERTS, fc1_outputs)]
    fc2 = [weights(HIDDEN, INNER), normal(EXPERTS, HIDDEN, seed=1)]
    return [normal(*tokens, HIDDEN), normal(int(np.prod(tokens)), EXPERTS), *fc1, *fc2]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("normalizes", [0, 1])
@pytest.mark.parametrize("tokens", [(1,), (2, 300)])
def test_float_experts(activation, normalizes, tokens):
    operands = float_operands(tokens, INNER * (2 if activation is SWIGLU else 1))
    routing = {"k": 2, "normalize_routing_weights": normalizes}
    nodes.agrees("MoE", *operands, **routing, **activation, **MICROSOFT)


def test_the_three_layouts_of_a_gate_give_one_result():
    x, logits, both, biases, *fc2 = float_operands((5,), 2 * INNER)
    interleaved = next(nodes.forms("MoE", x, logits, both, biases, *fc2, **SWIGLU, **MICROSOFT))
    (wanted,) = oracle.expected(*interleaved)
    gate, up = ([np.ascontiguousarray(v[:, i::2]) for v in (both, biases)] for i in (0, 1))
    joined = [np.concatenate(pair, 1) for pair in zip(gate, up, strict=True)]
    nodes.gives(
        wanted, "MoE", x, logits, *joined, *fc2, **SWIGLU | {"swiglu_fusion": 2}, **MICROSOFT
    )
    nodes.gives(
        wanted, "MoE", x, logits, *gate, *fc2, *up, **SWIGLU | {"swiglu_fusion": 0}, **MICROSOFT
    )


def test_of_equal_logits_the_later_expert_wins():
    x, logits, *layers = float_operands((3,), INNER)
    nodes.agrees("MoE", x, 0 * logits, *layers, k=2, **MICROSOFT)


def quantized_layer(n, k, bits, block_size):
    """The operands of QMoE, and the float32 weights that they stand for."""
    random = np.random.default_rng(n)

    def pack(values):
        padded = np.pad(
            values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % (8 // bits))]
        )
        grouped = padded.reshape(*values.shape[:-1], -1, 8 // bits)
        return (grouped << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)

    shape = (EXPERTS, n, k // block_size) if block_size else (EXPERTS, n)
    values, zeros = (
        random.integers(0, 1 << bits, (EXPERTS, n, k)),
        random.integers(0, 1 << bits, shape),
    )
    scales = normal(*shape) / (3 << bits)
    zero, scale = (v.reshape(EXPERTS, n, -1).repeat(block_size or k, 2) for v in (zeros, scales))
    return (
        [pack(values), scales, normal(EXPERTS, n)],
        pack(zeros),
        ((values - zero) * scale).astype("f"),
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("block_size", [0, 16])
def test_quantized_experts_equal_their_dequantized_weights(bits, block_size):
    fc1, zeros1, real1 = quantized_layer(2 * INNER, HIDDEN, bits, block_size)
    fc2, zeros2, real2 = quantized_layer(HIDDEN, INNER, bits, block_size)
    tokens = [normal(9, HIDDEN), normal(9, EXPERTS)]
    options = {"k": 2, "normalize_routing_weights": 1, **SWIGLU, **MICROSOFT}
    (wanted,) = oracle.expected(
        *next(nodes.forms("MoE", *tokens, real1, fc1[2], real2, fc2[2], **options))
    )
    operands = [*tokens, *fc1, *fc2, None, None, None, zeros1, zeros2]
    options |= {"expert_weight_bits": bits} | ({"block_size": block_size} if block_size else {})
    nodes.gives(wanted, "QMoE", *operands, **options)


@pytest.mark.parametrize("block_size", [0, 16])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("normalizes", [0, 1])
@pytest.mark.parametrize("routing_weights", [None, abs(normal(9, EXPERTS, seed=1))])
def test_quantized_experts_agree_with_onnx_runtime(
    block_size, with_zeros, normalizes, routing_weights
):
    fc1, zeros1, _ = quantized_layer(2 * INNER, HIDDEN, 4, block_size)
    fc2, zeros2, _ = quantized_layer(HIDDEN, INNER, 4, block_size)
    zeros = [zeros1, zeros2] if with_zeros else [None, None]
    operands = [normal(9, HIDDEN), normal(9, EXPERTS), *fc1, *fc2, None, None, None, *zeros, None]
    options = {"k": 2, "normalize_routing_weights": normalizes, **SWIGLU, **MICROSOFT}
    options |= {"block_size": block_size} if block_size else {}
    nodes.agrees("QMoE", *operands, routing_weights, **options)


@pytest.mark.parametrize(
    ("words", "replaced", "attributes"),
    [
        ("only 4 experts", {}, {"k": 5}),
        ("router_probs must have shape", {1: normal(2, EXPERTS)}, {}),
        ("fc1: the weights must have shape", {2: weights(INNER, 8)}, {}),
        ("fc2: the bias must have shape", {5: normal(HIDDEN)}, {}),
        ("swiglu_fusion", {}, {"activation_type": "swiglu"}),
        ("use_sparse_mixer", {}, {"use_sparse_mixer": 1}),
    ],
)
def test_experts_that_do_not_fit_are_refused(words, replaced, attributes):
    operands = [replaced.get(i, x) for i, x in enumerate(float_operands((3,), INNER))]
    nodes.fails(words, "MoE", *operands, **attributes, **MICROSOFT)


@pytest.mark.parametrize(
    "groups",
    [{}, {"n_group": 4, "topk_group": 2}, {"n_group": 8, "topk_group": 2, "group_topk": 5}],
)
def test_the_group_router(groups):
    nodes.agrees("MoEGroupRouter", normal(2, 5, 16), normal(16) / 4, top_k=3, **groups, **MICROSOFT)


def test_requests_can_be_batched():
    _, _, fc1, _, fc2, _ = float_operands((1,), INNER)
    model = engine.text_model(
        f"""g (float[N,{HIDDEN}] x) => (float[N,{HIDDEN}] y) {{
            logits = MatMul(x, router)
            y = com.microsoft.MoE(x, logits, fc1, , fc2)
        }}""",
        initializers={"router": normal(HIDDEN, EXPERTS), "fc1": fc1, "fc2": fc2},
    )
    assert engine.load(model).report.rows_independent
