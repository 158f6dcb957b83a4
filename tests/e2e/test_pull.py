"""onnxd pull, against mock hubs. Every call names its hub, and its server or folder."""

import base64
import contextlib
import json
import os
import pty
import socket
import subprocess
import time

import pytest

from tests.e2e.mock_hub import HttpProxy, Hub, Listener, SocksProxy
from tests.e2e.rest_client import CLEAN_ENV, factor_of, onnxd, snapshot, write_files
from tests.e2e.serving_models import make_identity, scale
from tests.e2e.test_folders import EXPORT, STORED, TASK_FILES, stored
from tests.support.server import ONNXD

TOKEN = "hf_secret_token"
PULLED = {"onnx/model.onnx", "onnx/model.onnx_data", *TASK_FILES}
LARGE = scale(4)
LARGE.doc_string = "".join(map(str, range(200_000)))
LARGE_BYTES = LARGE.SerializeToString()
NETWORK_VARIABLES = ["HF_TOKEN", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"]
NETWORK_VARIABLES += [
    case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str, str.upper)
]


@pytest.fixture
def new_hub():
    with contextlib.ExitStack() as stack:

        def make(identity=None):
            made = stack.enter_context(Hub(identity))
            made.add("org/mini", EXPORT)
            made.add("org/large", {"model.onnx": LARGE})
            return made

        yield make


@pytest.fixture
def hub(new_hub):
    return new_hub()


@pytest.fixture(scope="module")
def identity(tmp_path_factory):
    return make_identity(tmp_path_factory.mktemp("identity"), "hub")


