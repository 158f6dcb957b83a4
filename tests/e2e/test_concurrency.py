"""Every kind of call at once. All go over REST, which ThreadSanitizer can follow end to end."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.e2e.rest_client import ROW, call, factor_of
from tests.e2e.serving_models import scale
from tests.support.engine import text_model


def spread():
    """Large enough to be shared among threads. Gives 65,536 times the sum of each row."""
    graph = """g (float[N,3] x) => (float[N,1] y) {
        wide = MatMul(x, ones)
        size = Abs(wide)
        y = ReduceSum(size, last)
    }"""
    return text_model(graph, initializers={"ones": np.ones((3, 65536), "f"), "last": np.int64([1])})


def test_inference_stays_right_while_models_change_and_are_watched(start):
    server = start("--threads=2", "--repository-poll-secs=0.02")
    done = threading.Event()

    def succeed(method, path, body=None):
        reply = call(server, method, path, body)
        assert reply.status == 200, reply.body
        return reply

    def ask_the_changing_model(_):
        version, factor = factor_of(server, "m")
        assert version == factor

    def ask_for_rows(turn):
        rows = turn % 70 + 1
        x = {**ROW, "shape": [rows, 3], "data": [[row, 0, 0] for row in range(rows)]}
        answer = succeed("POST", "/v2/models/spread/infer", {"inputs": [x]}).json
        assert answer["outputs"][0]["data"] == [65536 * row for row in range(rows)]

    def watch(turn):
        paths = ["/metrics", "/v2/models/stats", "/onnxd/v1/models", "/v2/models/m/config"]
        succeed("GET", paths[turn % len(paths)])

    def reload(turn):
        succeed("POST", f"/v2/repository/models/idle/{'load' if turn % 2 else 'unload'}")

    def repeat(step):
        turns = 0
        while turns < 4 or not done.is_set():
            step(turns)
            turns += 1

    for name, model in {"m": scale(1), "spread": spread(), "idle": scale()}.items():
        succeed("PUT", f"/onnxd/v1/models/{name}", model)
    steps = [ask_the_changing_model] * 3 + [ask_for_rows] * 2 + [watch, reload]
    with ThreadPoolExecutor(len(steps)) as pool:
        clients = [pool.submit(repeat, step) for step in steps]
        try:
            for version in range(2, 32):
                succeed("PUT", "/onnxd/v1/models/m", scale(version))
                if version % 5 == 0:
                    succeed("POST", "/onnxd/v1/models/m/rollback")
                    succeed("DELETE", f"/onnxd/v1/models/m/versions/{version - 1}")
        finally:
            done.set()
        for client in clients:
            client.result()
