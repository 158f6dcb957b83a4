"""Fails each file-system call of the store in turn. `make test-faults` runs the long form.

After each failure nothing that was acknowledged is lost, nothing that was serving has stopped, no
model is called bad or unknown, and the server comes back in step with the disk by itself.
"""

import errno
import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import onnx
import pytest

from tests.e2e.rest_client import ROW, call, factor_of, write_files
from tests.e2e.serving_models import raw_request, scale, send
from tests.support.failing_files import HANG, FailingFiles
from tests.support.server import request, wait_until

ERRORS = [errno.EIO, errno.ENOSPC, errno.EMFILE]
# One call fails, or it and all that follow.
ONCE, FROM_THEN_ON = 1, 1 << 40
SERVERS_TROUBLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)
CONFIG = 'max_batch_size: 8 output { name: "y" label_filename: "labels.txt" }'


def version_files(factor):
    """A version with a file of each kind."""
    model = scale(0)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "data/w.bin")
    model.graph.initializer[0].ClearField("raw_data")
    return {
        "model.onnx": model.SerializeToString(),
        "data/w.bin": np.float32(factor).tobytes(),
        "config.pbtxt": CONFIG.encode(),
        "labels.txt": b"a\nb\nc\n",
    }


class Store:
    """A server whose model `m` is changed under faults, beside two that must not notice."""

    def __init__(self, start, tmp_path):
        self.root, self.outside = tmp_path / "store", tmp_path / "arriving"
        bystanders = {f"all/{version}/model.onnx": scale(version) for version in (1, 2)}
        bystanders |= {"all/config.pbtxt": "version_policy { all {} }", "loose.onnx": scale(3)}
        write_files(self.root, bystanders)
        self.faults = FailingFiles(self.root, tmp_path / "plan")
        flags = ("--threads=2", "--repository-poll-secs=0.02", "--strict-readiness")
        self.server = start(*flags, repository=self.root, env=self.faults.env)
        self.poller = self.faults.polling_thread()
        self.factors = itertools.count(1)
        # The factor of each version that must be on the disk.
        self.kept = {}

    def on_disk(self):
        return sorted(int(folder.name) for folder in (self.root / "m").glob("[0-9]*"))

    def reset(self):
        """Leaves `m` with two versions and no pin."""
        if self.kept:
            self.server.call("RollbackModel", name="m", unpin=True)
        for version in set(self.on_disk()) - set(sorted(self.kept)[-2:]):
            self.server.delete("m", version)
            self.kept.pop(version, None)
        while len(self.kept) < 2:
            self.upload()

    def upload(self):
        factor = next(self.factors)
        files = version_files(factor)
        version = self.server.add("m", files.pop("model.onnx"), files)
        self.kept[version] = factor
        assert factor_of(self.server, "m") == (version, factor)

    def rollback(self):
        version = self.server.call("RollbackModel", name="m").version
        assert version == min(self.kept) and factor_of(self.server, "m")[0] == version
        assert self.pin() == version

    def delete(self):
        # A delete that fails may go either way.
        version = max(self.kept)
        del self.kept[version]
        self.server.delete("m", version)
        assert version not in self.on_disk()

    def load(self):
        (self.root / "m" / str(max(self.kept)) / "labels.txt").touch()
        self.server.call("RepositoryModelLoad", model_name="m")

    def copy_in(self):
        """A new version arrives for the polling thread to find."""
        factor, version = next(self.factors), max(self.on_disk()) + 1
        write_files(self.outside, version_files(factor))
        self.outside.rename(self.root / "m" / str(version))
        self.kept[version] = factor

    def pin(self):
        pin = int((self.root / ".onnxd/models/m").read_text().split()[3])
        return pin if pin in self.on_disk() else 0

    def expect_serving(self):
        assert [factor_of(self.server, "all", version) for version in (1, 2)] == [(1, 1), (2, 2)]
        assert factor_of(self.server, "loose") == (1, 3)

    def expect_recovery(self):
        for version, factor in self.kept.items():
            for name, content in version_files(factor).items():
                assert (self.root / "m" / str(version) / name).read_bytes() == content
        active = self.pin() or max(self.on_disk())
        factor = np.fromfile(self.root / "m" / str(active) / "data/w.bin", np.float32)[0]

        def recovered():
            self.expect_serving()
            reply = call(self.server, "POST", "/v2/models/m/infer", {"inputs": [ROW]})
            assert reply.status in (200, 503), reply.body
            return reply.status == 200 and int(reply.json["model_version"]) == active

        wait_until(recovered)
        assert factor_of(self.server, "m") == (active, factor)
        wait_until(lambda: not any(model.findings for model in self.server.models()))


@pytest.fixture
def stores(start, tmp_path, every_fault):
    """The long form spends its time waiting for fsync, polls and retries, so it uses several."""
    if start(repository=tmp_path / "probe").is_sanitized:
        pytest.skip("a sanitizer replaces the same functions")
    return [Store(start, tmp_path / str(number)) for number in range(6 if every_fault else 1)]


