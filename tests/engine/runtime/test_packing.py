"""Requests that run together share their matmuls, and each gets the answer that it gets alone."""

import numpy as np
import pytest

from tests.support import encoder, engine, oracle
from tests.support.encoder import sentences

MIXED = [sentences(7), sentences(1), sentences(33), sentences(12, 5, 9), sentences(7), sentences(2)]
MIXED_TOKENS = 7 + 1 + 33 + 3 * 12 + 7 + 2


def assert_each_agrees(model, requests, threads=1, rewrites=True):
    loaded = engine.load(model, threads=threads, rewrites=rewrites)
    wanted = [oracle.expected(model, request) for request in requests]
    oracle.assert_same(loaded.run_together(requests), wanted)
    # The second run finds its plans made and its arena dirty.
    oracle.assert_same(loaded.run_together(requests[::-1]), wanted[::-1])
    return loaded


def matmul_outputs(loaded, requests):
    steps = loaded.profile(requests)
    return [step.output for step in steps if "MatMul" in step.op_type or step.op_type == "Gemm"]


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("attention", ["ATTENTION", "OPTIMIZED_ATTENTION"])
def test_an_encoder_answers_each_request_as_if_alone(attention, threads, rewrites):
    model = encoder.encoder(getattr(encoder, attention))
    assert assert_each_agrees(model, MIXED, threads, rewrites).report.packs_tokens


@pytest.mark.parametrize(
    ("attention", "count"),
    [("ATTENTION", encoder.MATMULS), ("OPTIMIZED_ATTENTION", encoder.MATMULS - 2 * encoder.LAYERS)],
)
def test_each_matmul_runs_once_on_all_the_tokens(attention, count):
    outputs = matmul_outputs(engine.load(encoder.encoder(getattr(encoder, attention))), MIXED)
    assert len(outputs) == count
    assert all(output.startswith(f"float32[1,{MIXED_TOKENS},") for output in outputs[:-1])
    assert outputs[-1] == f"float32[8,{encoder.WIDTH}]"


@pytest.mark.parametrize("threads", [1, 3])
def test_more_tokens_than_the_budget_run_in_groups(threads):
    requests = [sentences(length) for length in (300, 3, 4, 590, 200, 150, 250, 6)]
    assert_each_agrees(encoder.encoder(), requests, threads)


def test_only_the_wanted_outputs_are_computed():
    model = encoder.encoder()
    wanted = [oracle.expected(model, request) for request in MIXED]
    loaded = engine.load(model)
    for index, name in enumerate(["hidden", "pooled"]):
        actual = loaded.run_together(MIXED, outputs=[name])
        oracle.assert_same(actual, [[outputs[index]] for outputs in wanted])


def test_the_plans_of_many_lengths_are_kept_and_can_be_reclaimed():
    loaded = engine.load(encoder.encoder())
    requests = [sentences(length) for length in range(1, 150)]
    used = [engine.memory_in_use()]
    for some in (requests[:70], requests[70:]):
        loaded.run_together(some)
        loaded.run(some[0])  # Drops the outputs.
        used.append(engine.memory_in_use())
    assert used[2] - used[1] > (used[1] - used[0]) / 2
    with engine.memory_budget(used[1]):
        assert len(loaded.run_together(MIXED)) == len(MIXED)


def test_a_failure_leaves_the_model_usable():
    model = encoder.encoder()
    loaded = engine.load(model, threads=2)
    unknown_word = {**sentences(4), "input_ids": np.array([[1, 2, encoder.WORDS, 3]])}
    with pytest.raises(engine.RunError, match=r"INVALID_ARGUMENT.*Gather"):
        loaded.run_together([*MIXED, unknown_word])
    with pytest.raises(engine.RunError, match="attention_mask"):
        loaded.run_together([*MIXED, {"input_ids": np.array([[1]])}])
    with pytest.raises(engine.RunError, match="DEADLINE_EXCEEDED"):
        loaded.run_together(MIXED, timeout=1e-6)
    with engine.memory_budget(10_000), pytest.raises(engine.RunError, match="set_memory_budget"):
        loaded.run_together(MIXED)
    oracle.assert_same(loaded.run_together(MIXED)[2], oracle.expected(model, MIXED[2]))


def drawn(*shape):
    return np.random.default_rng(shape).normal(0, 0.4, shape).astype(np.float32)


CONSTANTS = {
    "w1": drawn(8, 8),
    "w2": drawn(8, 8).T.copy(),
    "row": drawn(8),
    "by_position": drawn(5, 8),
    "stacked": drawn(2, 4, 8)[:, :1].repeat(8, 1) / 4,
    "filters": drawn(8, 1, 3),
    "bytes": (drawn(8, 8) * 60).astype(np.int8),
    "step": np.float32(0.05),
    "centre": np.uint8(128),
    "one": np.int64(1),
    "token_axis": np.array([1]),
    "start": np.array([0]),
}


def between_matmuls(nodes):
    """`nodes` turn `a` into `b`."""
    graph = f"""g (float[N,L,8] x) => (float[] y, float[] a) {{
        a = MatMul (x, w1) {nodes} y = MatMul (b, w2) }}"""
    return engine.text_model(graph, 17, {k: v for k, v in CONSTANTS.items() if k in graph})


def requests_of(*shapes):
    return [{"x": drawn(*shape, 8) * (1 + i)} for i, shape in enumerate(shapes)]


