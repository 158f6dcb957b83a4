"""--precision and the setting of that name. On a CPU without bf16, all stays float32."""

import json

import numpy as np
import pytest
from onnx import numpy_helper

from tests.e2e.rest_client import onnxd, write_files
from tests.support import engine
from tests.support.one_node import normal

HAS_BF16 = engine.cpu_has_bf16()
NO_BF16 = "so float32 is used"
X, W = normal(3, 128), normal(128, 64, seed=1)
Y = X @ W


def product(weights=W):
    graph = "g (float[N,128] x) => (float[N,64] y) { y = MatMul (x, w) }"
    return engine.text_model(graph, initializers={"w": weights})


def setting(precision):
    return {"onnxd.json": json.dumps({"precision": precision})}


def sample(x, y):
    return {
        f"test_data_set_0/{name}_0.pb": numpy_helper.from_array(array).SerializeToString()
        for name, array in (("input", x), ("output", y))
    }


def served_error(server, name):
    return np.abs(server.infer(name, {"x": X})["y"] - Y).max() / np.abs(Y).max()


def runs_in_bf16(server, name):
    error = served_error(server, name)
    assert error < 0.01
    return error > 1e-4


def test_float32_is_the_default_and_a_model_may_ask_for_bf16(server):
    server.add("plain", product())
    report = server.upload("low", product(), setting("bf16")).report
    assert not runs_in_bf16(server, "plain")
    assert runs_in_bf16(server, "low") == HAS_BF16
    notes = [(finding.code, NO_BF16 in finding.message) for finding in report.findings]
    assert notes == ([] if HAS_BF16 else [("config-ignored", True)])


def test_a_model_may_opt_out_of_the_servers_bf16(start):
    server = start("--precision=bf16")
    server.add("low", product())
    server.add("exact", product(), setting("float32"))
    assert runs_in_bf16(server, "low") == HAS_BF16
    assert not runs_in_bf16(server, "exact")
    assert (NO_BF16 in server.log) != HAS_BF16


def test_an_unknown_precision_is_refused(server, tmp_path):
    (finding,) = server.upload("odd", product(), setting("fp8")).report.findings
    assert finding.code == "config-malformed" and "bf16" in finding.message
    folder = write_files(tmp_path, {"model.onnx": product()})
    assert "bf16" in onnxd("bench", folder, "--precision=fp8", code=2).stderr


def test_samples_gate_an_upload(server):
    server.add("sampled", product(), setting("bf16") | sample(X, Y))
    # Only float32 sees the difference between these two rows of weights.
    weights = np.zeros_like(W)
    weights[:2] = [[1 + 2**-10], [-1]]
    ones = np.ones_like(X)
    fragile = sample(ones, ones @ weights)
    server.add("fragile", product(weights), fragile)
    report = server.upload("fragile", product(weights), setting("bf16") | fragile).report
    assert (report.verdict == "rejected") == HAS_BF16
    if HAS_BF16:
        (finding,) = report.findings
        assert finding.code == "sample-mismatch" and "precision=float32" in finding.advice


@pytest.mark.parametrize("command", [["check"], ["bench", "--runs=2"]])
def test_check_and_bench_give_the_error(server, tmp_path, command):
    folder = write_files(tmp_path / "m", {"model.onnx": product()} | sample(X, Y))
    assert "precision_error" not in json.loads(onnxd(*command, folder, "--json").stdout)
    text = onnxd(*command, folder, "--precision=bf16")
    assert ("Error of bf16 against float32, on 1 sample" in text.stdout) == HAS_BF16
    assert (NO_BF16 in text.stderr) != HAS_BF16
    if not HAS_BF16:
        return
    bare = onnxd(*command, folder / "model.onnx", "--precision=bf16")
    assert "on made-up inputs" in bare.stdout
    write_files(folder, setting("bf16"))
    measured = json.loads(onnxd(*command, folder, "--json").stdout)["precision_error"]
    name = f"measured-{command[0]}"
    onnxd("upload", folder, f"--name={name}", server=server)
    assert measured["outputs"] == {"y": pytest.approx(served_error(server, name), rel=0.01)}