def sweep(stores, faults, attempt):
    """Calls attempt(store, fault) for each fault, on whichever store is free, until one fails."""
    left = list(reversed(faults))

    def work(store):
        while True:
            try:
                fault = left.pop()
            except IndexError:
                return
            try:
                store.reset()
                attempt(store, fault)
                store.expect_recovery()
            except BaseException as error:
                left.clear()
                error.add_note(f"(errno, first call, count) was {fault}, in {store.root}")
                raise

    with ThreadPoolExecutor(len(stores)) as pool:
        list(pool.map(work, stores))


def faults_to_try(calls, every_fault):
    """(errno, first call, count). The short form takes about a dozen, spread over the calls."""
    kinds = list(itertools.product(ERRORS, [ONCE, FROM_THEN_ON]))
    if every_fault:
        return [(error, first, count) for first in range(1, calls + 1) for error, count in kinds]
    firsts = range(1, calls + 1, max(calls // 12, 1))
    return [(e, first, n) for first, (e, n) in zip(firsts, itertools.cycle(kinds), strict=False)]


SHORT_AND_LONG = [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]


@pytest.mark.parametrize("every_fault", SHORT_AND_LONG)
@pytest.mark.parametrize("change", ["upload", "rollback", "delete", "load"])
def test_a_change_that_meets_a_fault_is_whole_or_says_to_try_again(stores, change, every_fault):
    stores[0].reset()
    with stores[0].faults.failing(0, 0, 0, thread=-stores[0].poller):
        getattr(stores[0], change)()
    calls, refused = stores[0].faults.calls, []

    def attempt(store, fault):
        with store.faults.failing(*fault, thread=-store.poller):
            try:
                getattr(store, change)()
            except grpc.RpcError as error:
                assert error.code() in SERVERS_TROUBLE, error.details()
                refused.append(fault)
            store.expect_serving()
            # Only a delete may leave the model with no version that it can read.
            assert change == "delete" or factor_of(store.server, "m")

    sweep(stores, faults_to_try(calls, every_fault), attempt)
    assert calls > 20 and len(refused) > 3


@pytest.mark.parametrize("every_fault", SHORT_AND_LONG)
def test_a_poll_that_meets_a_fault_unloads_nothing_and_is_made_up_for(stores, every_fault):
    def attempt(store, fault):
        error, first, count = fault
        with store.faults.failing(error, first, count, thread=store.poller):
            store.copy_in()
            wait_until(lambda: store.faults.calls > first + 20)
            store.expect_serving()
            assert factor_of(store.server, "m") and store.server.client.is_server_ready()

    # More calls than two polls make, of which one loads the new version.
    sweep(stores, faults_to_try(240, every_fault), attempt)
    assert not any(
        f'"{name}" version' in line and "unloaded" in line
        for store in stores
        for line in store.server.log.splitlines()
        for name in ("all", "loose")
    )


@pytest.mark.parametrize("mode", ["none", "explicit"])
def test_a_load_that_met_a_fault_is_tried_again_without_polling(start, tmp_path, mode):
    if start(repository=tmp_path / "probe").is_sanitized:
        pytest.skip("a sanitizer replaces the same functions")
    folder = write_files(tmp_path / "store/m/1", version_files(5))
    faults = FailingFiles(folder / "data", tmp_path / "plan")
    with faults.failing(errno.EIO, 1, FROM_THEN_ON):
        server = start(f"--model-control-mode={mode}", "--load-model=m", env=faults.env)
        call(server, "GET", "/v2/models/m").assert_error(503, "Input/output error")
    wait_until(lambda: server.client.is_model_ready("m"))
    assert factor_of(server, "m") == (1, 5)


def test_a_disk_that_hangs_holds_up_only_the_calls_that_need_it(start, tmp_path):
    if start(repository=tmp_path / "probe").is_sanitized:
        pytest.skip("a sanitizer replaces the same functions")
    write_files(tmp_path / "store", {"m/1/model.onnx": scale(2)})
    faults = FailingFiles(tmp_path / "store", tmp_path / "plan")
    server = start("--threads=2", "--repository-poll-secs=1000", env=faults.env)
    write_files(tmp_path / "store", {"new/1/model.onnx": scale(3)})
    x = np.ones((1, 3), np.float32)
    with ThreadPoolExecutor(8) as pool:
        with faults.failing(HANG, 1, FROM_THEN_ON):
            over_grpc = send(server, raw_request("new", "x", x, "FP32"))
            indexes = [
                server.rpc("RepositoryIndex").future(request("RepositoryIndex")) for _ in range(8)
            ]
            unknown = [pool.submit(call, server, "GET", f"/v2/models/u{i}") for i in range(8)]
            wait_until(lambda: faults.calls >= 4)
            assert factor_of(server, "m") == (1, 2)
            assert server.infer("m", {"x": x}, client_timeout=30)["y"].sum() == 6
            assert call(server, "GET", "/v2/health/ready").status == 200
        assert {each.result().status for each in unknown} == {404}
    assert over_grpc.result().raw_output_contents[0] == (3 * x).tobytes()
    assert {len(each.result().models) for each in indexes} == {2}