TOKEN_MIXERS = {
    "softmax": "b = Softmax <axis = 1> (a)",
    "softmax over the batch": "b = Softmax <axis = 0> (a)",
    "norm": "b = LayerNormalization <axis = 1> (a, row)",
    "cumulative sum": "b = CumSum (a, one)",
    "convolution": """t = Transpose <perm = [0, 2, 1]> (a)
        c = Conv <group = 8, pads = [1, 1]> (t, filters) b = Transpose <perm = [0, 2, 1]> (c)""",
    "positions": """n = Shape <start = 1, end = 2> (a) p = Slice (by_position, start, n)
        m = MatMul (a, w2) b = Add (m, p)""",
    "mean as a residual": "r = ReduceMean <axes = [1]> (a) m = MatMul (a, w2) b = Add (m, r)",
    "mean as an operand": "r = ReduceMean <axes = [1]> (a) m = MatMul (r, w2) b = Add (m, a)",
    "tokens as weights": "t = Transpose <perm = [0, 2, 1]> (a) g = MatMul (t, a) b = MatMul (a, g)",
    "all but the first token": "n = Shape <start = 1, end = 2> (a) "
    "b = Slice (a, token_axis, n, token_axis)",
    "sizes from data": "i = NonZero (a) f = Cast <to = 1> (i) s = ReduceMean <axes = [0]> (f) "
    "t = Transpose (s) b = Mul (t, row)",
    "dynamic quantization": """q, s, z = DynamicQuantizeLinear (a) i = MatMulInteger (q, bytes, z)
        f = Cast <to = 1> (i) k = Mul (s, step) b = Mul (f, k)""",
}


@pytest.mark.parametrize("mixer", TOKEN_MIXERS)
def test_nodes_that_mix_tokens_see_one_request_at_a_time(mixer):
    requests = requests_of((1, 5), (2, 3), (1, 2), (1, 4))
    model = between_matmuls(TOKEN_MIXERS[mixer])
    loaded = engine.load(model)
    wanted = [oracle.expected(model, request) for request in requests]
    oracle.assert_same(loaded.run_together(requests), wanted, atol=1e-4)
    assert matmul_outputs(loaded, requests)[0] == "float32[1,17,8]"


@pytest.mark.parametrize(
    ("nodes", "shapes"),
    [
        ("m = MatMul (c, w2) b = Add (m, by_position)", [(1, 5), (1, 1), (2, 5)]),
        ("b = MatMul (c, stacked)", [(2, 3), (1, 4), (2, 1)]),
        ("b = com.microsoft.FusedMatMul <transA = 1> (c, w2)", [(1, 8), (2, 8), (1, 8)]),
    ],
)
def test_a_matmul_that_depends_on_the_position_is_not_shared(nodes, shapes):
    requests = requests_of(*shapes)
    # With two more matmuls that can be shared, packing pays.
    model = between_matmuls(f"d = MatMul (a, w2) c = MatMul (d, w1) {nodes}")
    loaded = assert_each_agrees(model, requests)
    assert len(matmul_outputs(loaded, requests)) == 4 + len(requests)


def test_a_statically_quantized_matmul_is_shared():
    model = between_matmuls("""
        q = QuantizeLinear (a, step, centre) d = DequantizeLinear (q, step, centre)
        w = DequantizeLinear (bytes, step) b = MatMul (d, w)""")
    requests = requests_of((1, 5), (2, 3))
    assert matmul_outputs(assert_each_agrees(model, requests), requests) == ["float32[1,11,8]"] * 3


def test_empty_requests_and_nan_stay_with_their_own_request():
    requests = requests_of((1, 3), (1, 20), (1, 4))
    requests[1]["x"][0, [0, -1], 0] = np.nan, np.inf
    model = between_matmuls("b = Neg (a)")
    assert_each_agrees(model, requests)
    assert_each_agrees(model, [*requests, *requests_of((1, 0), (0, 2))])


def test_a_request_may_override_the_weights():
    graph = "g (float[N,L,8] x, float[8,8] w1) => (float[] y) { y = MatMul (x, w1) }"
    model = engine.text_model(graph, initializers={"w1": CONSTANTS["w1"]})
    requests = requests_of((1, 3), (1, 2), (1, 4))
    requests[1]["w1"] = CONSTANTS["w2"]
    assert assert_each_agrees(model, requests).report.packs_tokens


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[N,8] x) => (float[] y) { y = MatMul (x, w1) }",
        "g (float[N,5,8] x) => (float[] y) { y = MatMul (x, w1) }",
        """g (float[N,L,8] x) => (float[] y) {
            m = ReduceMean <axes = [1]> (x) y = MatMul (m, w1) }""",
        """g (float[N,L,8] x) => (int32[] y) {
            q, s, z = DynamicQuantizeLinear (x) y = MatMulInteger (q, bytes, z) }""",
        """g (float[N,8,L] x) => (float[] y) {
            c = Conv (x, dense) t = Transpose <perm = [0, 2, 1]> (c) y = MatMul (t, w1) }""",
    ],
)
def test_models_that_would_gain_little_do_not_pack(graph):
    constants = CONSTANTS | {"dense": drawn(8, 8, 3)}
    report = engine.check(engine.text_model(graph, initializers=constants))
    assert report.verdict != "rejected" and not report.packs_tokens
