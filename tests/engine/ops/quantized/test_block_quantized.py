"""GatherBlockQuantized, MatMulNBits and MatMulBnb4."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import engine, nodes, oracle
from tests.support.one_node import normal

MICROSOFT = {"domain": "com.microsoft"}
INDICES = np.array([[2, -1, 0], [1, 1, -3]])


def codes(*shape, below=256, seed=0):
    return np.random.default_rng(seed).integers(0, below, shape).astype(np.uint8)


def numpy_type(name):
    return helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))


def gather(data, indices, scales, zeros=None, **attributes):
    """A model whose only input is the indices."""
    constants = {"data": data, "scales": scales, "zeros": zeros}
    order = ["data", "indices", "scales", *([] if zeros is None else ["zeros"])]
    inputs = {"indices": indices}
    options = {"constants": constants, "order": order, **MICROSOFT, **attributes}
    return engine.node_model("GatherBlockQuantized", inputs, **options), inputs


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("leading", [(5,), (3, 2)])
@pytest.mark.parametrize("scale_type", [np.float32, np.float16])
def test_gather_from_values_packed_into_uint8(bits, with_zeros, leading, scale_type):
    # Three blocks, the last one partial, so that rows of zero points end inside a byte.
    data, scales = codes(*leading, 40 * bits // 8), normal(*leading, 3, dtype=scale_type)
    zeros = codes(*leading, -(-3 * bits // 8), seed=1) if with_zeros else None
    model = gather(data, INDICES, scales, zeros, bits=bits, block_size=16, quantize_axis=-1)
    oracle.assert_agrees(*model, rtol=1e-3 if scale_type == np.float16 else 1e-6)


@pytest.mark.parametrize("kind", ["INT4", "UINT4"])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("gather_axis", [0, 1, -1])
@pytest.mark.parametrize("quantize_axis", [0, 1, 2])
def test_gather_from_int4_along_any_axes(kind, with_zeros, gather_axis, quantize_axis):
    def values(shape, seed):
        numbers = codes(*shape, below=16, seed=seed).astype(int) - (8 if kind == "INT4" else 0)
        return numbers.astype(numpy_type(kind))

    shape, blocks = [3, 4, 5], [3, 4, 5]
    shape[quantize_axis], blocks[quantize_axis] = 35, 3
    zeros = values(blocks, 1) if with_zeros else None
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    indices = INDICES.astype(np.int32)
    oracle.assert_agrees(*gather(values(shape, 0), indices, normal(*blocks), zeros, **axes))


@pytest.mark.parametrize("kind", ["FLOAT8E4M3FN", "FLOAT8E5M2FNUZ", "FLOAT4E2M1"])
@pytest.mark.parametrize(("block_size", "scale_shape"), [(16, (4, 2)), (16, (1, 2)), (0, (4, 1))])
def test_gather_from_narrow_floats(kind, block_size, scale_shape):
    data, scales = normal(4, 32).astype(numpy_type(kind)), normal(*scale_shape)
    table = data.astype(np.float32) * scales.repeat(block_size or 32, 1)
    model, inputs = gather(data, INDICES, scales, block_size=block_size)
    oracle.assert_same(engine.load(model).run(inputs), [table[INDICES]])


def test_gather_gives_zeros_for_an_index_out_of_range():
    oracle.assert_agrees(*gather(codes(3, 8), np.array([3, 1, -4]), normal(3, 1), block_size=16))


@pytest.mark.parametrize(
    ("words", "operands", "attributes"),
    [
        (r"scales must have shape \[3,2\]", [codes(3, 16), INDICES, normal(3, 1)], {}),
        (
            r"zero_points must have shape \[3,1\]",
            [codes(3, 16), INDICES, normal(3, 2), codes(3, 2)],
            {},
        ),
        ("bits must be 2, 4 or 8", [codes(3, 16), INDICES, normal(3, 2)], {"bits": 0}),
        ("along the last axis", [codes(3, 16), INDICES, normal(3, 2)], {"gather_axis": 1}),
        ("indices must be int32 or int64", [codes(3, 16), normal(2), normal(3, 2)], {}),
        ("data must be", [normal(3, 16), INDICES, normal(3, 2)], {}),
    ],
)
def test_gather_refuses_operands_that_do_not_fit(words, operands, attributes):
    nodes.fails(words, "GatherBlockQuantized", *operands, block_size=16, **MICROSOFT, **attributes)


@pytest.mark.parametrize("rows", [1, 9])
def test_g_idx_names_the_block_of_each_weight(rows):
    groups = np.random.default_rng(0).permutation(96).astype(np.int32) // 32
    sizes = {"K": 96, "N": 37, "block_size": 32, **MICROSOFT}

    def operands(zeros):
        return [normal(rows, 96), codes(37, 3, 16), normal(37, 3) / 50, zeros, groups, normal(37)]

    nodes.agrees("MatMulNBits", *operands(None), **sizes)
    # With g_idx, ONNX Runtime ignores packed zero points, so it is given them as floats.
    packed = codes(37, 2, seed=1)
    unpacked = np.dstack([packed & 15, packed >> 4]).reshape(37, 4)[:, :3].astype(np.float32)
    (wanted,) = oracle.expected(*next(nodes.forms("MatMulNBits", *operands(unpacked), **sizes)))
    for zeros in (packed, unpacked):
        nodes.gives(wanted, "MatMulNBits", *operands(zeros), **sizes)


@pytest.mark.parametrize("block", [-1, 2])
def test_g_idx_must_name_a_block(block):
    operands = [normal(1, 32), codes(3, 2, 8), normal(3, 2), None, np.full(32, block, np.int32)]
    nodes.fails(r"in \[0, 1\]", "MatMulNBits", *operands, K=32, N=3, block_size=16, **MICROSOFT)


def test_many_blocks_in_float16():
    half = [normal(2, 1100) / 9, normal(5, 69) / 9, normal(5, 69, seed=1) + 8]
    a, scales, zeros = (x.astype(np.float16) for x in half)
    inputs, constants = {"a": a}, {"b": codes(5, 69, 8), "scales": scales, "zeros": zeros}
    sizes = {"K": 1100, "N": 5, "block_size": 16, **MICROSOFT}
    model = engine.node_model("MatMulNBits", inputs, constants=constants, **sizes)
    oracle.assert_agrees(model, inputs, rtol=2e-3, atol=5e-3)


@pytest.mark.parametrize("bias", [None, normal(3)])
def test_empty_weights_leave_only_the_bias(bias):
    operands = [normal(2, 32), codes(0, 2, 8), normal(0), None, None, bias]
    nodes.agrees("MatMulNBits", *operands, K=32, N=3, block_size=16, **MICROSOFT)


def test_weights_that_are_merely_missing_are_refused():
    operands = [normal(2, 32), codes(0), normal(3, 2)]
    nodes.fails(
        "B must be 48 values", "MatMulNBits", *operands, K=32, N=3, block_size=16, **MICROSOFT
    )


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize("rows", [(1,), (2, 5)])
def test_bitsandbytes_weights(quant_type, rows):
    # 35 * 21 is odd, and blocks span channels.
    weights = [codes(368), normal(46)]
    sizes = {"K": 35, "N": 21, "block_size": 16, "quant_type": quant_type, **MICROSOFT}
    nodes.agrees("MatMulBnb4", normal(*rows, 35), *weights, **sizes)
    # ONNX Runtime's CPU kernel misreads the weights when transB is 0, so it only dequantizes them.
    identity = np.eye(35, dtype=np.float32)
    (transposed,) = oracle.expected(*next(nodes.forms("MatMulBnb4", identity, *weights, **sizes)))
    a = normal(*rows, 21)
    nodes.gives(a @ transposed.T, "MatMulBnb4", a, *weights, transB=0, **sizes)
