"""DequantizePacked, Pack and Unpack."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

from tests.support import engine, oracle
from tests.support.nodes import agrees, fails, gives
from tests.support.one_node import run_node


def random_bytes(*shape, below=256):
    return np.random.default_rng(0).integers(0, below, shape).astype(np.uint8)


def assert_same_bits(model, inputs):
    (actual,) = engine.load(model, threads=2).run(inputs)
    with np.errstate(all="ignore"):
        (wanted,) = oracle.expected(model, inputs, "reference")
    assert actual.dtype == wanted.dtype
    actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
    np.testing.assert_array_equal(actual, wanted, strict=True)
    assert ((np.signbit(actual) == np.signbit(wanted)) | np.isnan(wanted)).all()


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_every_format_decodes_any_bytes_exactly(name):
    elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    # Enough blocks to draw nearly every row of the largest codebook.
    inputs = {"x": random_bytes(2 * 200 * size)}
    model = engine.node_model(
        "DequantizePacked", inputs, 29, format=name, shape=[200, 2 * elements]
    )
    assert_same_bits(model, inputs)


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE])
def test_decoded_values_are_converted_once(dtype):
    inputs = {"x": random_bytes(3 * 144)}
    attributes = {"format": "gguf:q4_k", "shape": [3, 256], "output_dtype": dtype}
    assert_same_bits(engine.node_model("DequantizePacked", inputs, 29, **attributes), inputs)


@pytest.mark.parametrize(
    ("message", "attributes"),
    [
        ("must be one of gguf:q1_0, .* but is .*Q4_0", {"format": "Q4_0"}),
        (r"must have shape \[36\], but has \[18\]", {"shape": [2, 32]}),
        ("multiple of the 32 elements", {"shape": [2, 16]}),
        ("no negative one", {"shape": [-1, 32]}),
        ("too large", {"shape": [2**40, 2**40]}),
        ("output_dtype", {"output_dtype": TensorProto.INT32}),
    ],
)
def test_dequantize_packed_refusals(message, attributes):
    attributes = {"format": "gguf:q4_0", "shape": [32]} | attributes
    fails(message, "DequantizePacked", random_bytes(18), opset=29, **attributes)


@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    "packing",
    [{"bits": bits} for bits in (1, 3, 8)]
    + [{"radix": radix, "group_size": size} for radix, size in [(3, 5), (3, 39), (256, 7)]],
    ids=str,
)
def test_packed_codes_unpack_again(packing, axis, word):
    codes = random_bytes(3, 83, 9, below=packing.get("radix") or 2 ** packing["bits"])
    options = {"opset": 29, "axis": axis, **packing}
    agrees("Pack", codes, by="reference", output_type=word, **options)
    words = run_node("Pack", codes, output_type=word, **options)
    gives(codes, "Unpack", words, codes.shape[axis], **options)


def test_packing_refusals():
    codes = np.uint8([1, 9])
    fails("below 8, but one is 9", "Pack", codes, opset=29, bits=3)
    fails("either bits, or both", "Pack", codes, opset=29, bits=4, radix=16)
    fails("either bits, or both", "Pack", codes, opset=29, radix=16)
    fails(r"3\^40 does not", "Pack", codes, opset=29, radix=3, group_size=40)
    fails("must be below 243", "Unpack", np.uint8([243]), 5, opset=29, radix=3, group_size=5)
    fails("6 codes take 3 words, but axis 0 has 2", "Unpack", codes, 6, opset=29, bits=3)
    fails("negative", "Unpack", codes, -1, opset=29, bits=3)
    fails("too large", "Unpack", codes, 2**62, opset=29, bits=8)
