"""Crashes, a full disk, swaps under load, and memory over time. `make soak` runs the long forms."""

import contextlib
import itertools
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tests.e2e.rest_client import call, factor_of
from tests.e2e.serving_models import raw_request, refused, scale
from tests.support.engine import text_model
from tests.support.server import Server, wait_until

# Long enough for a kill to land in the middle of it.
PADDING = bytes(300_000)


def short_and_long(short, long):
    return [short, pytest.param(long, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]


class Ledger:
    """Uploads and deletes one model's versions, and remembers what the server acknowledged."""

    def __init__(self, name):
        self.name, self.factors, self.random = name, itertools.count(1), random.Random(name)
        self.kept, self.deleted, self.highest, self.acknowledged = {}, set(), 0, 0

    def churn(self, server):
        with contextlib.suppress(grpc.RpcError):
            while True:
                if len(self.kept) > 3:
                    # A delete that is cut off may go either way.
                    version = self.random.choice([*self.kept, *self.kept, 0])
                    self.kept = {v: f for v, f in self.kept.items() if version not in (v, 0)}
                    self.deleted.update(server.delete(self.name, version))
                else:
                    factor = next(self.factors)
                    version = server.add(self.name, scale(factor), {"extra/padding": PADDING})
                    assert version > self.highest
                    self.kept[version], self.highest = factor, version
                self.acknowledged += 1

    def audit(self, server):
        listed = {model.version: model for model in server.models() if model.name == self.name}
        assert self.kept.keys() <= listed.keys() and not self.deleted & listed.keys()
        for version, model in listed.items():
            folder = server.repository / self.name / str(version)
            assert not model.findings and (folder / "extra/padding").read_bytes() == PADDING
            content = (folder / "model.onnx").read_bytes()
            assert len(content) == scale().ByteSize() and model.sha256
            assert (
                version not in self.kept or content == scale(self.kept[version]).SerializeToString()
            )
        if listed:
            assert factor_of(server, self.name)[0] == max(listed)
            self.highest = max(self.highest, *listed)


@pytest.mark.parametrize("kills", short_and_long(5, 200))
def test_kills_lose_no_acknowledged_version_and_show_no_half_of_one(tmp_path, kills):
    ledgers, moments, leftovers = [Ledger("a"), Ledger("b")], random.Random(1), 0

    def acknowledged():
        return sum(ledger.acknowledged for ledger in ledgers)

    for _ in range(kills + 1):
        leftovers += len(list(tmp_path.glob(".onnxd-*")))
        with Server(tmp_path) as server, ThreadPoolExecutor() as pool:
            assert not list(tmp_path.glob(".onnxd-*"))
            for ledger in ledgers:
                ledger.audit(server)
            churning = [pool.submit(ledger.churn, server) for ledger in ledgers]
            # However slow the machine is, each kill has acknowledged changes to lose.
            before = acknowledged()
            wait_until(lambda before=before: acknowledged() >= before + 2)
            time.sleep(moments.uniform(0, 0.05))
            server.kill()
            for future in churning:
                future.result()
    print(f"{kills} kills, {acknowledged()} acknowledged changes, {leftovers} leftovers cleaned")


def small_disk(folder):
    """A launcher under which `folder` has little room, and the words for running out of it."""
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m disk "$0" && exec "$@"',
        str(folder),
    ]
    if subprocess.run([*mount, "true"], capture_output=True).returncode == 0:
        return mount, "the disk is full"
    # Where a test may mount nothing, a limit on file size makes the same write fail.
    return ["prlimit", "--fsize=1000000"], "File too large"


def test_a_full_disk_gives_a_clear_error_while_serving_goes_on(start, tmp_path):
    launcher, words = small_disk(tmp_path)
    server = start(repository=tmp_path, launcher=launcher)
    server.add("m", scale(2))
    with refused("RESOURCE_EXHAUSTED", "cannot write", words):
        server.upload("m", scale(3), {"big": bytes(2_000_000)})
    call(server, "PUT", "/onnxd/v1/models/m", bytes(2_000_000)).assert_error(503, words)
    assert factor_of(server, "m") == (1, 2)
    assert server.add("m", scale(3)) == 2


def test_a_hundred_swaps_under_load_fail_no_request(start):
    server = start("--threads=2", "--repository-poll-secs=0.02")
    server.add("m", scale(1))
    done = threading.Event()
    request = raw_request("m", "x", np.ones((1, 3), np.float32), "FP32")

    def over_grpc():
        response = server.rpc("ModelInfer")(request)
        return int(response.model_version), np.frombuffer(
            response.raw_output_contents[0], np.float32
        )[0]

    def load(ask):
        answers = []
        while not done.is_set():
            answers.append(ask())
        return answers

    with ThreadPoolExecutor() as pool:
        clients = [
            pool.submit(load, ask) for ask in (over_grpc, over_grpc, lambda: factor_of(server, "m"))
        ]
        try:
            for version in range(2, 102):
                assert server.add("m", scale(version)) == version and over_grpc()[0] == version
                if version % 10 == 0:
                    assert server.call("RollbackModel", name="m").version == version - 1
                    server.delete("m", version - 1)
        finally:
            done.set()
        answers = [answer for client in clients for answer in client.result()]
    print(f"{len(answers)} answers from {len(set(answers))} versions")
    assert len(set(answers)) > 1 and all(version == factor for version, factor in answers)


def encoder(width):
    """One attention layer, whose plans and arenas depend on two free sizes."""
    weights = np.random.default_rng(0).normal(0, 0.05, (3, width, width)).astype(np.float32)
    graph = f"""g (float[N,T,{width}] x) => (float[N,{width}] y) {{
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        kt = Transpose <perm = [0, 2, 1]> (k)
        scores = MatMul(q, kt)
        p = Softmax(scores)
        mixed = MatMul(p, x)
        out = MatMul(mixed, wo)
        y = ReduceMean <axes = [1], keepdims = 0> (out)
    }}"""
    return text_model(graph, initializers=dict(zip(["wq", "wk", "wo"], weights, strict=True)))


def assert_memory_stays(server, step, warm_steps, steps):
    levels = []
    for count in (warm_steps, steps):
        for _ in range(count):
            step()
        levels.append(server.memory() / 1e6)
    print(f"resident: {levels[0]:.1f} MB warm, {levels[1]:.1f} MB after {steps} more")
    assert levels[1] <= 1.1 * levels[0] or server.is_sanitized


@pytest.mark.parametrize("cycles", short_and_long(10, 200))
def test_memory_stays_level_over_loads_and_unloads(start, cycles):
    server = start("--threads=2")
    server.add("m", encoder(1024))
    loaded = server.memory() / 1e6

    def cycle():
        server.client.load_model("m")
        server.infer("m", {"x": np.ones((1, 8, 1024), np.float32)})
        server.client.unload_model("m")

    assert_memory_stays(server, cycle, 10, cycles)
    print(f"resident: {loaded:.1f} MB with the 12.6 MB of weights loaded")


@pytest.mark.parametrize("requests", short_and_long(500, 100_000))
def test_memory_stays_level_over_requests_of_random_shapes(start, requests):
    server = start("--threads=2")
    server.add("m", encoder(32))
    sizes, infer = random.Random(0), server.rpc("ModelInfer")

    def ask():
        shape = (sizes.randint(1, 16), sizes.randint(1, 128), 32)
        answer = infer(raw_request("m", "x", np.ones(shape, np.float32), "FP32"))
        assert answer.outputs[0].shape == [shape[0], 32]

    assert_memory_stays(server, ask, 1000, requests)
