"""Tokens, origins, TLS, the audit log and damaged requests, over gRPC."""

import hashlib
import random
import re
import threading

import grpc
import numpy as np
import pytest

from tests.e2e.serving_models import make_identity, raw_request, refused, scale
from tests.support.server import Server, request, services, wait_until

ADMIN, INFERENCE = "admin-token-for-tests", "inference-token-for-tests"
X = {"x": np.ones((1, 3), np.float32)}
DENIALS = {grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED}


def every_rpc():
    paths = [f"/{name}/{m.name}" for name, service in services().items() for m in service.methods]
    return [*paths, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]


def is_probe(path):
    return path.startswith("/grpc.health.") or path.endswith(("/ServerLive", "/ServerReady"))


def is_admin(path):
    return path.startswith("/onnxd.") or bool(
        re.search("Model(Load|Unload)|SystemShared.*egister", path)
    )


def outcome(server, path, token=None, *headers):
    """The status of a call with one empty message, or OK once a response has come."""
    metadata = [*headers, *([("authorization", f"Bearer {token}")] if token else [])]
    call = server.channel.stream_stream(path)(iter([b""]), metadata=metadata)
    try:
        next(call)
        return grpc.StatusCode.OK
    except grpc.RpcError as error:
        return error.code()
    finally:
        call.cancel()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "token").write_bytes(b"\xef\xbb\xbf" + ADMIN.encode() + b"\r\n\r\n")
    flags = ["--admin-token-file", folder / "token", "--log-level=debug", "--allow-client-shm"]
    env = {"ONNXD_INFERENCE_TOKEN": INFERENCE}
    with Server(folder / "store", *flags, env=env, token=ADMIN) as server:
        yield server


def test_every_rpc_but_the_probes_needs_its_token(guarded):
    for path in every_rpc():
        assert outcome(guarded, path, ADMIN) not in {*DENIALS, grpc.StatusCode.UNIMPLEMENTED}, path
        assert (outcome(guarded, path, INFERENCE) in DENIALS) == is_admin(path), path
        for wrong in (None, "guess", ADMIN[:-1], ADMIN + "x"):
            expected = grpc.StatusCode.OK if is_probe(path) else grpc.StatusCode.UNAUTHENTICATED
            assert outcome(guarded, path, wrong) == expected, path
    assert ADMIN[:-1] not in guarded.log and INFERENCE not in guarded.log
    assert guarded.metric("onnxd_denied_calls_total") > 0


def test_admin_actions_are_logged_with_their_peer_and_hash(guarded):
    digest = hashlib.sha256(scale(3).SerializeToString()).hexdigest()
    guarded.add("audited", scale(3))
    guarded.add("audited", scale(4))
    guarded.call("RollbackModel", name="audited")
    guarded.call("RepositoryModelUnload", model_name="audited")
    guarded.call("RepositoryModelLoad", model_name="audited")
    guarded.delete("audited")
    for action in ("upload", "rollback", "unload", "load", "delete"):
        line = rf'peer=127\.0\.0\.1:\d+ action={action} model="audited" result=ok .*sha256={digest}'
        assert re.search(line, guarded.log), action


def test_refused_uploads_are_logged_and_cannot_forge_a_field(guarded):
    with refused("INVALID_ARGUMENT"):
        guarded.upload('a" result=ok', scale(), {"../outside": b"1"})
    line = r'action=upload model="a\" result=ok" result=failed error="the file name \"../outside\"'
    assert line in guarded.log


def test_with_no_admin_token_other_sites_pages_cannot_make_admin_calls(server):
    for path in every_rpc():
        foreign = outcome(server, path, None, ("origin", "https://elsewhere.invalid"))
        assert (foreign in DENIALS) == is_admin(path), path
        assert outcome(server, path) not in DENIALS


