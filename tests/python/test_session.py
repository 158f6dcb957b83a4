"""What InferenceSession promises beyond ONNX Runtime's results: memory, values and errors."""

import gc
import pickle
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxd
from tests.support import engine

NEG = "g (float[N] x) => (float[N] y) { y = Neg(x) }"
X = np.arange(4, dtype=np.float32)


def session(graph, options=None, **arguments):
    return onnxd.InferenceSession(
        engine.text_model(graph, **arguments).SerializeToString(), options
    )


def identity(element):
    return session(f"g ({element}[N] x) => ({element}[N] y) {{ y = Identity(x) }}", opset=21)


def test_arrays_go_in_and_out_without_a_copy():
    loaded, x = session(NEG), pickle.loads(pickle.dumps(np.ones(1 << 20, np.float32)))
    x.flags.writeable = False
    loaded.run(None, {"x": x})
    tracemalloc.start()
    try:
        # There is room for the output alone.
        with engine.memory_budget(engine.memory_in_use() + x.nbytes * 3 // 2):
            (y,) = loaded.run(None, {"x": x})
        _, allocated_by_numpy = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated_by_numpy < x.nbytes // 10
    held = engine.memory_in_use()
    del y
    assert held - engine.memory_in_use() >= x.nbytes


def test_outputs_outlive_later_runs_and_the_session():
    loaded = session(NEG)
    outputs = [loaded.run(None, {"x": np.full(100_000, i, np.float32)})[0] for i in range(4)]
    del loaded
    gc.collect()
    assert [set(y.tolist()) for y in outputs] == [{0}, {-1}, {-2}, {-3}]


def test_writing_to_an_output_changes_nothing_else():
    graph = """g (float[4] x) => (float[4] x, float[4] same, float[2,2] view, float[4] w,
                                  float[4] folded, int64[1] size, float[4] a, float[4] b,
                                  seq(float[4]) list) {
        same = Identity(x)  view = Reshape(x, shape)  folded = Neg(w)  size = Shape(x)
        a = Add(x, w)  b = Identity(a)  list = SequenceConstruct(w, w) }"""
    loaded = session(graph, initializers={"w": X + 10, "shape": np.array([2, 2])})
    expected = [X, X, X.reshape(2, 2), X + 10, -X - 10, [4], *[2 * X + 10] * 2, *[X + 10] * 2]
    x = X.copy()
    for _ in range(3):
        *arrays, items = loaded.run(None, {"x": x})
        for array, value in zip(arrays + items, expected, strict=True):
            np.testing.assert_array_equal(array, value)
            array[...] = 99
        np.testing.assert_array_equal(x, X)


def test_swapped_misaligned_and_foreign_arrays():
    misaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1)
    assert not misaligned.flags.aligned

    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return X

    for x in X.astype(">f4"), misaligned, Foreign(), memoryview(X), tuple(X.tolist()):
        (y,) = session(NEG).run(None, types.MappingProxyType({"x": x}))
        np.testing.assert_array_equal(y, -X, strict=True)


@pytest.mark.parametrize("x", [np.float32(2), 2.0, 2])
def test_a_scalar(x):
    (y,) = session("g (float x) => (float y) { y = Neg(x) }").run(None, {"x": x})
    np.testing.assert_array_equal(y, np.array(-2, np.float32), strict=True)


def test_any_byte_but_zero_is_true():
    loaded = session("g (bool[N] x) => (int32[N] y) { y = Cast<to=6>(x) }")
    (y,) = loaded.run(None, {"x": np.array([0, 1, 2, 255], np.uint8).view(bool)})
    assert y.tolist() == [0, 1, 1, 1]


def test_strings_keep_every_byte():
    loaded = identity("string")
    (y,) = loaded.run(None, {"x": np.array(["a\0b", "é".encode(), b"\xff"], object)})
    assert y.tolist() == ["a\0b", "é", "\udcff"]
    assert loaded.run(None, {"x": y})[0].tolist() == y.tolist()
    for dtype in np.dtypes.StringDType(), ">U2":
        assert loaded.run(None, {"x": np.array(["é", "ab"], dtype)})[0].tolist() == ["é", "ab"]


