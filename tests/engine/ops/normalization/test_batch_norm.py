import numpy as np
import pytest

from tests.support import engine, oracle
from tests.support.one_node import check_node, normal, run_node


def parameters(*shape, dtype=np.float32):
    scale, bias, mean, root = (normal(*shape, dtype=dtype, seed=seed) for seed in range(1, 5))
    return scale, bias, mean, root * root


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(6, 3), (2, 3, 7), (4, 3, 50, 60)])
def test_training_mode_uses_the_statistics_of_the_batch(shape, dtype):
    operands = normal(*shape, dtype=dtype) + 5, *parameters(3, dtype=dtype)
    options = {"training_mode": 1, "momentum": 0.75, "outputs": 3, "against": "reference"}
    check_node("BatchNormalization", *operands, **options)


def test_before_opset_14_further_outputs_ask_for_training_mode():
    x, (scale, bias, *running) = normal(9, 3), parameters(3)
    wanted = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * scale + bias
    got = run_node("BatchNormalization", x, scale, bias, *running, opset=11, outputs=5)
    oracle.assert_same(got, wanted)


def test_running_statistics_are_no_outputs_of_inference():
    with pytest.raises(engine.Refused, match="only if training_mode is 1"):
        run_node("BatchNormalization", normal(2, 3), *parameters(3), outputs=3)


@pytest.mark.parametrize(
    ("x", "layer"),
    [((4, 8, 5, 5), "Conv (x, w)"), ((4, 8, 1, 1), "Conv (x, w)"), ((4, 8), "MatMul (x, m)")],
)
def test_training_mode_is_neither_folded_nor_batched(x, layer):
    shape = ",".join(["N", *map(str, x[1:])])
    constants = dict(zip("sbuv", parameters(8), strict=True), w=normal(8, 8, 1, 1), m=normal(8, 8))
    model = engine.text_model(
        f"""g (float[{shape}] x) => (float[{shape}] y) {{
            a = {layer}
            n, mean, variance = BatchNormalization <training_mode = 1> (a, s, b, u, v)
            r = Mul (n, half)
            y = Relu (r) }}""",
        initializers={**constants, "half": np.float32(0.5)},
    )
    oracle.assert_agrees(model, {"x": normal(*x)}, "reference", atol=1e-4)
    assert not engine.check(model).rows_independent


@pytest.mark.parametrize("opset", [6, 7, 8, 9])
def test_spatial_0_with_parameters_for_each_channel_runs_with_a_warning(opset):
    x, constants = {"x": normal(2, 3, 4, 5)}, dict(zip("sbuv", parameters(3), strict=True))
    loaded = engine.load(engine.node_model("BatchNormalization", x, opset, constants, spatial=0))
    assert "batch-norm-not-spatial" in loaded.report.codes
    standard = engine.node_model("BatchNormalization", x, 9, constants)
    oracle.assert_same(loaded.run(x), oracle.expected(standard, x))


def test_spatial_0_with_parameters_for_each_element_is_valid():
    check_node("BatchNormalization", normal(2, 3, 4), *parameters(3, 4), opset=7, spatial=0)