def test_an_inference_token_alone_guards_admin_calls_too(start):
    server = start(env={"ONNXD_INFERENCE_TOKEN": INFERENCE})
    assert outcome(server, "/onnxd.v1.Admin/ListModels") == grpc.StatusCode.UNAUTHENTICATED
    assert outcome(server, "/onnxd.v1.Admin/ListModels", INFERENCE) == grpc.StatusCode.OK


def trusting(server_identity, own=None):
    pair = (own[1].read_bytes(), own[0].read_bytes()) if own else ()
    return grpc.ssl_channel_credentials(server_identity[0].read_bytes(), *pair)


def connects(server, credentials):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    address = server.grpc_address
    with (
        grpc.secure_channel(address, credentials, options)
        if credentials
        else grpc.insecure_channel(address, options)
    ) as channel:
        live = channel.unary_unary("/inference.GRPCInferenceService/ServerLive")
        return live.future(b"", timeout=60).code() == grpc.StatusCode.OK


def test_tls_takes_up_a_new_certificate_without_a_restart(start, tmp_path):
    old, new = make_identity(tmp_path, "old"), make_identity(tmp_path, "new")
    trusts_old, trusts_new = trusting(old), trusting(new)
    server = start("--tls-cert-file", old[0], "--tls-key-file", old[1], credentials=trusts_old)
    server.add("m", scale())
    assert server.infer("m", X)["y"].sum() == 6
    assert not connects(server, None) and not connects(server, trusts_new)
    for source, target in zip(new, old, strict=True):
        source.replace(target)
    wait_until(lambda: connects(server, trusts_new))
    assert not connects(server, trusts_old)


def test_mutual_tls_admits_only_known_clients(start, tmp_path):
    own, friend, stranger = (make_identity(tmp_path, n) for n in ("own", "friend", "stranger"))
    flags = ["--tls-cert-file", own[0], "--tls-key-file", own[1], "--tls-client-ca-file", friend[0]]
    server = start(*flags)
    assert connects(server, trusting(own, friend))
    assert not connects(server, trusting(own, stranger))
    assert not connects(server, trusting(own))
    with pytest.raises(RuntimeError, match="TLS"):
        start("--tls-cert-file", own[0], "--tls-key-file", friend[1])


def test_damaged_requests_get_a_status_and_the_server_lives_on(server):
    server.add("target", scale())
    typed = {"name": "x", "datatype": "FP32", "shape": [1, 3]}
    typed["contents"] = {"fp32_contents": [1, 2, 3]}
    top = {"name": "y", "parameters": {"classification": {"int64_param": 2}}}
    seeds = [
        request("ModelInfer", model_name="target", inputs=[typed], outputs=[top]),
        raw_request("target", "x", X["x"], "FP32", priority=1, timeout=10**9),
        raw_request("target", "x", np.array([[0] * 3], np.uint32), "BYTES"),
        raw_request("target", "x", np.ones((400, 3), np.float32), "FP32"),
    ]
    infer = server.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    chance = random.Random(0)
    seen = set()
    for _ in range(1000):
        message = bytearray(chance.choice(seeds).SerializeToString(deterministic=True))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(min(len(message), 100))
            message[at : at + chance.choice([0, 1, 1, 1])] = chance.randbytes(
                chance.choice([0, 1, 1])
            )
        try:
            infer(bytes(message))
        except grpc.RpcError as error:
            seen.add(error.code().name)
    assert "INVALID_ARGUMENT" in seen and not seen & {"INTERNAL", "UNKNOWN"}
    assert server.infer("target", X)["y"].sum() == 6


def test_a_stalled_upload_is_ended_and_gives_up_its_place(start):
    server = start("--idle-timeout-seconds=1", "--max-uploads=1")
    ended = threading.Event()

    def stalls():
        yield request("UploadModel", name="m", chunk={"data": b"\x08"})
        ended.wait()

    try:
        with refused("DEADLINE_EXCEEDED", "--idle-timeout-seconds"):
            server.rpc("UploadModel")(stalls())
    finally:
        ended.set()
    assert server.add("m", scale()) == 1
