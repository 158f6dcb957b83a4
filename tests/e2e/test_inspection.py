"""onnxd tensors, and onnxd check --fix."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.conformance.backend_cases import Case
from tests.models.zoo import as_tensor
from tests.support import engine, oracle
from tests.support.constants import EVERY_TYPE, model_returning, sample_of
from tests.support.misfits import MISFITS, X
from tests.support.server import ONNXD

CASES = Path(__file__).parents[1] / "cases"
WARNED = [
    path.parent
    for path in sorted(CASES.glob("*/case.json"))
    if json.loads(path.read_text())["verdict"] == "runs_with_warning"
]
# Only another opset could mend these, and that would change the meaning of other nodes.
BEYOND_REPAIR = {"later operator", "later type"}


def onnxd(*arguments, code=0):
    result = subprocess.run([ONNXD, *arguments], capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout


def saved(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_repaired(path, copy, inputs, expected):
    before = path.read_bytes()
    answer = json.loads(onnxd("check", path, "--fix", copy, "--json"))
    assert answer["repaired"] == answer["findings"] != []
    assert path.read_bytes() == before
    onnx.checker.check_model(copy, full_check=True)
    oracle.assert_same(list(map(as_tensor, oracle.expected(onnx.load(copy), inputs))), expected)
    assert engine.check(copy).findings == []


@pytest.mark.parametrize("folder", WARNED, ids=lambda folder: folder.name)
def test_a_repaired_case_is_standard_and_gives_the_same_outputs(folder, tmp_path):
    assert_repaired(folder / "model.onnx", tmp_path / "copy.onnx", *Case(folder).data_sets()[0])


@pytest.mark.parametrize("name", sorted(MISFITS.keys() - BEYOND_REPAIR))
def test_every_other_kind_of_warning_is_repaired(name, tmp_path):
    misfit = MISFITS[name]
    path = saved(misfit.model, tmp_path)
    assert_repaired(path, tmp_path / "copy.onnx", {"x": X}, [misfit.expected])


@pytest.mark.parametrize("name", sorted(BEYOND_REPAIR))
def test_a_warning_beyond_repair_is_said_to_remain(name, tmp_path):
    text = onnxd("check", saved(MISFITS[name].model, tmp_path), "--fix", tmp_path / "copy.onnx")
    assert "0 repairs" in text
    assert MISFITS[name].code in text.partition("remain")[2]


@pytest.mark.parametrize(
    "name",
    ["core_mixed_payload_fields", "if_branches_read_outer_scope", "local_function_with_attribute"],
)
def test_a_valid_model_is_copied_unchanged(name, tmp_path):
    onnxd("check", CASES / name / "model.onnx", "--fix", tmp_path / "copy.onnx")
    assert onnx.load(tmp_path / "copy.onnx") == onnx.load(CASES / name / "model.onnx")


def test_a_model_with_no_safe_reading_gets_no_copy(tmp_path):
    onnxd(
        "check", CASES / "three_independent_faults/model.onnx", "--fix", tmp_path / "copy", code=1
    )
    assert list(tmp_path.iterdir()) == []


def test_a_copy_brings_its_external_data_and_overwrites_no_part_of_the_model(tmp_path):
    folder = shutil.copytree(CASES / "external_data_offset_and_length", tmp_path / "model")
    (tmp_path / "link.onnx").symlink_to(folder / "model.onnx")
    for target in (folder / "model.onnx", folder / "weights.bin", tmp_path / "link.onnx"):
        onnxd("check", folder / "model.onnx", "--fix", target, code=2)
    onnxd("check", folder / "model.onnx", "--fix", tmp_path / "copy.onnx")
    assert onnx.load(tmp_path / "copy.onnx") == onnx.load(folder / "model.onnx")


def test_every_type_and_field_is_exported_with_onnxs_own_values(tmp_path):
    tensors = [
        sample_of(name, raw, f"{name}/{raw}") for name in EVERY_TYPE for raw in (True, False)
    ]
    model = model_returning(tensors[0])
    model.graph.initializer.extend(tensors[1:])
    onnxd("tensors", saved(model, tmp_path), "--output", tmp_path / "all.npz")
    exported = np.load(tmp_path / "all.npz")
    assert exported.files == [tensor.name for tensor in tensors]
    for tensor in tensors:
        values = exported[tensor.name]
        values = np.char.decode(values) if values.dtype.kind == "S" else values
        assert values.tolist() == numpy_helper.to_array(tensor).tolist(), tensor.name


@pytest.mark.parametrize("place", ["initializer", "constant", "subgraph"])
def test_a_constant_is_listed_wherever_it_stands(place, tmp_path):
    values = np.array([[3, np.nan, -np.inf], [-0.5, np.inf, 1]], np.float32)
    path = saved(model_returning(numpy_helper.from_array(values, "w"), place), tmp_path)
    listed = json.loads(onnxd("tensors", path, "w", "--json"))["tensors"][0]
    np.testing.assert_array_equal(listed.pop("values"), values.ravel())
    assert listed.pop("path").startswith("graph.")
    facts = {"type": "float32", "shape": [2, 3], "min": -0.5, "max": 3, "nan": 1, "inf": 2}
    assert listed == {"name": "w", "field": "raw_data", "readable": True, **facts}


@pytest.mark.parametrize("name", ["external_data_offset_and_length", "core_double_in_double_data"])
def test_one_tensor_is_exported_as_npy(name, tmp_path):
    tensor = onnx.load(CASES / name / "model.onnx").graph.initializer[0]
    onnxd("tensors", CASES / name / "model.onnx", tensor.name, "-o", tmp_path / "one.npy")
    oracle.assert_same(np.load(tmp_path / "one.npy"), numpy_helper.to_array(tensor), 0, 0)


def test_a_refused_model_still_shows_the_tensors_that_can_be_read():
    path = CASES / "core_string_tensor_missing_element/model.onnx"
    answer = json.loads(onnxd("tensors", path, "--json", code=1))
    assert [(t["name"], t["readable"]) for t in answer["tensors"]] == [
        ("w", True),
        ("class_names", False),
    ]
    assert answer["findings"][0]["code"] == "tensor-size-mismatch"


def test_names_and_strings_stay_text_on_a_terminal(tmp_path):
    labels = numpy_helper.from_array(np.array(["größe", "\x1b[2J\x9b"], object), "\x1b[31mred")
    text = onnxd("tensors", saved(model_returning(labels), tmp_path), labels.name)
    assert "größe" in text
    assert text.replace("\n", "").isprintable()


def test_a_name_in_brackets_is_taken_as_it_is(tmp_path):
    token = numpy_helper.from_array(np.array([101]), "[CLS]")
    assert onnxd("tensors", saved(model_returning(token), tmp_path), "[CLS]").endswith("\n101\n")


def test_an_unknown_name_is_wrong_usage():
    assert onnxd("tensors", CASES / "unsorted_nodes/model.onnx", "absent", code=2) == ""


@pytest.mark.parametrize(
    "command",
    ["check", "check --fix=copy.onnx", "tensors", "run --output-dir=out", "bench"],
)
def test_running_out_of_memory_is_an_error_and_no_abort(command, tmp_path):
    # Each string takes two bytes in the file, and tens once it is parsed.
    strings = onnx.TensorProto(name="s", data_type=onnx.TensorProto.STRING, dims=[5_000_000])
    strings.string_data.extend([b""] * strings.dims[0])
    path = saved(model_returning(strings), tmp_path)
    result = subprocess.run(
        ["prlimit", f"--data={100 << 20}", ONNXD, *command.split(), path, "--json"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert result.returncode == 1, result.stderr
    assert "ran out of memory" in json.dumps(json.loads(result.stdout))
    assert list(tmp_path.iterdir()) == [path]
