"""The slips of float64 exports run with a warning. The same mix in other models is refused."""

import numpy as np
import pytest

from tests.support import engine, oracle

X = np.array([[1 + 1e-12, -2.5]])
SCALER = "ai.onnx.ml.Scaler <offset = [0.0], scale = [2.0]>"
SCALED = (2 * X).astype(np.float32)


def load(graph):
    return engine.load(engine.text_model(graph))


@pytest.mark.parametrize(
    ("graph", "code", "wanted"),
    [
        (f"(double[1,2] y) {{ y = {SCALER} (x) }}", "output-float-width", np.float64(SCALED)),
        ("(float[1,2] y) { y = Add (x, x) }", "output-float-width", SCALED),
        (f"(double[1,2] y) {{ s = {SCALER} (x) y = Sub (x, s) }}", "input-float-width", X - SCALED),
        (
            "(double[2,2] y) <float[1,2] one = {1, 1}> { y = Concat <axis = 0> (one, x) }",
            "input-float-width",
            np.vstack([[1, 1], X]),
        ),
    ],
)
def test_the_other_float_type_is_cast(graph, code, wanted):
    loaded = load(f"g (double[1,2] x) => {graph}")
    assert loaded.report.codes == [code], loaded.report.text
    oracle.assert_same(loaded.run({"x": X}), [wanted], rtol=0, atol=0)


def test_a_cast_output_is_read_in_its_declared_type():
    loaded = load(f"""g (double[1,2] x) => (double[1,2] y, double[1,2] z) {{
        y = {SCALER} (x)
        z = Add (x, y) }}""")
    assert loaded.report.codes == ["output-float-width"]
    oracle.assert_same(loaded.run({"x": X}), [np.float64(SCALED), X + SCALED], rtol=0, atol=0)


@pytest.mark.parametrize("default_opset", [None, 1])
def test_a_model_of_ml_nodes_alone_needs_no_opset_for_the_cast(default_opset):
    model = engine.text_model(f"g (double[1,2] x) => (double[1,2] y) {{ y = {SCALER} (x) }}", 1)
    if default_opset is None:
        del model.opset_import[0]
    oracle.assert_same(engine.load(model).run({"x": X}), [np.float64(SCALED)])


@pytest.mark.parametrize(
    ("graph", "code"),
    [
        ("(float[2] a, double[2] b) => (double[2] y) { y = Add (a, b) }", "input-type-mismatch"),
        ("(float[2] a) => (double[2] y) { y = Relu (a) }", "output-type-mismatch"),
        ("(double[2] a) => (int64[2] y) { y = Relu (a) }", "output-type-mismatch"),
    ],
)
def test_other_mismatches_are_refused(graph, code):
    assert engine.check(engine.text_model(f"g {graph}")).codes == [code]
