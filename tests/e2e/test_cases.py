"""Every exporter case gets its verdict, findings and values through upload and infer."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/case.json"))


def read_tensors(case, kind):
    arrays = {}
    for path in sorted((case / "test_data_set_0").glob(f"{kind}_*.pb")):
        tensor = onnx.load_tensor(path)
        is_text = tensor.data_type == onnx.TensorProto.STRING
        arrays[tensor.name] = (
            np.array(list(tensor.string_data), object).reshape(tensor.dims)
            if is_text
            else numpy_helper.to_array(tensor)
        )
    return arrays


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(server, case):
    wanted = json.loads((case / "case.json").read_text())
    report = server.upload(case.name, case / "model.onnx").report
    said = " ".join(f"{f.code} {f.place} {f.message} {f.advice}" for f in report.findings)
    assert report.verdict == wanted["verdict"], said
    assert bool(report.findings) == (report.verdict != "runs")
    for word in wanted["mentions"]:
        assert word.lower() in said.lower()
    assert server.check(case / "model.onnx").findings == report.findings
    if report.verdict == "rejected":
        assert case.name not in {model.name for model in server.models()}
        return

    outputs = server.infer(case.name, read_tensors(case, "input"))
    expected = read_tensors(case, "output")
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (array.dtype, array.shape)
        if array.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], array, wanted["rtol"], wanted["atol"])
        else:
            np.testing.assert_array_equal(outputs[name], array)
