"""The rarer forms of com.microsoft's Attention and MultiHeadAttention, and its rotary embeddings.

Where ONNX Runtime has no CPU kernel for a form, it runs an equivalent one.
"""

import numpy as np
import onnx
import pytest

from tests.support import engine, oracle
from tests.support.one_node import check_node, normal, run_node

MICROSOFT = {"domain": "com.microsoft", "num_heads": 2}
MHA = "MultiHeadAttention"


def node(op_type, *operands, **options):
    """A model and its inputs. ONNX Runtime cannot infer the type of the qk output."""
    inputs = {f"x{i}": operand for i, operand in enumerate(operands)}
    model = engine.node_model(op_type, inputs, **MICROSOFT | options)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model, inputs


def ours(*args, **options):
    model, inputs = node(*args, **options)
    return engine.load(model, threads=2).run(inputs)


def theirs(*args, **options):
    return oracle.expected(*node(*args, **options))


def test_packed_inputs_match_separate_ones():
    q, k, v = (normal(2, 5, 2, 4, seed=seed) for seed in range(3))
    flat, bias = [part.reshape(2, 5, 8) for part in (q, k, v)], normal(24)
    wanted = theirs(MHA, *flat, bias)
    oracle.assert_same(ours(MHA, np.stack([q, k, v], 3), None, None, bias), wanted)
    oracle.assert_same(ours(MHA, flat[0], np.stack([k, v], 3), None, bias), wanted)
    packed = np.concatenate(flat, -1)
    oracle.assert_same(ours("DecoderMaskedMultiHeadAttention", packed), theirs(MHA, *flat))


@pytest.mark.parametrize("causal", [0, 1])
def test_the_qk_output_holds_the_masked_scores(causal):
    qkv = [normal(2, 3, 8, seed=seed) for seed in range(3)]
    mask = np.int32([[1, 1, 0], [0, 1, 1]])
    operands = *qkv, None, mask, normal(1, 2, 3, 3)
    oracle.assert_agrees(*node(MHA, *operands, outputs=4, unidirectional=causal))


def test_a_mask_of_cumulative_lengths():
    q, k, v = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 8, seed=1)
    check_node(MHA, q, k, v, None, np.int32([4, 2, 0, 3, 6, 0, 5, 10]), **MICROSOFT)


QKV = [normal(4, 1, 8, seed=seed) for seed in range(3)]
PAST = [normal(4, 2, 6, 4, seed=seed) for seed in range(2)]
MASK = np.int32(normal(4, 4) > -0.5)
BEAMS = np.int32(normal(2, 2, 6) > 0)


@pytest.mark.parametrize("beams", [None, BEAMS])
def test_decoding_with_a_cache_of_fixed_capacity(beams):
    bias, length = normal(1, 2, 1, 4), np.int32([3])
    width = None if beams is None else np.int32([2])
    decoder = *QKV, MASK, bias, *PAST, length, width, beams, normal(24)
    options = {"outputs": 4, "output_qk": 1, "past_present_share_buffer": 1}
    wanted = theirs("DecoderMaskedMultiHeadAttention", *decoder, **options)
    oracle.assert_same(ours("DecoderMaskedMultiHeadAttention", *decoder, **options), wanted)
    multi_head = *QKV, normal(24), MASK, bias, *PAST, length, beams
    oracle.assert_same(ours(MHA, *multi_head, outputs=4), wanted)


def test_decoder_cross_attention():
    operands = QKV[0], *PAST, np.int32(normal(4, 6) > -0.5), *[None] * 6, normal(24)
    options = {"outputs": ["y", "", "", "qk"], "output_qk": 1, "scale": 0.3}
    oracle.assert_agrees(*node("DecoderMaskedMultiHeadAttention", *operands, **options))


@pytest.mark.parametrize(
    ("length", "mask", "beams", "message"),
    [
        (6, None, None, "6 past and 1 new tokens do not fit in a cache of 6"),
        (-1, None, None, "past_sequence_length is negative"),
        (4, MASK, None, "the mask must broadcast"),
        (3, None, BEAMS + 1, r"holds beam 2, which is outside \[0, 1\]"),
    ],
)
def test_a_fixed_cache_checks_its_lengths(length, mask, beams, message):
    with pytest.raises(engine.RunError, match=message):
        ours(MHA, *QKV, None, mask, None, *PAST, np.int32([length]), beams)


