"""Repositories in S3, against a mock on loopback."""

import hashlib
import signal
import ssl

import numpy as np
import pytest

from tests.e2e.mock_s3 import KEY_ID, SECRET, TOKEN, MockS3, isolate
from tests.e2e.rest_client import call, factor_of, write_files
from tests.e2e.serving_models import make_identity, refused, scale
from tests.support.server import wait_until

FAST_POLL = "--repository-poll-secs=0.05"
EXPLICIT = "--model-control-mode=explicit"
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": KEY_ID,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_SESSION_TOKEN": TOKEN,
}
MODEL = "models/m/1/model.onnx"


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


@pytest.fixture
def s3():
    with MockS3() as mock:
        mock.put({"m/1/model.onnx": scale(2)})
        # Still a valid model, so that only a checksum can tell.
        mock.damage = lambda data: data.replace(np.float32(2).tobytes(), np.float32(7).tobytes())
        yield mock


@pytest.fixture
def serve(start, s3, tmp_path):
    def serve(*flags, url=s3.url, env=CREDENTIALS):
        return start(f"--cache-folder={tmp_path / 'cache'}", *flags, repository=url, env=env)

    return serve


def failure(serve, *flags, **options):
    """The log of a server that must not start."""
    with pytest.raises(RuntimeError) as caught:
        serve(*flags, **options)
    log = str(caught.value)
    assert not any(secret in log for secret in CREDENTIALS.values())
    return log


def ready(server):
    return [(m.name, m.version) for m in server.models() if m.state == "READY"]


def wait_for_polls(s3, count=3):
    goal = s3.requests.count("") + count
    wait_until(lambda: s3.requests.count("") >= goal)


def large(factor):
    """Several ranges' worth."""
    model = scale(factor)
    model.doc_string = "".join(f"{i:015} " for i in range(600_000))
    return model


def damage_cache(s3, tmp_path):
    (file,) = (tmp_path / "cache").rglob("m/1/model.onnx")
    file.write_bytes(s3.damage(file.read_bytes()))


def test_every_form_of_url_is_served_beside_a_folder(serve, s3, tmp_path):
    s3.objects["other/a b+é/1/model.onnx"] = scale(3).SerializeToString()
    s3.objects["one/resnet/4/model.onnx"] = scale(4).SerializeToString()
    s3.objects["models-not/x/1/model.onnx"] = scale(9).SerializeToString()
    write_files(tmp_path / "folder", {"local/1/model.onnx": scale(5)})
    more = [f"s3://http://{s3.address}/bucket/other/", "s3://bucket/one/resnet", s3.url + "/"]
    flags = [f"--model-repository={root}" for root in [*more, tmp_path / "folder"]]
    env = {**CREDENTIALS, "AWS_ENDPOINT_URL": f"http://{s3.address}", "AWS_REGION": "eu-west-3"}
    server = serve(*flags, env=env)
    assert ready(server) == [("a b+é", 1), ("local", 1), ("m", 1), ("resnet", 4)]
    assert [factor_of(server, name)[1] for name in ("m", "resnet", "local")] == [2, 4, 5]
    assert set(s3.signers) == {(KEY_ID, "eu-west-3")}
    assert server.add("local", scale(6)) == 2


def test_https_needs_a_trusted_certificate(serve, tmp_path):
    certificate, key = make_identity(tmp_path, "s3")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockS3(tls) as secure:
        secure.put({"m/1/model.onnx": scale(3)})
        url = f"s3://https://{secure.address}/bucket/models"
        assert "TLS" in failure(serve, url=url)
        server = serve(url=url, env={**CREDENTIALS, "AWS_CA_BUNDLE": str(certificate)})
        assert factor_of(server, "m") == (1, 3)


def test_changes_are_followed_over_pages_and_other_versions_stay_loaded(serve, s3):
    s3.page_size = 2
    s3.put({"m/": b"", "m/1/": b"", "m/empty": b"", "n/1/model.onnx": large(5)})
    s3.put({"m/config.pbtxt": "version_policy { all {} }"})
    server = serve(FAST_POLL)
    assert factor_of(server, "n") == (1, 5)
    s3.put({"m/2/model.onnx": scale(3)})
    wait_until(lambda: factor_of(server, "m") == (2, 3))
    s3.put({"m/2/model.onnx": scale(4)})
    wait_until(lambda: factor_of(server, "m") == (2, 4))
    del s3.objects["models/m/2/model.onnx"], s3.objects["models/n/1/model.onnx"]
    wait_until(lambda: ready(server) == [("m", 1)])
    assert s3.requests.count(MODEL) == 1


