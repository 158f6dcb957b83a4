"""Nodes and graphs that are off the specification: read with a warning, or refused."""

import numpy as np
import onnx
import pytest

from tests.support import engine
from tests.support.misfits import MISFITS, X, model_of
from tests.support.oversized import TERABYTES, chain_of_functions, nested_branches


@pytest.mark.parametrize("name", MISFITS)
def test_a_fault_with_one_reading_runs_with_a_warning(name):
    misfit = MISFITS[name]
    loaded = engine.load(misfit.model)
    assert set(loaded.report.codes) == {misfit.code}, loaded.report.text
    np.testing.assert_allclose(loaded.run({"x": X})[0], misfit.expected, rtol=1e-6)


def test_an_attribute_may_be_in_both_another_form_and_another_opset():
    loaded = engine.load(model_of("y = Clip <min = 0> (x)"))
    assert loaded.report.codes == ["attribute-other-form", "attribute-became-input"]
    assert loaded.run({"x": X})[0].tolist() == X.clip(0).tolist()


REFUSALS = {
    "attribute-wrong-type": [
        "y = Softmax <axis = 0.5> (x)",
        "y = Softmax <axis = [0, 1]> (x)",
        'y = LeakyRelu <alpha = "half"> (x)',
    ],
    "attribute-unknown": ["y = Softmax <axes = 0> (x)", "y = Add <axis = 0> (x, x)"],
    "attribute-ambiguous": [
        "y = Softmax <axis = 0, axis = 1> (x)",
        "a = Constant <value_ints = [0]> () y = ReduceSum <axes = [1]> (x, a)",
        "y = Constant <value_int = 1, value_float = 1.0> ()",
    ],
    "attribute-missing": ["y = Concat (x, x)", "y = Constant ()"],
    "attribute-invalid": ["y = Cast <to = 77> (x)"],
    "node-arity": ["y = Add (x)", "y = Relu (x, x)", "y, z = Relu (x)", "y = Where (, x, x)"],
    "node-inputs-invalid": ["y = MatMul (x, x)", "y = Softmax <axis = 2> (x)"],
    "input-type-mismatch": ["y = Not (x)", "s = SequenceConstruct (x) y = Relu (s)"],
    "graph-cycle": ["a = Add (x, y) y = Relu (a)", "y = Relu (y)"],
    "value-undefined": ["z = Relu (x)", "a = Add (x, lost) y = Add (a, lost)"],
    "value-defined-twice": ["x = Constant <value_float = 1.0> () y = Relu (x)"],
    "output-type-mismatch": ["y = Shape (x)"],
    "operator-unknown": ["y = relu (x)"],
    "unsupported-operator": ["y = com.microsoft.NoSuchThing (x)", "y = my.own.Thing (x)"],
}


@pytest.mark.parametrize(
    ("code", "nodes"), [(code, nodes) for code, texts in REFUSALS.items() for nodes in texts]
)
def test_a_fault_with_no_safe_reading_is_one_error(code, nodes):
    report = engine.check(model_of(nodes))
    assert report.verdict == "rejected"
    assert report.codes == [code], report.text


def test_independent_faults_are_all_told_and_their_consequences_are_not():
    report = engine.check(
        model_of("""
            a = Wobble (x)
            b = MatMul (a, a)
            c = Softmax <axis = 0.5> (b)
            yes = IsNaN (c)
            y = If (yes) <
                then_branch = t () => (float[] u) { u = Wiggle (x) },
                else_branch = e () => (float[] v) { v = Add (x, lost) } >
        """)
    )
    assert report.codes == [
        "operator-unknown",
        "attribute-wrong-type",
        "operator-unknown",
        "value-undefined",
    ]
    assert report.findings[2].path == "graph.node[4].attribute[0].g.node[0]"


def test_names_stay_text_in_findings():
    model = model_of("y = Relu (x)")
    model.graph.node[0].name = "\x1b[31mred\x9b\nline"
    raw = model.SerializeToString().replace(b"Relu", b"R\xff\0u")
    (finding,) = engine.check(raw).findings
    assert finding.text.isprintable()
    assert r"\x1b[31mred\xc2\x9b\x0aline" in finding.text
    assert r"R\xff\x00u" in finding.text


