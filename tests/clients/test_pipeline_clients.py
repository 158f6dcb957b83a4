"""A Triton repository with an ensemble and Silero VAD, served to tritonclient and perf_analyzer."""

import csv
import queue
import subprocess

import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc
import tritonclient.http

from tests.clients.tools import PERF_ANALYZER
from tests.e2e.pipeline_models import diamond_repository
from tests.e2e.rest_client import write_files
from tests.models import zoo
from tests.support.server import Server, triton_inputs

pytestmark = pytest.mark.slow

RATE, CHUNK, CONTEXT = 16000, 512, 64
VAD = """
name: "vad"
backend: "onnxruntime"
max_batch_size: 0
input [
  { name: "input" data_type: TYPE_FP32 dims: [ 1, 576 ] },
  { name: "sr" data_type: TYPE_INT64 dims: [ 1 ] reshape: { shape: [ ] } }
]
output [ { name: "output" data_type: TYPE_FP32 dims: [ 1, 1 ] } ]
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  oldest { max_candidate_sequences: 64 }
  state [ {
    input_name: "state" output_name: "stateN" data_type: TYPE_FP32 dims: [ 2, 1, 128 ]
    initial_state { data_type: TYPE_FP32 dims: [ 2, 1, 128 ] zero_data: true name: "silence" }
  } ]
}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {"vad/config.pbtxt": VAD, "vad/1/model.onnx": zoo.model_path("silero-vad").read_bytes()}
    store = write_files(tmp_path_factory.mktemp("store"), diamond_repository() | files)
    (store / "a-diamond/1").mkdir()
    with Server(store, "--exit-on-error=true") as running:
        yield running


def windows(pitch):
    """Silence, and then a vowel: each chunk, after the end of the one before it."""
    time = np.arange(12 * CHUNK) / RATE
    vowel = sum(np.sin(2 * np.pi * pitch * k * time) / k for k in range(1, 12)) / 4
    sound = np.concatenate([np.zeros(CONTEXT + 4 * CHUNK), vowel]).astype(np.float32)
    return [sound[None, i : i + CONTEXT + CHUNK] for i in range(0, 16 * CHUNK, CHUNK)]


def probabilities(pitch):
    session = onnxruntime.InferenceSession(zoo.model_path("silero-vad"))
    state, found = np.zeros((2, 1, 128), np.float32), []
    for window in windows(pitch):
        output, state = session.run(None, {"input": window, "state": state, "sr": np.array(RATE)})
        found.append(output.item())
    return found


def interleaved(pitches, module):
    """The arguments of each call, for one sequence at each pitch."""
    for i, chunks in enumerate(zip(*map(windows, pitches), strict=True)):
        for pitch, chunk in zip(pitches, chunks, strict=True):
            yield {
                "inputs": triton_inputs({"input": chunk, "sr": np.array([RATE])}, module),
                "sequence_id": pitch,
                "sequence_start": i == 0,
                "sequence_end": i == 15,
            }


@pytest.mark.parametrize("mode", ["http", "grpc", "stream"])
def test_tritonclient_gets_onnx_runtimes_answers(server, mode):
    module = tritonclient.http if mode == "http" else tritonclient.grpc
    pitches, x = [110, 150, 220], np.arange(6, dtype=np.float32).reshape(2, 3)
    address = server.http_address if mode == "http" else server.grpc_address
    calls = [("vad", arguments) for arguments in interleaved(pitches, module)]
    calls.append(("a-diamond", {"inputs": triton_inputs({"IN": x}, module)}))
    with module.InferenceServerClient(address) as client:
        if mode == "stream":
            replies = queue.Queue()
            client.start_stream(lambda result, error: replies.put(error or result))
            for model, arguments in calls:
                client.async_stream_infer(model, **arguments)
            results = [replies.get(timeout=60) for _ in calls]
        else:
            results = [client.infer(model, **arguments) for model, arguments in calls]
    np.testing.assert_array_equal(results.pop().as_numpy("OUT"), 5 * x)
    found = np.array([result.as_numpy("output").item() for result in results]).reshape(16, 3).T
    np.testing.assert_allclose(found, [probabilities(pitch) for pitch in pitches], atol=1e-4)


@pytest.mark.parametrize("model", ["a-diamond", "vad"])
@pytest.mark.parametrize("mode", [["http"], ["grpc"], ["grpc", "--streaming"]], ids=" ".join)
def test_perf_analyzer_measures_it(server, tmp_path, model, mode):
    address = server.http_address if mode == ["http"] else server.grpc_address
    data = tmp_path / "data.json"
    data.write_text(f'{{"data": [[{{"input": {windows(110)[8][0].tolist()}, "sr": [{RATE}]}}]]}}')
    table = tmp_path / "table.csv"
    command = [*PERF_ANALYZER, "-m", model, "-i", *mode, "-u", address, "-f", table]
    command += ["--concurrency-range=2", "--measurement-interval=200", "--stability-percentage=999"]
    command += ["--input-data", data, "--sequence-length=8"] if model == "vad" else []
    printed = subprocess.check_output([str(word) for word in command], text=True)
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    assert ("Sequence count" if model == "vad" else "triple, version: 1") in printed