@pytest.fixture
def environment(hub, tmp_path):
    own = {"HF_ENDPOINT": hub.url, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    return dict.fromkeys(NETWORK_VARIABLES, "") | own


@pytest.fixture
def pull(environment, tmp_path):
    """Pulls to `server` or, with none, into tmp_path/out. Other keywords are variables."""

    def run(*args, server=None, code=0, **variables):
        folder = [] if server else ["--output-dir", tmp_path / "out"]
        return onnxd("pull", *args, *folder, server=server, code=code, env=environment | variables)

    return run


def files_in(folder):
    return {p: data for p, data in snapshot(folder).items() if data and not p.startswith(".onnxd")}


def for_large_file(answer):
    return lambda request: "/cdn/" in request.path and answer(request)


def test_downloads_what_is_used_and_serves_it(server, hub, pull, tmp_path):
    done = pull("org/mini", "--set", "prompt=query: ", server=server)
    assert "onnx/model_quantized.onnx" in done.stderr and "--file" in done.stderr
    assert set(hub.downloads()) == PULLED
    assert set(stored(server, "mini")) == STORED | {"onnxd.json"}
    assert json.loads(stored(server, "mini")["onnxd.json"]) == {"prompt": "query: "}
    assert factor_of(server, "mini") == (1, 2)
    assert not any(snapshot(tmp_path / "cache").values())
    done = pull("org/mini", "--name=small", "--file=model_quantized.onnx", "--json", server=server)
    assert json.loads(done.stdout)["version"] == 1 and factor_of(server, "small") == (1, 3)


def test_finds_the_server_as_other_commands_do(server, environment):
    onnxd("pull", "org/large", env=environment | {"ONNXD_SERVER": server.grpc_address})
    assert factor_of(server, "large") == (1, 4)


def test_with_no_server_it_fills_a_folder_unless_one_was_named(hub, environment, tmp_path):
    with socket.socket() as deaf, contextlib.chdir(tmp_path):
        try:
            deaf.bind(("127.0.0.1", 8001))
        except OSError:
            pytest.skip("the default port belongs to another program")
        done = onnxd("pull", "org/mini", "--server=127.0.0.1:8001", env=environment, code=3)
        assert "cannot reach" in done.stderr and hub.requests == []
        assert "onnxd upload ./mini" in onnxd("pull", "org/mini", env=environment).stdout
    assert set(files_in(tmp_path / "mini")) == PULLED


def test_a_folder_follows_the_last_pull_and_keeps_the_users_files(server, hub, pull, tmp_path):
    folder = tmp_path / "out"
    pull("org/mini", "--file=onnx/model_quantized.onnx")
    onnxd("upload", folder, "--name=followed", server=server)
    assert factor_of(server, "followed") == (1, 3)
    write_files(folder, {"notes.txt": "mine", "config.json": "damaged"})
    hub.requests.clear()
    assert set(json.loads(pull("org/mini", "--json").stdout)["files"]) == PULLED
    assert set(files_in(folder)) == PULLED | {"notes.txt"}
    assert "tokenizer.json" not in hub.downloads() and "config.json" in hub.downloads()

    write_files(folder, {"onnxd.json": "{}"})
    assert "in the way" in pull("org/mini", "--set=task=none", code=1).stderr
    (folder / ".onnxd-pull").rename(tmp_path / "records")
    before = snapshot(folder)
    assert "holds other files" in pull("org/mini", code=2).stderr and snapshot(folder) == before


@pytest.mark.parametrize(
    ("words", "graph", "factor"),
    [
        (["{hub}/org/mini/tree/main"], "onnx/model.onnx", None),
        ([" https://huggingface.co/org/mini.git\n"], "onnx/model.onnx", None),
        (["hf.co/org/mini/blob/main/README.md"], "onnx/model.onnx", None),
        (["org/mini", "--revision=refs/pr/1", "--file=a b/é#.onnx"], "a b/é#.onnx", 8),
        (["https://hf.co/org/mini/resolve/refs%2Fpr%2F1/a%20b/é%23.onnx?x=1"], "a b/é#.onnx", 8),
    ],
)
def test_takes_revisions_and_pasted_urls(hub, pull, tmp_path, words, graph, factor):
    hub.add("org/mini", {"a b/é#.onnx": scale(8)}, revision="refs/pr/1")
    pull(*(word.format(hub=hub.url) for word in words))
    wanted = scale(factor) if factor else EXPORT[graph]
    assert files_in(tmp_path / "out")[graph] == wanted.SerializeToString()
    onnxd("check", tmp_path / "out")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["mini"], 2, "ORG/REPO"),
        (["org/../x"], 2, "ORG/REPO"),
        (["https://huggingface.co/datasets/org/mini"], 2, "only models"),
        (["https://example.invalid/org/mini"], 2, "HF_ENDPOINT"),
        (["org/mini", "--set=normalize=maybe"], 2, "true or false"),
        (["org/mini", "--file=../model.onnx"], 2, '".."'),
        (["org/absent"], 1, "no such repository, or it is private"),
        (["org/mini", "--revision=v9"], 1, "at v9: there is no such revision"),
        (["org/mini", "--file=q4.onnx"], 1, "onnx/model_quantized.onnx"),
        (["org/torch"], 1, "optimum-cli export onnx --model org/torch ./torch"),
        (["org/ranker"], 1, "--model org/ranker --task text-classification"),
        (["org/whisper"], 1, "-with-past"),
        (["org/escape"], 1, "no ONNX file"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(hub, pull, tmp_path, words, code, message):
    hub.add("org/torch", {"config.json": "{}", "model.safetensors": "weights"})
    hub.add("org/ranker", {"config.json": '{"architectures": ["BertForSequenceClassification"]}'})
    hub.add("org/whisper", {"onnx/encoder_model.onnx": "a", "onnx/decoder_model.onnx": "b"})
    hub.add("org/escape", dict.fromkeys(["../a.onnx", f"{tmp_path}/a.onnx", ".onnxd/a.onnx"], "a"))
    assert message in pull(*words, code=code).stderr
    assert snapshot(tmp_path) == {} and (code == 1 or hub.requests == [])


def test_a_gated_repository_says_what_to_do(hub, pull):
    gated = {"X-Error-Code": "GatedRepo"}
    hub.intercept = lambda request: "/resolve/" in request.path and request.reply(401, b"", gated)
    message = pull("org/mini", code=3).stderr
    assert "gated" in message and "HF_TOKEN" in message


def test_pooling_comes_from_the_base_model_but_not_for_a_classifier(hub, pull, tmp_path):
    own = {"onnx/model.onnx": scale(), "tokenizer.json": '{"own": 1}', "config.json": "{}"}
    head = {"config.json": '{"architectures": ["BertForSequenceClassification"]}'}
    hub.add("port/mini", own, tags=("onnx", "base_model:quantized:org/mini"))
    hub.add("port/head", own | head, tags=("base_model:quantized:org/mini",))
    hub.add("port/orphan", own, tags=("base_model:quantized:org/absent",))
    assert "base model org/mini" in pull("port/mini").stderr
    files = files_in(tmp_path / "out")
    assert set(files) == PULLED - {"onnx/model.onnx_data", "tokenizer_config.json"}
    assert files["tokenizer.json"] == b'{"own": 1}' and files["config.json"] == b"{}"
    pull("port/head")
    assert set(files_in(tmp_path / "out")) == set(own)
    assert "--set pooling" in pull("port/orphan").stderr


def test_goes_on_after_each_cut(hub, pull, tmp_path):
    hub.intercept = for_large_file(lambda request: request.send_file(LARGE_BYTES, cut_at=200_000))
    pull("org/large")
    ranges = [headers["Range"] for path, headers in hub.requests if "/cdn/" in path]
    assert ranges == [None] + [f"bytes={n}-" for n in range(200_000, len(LARGE_BYTES), 200_000)]
    assert files_in(tmp_path / "out") == {"model.onnx": LARGE_BYTES}


@pytest.mark.parametrize("trouble", ["none", "range ignored", "range refused", "part damaged"])
def test_a_later_pull_resumes(hub, pull, tmp_path, trouble):
    hub.intercept = for_large_file(
        lambda r: r.reply(403) if "Range" in r.headers else r.send_file(LARGE_BYTES, cut_at=1000)
    )
    message = pull("org/large", code=3).stderr
    assert "403" in message and "hidden" not in message and files_in(tmp_path / "out") == {}
    hub.intercept = {
        "range ignored": for_large_file(lambda r: r.reply(200, LARGE_BYTES)),
        "range refused": for_large_file(lambda r: "Range" in r.headers and r.reply(416)),
    }.get(trouble, lambda _: False)
    if trouble == "part damaged":
        next(tmp_path.rglob("*.part")).write_bytes(bytes(1000))
    hub.requests.clear()
    pull("org/large")
    assert next(h["Range"] for path, h in hub.requests if "/cdn/" in path) == "bytes=1000-"
    assert files_in(tmp_path / "out") == {"model.onnx": LARGE_BYTES}


@pytest.mark.parametrize("file", ["config.json", "modules.json", "onnx/model.onnx_data"])
@pytest.mark.parametrize("spoil", [lambda data: data[::-1], lambda data: data + b" "])
def test_wrong_bytes_are_never_kept_or_served(server, hub, pull, tmp_path, file, spoil):
    wrong = spoil(hub.files["0" * 40][file])
    hub.intercept = lambda r: r.path.endswith(f"0/{file}") and r.reply(200, wrong)
    message = pull("org/mini", "--name=spoiled", server=server, code=3).stderr
    assert file in message and "hash" in message
    assert wrong not in snapshot(tmp_path).values() and not (server.repository / "spoiled").exists()


def test_passing_failures_are_tried_again_and_lasting_ones_end(hub, pull):
    failures = [lambda r: r.reply(503), lambda r: time.sleep(1.5) or True]
    hub.intercept = lambda request: failures and failures.pop()(request)
    pull("org/large", HF_HUB_DOWNLOAD_TIMEOUT="1")
    hub.intercept = lambda request: request.reply(302, headers={"Location": request.path})
    assert "10 redirects" in pull("org/large", code=3).stderr
    hub.intercept = lambda request: request.reply(200, b"<html>Sign in</html>")
    assert "not that of a hub" in pull("org/large", code=3).stderr


def test_the_token_goes_only_to_the_hub(hub, new_hub, pull):
    other = new_hub()
    hub.files_at = hub.pages_at = other.url
    done = pull("org/mini", HF_TOKEN=TOKEN + "\n")
    assert {headers["Authorization"] for _, headers in hub.requests} == {f"Bearer {TOKEN}"}
    assert other.downloads() and any("cursor" in path for path, _ in other.requests)
    assert TOKEN not in "".join(path + str(headers) for path, headers in other.requests)
    hub.intercept = lambda request: request.reply(403, headers={"X-Error-Message": f"Bad {TOKEN}"})
    failed = pull("org/mini", HF_TOKEN=TOKEN, code=3)
    malformed = pull("org/mini", HF_TOKEN=TOKEN + "\r\nHost: x", code=2)
    assert TOKEN not in done.stdout + done.stderr + failed.stderr + malformed.stderr


def test_tls_is_verified_and_never_left(hub, new_hub, pull, identity):
    secure = new_hub(identity)
    trusted = {"HF_ENDPOINT": secure.url + "/", "CURL_CA_BUNDLE": str(identity[0])}
    assert "not trusted" in pull("org/large", HF_ENDPOINT=secure.url, code=3).stderr
    by_name = {"HF_ENDPOINT": secure.url.replace("127.0.0.1", "localhost")}
    assert "mismatch" in pull("org/large", **trusted | by_name, code=3).stderr
    assert secure.requests == []
    pull("org/large", **trusted)
    pull("org/large", HF_ENDPOINT=secure.url, SSL_CERT_FILE=str(identity[0]))
    for secure.files_at, secure.pages_at in ((hub.url, ""), ("", hub.url)):
        assert "not HTTPS" in pull("org/mini", **trusted, code=3).stderr
    assert hub.requests == []


@pytest.mark.parametrize(
    ("variable", "scheme", "secure"),
    [
        ("http_proxy", "", False),
        ("HTTPS_PROXY", "http://", True),
        ("https_proxy", "https://", True),
        ("ALL_PROXY", "socks5h://", True),
    ],
)
def test_proxies_as_curl_has_them(new_hub, pull, identity, variable, scheme, secure):
    hub = new_hub(identity if secure else None)
    handler = SocksProxy if "socks" in scheme else HttpProxy
    with Listener(handler, identity if scheme == "https://" else None) as proxy:
        variables = {"HF_ENDPOINT": hub.url, "CURL_CA_BUNDLE": str(identity[0]), "HF_TOKEN": TOKEN}
        variables[variable] = f"{scheme}me:p%40ss@{proxy.address}"
        pull("org/large", **variables, no_proxy="example.com,127.0.0.2/32")
        assert len(proxy.requests) == len(hub.requests) > 0
        for _, headers in proxy.requests:
            login = (
                headers["Login"] or base64.b64decode(headers["Proxy-Authorization"][6:]).decode()
            )
            assert login == "me:p@ss" and (TOKEN not in str(headers) or not secure)
        assert not any("Proxy-Authorization" in headers for _, headers in hub.requests)
        proxy.requests.clear()
        for exceptions in ("*", "example.com, 127.0.0.0/8"):
            pull("org/large", **variables, NO_PROXY=exceptions)
        assert proxy.requests == []


def test_a_terminal_gets_a_progress_bar(environment, tmp_path):
    reader, writer = pty.openpty()
    command = [ONNXD, "pull", "org/large", "--output-dir", tmp_path / "out"]
    with subprocess.Popen(command, stderr=writer, env=CLEAN_ENV | environment) as process:
        os.close(writer)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(reader, 4096):
                shown += data
    os.close(reader)
    assert process.returncode == 0 and b"%" in shown and b"of 1.1 MB model.onnx" in shown