def test_a_model_is_fetched_only_once_two_listings_agree_on_it(serve, s3):
    server = serve(FAST_POLL)
    s3.before_listing = lambda: s3.put({f"m/2/part{len(s3.objects)}": b"x"})
    s3.put({"m/2/model.onnx": scale(3), "n/1/model.onnx": scale(4)})
    wait_until(lambda: ("n", 1) in ready(server))
    wait_for_polls(s3)
    assert "models/m/2/model.onnx" not in s3.requests
    s3.before_listing = lambda: None
    wait_until(lambda: factor_of(server, "m") == (2, 3))


def test_an_object_that_is_replaced_after_the_listing_waits_for_the_next(serve, s3):
    s3.faults[MODEL], s3.replacement = ["replace"], scale(3).SerializeToString()
    server = serve(FAST_POLL)
    wait_until(lambda: ready(server) == [("m", 1)])
    assert factor_of(server, "m") == (1, 3)
    assert "changed since it was listed" in server.log


def test_passing_faults_are_retried(serve, s3):
    s3.faults = {"": [503, "reset", "cut", 429], MODEL: ["short", 500, 502, "reset", 429]}
    assert factor_of(serve(), "m") == (1, 2)
    assert s3.faults == {"": [], MODEL: []}


@pytest.mark.parametrize("proof", ["md5", "checksum", "manifest"])
def test_a_damaged_download_is_fetched_again(serve, s3, proof):
    s3.kms, s3.checksums = proof != "md5", proof == "checksum"
    if proof == "manifest":
        s3.put(
            {"m/1/.onnxd-sha256": f"{hashlib.sha256(s3.objects[MODEL]).hexdigest()}  model.onnx\n"}
        )
    s3.faults[MODEL] = ["damage"]
    assert factor_of(serve(), "m") == (1, 2)
    assert s3.requests.count(MODEL) == 2


@pytest.mark.parametrize(("fault", "words"), [("damage", "MD5"), (403, "403 AccessDenied")])
def test_a_model_that_cannot_be_fetched_is_not_served(serve, s3, fault, words):
    s3.put({"n/1/model.onnx": scale(3)})
    s3.faults[MODEL] = [fault] * 100
    assert words in failure(serve, "--exit-on-error")
    server = serve()
    assert ready(server) == [("n", 1)]
    assert server.metric("onnxd_s3_failed_downloads_total") == 1
    with refused("UNAVAILABLE", s3.url, words):
        server.client.load_model("m")
    s3.faults.clear()
    server.client.load_model("m")
    assert factor_of(server, "m") == (1, 2)


def test_a_listing_counts_against_the_budget(serve, s3):
    s3.put({f"m/notes/{'n' * 200}{i}": "" for i in range(5000)})
    log = failure(serve, "--memory-budget=2MiB")
    assert s3.url in log and "--memory-budget" in log


def test_a_file_is_fetched_in_parts_that_fit_a_small_budget(serve, s3):
    s3.put({"m/notes.txt": "".join(f"{i:015} " for i in range(300_000))})
    server = serve("--memory-budget=4MiB", "--exit-on-error")
    assert server.metric("onnxd_s3_downloaded_bytes_total") == sum(map(len, s3.objects.values()))


def test_keys_that_are_not_plain_paths_are_ignored(serve, s3, tmp_path):
    bad = [
        "../../../../out",
        "m/../../x",
        "/root",
        "m//2/model.onnx",
        "m/\x01",
        "m/1",
        "m/" + "x" * 300,
    ]
    s3.put(dict.fromkeys(bad, b"bad"))
    server = serve()
    assert factor_of(server, "m") == (1, 2)
    assert server.log.count("a key is ignored") == len(bad)
    assert set(s3.requests) == {"", MODEL}
    assert not [path for path in tmp_path.rglob("*") if path.name in ("out", "x", "root")]


def test_an_outage_unloads_nothing(serve, s3):
    server = serve(FAST_POLL, "--strict-readiness")
    for outage in ("cut", 403):
        s3.outage = outage
        wait_for_polls(s3, 6)
        assert factor_of(server, "m") == (1, 2)
        assert call(server, "GET", "/v2/health/ready").status == 200
        wait_until(lambda: server.metric("onnxd_s3_reachable", repository=s3.url) == 0)
    s3.put({"m/2/model.onnx": scale(3)})
    s3.outage = None
    wait_until(lambda: factor_of(server, "m") == (2, 3))
    assert server.metric("onnxd_s3_reachable", repository=s3.url) == 1
    assert server.metric("onnxd_s3_downloaded_bytes_total") == sum(map(len, s3.objects.values()))
    assert not any(secret in server.log for secret in CREDENTIALS.values())


def test_a_start_in_an_outage_serves_only_a_verified_cache(serve, s3, tmp_path):
    s3.outage = 503
    assert s3.url in failure(serve)
    s3.outage = None
    serve().stop()
    (root,) = (tmp_path / "cache").glob("*/files/models")
    write_files(root, {"m/2/model.onnx": scale(9)})
    s3.outage = "reset"
    server = serve()
    assert factor_of(server, "m") == (1, 2)
    server.stop()
    damage_cache(s3, tmp_path)
    log = failure(serve)
    assert s3.url in log and "damaged" in log


