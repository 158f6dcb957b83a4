"""Weights that several nodes, subgraphs or models read are held once."""

import bisect

import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import normal

SIZE = 1024
WEIGHTS = normal(SIZE, SIZE) / 32
X = normal(2, SIZE)

# One reader of `w`, from `{x}` to `{y}`. The names `{y}...` and the row `r{i}` are its own.
READERS = {
    "MatMul": "{y} = MatMul({x}, w)",
    "Gemm": "{y} = Gemm<transB=1, alpha=0.{i}5>({x}, w, r{i})",
    "scaled": "{y}m = MatMul({x}, w) {y} = Mul({y}m, r{i})",
    "transposed": "{y}t = Transpose(w) {y}m = MatMul({x}, {y}t) {y} = Mul({y}m, r{i})",
    "branches": """{y} = If(c) <
        then_branch = t () => (T[] {y}a) {{ {y}m = MatMul({x}, w) {y}a = Mul({y}m, r{i}) }},
        else_branch = e () => (T[] {y}b) {{ {y}b = MatMul({x}, w) }}>""",
}


def chain(reader, weights, type_name="float", shape=X.shape, count=8, **constants):
    body = " ".join(reader.format(x=f"v{i}", y=f"v{i + 1}", i=i) for i in range(count))
    graph = f"g (T{list(shape)} v0, bool c) => (T[] v{count}) {{ {body} }}"
    rows = {f"r{i}": normal(SIZE, seed=i).astype(weights.dtype) for i in range(count)}
    used = {name: value for name, value in rows.items() if name in body}
    text = graph.replace("T[", f"{type_name}[")
    return engine.text_model(text, 17, {"w": weights, **used, **constants})


def memory_in_use():
    """The smallest budget under which a tiny model still loads."""
    probe = engine.text_model("g (float x) => (float y) { y = Neg(x) }")

    def fits(budget):
        with engine.memory_budget(budget):
            return engine.check(probe).verdict != "rejected"

    return bisect.bisect_left(range(1 << 40), True, key=fits)


def load_within(size, model):
    """The model and the bytes that it keeps. Fails if the load ever needs more than `size`."""
    before = memory_in_use()
    with engine.memory_budget(before + int(size)):
        loaded = engine.load(model, threads=2)
    return loaded, memory_in_use() - before


@pytest.mark.parametrize("reader", READERS)
def test_eight_readers_need_the_weights_twice_to_load_and_once_to_run(reader):
    model = chain(READERS[reader], WEIGHTS)
    loaded, kept = load_within(2.1 * WEIGHTS.nbytes, model)
    assert kept < 1.1 * WEIGHTS.nbytes
    inputs = {"v0": X, "c": np.array(True)}
    oracle.assert_same(loaded.run(inputs), oracle.expected(model, inputs), atol=1e-3)


@pytest.mark.parametrize("reader", ["MatMul", "transposed", "branches"])
def test_float16_weights_are_upcast_once(reader):
    model = chain(READERS[reader], WEIGHTS.astype(np.float16), "float16")
    _, kept = load_within(2.1 * WEIGHTS.nbytes, model)
    assert kept < 1.1 * WEIGHTS.nbytes


BYTES = (WEIGHTS * 200).astype(np.int8)
QUANTIZED = """{y}q, {y}s, {y}z = DynamicQuantizeLinear({x}) {y}i = OP({y}q, w, {y}z)
    {y}f = Cast<to=1>({y}i) {y} = Mul({y}f, {y}s)"""
OTHER_PACKERS = {
    "Conv": ("{y} = Conv({x}, w)", WEIGHTS.reshape(SIZE, SIZE, 1), (1, SIZE, 2)),
    "Winograd": (
        "{y} = Conv<pads=[1,1,1,1]>({x}, w)",
        normal(128, 128, 3, 3) / 32,
        (1, 128, 16, 16),
    ),
    "ConvTranspose": ("{y} = ConvTranspose({x}, w)", WEIGHTS.reshape(SIZE, SIZE, 1), (1, SIZE, 2)),
    "RNN": ("{y}a, {y} = RNN<hidden_size=1024>({x}, w, w)", WEIGHTS[None], (1, 2, SIZE)),
    "MatMulInteger": (QUANTIZED.replace("OP", "MatMulInteger"), BYTES, X.shape),
    "ConvInteger": (QUANTIZED.replace("OP", "ConvInteger"), BYTES[..., None], (1, SIZE, 2)),
}


@pytest.mark.parametrize("packer", OTHER_PACKERS)
def test_every_packer_shares_among_nodes_and_among_models(packer):
    reader, weights, shape = OTHER_PACKERS[packer]
    _, for_one = load_within(1 << 30, chain(reader, weights, shape=shape, count=1))
    del _
    model = chain(reader, weights, shape=shape, count=4)
    first, for_four = load_within(1 << 30, model)
    second, for_copy = load_within(1 << 30, model)
    assert for_four < 1.1 * for_one
    assert for_copy < 0.1 * for_one
    inputs = {"v0": normal(*shape), "c": np.array(True)}
    expected = first.run(inputs)
    del first
    oracle.assert_same(second.run(inputs), expected, 0, 0)


def test_two_versions_share_what_they_have_in_common():
    def version(head):
        graph = f"""g (int64[2] ids) => (float[2,{SIZE}] y) {{
            a = Gather(table, ids) b = MatMul(a, w) y = MatMul(b, head) }}"""
        return engine.text_model(graph, 17, {"table": WEIGHTS * 2, "w": WEIGHTS, "head": head})

    tuned = WEIGHTS * 3
    tuned[500, 501] += 100
    models = [version(WEIGHTS * 3), version(tuned)]
    old, _ = load_within(1 << 30, models[0])
    new, added = load_within(1 << 30, models[1])
    assert WEIGHTS.nbytes <= added < 1.1 * WEIGHTS.nbytes
    inputs = {"ids": np.array([3, 900])}
    for loaded, model in zip((old, new), models, strict=True):
        oracle.assert_same(loaded.run(inputs), oracle.expected(model, inputs), atol=1e-4)
