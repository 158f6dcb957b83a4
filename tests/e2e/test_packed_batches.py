"""Waiting requests of different lengths share a run."""

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from tests.e2e.serving_models import occupied, send, wait_for_queue
from tests.support import encoder, oracle
from tests.support.encoder import sentences


def queue_up(server, requests, outputs=lambda index: "pooled"):
    """Sends the requests while the only thread is busy, and returns their futures."""
    futures = []
    with occupied(server):
        for index, inputs in enumerate(requests):
            request = service_pb2.ModelInferRequest(
                model_name="m",
                inputs=[
                    {"name": name, "datatype": "INT64", "shape": array.shape}
                    for name, array in inputs.items()
                ],
                outputs=[{"name": outputs(index)}],
                raw_input_contents=[array.tobytes() for array in inputs.values()],
            )
            futures.append(send(server, request))
        wait_for_queue(server, len(requests))
    return futures


def floats(future):
    response = future.result()
    data = np.frombuffer(response.raw_output_contents[0], np.float32)
    return data.reshape(response.outputs[0].shape)


def counts(server):
    statistics = server.client.get_inference_statistics("m").model_stats[0]
    return statistics.inference_count, statistics.execution_count


def test_mixed_lengths_take_few_runs(start):
    server, model = start("--threads=1"), encoder.encoder()
    server.add("m", model)
    requests = [sentences(length) for length in range(1, 40)] + [sentences(9, 4)]
    for request, future in zip(requests, queue_up(server, requests), strict=True):
        oracle.assert_same(floats(future), oracle.expected(model, request)[1])
    samples, runs = counts(server)
    assert samples == 41 and runs <= 8


def test_requests_for_other_outputs_and_long_ones_run_apart(start):
    server, model = start("--threads=1"), encoder.encoder()
    server.add("m", model)
    requests = [sentences(length) for length in (3, 4, 5, 6, 550)]
    futures = queue_up(server, requests, lambda index: ["hidden", "pooled"][index % 2])
    for index, (request, future) in enumerate(zip(requests, futures, strict=True)):
        oracle.assert_same(floats(future), oracle.expected(model, request)[index % 2])
    assert counts(server) == (5, 3)


def test_a_bad_request_does_not_fail_its_neighbours(start):
    server, model = start("--threads=1"), encoder.encoder()
    server.add("m", model)
    requests = [sentences(length) for length in range(3, 9)]
    requests[1]["input_ids"][0, 2] = encoder.WORDS
    requests[4]["attention_mask"] = np.ones((1, 2), np.int64)
    for index, future in enumerate(queue_up(server, requests)):
        if index in (1, 4):
            assert future.code() == grpc.StatusCode.INVALID_ARGUMENT
        else:
            oracle.assert_same(floats(future), oracle.expected(model, requests[index])[1])


def test_max_batch_rows_limits_a_packed_run(start):
    server = start("--threads=1", "--max-batch-rows=2")
    server.add("m", encoder.encoder())
    for future in queue_up(server, [sentences(length) for length in range(3, 9)]):
        future.result()
    assert counts(server) == (6, 3)
