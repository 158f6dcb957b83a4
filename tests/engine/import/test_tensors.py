"""Every way of storing a constant, right and wrong."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from tests.support import engine, oracle
from tests.support.constants import EVERY_TYPE, model_returning, sample_of
from tests.support.oversized import sparse_model

PLACES = ["initializer", "constant", "subgraph"]


def constant_of(tensor, place="initializer"):
    loaded = engine.load(model_returning(tensor, place))
    return loaded.run({})[0], loaded.report


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("type_name", EVERY_TYPE)
def test_every_type_reads_from_its_field_and_from_raw_data(type_name, raw, place):
    tensor = sample_of(type_name, raw)
    value, report = constant_of(tensor, place)
    oracle.assert_same(value, numpy_helper.to_array(tensor), rtol=0, atol=0)
    assert report.findings == []


@pytest.mark.parametrize("type_name", EVERY_TYPE)
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dims", [[3, 4], [1], [0], [2**40]])
def test_a_payload_of_another_size_is_refused_by_name(type_name, raw, dims):
    tensor = sample_of(type_name, raw)
    tensor.dims[:] = dims
    report = engine.check(model_returning(tensor))
    assert report.codes == ["tensor-size-mismatch"]
    assert '"subject"' in report.text


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 0, 3), (1, 1)])
def test_scalar_empty_and_single_shapes_stay_apart(shape):
    value, _ = constant_of(numpy_helper.from_array(np.full(shape, 7, np.int64), "subject"))
    assert value.shape == shape
    assert (value == 7).all()


@pytest.mark.parametrize(
    ("data_type", "field", "entries"),
    [
        (TensorProto.INT64, "int32_data", [-5, 2**31 - 1]),
        (TensorProto.INT32, "int64_data", [-(2**31), 9]),
        (TensorProto.UINT32, "int64_data", [2**32 - 1, 0]),
        (TensorProto.FLOAT, "double_data", [0.5, -3.25]),
        (TensorProto.FLOAT16, "float_data", [0.5, -2048.0]),
        (TensorProto.INT64, "float_data", [3.0, -4.0]),
    ],
)
def test_values_in_another_field_are_read_when_they_convert_exactly(data_type, field, entries):
    tensor = TensorProto(name="subject", data_type=data_type, dims=[2], **{field: entries})
    value, report = constant_of(tensor)
    assert value.tolist() == entries
    assert report.codes == ["tensor-in-other-field"]


@pytest.mark.parametrize(
    ("data_type", "fields", "code"),
    [
        (TensorProto.INT8, {"int32_data": [128]}, "tensor-value-out-of-range"),
        (TensorProto.UINT8, {"int32_data": [-1]}, "tensor-value-out-of-range"),
        (TensorProto.UINT32, {"uint64_data": [2**32]}, "tensor-value-out-of-range"),
        (TensorProto.FLOAT16, {"int32_data": [70000]}, "tensor-value-out-of-range"),
        (TensorProto.FLOAT6E2M3, {"int32_data": [64]}, "tensor-value-out-of-range"),
        (TensorProto.FLOAT6E3M2, {"int32_data": [-1]}, "tensor-value-out-of-range"),
        (TensorProto.FLOAT, {"double_data": [0.1]}, "tensor-value-out-of-range"),
        (TensorProto.INT32, {"float_data": [1.5]}, "tensor-value-out-of-range"),
        (TensorProto.FLOAT, {"int32_data": [1]}, "tensor-wrong-field"),
        (TensorProto.FLOAT, {"string_data": [b"1"]}, "tensor-wrong-field"),
        (TensorProto.STRING, {"raw_data": b"a"}, "tensor-wrong-field"),
        (TensorProto.INT8, {"raw_data": b"\1", "int32_data": [2]}, "tensor-fields-conflict"),
        (TensorProto.UNDEFINED, {"raw_data": b"\1"}, "tensor-type-invalid"),
        (99, {"raw_data": b"\1"}, "unsupported-type"),
    ],
)
def test_values_with_no_safe_reading_are_refused(data_type, fields, code):
    tensor = TensorProto(name="subject", data_type=data_type, dims=[1], **fields)
    assert engine.check(model_returning(tensor)).codes == [code]


@pytest.mark.parametrize("dims", [[-1], [2**40, 2**40], [2**62, 4, 0]])
def test_impossible_dims_are_refused(dims):
    tensor = TensorProto(name="subject", data_type=TensorProto.FLOAT, dims=dims)
    assert engine.check(model_returning(tensor)).codes == ["tensor-dims-invalid"]


def test_two_fields_that_agree_are_a_warning():
    tensor = TensorProto(name="subject", data_type=TensorProto.INT8, raw_data=b"\2", int32_data=[2])
    value, report = constant_of(tensor)
    assert (value.tolist(), report.codes) == (2, ["tensor-stored-twice"])


def test_strings_are_bytes():
    words = [b"", b"a\0b", b"\xff\xfe", "naïve".encode()]
    tensor = TensorProto(name="subject", data_type=TensorProto.STRING, dims=[4], string_data=words)
    value, _ = constant_of(tensor)
    assert [word.encode(errors="surrogateescape") for word in value] == words


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_indices_are_flat_or_coordinates(indices):
    assert engine.load(sparse_model(indices)).run({})[0].tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [3, 3], [[0, 3], [1, 1]], [1, 2, 3]])
def test_bad_sparse_indices_are_refused(indices):
    assert engine.check(sparse_model(indices)).codes == ["sparse-tensor-invalid"]


def test_a_sparse_constant_of_terabytes_is_refused():
    report = engine.check(sparse_model([1, 2], dims=(2**20, 2**21)))
    assert report.codes == ["limit-memory"]
    assert "set_memory_budget" in report.text


LARGE = np.arange(5000, dtype=np.float32)


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        ({}, []),
        ({"float_data": LARGE}, ["tensor-stored-twice"]),
        ({"float_data": -LARGE}, ["tensor-fields-conflict"]),
        ({"dims": [2]}, ["tensor-size-mismatch"]),
    ],
)
def test_weights_that_are_read_straight_from_the_file_get_the_same_checks(tmp_path, change, codes):
    tensor = numpy_helper.from_array(LARGE, "subject")
    tensor.MergeFrom(TensorProto(**change))
    model = model_returning(tensor)
    model.graph.initializer.insert(0, numpy_helper.from_array(LARGE + 1, "other"))
    onnx.save(model, tmp_path / "model.onnx")
    report = engine.check(tmp_path / "model.onnx")
    assert report.codes == codes
    if report.verdict != "rejected":
        assert engine.load(tmp_path / "model.onnx").run({})[0].tolist() == LARGE.tolist()


def test_a_file_cut_inside_large_weights_is_truncated(tmp_path):
    whole = model_returning(numpy_helper.from_array(LARGE, "subject")).SerializeToString()
    (tmp_path / "model.onnx").write_bytes(whole[:10_000])
    assert engine.check(tmp_path / "model.onnx").codes == ["file-truncated"]


WEIGHTS = np.arange(4, dtype=np.float32)


def external_model(folder, **entries):
    tensor = TensorProto(name="subject", data_type=TensorProto.FLOAT, dims=[4])
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model_returning(tensor), folder / "model.onnx")
    return folder / "model.onnx"


def test_external_data_is_found_beside_the_model_and_below_it(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/w.bin").write_bytes(b"skip" + WEIGHTS.tobytes() + b"more")
    path = external_model(tmp_path, location="./parts/w.bin", offset=4)
    assert engine.load(path).run({})[0].tolist() == WEIGHTS.tolist()


def test_a_folder_made_of_links_is_read(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    external_model(blobs, location="w.bin")
    (blobs / "abc").write_bytes(WEIGHTS.tobytes())
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(blobs / "model.onnx")
    (snapshot / "w.bin").symlink_to(blobs / "abc")
    assert engine.load(snapshot / "model.onnx").run({})[0].tolist() == WEIGHTS.tolist()


@pytest.mark.parametrize("location", ["../secret", "a/../../secret", "{root}/secret", "link"])
def test_external_data_never_leaves_the_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(WEIGHTS.tobytes())
    path = external_model(tmp_path / "model", location=location.format(root=tmp_path))
    (tmp_path / "model/link").symlink_to(tmp_path / "secret")
    assert engine.check(path).codes == ["external-path-escapes"]


@pytest.mark.parametrize(
    ("content", "entries", "code"),
    [
        (bytes(15), {}, "external-file-truncated"),
        (bytes(16), {"offset": 2**62}, "external-file-truncated"),
        (bytes(32), {}, "tensor-size-mismatch"),
        (bytes(32), {"length": 12}, "tensor-size-mismatch"),
        (bytes(16), {"offset": -1}, "external-entry-invalid"),
        (b"version https://git-lfs.github.com/spec/v1\n", {"length": 16}, "file-is-lfs-pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", {"length": 16}, "file-is-html"),
        (b"PK\3\4" + bytes(40), {"length": 16}, "file-is-archive"),
    ],
)
def test_a_bad_external_file_is_named(tmp_path, content, entries, code):
    (tmp_path / "w.bin").write_bytes(content)
    report = engine.check(external_model(tmp_path, location="w.bin", **entries))
    assert report.codes == [code]
    assert "subject" in report.text
