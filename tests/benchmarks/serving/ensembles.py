"""What a step of an ensemble costs, with its tiny model's run included."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from tests.benchmarks.serving.load import compare, generate, infer, verdict
from tests.e2e.pipeline_models import chain
from tests.e2e.rest_client import write_files
from tests.e2e.serving_models import scale
from tests.support.server import Server

STEPS = 16


def ensembles(seconds: float, rounds: int) -> None:
    print(f"An ensemble of {STEPS} different tiny models in a row, one client")
    names = [f"m{i}" for i in range(STEPS)]
    files = {f"{name}/1/model.onnx": scale(1) for name in names}
    row = np.ones((1, 3), np.float32)
    with tempfile.TemporaryDirectory() as store:
        write_files(Path(store), {**files, "chain/config.pbtxt": chain(*names)})
        with Server(Path(store)) as server:
            load = partial(generate, server.ports["grpc"], seconds=seconds, clients=1)
            alone, chained = compare(
                {
                    "one model": partial(load, infer("m0", {"x": row})),
                    "the ensemble": partial(load, infer("chain", {"IN": row})),
                },
                rounds,
            )
    added = 1e6 * (chained.p50 - alone.p50) / (STEPS - 1)
    verdict("microseconds for each further step", added, at_most=30)
