"""The same script gives the same results with either import."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

import onnxd
from tests.support.engine import text_model

NEG = "g (float[N,3] x) => (float[N,3] y) { y = Neg(x) }"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def assert_identical(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, np.ndarray):
        assert ours.flags.writeable and ours.flags.c_contiguous
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    elif isinstance(theirs, dict):
        assert ours == pytest.approx(theirs, abs=1e-6)
        assert {type(key) for key in ours} == {type(key) for key in theirs}
    else:
        assert ours == theirs


def signature(session):
    groups = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
    return [[(arg.name, arg.type, arg.shape) for arg in group] for group in groups]


def compare(model, *feeds, names=None):
    model = text_model(model) if isinstance(model, str) else model
    ours, theirs = (r.InferenceSession(model.SerializeToString()) for r in (onnxd, onnxruntime))
    assert signature(ours) == signature(theirs)
    for feed in feeds:
        assert_identical(ours.run(names, feed), theirs.run(names, feed))


def identity(element, shape="N"):
    return f"g ({element}[{shape}] x) => ({element}[{shape}] y) {{ y = Identity(x) }}"


@pytest.mark.parametrize(
    "element",
    ["float", "double", "float16", "bool"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)],
)
def test_each_element_type(element):
    dtype = np.float32 if element == "float" else element
    compare(identity(element), {"x": np.array([0, 1, 100], dtype)}, {"x": np.zeros(0, dtype)})


def test_strings():
    words = ["", "naïve", "日本語", "x" * 100]
    feeds = np.array(words, object), np.array(words), np.array(words, object)[::-1], words
    compare(identity("string"), *({"x": x} for x in feeds), {"x": np.array([], object)})
    compare(identity("string"), {"x": np.array([1, 2.5, None, np.nan], object)})
    compare(identity("string"), {"x": np.array([b"ab", b"c"], "S3")})


def test_arrays_in_any_layout_and_lists():
    frozen = X.copy()
    frozen.flags.writeable = False
    feeds = np.asfortranarray(X), X[::-1, ::-1], np.broadcast_to(X[0], (4, 3)), frozen, X[:0]
    compare(NEG, *({"x": x} for x in feeds), {"x": X.tolist()}, {"x": [[1, 2, 3]]})


def test_scalars():
    compare("g (float x) => (float y) { y = Neg(x) }", {"x": np.array(2, np.float32)})


@pytest.mark.parametrize("names", [None, [], ["b"], ["b", "a"], ("a",)])
def test_outputs_by_name(names):
    graph = "g (float[2,3] x) => (float[2,3] a, float[2,3] b) { a = Neg(x)  b = Abs(x) }"
    compare(graph, {"x": X}, names=names)


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[batch,?,3] x) => (float[rows,?,3] y) { y = Neg(x) }",
        "g (float[batch,3] x) => (float[?,?] y) { y = Transpose(x) }",
        "g (float[batch,3] x) => (float[] y) { y = Neg(x) }",
        "g (float[2,3] x) => (float[rows,columns] y) { y = Neg(x) }",
        "g (float[batch,3] x) => (float[1,3] y) { y = Neg(x) }",
        "g (float[] x) => (float[] y) { y = Neg(x) }",
        "g (float[N] x) => (int64[1,found] y) { y = NonZero(x) }",
        "g (float[N] x, int64[K] unused) => (float[N] y) { y = Neg(x) }",
    ],
)
def test_shapes_of_inputs_and_outputs(graph):
    compare(graph)


def test_sequences():
    graph = """g (seq(float[N]) s, float[N] x) => (seq(float[N]) y) { y = SequenceInsert(s, x) }"""
    compare(graph, {"s": [X[0], X[1, :2]], "x": X[1]}, {"s": [], "x": X[1]})


def test_optionals():
    graph = """g (optional(float[N,3]) x) => (bool y, optional(float[N,3]) z) {
                 y = OptionalHasElement(x)  z = Identity(x) }"""
    compare(text_model(graph, 18), {"x": X}, {"x": None})


@pytest.mark.parametrize("ir_version", [3, 8])
def test_initializers_that_are_inputs(ir_version):
    graph = "g (float[2,3] x, float[3] w) => (float[2,3] y) { y = Add(x, w) }"
    model = text_model(graph, initializers={"w": X[1]})
    model.ir_version = ir_version
    compare(model, {"x": X}, *([{"x": X, "w": X[0]}, {"x": X}] if ir_version > 3 else []))


@pytest.mark.parametrize("labels", [[7, 3, 5], ["z", "a", "é"]])
def test_a_classifier_gives_a_dict_for_each_row(labels):
    rows = np.eye(3, dtype=np.float32)
    model = to_onnx(LogisticRegression().fit(rows, labels), rows)
    compare(model, {"X": X}, {"X": X[:1]})
    compare(model, {"X": X}, names=["output_probability"])


@pytest.mark.parametrize(
    ("key", "vocabulary"),
    [
        (TensorProto.STRING, {"string_vocabulary": "ab"}),
        (TensorProto.INT64, {"int64_vocabulary": [4, 2]}),
    ],
)
def test_a_map_input(key, vocabulary):
    ((attribute, keys),) = vocabulary.items()
    node = helper.make_node("DictVectorizer", ["x"], ["y"], domain="ai.onnx.ml")
    node.attribute.append(helper.make_attribute(attribute, list(keys)))
    model = text_model("g (float x) => (float[1,2] y) { y = Neg(x) }")
    model.graph.node[0].CopyFrom(node)
    value = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, value))
    compare(model, {"x": {keys[1]: 2.5}}, {"x": {keys[0]: 1.0, keys[1]: 3.0}})


@pytest.mark.parametrize("filled", [False, True])
def test_metadata(filled):
    model = text_model(NEG)
    if filled:
        model.producer_name, model.producer_version, model.domain = "maker", "2", "org.example"
        model.doc_string, model.graph.doc_string, model.model_version = "é\nb", "graph's", 7
        helper.set_model_props(model, {"names": "{0: 'cat'}", "empty": ""})
    ours, theirs = (
        runtime.InferenceSession(model.SerializeToString()).get_modelmeta()
        for runtime in (onnxd, onnxruntime)
    )
    members = [name for name in dir(theirs) if not name.startswith("_")]
    assert vars(ours) == {name: getattr(theirs, name) for name in members}


@pytest.mark.parametrize("ort", [onnxd, onnxruntime])
@pytest.mark.filterwarnings("error")
def test_a_script_with_the_usual_options(ort, tmp_path):
    path = tmp_path / "é.onnx"
    onnx.save(text_model(NEG), path)
    ort.set_default_logger_severity(3)
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 2
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    assert "CPUExecutionProvider" in ort.get_available_providers()
    assert ort.get_device() == "CPU"
    run_options = ort.RunOptions()
    for source in path, str(path), path.read_bytes():
        session = ort.InferenceSession(
            source, sess_options=options, providers=["CPUExecutionProvider"], provider_options=[{}]
        )
        assert session.get_providers() == ["CPUExecutionProvider"]
        (y,) = session.run(output_names=["y"], input_feed={"x": X}, run_options=run_options)
        np.testing.assert_array_equal(y, -X)
        assert session.end_profiling() == ""
    with pytest.raises(ValueError):
        session.run(None, {})
    with pytest.raises(TypeError):
        ort.InferenceSession(text_model(NEG))
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        ort.InferenceSession(
            path, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"]
        )


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enums_have_the_same_members(name):
    ours, theirs = (getattr(runtime, name).__members__ for runtime in (onnxd, onnxruntime))
    assert {k: int(v) for k, v in ours.items()} == {k: int(v) for k, v in theirs.items()}