def test_functions_nest_pass_attributes_and_fall_back_on_defaults():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17, "my" : 1]>
        g (float[2,3] x) => (float[2,3] y, float[2,3] z) {
            y = my.Outer <slope = 0.5> (x)
            z = my.Outer (x)
        }
        <domain: "my", opset_import: ["my" : 1]>
        Outer <slope> (a) => (b) { b = my.Inner <alpha: float = @slope> (a) }
        <domain: "my", opset_import: ["" : 17]>
        Inner <alpha: float = 0.25> (a, unused) => (b) { b = LeakyRelu <alpha: float = @alpha> (a) }
    """)
    y, z = engine.load(model).run({"x": X})
    assert y.tolist() == np.where(X > 0, X, X / 2).tolist()
    assert z.tolist() == np.where(X > 0, X, X / 4).tolist()


def test_a_function_that_calls_itself_is_refused():
    assert engine.check(chain_of_functions(3, 1, last="F0")).codes == ["function-recursive"]


def test_functions_that_expand_exponentially_meet_the_node_limit():
    report = engine.check(chain_of_functions(30, 4), max_nodes=20_000)
    assert report.codes == ["limit-nodes"]


@pytest.mark.parametrize(
    ("setting", "build"),
    [
        (
            "max_nodes",
            lambda n: model_of(
                " ".join(f"v{i} = Relu (x)" for i in range(n - 1)) + " y = Relu (x)"
            ),
        ),
        ("max_rank", lambda n: engine.node_model("Relu", {"x": np.ones([1] * n, "f")})),
        ("max_function_depth", lambda n: chain_of_functions(n, 1)),
        ("max_subgraph_depth", nested_branches),
    ],
)
def test_each_limit_admits_its_value_and_names_its_setting_just_past_it(setting, build):
    assert engine.check(build(5), **{setting: 5}).verdict != "rejected"
    report = engine.check(build(6), **{setting: 5})
    assert report.verdict == "rejected"
    assert f"SessionOptions.{setting}" in report.text


@pytest.mark.parametrize("name", TERABYTES)
def test_a_tiny_file_that_asks_for_terabytes_is_refused(name):
    report = engine.check(TERABYTES[name])
    assert report.codes == ["limit-memory"]
    assert "set_memory_budget" in report.text


def test_constants_past_the_folding_allowance_are_computed_in_the_run():
    model = model_of("""
        s = Constant <value_ints = [500, 2, 3]> ()
        big = ConstantOfShape <value = float[1] {2}> (s)
        y = Mul (x, big)
    """)
    loaded = engine.load(model, max_folded_bytes=1000)
    assert (loaded.run({"x": X})[0] == 2 * X).all()


def test_an_initializer_listed_as_an_input_can_be_overridden():
    text = "g (float[2,3] x, float[3,1] w) => (float[2,1] y) { y = MatMul(x, w) }"
    ones, other = np.ones((3, 1), "f"), np.array([[1], [0], [2]], "f")
    loaded = engine.load(engine.text_model(text, initializers={"w": ones}))
    assert [(spec.name, spec.has_default) for spec in loaded.report.inputs] == [
        ("x", False),
        ("w", True),
    ]
    for given, weights in [({}, ones), ({"w": other}, other), ({}, ones)]:
        assert loaded.run({"x": X, **given})[0].tolist() == (X @ weights).tolist()


def test_sizes_of_one_name_may_differ_in_a_request():
    text = "g (float[N] a, float[N] b) => (float[M] y) { y = Concat <axis = 0> (a, b) }"
    inputs = {"a": np.array([1], "f"), "b": np.array([2, 3], "f")}
    assert engine.load(engine.text_model(text)).run(inputs)[0].tolist() == [1, 2, 3]


def test_an_output_traced_with_one_row_stays_free():
    report = engine.check(engine.text_model("g (float[N,3] x) => (float[1,3] y) { y = Relu(x) }"))
    assert (report.findings, report.outputs[0].type) == ([], "float32[?,3]")


def two_calls(body):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 11, "my" : 1]>
        g (float[2,3] x) => (float[] y, float[] z) <int64[1] i = {{0}}, int64[1] j = {{1}}> {{
            y = my.Total (x, i)
            z = my.Total (x, j)
        }}
        <domain: "my", opset_import: ["" : 11]>
        Total (a, axes) => (b) {{ {body} }}
    """)


def test_a_repair_never_fixes_one_calls_argument_in_a_functions_body():
    assert engine.check(two_calls("b = ReduceSum (a, axes)")).codes == ["node-arity"]
    loaded = engine.load(two_calls("c = Constant <value = int64[1] {1}> () b = ReduceSum (a, c)"))
    assert loaded.report.codes == ["input-was-attribute"]
    assert [y.tolist() for y in loaded.run({"x": X})] == [X.sum(1, keepdims=True).tolist()] * 2


def test_many_functions_and_many_opsets_do_not_multiply():
    model = model_of("y = Relu (x)")
    for i in range(30_000):
        model.opset_import.add(domain=f"d{i}", version=1)
        model.functions.add(domain="my", name=f"F{i}")
    assert engine.check(model).verdict == "runs"


@pytest.mark.parametrize(
    "code", ["attribute-ambiguous", "function-defined-twice", "value-defined-twice"]
)
def test_a_large_entry_with_many_small_rivals_is_refused_at_once(code):
    model, text = model_of("y = Softmax (x)"), "a" * 8_000_000
    entries, first = {
        "attribute-ambiguous": (model.graph.node[0].attribute, {"doc_string": text}),
        "function-defined-twice": (model.functions, {"doc_string": text}),
        "value-defined-twice": (model.graph.input, {"type": onnx.TypeProto(denotation=text)}),
    }[code]
    entries.add(name="axis", **first)
    entries.extend([type(entries[0])(name="axis")] * 50_000)
    assert code in engine.check(model).codes


def test_a_place_deep_among_long_names_stays_short():
    model = nested_branches(20)
    graph = model.graph
    while graph.node[0].op_type == "If":
        graph.node[0].name = "\x01" * 300
        graph = graph.node[0].attribute[0].g
    graph.node[0].op_type = "Wobble"
    (finding,) = engine.check(model).findings
    assert "then_branch, node 0 (Wobble" in finding.text
    assert len(finding.text) < 1200


def test_the_numbers_in_a_classical_models_attributes_are_parameters():
    weights = {"coefficients": [1.0, 2.0, 3.0], "intercepts": [0.5]}
    model = engine.node_model("LinearRegressor", {"x": X}, 1, domain="ai.onnx.ml", **weights)
    assert engine.check(model).parameters == 4


def test_the_nodes_that_functions_expand_to_count_against_the_memory_budget():
    with engine.memory_budget(20_000_000):
        report = engine.check(chain_of_functions(30, 4))
    assert report.codes == ["limit-memory"]


def test_the_time_limit_of_folding_holds_inside_a_node():
    model = engine.text_model(
        "g () => (float[] y) { y = Conv <pads = [500, 500, 500, 500]> (x, x) }",
        initializers={"x": np.ones((1, 1, 1000, 1000), "f")},
    )
    assert engine.check(model, max_folding_seconds=1).codes == ["limit-folding-time"]
