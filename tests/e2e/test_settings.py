"""No setting is silently ignored or misread, and Triton's flags work or say why not."""

import json
import socket
import subprocess
import urllib.error
import urllib.request

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.e2e.serving_models import scale
from tests.support.server import ONNXD

ANY_PORTS = ["--grpc-port=0", "--http-port=0", "--metrics-port=0"]


def refusal(folder, *flags, env=None):
    command = [ONNXD, "serve", *ANY_PORTS, *flags]
    result = subprocess.run(
        command, cwd=folder, env=env or {}, capture_output=True, text=True, timeout=60
    )
    assert result.returncode in (1, 2), result.stderr
    return result.stderr


def store(folder, name, factor=2):
    (folder / name / "1").mkdir(parents=True)
    (folder / name / "1" / "model.onnx").write_bytes(scale(factor).SerializeToString())


def status_of(address, path, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(f"http://{address}{path}", body, timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code


def health(env):
    return subprocess.run([ONNXD, "health"], env=env, capture_output=True, timeout=60).returncode


@pytest.fixture
def tls_files(tmp_path):
    request = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1
        -subj /CN=other -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"""
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "tls.crt", tmp_path / "tls.key"


def test_flags_without_effect_get_one_note_each(start):
    flags = """--strict-model-config false --disable-auto-complete-config --http-thread-count 8
        --backend-config=onnxruntime,enable-global-threadpool=1 --allow-gpu-metrics=off
        --cuda-memory-pool-byte-size=0:0 --cuda-memory-pool-byte-size=1:0 --load-model=absent
        --grpc-server-cert=unused.crt""".split()  # noqa: SIM905
    silent = ["--allow-sagemaker=false", "--trace-level=OFF", "--response-cache-byte-size=0"]
    server = start(*flags, *silent, "--exit-on-error", "off", env={"ONNXD_THRAEDS": "2"})
    notes = [line for line in server.log.splitlines() if "has no effect" in line]
    names = {flag.partition("=")[0] for flag in flags if flag.startswith("--")} | {"ONNXD_THRAEDS"}
    assert [sum(name in note for note in notes) for name in names] == [1] * len(notes)


def test_every_unsupported_flag_is_named_with_what_to_use(tmp_path):
    flags = """--http-restricted-api=health:key=value --trace-config=mode=triton --trace-file=t
        --trace-level=TENSORS --cache-config=redis,host=cache --allow-sagemaker=true
        --trace-rate=often --model-namespacing=on --reuse-grpc-port=true""".split()  # noqa: SIM905
    said = refusal(tmp_path, *flags)
    assert [flag for flag in flags if flag.partition("=")[0] not in said] == []
    assert "--admin-token-file" in said


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model-repository=gs://bucket/models"], "gs://"),
        (["--model-repository=models", "--model-repository=GS://bucket"], "GS://"),
        (["--model-repos=models"], "--model-repos"),
        (["--inference-token-file", ""], "--inference-token-file"),
        (["--admin-token-file=", "--demo"], "--admin-token-file"),
        (["--tls-cert-file=", "--tls-key-file="], "--tls-cert-file"),
        (["--host="], "--host"),
        (["--grpc-use-ssl=true"], "--grpc-server-cert"),
        (["--backend-config=default-max-batch-size=many"], "many"),
        (["--log-file=absent/onnxd.log"], "absent/onnxd.log"),
    ],
)
def test_a_setting_that_cannot_be_followed_stops_the_start(tmp_path, flags, words):
    assert words in refusal(tmp_path, *flags)
    assert not list(tmp_path.glob("*:"))


def test_an_empty_variable_does_not_turn_a_token_off(tmp_path):
    assert "token-file" in refusal(tmp_path, env={"ONNXD_INFERENCE_TOKEN_FILE": ""})


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_settings_file_is_read_with_any_line_ends(start, tmp_path, line_end):
    (tmp_path / "a.toml").write_bytes(line_end.join(["# Settings", "threads = 010", ""]).encode())
    assert start("--config", tmp_path / "a.toml").metric("onnxd_threads") == 10


def test_a_settings_file_in_utf_16_is_refused_by_name(tmp_path):
    (tmp_path / "wide.toml").write_text("# Settings\nthreads = 3\n", "utf-16")
    assert "wide.toml: expected UTF-8" in refusal(tmp_path, "--config=wide.toml")


def test_a_list_flag_replaces_the_variable_and_repositories_add_up(start, tmp_path):
    for folder in ("store", "second", "unused"):
        store(tmp_path / folder, f"in-{folder}")
    variable = {"ONNXD_MODEL_REPOSITORY": str(tmp_path / "unused")}
    server = start("--model-repo", tmp_path / "second", env=variable)
    assert {model.name for model in server.models()} == {"in-store", "in-second"}


def test_listeners_take_their_own_addresses_and_limits(start, tmp_path):
    store(tmp_path / "store", "double")
    server = start("--metrics-address=127.0.0.2", "--http-max-input-size=100", "--id=mine")
    assert status_of(f"127.0.0.2:{server.ports['metrics']}", "/metrics") == 200
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.ports["metrics"]))
    assert status_of(server.http_address, "/v2/models/double/infer", b" " * 101) == 413
    assert server.infer("double", {"x": np.ones((100, 3), np.float32)})["y"].sum() == 600
    assert server.client.get_server_metadata().name == "mine"


def test_grpc_use_ssl_leaves_rest_plain(start, tls_files):
    certificate, key = tls_files
    flags = f"""--grpc-use-ssl=1 --grpc-server-cert={certificate} --grpc-server-key={key}
        --grpc-infer-response-compression-level=high --grpc-keepalive-time=60000"""
    credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
    server = start(*flags.split(), credentials=credentials)
    assert server.client.is_server_ready()
    assert status_of(server.http_address, "/v2/health/ready") == 200


def test_log_flags_choose_the_file_and_the_levels(start, tmp_path):
    log = tmp_path / "onnxd.log"
    flags = [f"--log-file={log}", "--log-format=ISO8601", "--rate-limit=off"]
    with start(*flags, "--log-warning=false") as server:
        assert server.log == ""
    assert "ready:" in log.read_text() and "--rate-limit" not in log.read_text()
    log.unlink()
    with start(*flags, "--log-info=false"):
        pass
    assert "ready:" not in log.read_text() and "--rate-limit" in log.read_text()


@pytest.mark.parametrize(
    ("flags", "raw", "max_batch_size"),
    [
        ([], False, 0),
        (["--triton-defaults"], True, 4),
        (["--backend-config=onnxruntime,default-max-batch-size=16"], False, 16),
    ],
)
def test_triton_defaults(start, tmp_path, flags, raw, max_batch_size):
    store(tmp_path / "store", "double")
    server = start(*flags)
    assert server.client.get_model_config("double").config.max_batch_size == max_batch_size
    request = service_pb2.ModelInferRequest(model_name="double")
    request.inputs.add(name="x", datatype="FP32", shape=[1, 3]).contents.fp32_contents.extend(
        [1, 2, 3]
    )
    reply = service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelInfer(request)
    assert list(reply.raw_output_contents) == ([np.float32([2, 4, 6]).tobytes()] if raw else [])
    assert list(reply.outputs[0].contents.fp32_contents) == ([] if raw else [2, 4, 6])


def test_require_model_keeps_an_empty_or_broken_repository_unready(start, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "broken.onnx").write_text("no model")
    server = start("--require-model")
    assert not server.client.is_server_ready()
    assert status_of(server.metrics_address, "/v2/health/live") == 200
    server.add("double", scale(2))
    assert status_of(server.metrics_address, "/v2/health/ready") == 200


@pytest.mark.parametrize("listener", ["grpc", "http", "metrics"])
@pytest.mark.parametrize("tls", [False, True])
def test_health_follows_the_servers_ports_and_tls(start, tls_files, listener, tls):
    env = {"ONNXD_TLS_CERT_FILE": str(tls_files[0]), "ONNXD_TLS_KEY_FILE": str(tls_files[1])}
    env = env if tls else {}
    for flags, code in [([], 0), (["--require-model"], 1)]:
        with start(*flags, env=env) as server:
            settings = env | {
                f"ONNXD_{name.upper()}_PORT": str(port) for name, port in server.ports.items()
            }
            settings |= {
                f"ONNXD_ALLOW_{name.upper()}": json.dumps(name == listener) for name in server.ports
            }
            assert health(settings) == code
    assert health(settings) == 3
