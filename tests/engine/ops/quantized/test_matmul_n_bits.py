"""MatMulNBits with constant weights, which are packed at load, and what is fused into it."""

import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import normal


def codes(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(np.uint8)


def model_of(
    body="y = PRODUCT", k=100, n=70, bits=4, block=32, level=0, zeros=None, inputs="", **constants
):
    """In `body`, PRODUCT is x times the weights."""
    blocks = -(-k // block)
    constants |= {"b": codes(n, blocks, block * bits // 8), "s": normal(n, blocks) / 2**bits}
    if zeros == "packed":
        constants["z"] = codes(n, -(-blocks * bits // 8), seed=1)
    elif zeros == "float":
        constants["z"] = normal(n, blocks, seed=1) + 2 ** (bits - 1)
    attributes = f"K = {k}, N = {n}, bits = {bits}, block_size = {block}, accuracy_level = {level}"
    product = f"com.microsoft.MatMulNBits <{attributes}> (x, b, s{', z' if zeros else ''})"
    signature = f"(float[batch, tokens, {k}] x {inputs}) => (float[] y)"
    return engine.text_model(
        f"g {signature} {{ {body.replace('PRODUCT', product)} }}", 17, constants
    )


def run(model, x):
    return engine.load(model, threads=2).run({"x": x})[0]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [16, 32, 128, 256])
@pytest.mark.parametrize("zeros", [None, "packed"])
def test_each_level_is_as_close_to_float32_as_onnx_runtimes(bits, block, zeros):
    form = {"k": 2 * block + 24, "bits": bits, "block": block, "zeros": zeros}
    x = normal(2, 9, form["k"])
    (exact,) = oracle.expected(model_of(level=1, **form), {"x": x})
    for level in (0, 1, 2, 3):
        oracle.assert_same(run(model_of(level=level, **form), x), exact, atol=1e-4)
    rounding = model_of(level=4, **form)
    (theirs,) = oracle.expected(rounding, {"x": x})
    error = np.std(run(rounding, x) - exact)
    assert 1e-3 < error / np.std(exact) < 1e-2
    # On some CPUs, ONNX Runtime has no int8 kernel for some forms, and computes them in float32.
    assert error <= 1.02 * np.std(theirs - exact) or np.allclose(theirs, exact, atol=1e-4)


@pytest.mark.parametrize("form", [{"zeros": "float"}, {"bits": 2}])
def test_rare_forms_run_in_float32_at_level_4(form):
    x = normal(1, 3, 100)
    (exact,) = oracle.expected(model_of(level=1, **form), {"x": x})
    oracle.assert_same(run(model_of(level=4, **form), x), exact)


@pytest.mark.parametrize("level", [0, 4])
def test_a_row_gives_the_same_bits_alone_and_among_others(level):
    model = engine.load(model_of(k=1100, n=200, level=level), threads=2)
    x = normal(1, 300, 1100)
    x[0, 1, 5], x[0, 2, 7] = np.nan, np.inf
    (together,) = model.run({"x": x})
    assert np.isfinite(together).all(2).tolist() == [[row not in (1, 2) for row in range(300)]]
    for rows in (1, 5, 16):
        assert np.array_equal(model.run({"x": x[:, -rows:]})[0], together[:, -rows:])


LAYER = "p = PRODUCT  q = Add (p, bias)  r = Add (x, q)  g = Sigmoid (r)  y = Mul (r, g)"


@pytest.mark.parametrize("bits", [2, 4])
def test_bias_residual_and_activation_are_fused(bits):
    model, inputs = model_of(LAYER, n=100, bits=bits, bias=normal(100)), {"x": normal(2, 7, 100)}
    oracle.assert_agrees(model, inputs)
    assert len(engine.load(model).profile(inputs)) == 1


def test_a_residual_that_is_also_the_first_operand_is_not_overwritten():
    model = model_of("n = Neg (x)  p = PRODUCT  r = Add (p, n)  y = Neg (r)", n=100)
    model.graph.node[1].input[0] = "n"
    oracle.assert_agrees(model, {"x": normal(1, 3, 100)})


def test_a_term_that_broadcasts_stays_a_node():
    model = model_of("p = PRODUCT  y = Add (p, other)", inputs=", float[rows, 1, 70] other")
    inputs = {"x": normal(1, 3, 100), "other": normal(2, 1, 70)}
    oracle.assert_agrees(model, inputs)
    assert len(engine.load(model).profile(inputs)) == 2


def test_requests_of_different_lengths_share_a_fused_product():
    model = engine.load(model_of(LAYER, n=100, level=4, bias=normal(100)))
    requests = [{"x": normal(1, tokens, 100, seed=tokens)} for tokens in (1, 6, 3)]
    for request, (y,) in zip(requests, model.run_together(requests), strict=True):
        assert np.array_equal(y, model.run(request)[0])
    assert len(model.profile(requests)) == 1


def test_a_head_and_the_embedding_that_is_tied_to_it_hold_one_copy():
    body = """table = Reshape (b, flat)
        e = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, s)
        p = PRODUCT  y = Concat <axis = 2> (p, e)"""
    ids = ", int64[batch, tokens] ids"
    model = model_of(body, k=512, n=4096, inputs=ids, flat=np.array([4096, 256]))
    before = engine.memory_in_use()
    loaded = engine.load(model)
    assert engine.memory_in_use() - before < 1.2 * model.ByteSize()
    inputs = {"x": normal(1, 3, 512), "ids": np.array([[4095, 37, -2]])}
    oracle.assert_same(loaded.run(inputs), oracle.expected(model, inputs), atol=1e-4)
