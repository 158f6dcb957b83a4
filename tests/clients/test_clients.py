"""Other projects' own clients and tools, unchanged, against the real server."""

import csv
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.clients.tools import GRPCURL, KSERVE_PYTHON, PERF_ANALYZER, PROMTOOL
from tests.e2e.serving_models import scale
from tests.support.server import Server, services

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store")) as running:
        running.add("double", scale(2))
        running.add("batched", scale(2), {"config.pbtxt": "max_batch_size: 8"})
        yield running


def run(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, **options)


def test_grpcurl_needs_only_reflection(server):
    def grpcurl(*words, data=None):
        body = ["-d", json.dumps(data)] if data else []
        return run(GRPCURL, "-plaintext", *body, server.grpc_address, *words)

    assert set(grpcurl("list").split()) == set(services())
    assert "rpc UploadModel" in grpcurl("describe", "onnxd.v1.Admin")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    x = {"name": "x", "datatype": "FP32", "shape": [1, 3], "contents": {"fp32_contents": [1, 2, 3]}}
    request = {"model_name": "double", "inputs": [x]}
    answer = json.loads(grpcurl("inference.GRPCInferenceService/ModelInfer", data=request))
    assert answer["outputs"][0]["contents"] == {"fp32Contents": [2, 4, 6]}


def test_kserves_clients(server):
    script = Path(__file__).with_name("kserve_calls.py")
    printed = run(KSERVE_PYTHON, script, server.grpc_address, server.http_address)
    assert json.loads(printed) == {"probes": [True] * 6, "answers": [[[2, 4, 6]]] * 6}


def test_promtool_objects_only_to_tritons_names(server):
    server.infer("double", {"x": np.ones((1, 3), np.float32)})
    command = [PROMTOOL, "check", "metrics"]
    checked = subprocess.run(command, input=server.metrics_text(), text=True, capture_output=True)
    complaints = (checked.stdout + checked.stderr).splitlines()
    assert complaints and [line for line in complaints if not line.startswith("nv_inference")] == []


@pytest.mark.parametrize(
    "model", [["double", "--shape", "x:1,3"], ["batched", "-b4"]], ids=" ".join
)
@pytest.mark.parametrize("mode", [["http"], ["grpc"], ["grpc", "--streaming"]], ids=" ".join)
def test_perf_analyzer_completes_a_sweep(server, tmp_path, model, mode):
    address = server.http_address if mode == ["http"] else server.grpc_address
    sweep = ["--concurrency-range=1:3", "--measurement-interval=200", "--stability-percentage=999"]
    table = tmp_path / "sweep.csv"
    run(*PERF_ANALYZER, "-m", *model, "-i", *mode, "-u", address, *sweep, "-f", table)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert sorted(row["Concurrency"] for row in rows) == ["1", "2", "3"]
    assert all(float(row["Inferences/Second"]) > 0 for row in rows)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_perf_analyzer_uses_shared_memory_and_reports_the_cache(tmp_path, protocol):
    flags = ["--allow-client-shm=true", "--cache-config=local,size=1000000"]
    with Server(tmp_path, *flags) as server:
        config = "max_batch_size: 8 response_cache { enable: true }"
        server.add("cached", scale(2), {"config.pbtxt": config})
        address = server.http_address if protocol == "http" else server.grpc_address
        target = ["-m", "cached", "-b4", "-i", protocol, "-u", address]
        brief = ["--measurement-interval=200", "--stability-percentage=999"]
        printed = run(*PERF_ANALYZER, *target, *brief, "--shared-memory", "system")
        assert "action=register-shared-memory result=ok" in server.log
        assert "Cache hit count" in printed
        assert server.metric("nv_cache_num_hits_per_model") > 0
        assert server.metric("nv_inference_request_failure") == 0