@pytest.mark.parametrize(
    ("element", "dtype"),
    [("bfloat16", "bfloat16"), ("float8e5m2", "float8_e5m2"), ("int4", "int4")],
)
def test_types_that_numpy_lacks(element, dtype):
    graph = f"""g ({element}[N] x) => (float[N] y, {element}[N] z) {{
                  y = Cast<to=1>(x)  z = Identity(x) }}"""
    x = np.array([-3, 0, 7], getattr(ml_dtypes, dtype))
    y, z = session(graph, opset=21).run(None, {"x": x})
    assert y.tolist() == [-3, 0, 7]
    assert z.dtype == x.dtype and z.astype(np.float32).tolist() == [-3, 0, 7]


def test_an_output_may_be_named_twice():
    first, second = session(NEG).run(["y", "y"], {"x": X})
    assert first.tolist() == second.tolist() == (-X).tolist()


def test_one_session_runs_on_many_threads():
    weights = np.arange(128 * 128, dtype=np.float32).reshape(128, 128) % 5
    graph = "g (float[N,128] x) => (float[N,128] y) { y = MatMul(x, w) }"
    loaded = session(graph, initializers={"w": weights})

    def is_right(i):
        x = np.full((1 + i % 90, 128), i, np.float32)
        return np.array_equal(loaded.run(None, {"x": x})[0], x * weights.sum(axis=0))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(400)))


def test_an_error_names_every_wrong_input_and_output():
    loaded = session("g (float[2] a, float[2] b, float[2] c) => (float[2] y) { y = Sum(a, b, c) }")
    with pytest.raises(onnxd.InvalidArgument) as raised:
        loaded.run(["z"], {"a": np.zeros(2), "b": X, "d": X})
    causes = ['"a".*float64', '"b".*size 4', 'no input "d"', '"c".*missing', 'no output "z"']
    for cause in causes:
        raised.match(cause)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ([1.5], "numbers that int32 cannot"),
        ([2**40], "int32"),
        (["1"], "other than numbers"),
        ([[1], [1, 2]], "inhomogeneous"),
        ({"a": 1}, "dict"),
        (None, "missing"),
        (np.array(["2020"], "datetime64[Y]"), "datetime64"),
        (np.array([1], np.longdouble), "no element type"),
        (np.array([1], object), "string"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(x, cause):
    with pytest.raises(onnxd.InvalidArgument, match=f'"x".*{cause}'):
        identity("int32").run(None, {"x": x})


@pytest.mark.parametrize(("names", "feed"), [("y", {"x": X}), ([0], {"x": X}), (None, [X])])
def test_arguments_of_the_wrong_kind(names, feed):
    with pytest.raises(TypeError):
        session(NEG).run(names, feed)


def test_a_refusal_has_every_finding_and_can_be_pickled(tmp_path):
    with pytest.raises(onnxd.ModelError) as raised:
        session("g (float x) => (float y, float z) { y = Nope(x)  z = Neg(absent) }")
    error = pickle.loads(pickle.dumps(raised.value))
    assert str(error) == str(raised.value) and "Nope" in str(error) and "absent" in str(error)
    assert [finding.path for finding in error.findings] == ["graph.node[0]", "graph.node[1]"]
    with pytest.raises(onnxd.ModelError, match="absent.onnx"):
        onnxd.InferenceSession(tmp_path / "absent.onnx")


def test_limits_are_named_as_python_sets_them():
    with pytest.raises(onnxd.ModelError, match=r"SessionOptions\.max_rank"):
        session(
            "g (float[1,1] x) => (float[1,1] y) { y = Neg(x) }", onnxd.SessionOptions(max_rank=1)
        )
    loaded = session("g (int64[1] x) => (float[N] y) { y = ConstantOfShape(x) }")
    with engine.memory_budget(1 << 40), pytest.raises(onnxd.RunError) as raised:
        onnxd.set_memory_budget(1 << 20)
        loaded.run(None, {"x": [1 << 20]})
    raised.match(r"onnxd\.set_memory_budget")
    assert pickle.loads(pickle.dumps(raised.value)).code == "RESOURCE_EXHAUSTED"


def test_external_data_and_overrides_survive_a_change_of_folder(tmp_path, monkeypatch):
    graph = "g (float[4] x, float[4] w) => (float[4] y) { y = Add(x, w) }"
    model = engine.text_model(graph, initializers={"w": X})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    monkeypatch.chdir(tmp_path)
    loaded = onnxd.InferenceSession("m.onnx")
    monkeypatch.chdir("/")
    assert loaded.run(None, {"x": X})[0].tolist() == (2 * X).tolist()
    assert loaded.run(None, {"x": X, "w": -X})[0].tolist() == [0] * 4