PROJECTION = normal(2, 3, 8), normal(8, 48), normal(48)
PROJECTED_PAST = normal(2, 2, 2, 9, 8)


def test_attention_with_a_cache_of_fixed_capacity():
    options = {"outputs": 2, "unidirectional": 1}
    output, grown = theirs("Attention", *PROJECTION, None, PROJECTED_PAST[..., :4, :], **options)
    operands = *PROJECTION, None, PROJECTED_PAST, None, np.int32([4])
    present = np.concatenate([grown, PROJECTED_PAST[..., 7:, :]], 3)
    actual = ours("Attention", *operands, past_present_share_buffer=1, **options)
    oracle.assert_same(actual, [output, present], atol=1e-4)


def test_a_mask_of_four_axes_has_a_row_for_each_position():
    mask = np.int32(normal(2, 1, 14, 14) > 0)
    wanted = theirs("Attention", *PROJECTION, mask[:, 0, 9:12, :12], PROJECTED_PAST, outputs=2)
    actual = ours("Attention", *PROJECTION, mask, PROJECTED_PAST, outputs=2)
    oracle.assert_same(actual, wanted, atol=1e-4)


@pytest.mark.parametrize("rotated", [4, 8])
def test_attention_rotates_as_gpt_neox_does(rotated):
    x, weights, bias = PROJECTION
    q, k, v = np.split(x @ weights + bias, 3, -1)
    angles = np.outer(np.arange(12), 10000.0 ** (-np.arange(0, rotated, 2) / rotated))
    tables = np.int64([9]), np.float32(np.cos(angles)), np.float32(np.sin(angles))
    q, k = (
        theirs("RotaryEmbedding", part, *tables, rotary_embedding_dim=rotated)[0] for part in (q, k)
    )
    output, *present = theirs(MHA, q, k, v, None, None, None, *PROJECTED_PAST, outputs=3)
    options = {"do_rotary": 1, "rotary_embedding_dim": rotated, "outputs": 2}
    actual = ours("Attention", *PROJECTION, None, PROJECTED_PAST, **options)
    oracle.assert_same(actual, [output, np.stack(present)], atol=1e-4)


TABLES = normal(9, 6), normal(9, 6, seed=1)
ROTARY_FORMS = [
    ((2, 4, 24), {}),
    ((2, 3, 4, 12), {"interleaved": 1, "scale": 0.5}),
    ((2, 4, 32), {"num_heads": 2, "rotary_embedding_dim": 12}),
]


@pytest.mark.parametrize(("shape", "options"), ROTARY_FORMS)
@pytest.mark.parametrize("positions", [[5], [[0, 8, 2, 2], [1, 3, 5, 4]]])
def test_rotary_embedding(shape, options, positions):
    operands = normal(*shape), np.int64(positions), *TABLES
    check_node("RotaryEmbedding", *operands, domain="com.microsoft", **options)


@pytest.mark.parametrize(("shape", "options"), ROTARY_FORMS)
@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(shape, options, layout):
    positions = np.abs(normal(3, 2, 4, dtype=np.int64)) - 1
    options = {"num_heads": 2} | options if len(shape) == 3 else options
    options = options | {"mrope_section": [3, 2, 1], "mrope_layout": layout}
    check_node(
        "MRotaryEmbedding", normal(*shape), positions, *TABLES, domain="com.microsoft", **options
    )


def test_rotary_embedding_checks_positions_and_heads():
    with pytest.raises(engine.RunError, match=r"position 9 is outside \[0, 8\]"):
        run_node("RotaryEmbedding", normal(1, 4, 24), np.int64([6]), *TABLES, **MICROSOFT)
    with pytest.raises(engine.Refused, match="does not hold whole heads"):
        run_node(
            "RotaryEmbedding", normal(1, 4, 20), np.int64([0]), *TABLES, domain="com.microsoft"
        )
