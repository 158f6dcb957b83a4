"""Times the server under load, on loopback. The load generator shares the machine with it."""

import argparse
import contextlib
import os
import resource
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from tests.benchmarks.serving.cold_start import cold_start
from tests.benchmarks.serving.embeddings import embeddings
from tests.benchmarks.serving.ensembles import ensembles
from tests.benchmarks.serving.load import LIVE, Result, compare, generate, infer, show, verdict
from tests.benchmarks.serving.resnet18 import resnet18
from tests.clients.tools import KSERVE_PYTHON
from tests.models import zoo
from tests.support import engine
from tests.support.server import Server

CORES = len(os.sched_getaffinity(0))
TINY_INPUT = {"x": np.ones((1, 16), np.float32)}
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def perceptron(width: int, layers: int) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    weights = {
        f"w{i}": random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        for i in range(layers)
    }
    names = ["x", *(f"h{i}" for i in range(1, layers)), "y"]
    body = " ".join(
        f"m{i} = MatMul({names[i]}, w{i}) {names[i + 1]} = Relu(m{i})" for i in range(layers)
    )
    graph = f"g (float[N,{width}] x) => (float[N,{width}] y) {{ {body} }}"
    return engine.text_model(graph, initializers=weights)


@contextlib.contextmanager
def serving(models: Mapping[str, onnx.ModelProto | Path], *flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as store, Server(Path(store), *flags) as server:
        for name, model in models.items():
            server.add(name, model)
        yield server


@contextlib.contextmanager
def kserve(name: str, model: onnx.ModelProto) -> Iterator[int]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        script = Path(__file__).with_name("kserve_rival.py")
        process = subprocess.Popen([KSERVE_PYTHON, script, name, file.name, str(port)])
        try:
            yield port
        finally:
            process.kill()
            process.wait()


def bare_rate(models: list[engine.Model], seconds: float) -> Result:
    """Each model runs on a thread of its own, with no server around it."""

    def rate(model: engine.Model) -> float:
        start, runs = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            model.execute()
            runs += 1
        return runs / elapsed

    with ThreadPoolExecutor(len(models)) as pool:
        return Result(sum(pool.map(rate, models)))


def tiny(seconds: float, rounds: int) -> None:
    print("A tiny model, 32 clients")
    model, call = perceptron(16, 1), infer("tiny", TINY_INPUT)
    with kserve("tiny", model) as rival, serving({"tiny": model}) as server:
        port = server.ports["grpc"]
        theirs, ours, live = compare(
            {
                "KServe with ONNX Runtime": partial(generate, rival, call, seconds, 32),
                "onnxd": partial(generate, port, call, seconds, 32),
                "onnxd, ServerLive": partial(generate, port, LIVE, seconds, 32),
            },
            rounds,
        )
    verdict("over KServe", ours.per_second / theirs.per_second, at_least=3)
    verdict("of the ServerLive rate", ours.per_second / live.per_second, at_least=0.7)


def real_model(name: str, sample: int, seconds: float, rounds: int) -> None:
    path, inputs = zoo.model_path(name), zoo.data_sets(name)[sample][0]
    print(f"{name} {list(next(iter(inputs.values())).shape)}, {4 * CORES} clients")
    shared, apart = [engine.load(path, threads=CORES)], [engine.load(path) for _ in range(CORES)]
    for model in shared + apart:
        model.run(inputs)
    with serving({name: path}) as server:
        load = partial(generate, server.ports["grpc"], infer(name, inputs), seconds, 4 * CORES)
        ours, *bare = compare(
            {
                "onnxd": load,
                "bare engine, one run at a time": partial(bare_rate, shared, seconds),
                "bare engine, a run on each core": partial(bare_rate, apart, seconds),
            },
            rounds,
        )
    best = max(result.per_second for result in bare)
    verdict("of the bare engine", ours.per_second / best, at_least=0.9)


def overhead(seconds: float, rounds: int) -> None:
    real_model("resnet50", 0, 2 * seconds, rounds)
    real_model("minilm", 1, seconds, rounds)


def batching(seconds: float, rounds: int) -> None:
    print("A perceptron with 67 MB of weights, one row a request")
    models, call = {"mlp": perceptron(2048, 4)}, infer("mlp", {"x": np.ones((1, 2048), "f")})
    with serving(models) as on, serving(models, "--max-batch-rows=1") as off:
        crowd_on, crowd_off, alone_on, alone_off = compare(
            {
                f"{clients} at a time, batching {state}": partial(
                    generate, server.ports["grpc"], call, seconds, clients
                )
                for clients in (32, 1)
                for state, server in (("on", on), ("off", off))
            },
            rounds,
        )
    verdict("gain with 32 clients", crowd_on.per_second / crowd_off.per_second, at_least=1.3)
    verdict("a lone client's p50, on over off", alone_on.p50 / alone_off.p50, at_most=1.05)


def overload(seconds: float, rounds: int) -> None:
    print("resnet50 offered three times its capacity")
    call = infer("resnet50", zoo.data_sets("resnet50")[0][0])
    with serving({"resnet50": zoo.model_path("resnet50"), "tiny": perceptron(16, 1)}) as server:
        port = server.ports["grpc"]
        busy = partial(generate, port, call, 2 * seconds, CORES)
        before = busy()
        # The queue of 256 fills in the first half.
        length = min(60, max(8 * seconds, 3 * 256 / (2 * before.per_second)))
        with ThreadPoolExecutor() as pool:
            running = [
                pool.submit(generate, port, rpc, length, rate=rate)
                for rpc, rate in (
                    (call, 3 * before.per_second),
                    (infer("tiny", TINY_INPUT), 20),
                    (LIVE, 20),
                )
            ]
            memory = []
            for share in (0.55, 0.4):
                time.sleep(share * length)
                memory.append(server.metric("process_resident_memory_bytes"))
            flood, small, health = (future.result() for future in running)
        after = busy()
    show("at capacity, before", before)
    show("flooded", flood, f"{flood.refused} refused")
    show("a tiny model beside it", small, f"{small.refused} refused")
    show("ServerLive beside it", health, f"{health.refused} refused")
    show("at capacity, after", after)
    capacity = (before.per_second + after.per_second) / 2
    verdict("throughput kept", flood.per_second / capacity, at_least=0.9)
    verdict(f"growth of {memory[0] / 1e6:.0f} MB once full", memory[1] / memory[0], at_most=1.1)
    verdict("tiny p99 in resnet50 runs", small.p99 / (CORES / capacity), at_most=3)


def idle(seconds: float, rounds: int) -> None:
    print("1,000 idle connections on each of gRPC and REST")
    with serving({"tiny": perceptron(16, 1)}) as server, contextlib.ExitStack() as connections:
        for name, greeting in [("grpc", HTTP2_GREETING), ("http", b"")] * 1000:
            connection = socket.create_connection(("127.0.0.1", server.ports[name]))
            connections.enter_context(connection).sendall(greeting)
        show("onnxd", generate(server.ports["grpc"], infer("tiny", TINY_INPUT), seconds, 32))
        time.sleep(1)
        start = server.metric("process_cpu_seconds_total")
        time.sleep(3 * seconds)
        used = server.metric("process_cpu_seconds_total") - start
    verdict("percent of a core, idle", 100 * used / (3 * seconds), at_most=1)


def threads(seconds: float, rounds: int) -> None:
    print(f"resnet18, 64 clients, on {CORES} cores")
    models = {"resnet18": resnet18()}
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    call = infer("resnet18", {"x": image})
    with serving(models, "--threads=64") as many, serving(models, f"--threads={CORES}") as few:
        crowded, fitting = compare(
            {
                f"--threads {count}": partial(generate, server.ports["grpc"], call, 4 * seconds, 64)
                for count, server in ((64, many), (CORES, few))
            },
            rounds,
        )
    verdict(f"64 threads over {CORES}", crowded.per_second / fitting.per_second, at_least=0.85)


def cold(seconds: float, rounds: int) -> None:
    print("The first request to a perceptron with 21 MB of weights, which loads on demand")
    cold_start(perceptron(1024, 5), rounds)


def main() -> None:
    in_order = (tiny, overhead, batching, overload, idle, threads, cold, embeddings, ensembles)
    parts = {part.__name__: part for part in in_order}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="all by default")
    parser.add_argument("--seconds", type=float, default=1.5, help="of one measurement")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    raise_descriptor_limit()
    for name in arguments.parts or parts:
        parts[name](arguments.seconds, arguments.rounds)


def raise_descriptor_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


if __name__ == "__main__":
    main()