def test_the_cache_is_reused_and_hashed_at_each_load(serve, s3, tmp_path):
    serve().stop()
    server = serve()
    assert s3.requests.count(MODEL) == 1
    server.client.unload_model("m")
    damage_cache(s3, tmp_path)
    server.client.load_model("m")
    assert factor_of(server, "m") == (1, 2)
    assert s3.requests.count(MODEL) == 2
    # Another server on the same cache folder keeps a copy of its own.
    assert factor_of(serve(), "m") == (1, 2)
    assert s3.requests.count(MODEL) == 3


def test_explicit_mode_fetches_what_is_loaded_as_it_is_now(serve, s3):
    s3.put({"big/1/model.onnx": large(3)})
    server = serve(EXPLICIT, "--load-model=m")
    assert [m.name for m in server.models()] == ["big", "m"]
    s3.put({"big/2/model.onnx": large(4), "new/1/model.onnx": scale(5)})
    for name in ("big", "new"):
        server.client.load_model(name)
    assert [factor_of(server, name) for name in ("big", "new")] == [(2, 4), (1, 5)]
    assert "models/big/1/model.onnx" not in s3.requests


def test_on_demand_mode_fetches_and_verifies_at_the_first_request(serve, s3):
    key = "models/big/1/model.onnx"
    s3.put({"big/1/model.onnx": large(2)})
    server = serve("--model-control-mode=on-demand")
    assert key not in s3.requests
    s3.faults[key] = ["damage"] * 4
    assert factor_of(server, "big") == (1, 2)
    assert "does not match" in server.log


def test_a_pin_in_the_bucket_is_followed_and_changes_are_refused(serve, s3):
    s3.put({"m/2/model.onnx": scale(3), ".onnxd/models/m": "highest 2\npin 1\n"})
    s3.put({".onnxd/format": "1\n", ".onnxd/lock": b""})
    server = serve(FAST_POLL)
    assert factor_of(server, "m") == (1, 2)
    for change in (
        lambda: server.upload("m", scale(4)),
        lambda: server.upload("new", scale(4)),
        lambda: server.delete("m"),
        lambda: server.call("RollbackModel", name="m", version=2),
    ):
        with refused("FAILED_PRECONDITION", s3.url, "read-only"):
            change()
    assert server.check(scale(4)).verdict != "rejected"
    del s3.objects["models/.onnxd/models/m"]
    wait_until(lambda: factor_of(server, "m") == (2, 3))
    s3.put({".onnxd/format": "2\n"})
    assert "format 2" in failure(serve)


def test_a_refusal_at_the_start_names_its_cause_even_with_a_cache(serve, s3):
    serve().stop()
    log = failure(serve, env={**CREDENTIALS, "AWS_ACCESS_KEY_ID": "WRONG"})
    assert s3.url in log and "403 InvalidAccessKeyId" in log
    assert "no AWS credentials were found" in failure(serve, env={})
    assert "NoSuchBucket" in failure(serve, url=f"s3://{s3.address}/other")
    assert "no bucket" in failure(serve, url=f"s3://{s3.address}")
    assert "no login" in failure(serve, url=f"s3://{KEY_ID}:{SECRET}@{s3.address}/bucket")
    variable = "TRITON_CLOUD_CREDENTIAL_PATH"
    assert variable in failure(serve, env={variable: "file.json"})


def test_a_profile_gives_credentials_and_region_and_a_public_bucket_needs_none(serve, s3, tmp_path):
    profile = f"[team]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    config = "[profile team]\nregion = ap-south-1\n"
    write_files(tmp_path, {"aws-credentials": profile, "aws-config": config})
    assert factor_of(serve(env={"AWS_PROFILE": "team"}), "m") == (1, 2)
    assert set(s3.signers) == {(KEY_ID, "ap-south-1")}
    s3.accepted = {None}
    assert factor_of(serve(env={}), "m") == (1, 2)


def test_a_containers_credentials_are_renewed(serve, s3):
    env = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://{s3.address}/credentials"}
    server = serve(FAST_POLL, env=env)
    wait_until(lambda: len(set(s3.signers)) > 1)
    assert factor_of(server, "m") == (1, 2)
    assert None not in s3.signers


def test_sigterm_ends_a_download_that_has_stalled(serve, s3):
    server = serve(FAST_POLL)
    s3.faults["models/m/2/model.onnx"] = ["stall"] * 100
    s3.put({"m/2/model.onnx": scale(3)})
    wait_until(lambda: "models/m/2/model.onnx" in s3.requests)
    assert server.stop(signal.SIGTERM) == 0
    assert "cannot fetch" not in server.log
