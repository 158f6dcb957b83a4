"""The response cache gives a reply again only where computing it would give the same."""

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton

from tests.e2e.event_streams import STORY, write_store
from tests.e2e.pipeline_models import chain
from tests.e2e.rest_client import call, write_files
from tests.e2e.serving_models import refused, scale
from tests.support.engine import text_model
from tests.support.server import Server, wait_until

CACHED = {"config.pbtxt": "response_cache { enable: true }"}
CACHE_BYTES = 1 << 20
X = np.array([[1, 2, 3]], np.float32)
COPY = "g (float[N] x) => (float[N] y) { y = Neg(x) }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = write_store(tmp_path_factory.mktemp("store"), "llama")
    (store / "llama" / "config.pbtxt").write_text(CACHED["config.pbtxt"])
    with Server(store, "--cache-config", f"local,size={CACHE_BYTES}") as running:
        yield running


def lookups(server, model):
    (stats,) = server.client.get_inference_statistics(model).model_stats
    return stats.inference_stats.cache_hit.count, stats.inference_stats.cache_miss.count


def test_an_equal_request_is_not_computed_again(server):
    server.add("double", scale(2), CACHED)
    for x in (X, X, X + 1, X):
        np.testing.assert_array_equal(server.infer("double", {"x": x})["y"], 2 * x)
    (stats,) = server.client.get_inference_statistics("double").model_stats
    times = stats.inference_stats
    assert (times.cache_hit.count, times.cache_miss.count, times.success.count) == (2, 2, 4)
    assert (stats.execution_count, stats.inference_count, times.compute_infer.count) == (2, 2, 2)
    assert times.cache_hit.ns > 0 and times.cache_miss.ns > 0
    assert server.metric("nv_cache_num_hits_per_model", model="double") == 2
    assert server.metric("nv_cache_num_misses_per_model", model="double") == 2
    assert server.client.get_model_config("double").config.response_cache.enable


def test_shapes_strings_and_requested_outputs_are_part_of_the_key(server):
    graph = """g (float[A,B] x, string[S] s) => (float[A,B] y, string[S] t) {
        y = Neg(x)
        t = Identity(s) }"""
    server.add("pair", text_model(graph), CACHED)
    words, split = np.array([b"ab", b"c"], object), np.array([b"a", b"bc"], object)
    for _ in range(2):
        assert server.infer("pair", {"x": X, "s": words})["t"].tolist() == words.tolist()
        assert server.infer("pair", {"x": X, "s": split})["t"].tolist() == split.tolist()
        assert server.infer("pair", {"x": X.T, "s": words})["y"].shape == (3, 1)
        only = [triton.InferRequestedOutput("y")]
        assert list(server.infer("pair", {"x": X, "s": words}, outputs=only)) == ["y"]
        top = [triton.InferRequestedOutput("y", class_count=1)]
        assert server.infer("pair", {"x": X, "s": words}, outputs=top)["y"][0].endswith(b":0")
    server.infer("pair", {"s": words, "x": X})
    assert lookups(server, "pair") == (6, 5)


def test_failures_and_models_that_do_not_ask_are_not_cached(server):
    server.add("plain", scale(2))
    server.add("strict", scale(2), CACHED)
    for _ in range(2):
        server.infer("plain", {"x": X})
        with refused("INVALID_ARGUMENT"):
            server.infer("strict", {"x": X.T})
    assert lookups(server, "plain") == lookups(server, "strict") == (0, 0)


def test_a_graph_that_draws_random_numbers_is_always_computed(server):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[1,3] x) => (float[1,3] y) { y = local.Noise(x) }
        <domain: "local", opset_import: ["" : 18]>
        Noise (a) => (b) { b = RandomUniformLike(a) }""")
    (finding,) = server.upload("noise", model, CACHED).report.findings
    assert "response_cache" in finding.message and "random" in finding.advice
    assert len({server.infer("noise", {"x": X})["y"].tobytes() for _ in range(3)}) == 3


def test_a_generator_is_cached_only_when_greedy_and_not_streamed(server):
    def complete(**options):
        body = {"model": "llama", "prompt": STORY, "max_tokens": 4, **options}
        reply = call(server, "POST", "/v1/completions", body)
        assert reply.status == 200
        return reply

    for _ in range(2):
        complete(temperature=1)
        complete(temperature=0, stream=True)
    assert lookups(server, "llama") == (0, 0)
    first, again = complete(temperature=0).json, complete(temperature=0).json
    assert (first["choices"], first["usage"]) == (again["choices"], again["usage"])
    assert complete(temperature=0, max_tokens=2).json["usage"]["completion_tokens"] == 2
    assert lookups(server, "llama") == (1, 2)


def test_the_least_recently_used_replies_make_way(server):
    server.add("large", text_model(COPY), CACHED)
    # An entry holds the input and the output, so three of these fit.
    a, b, c, d = (np.full(CACHE_BYTES // 28, n, np.float32) for n in range(4))
    for x in (a, b, c, a, d, a, np.zeros(CACHE_BYTES // 4, np.float32), a):
        np.testing.assert_array_equal(server.infer("large", {"x": x})["y"], -x)
        assert 0 < server.metric("onnxd_response_cache_bytes") <= CACHE_BYTES
    assert lookups(server, "large") == (3, 5)
    server.infer("large", {"x": b})
    assert lookups(server, "large") == (3, 6)


def test_a_reload_drops_a_versions_replies(start, tmp_path):
    folder = tmp_path / "store" / "m"
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(CACHED["config.pbtxt"])
    server = start("--response-cache-byte-size=100000", "--model-control-mode=explicit")
    for factor in (2, 3):
        (folder / "1" / "model.onnx").write_bytes(scale(factor).SerializeToString())
        server.client.load_model("m")
        wait_until(lambda: server.metric("onnxd_response_cache_bytes") == 0)
        np.testing.assert_array_equal(server.infer("m", {"x": X})["y"], factor * X)
        assert server.metric("onnxd_response_cache_bytes") > 0


def test_an_ensembles_replies_hold_only_for_its_members_versions(start, tmp_path):
    noise = text_model("g (float[N,3] x) => (float[N,3] y) { y = RandomUniformLike(x) }")
    cached = CACHED["config.pbtxt"]
    files = {"member/1/model.onnx": scale(2), "noise/1/model.onnx": noise}
    files["twice/config.pbtxt"] = chain("member", "member", more=cached)
    files["noisy/config.pbtxt"] = chain("member", "noise", more=cached)
    write_files(tmp_path / "store", files)
    server = start("--cache-config=local,size=100000")
    for _ in range(2):
        np.testing.assert_array_equal(server.infer("twice", {"IN": X})["OUT"], 4 * X)
    assert lookups(server, "twice") == (1, 1)
    assert server.metric("nv_inference_request_success", model="member") == 2
    server.add("member", scale(3))
    np.testing.assert_array_equal(server.infer("twice", {"IN": X})["OUT"], 9 * X)
    assert len({server.infer("noisy", {"IN": X})["OUT"].tobytes() for _ in range(3)}) == 3


def test_a_cache_larger_than_the_budget_fails_no_request(start):
    server = start("--cache-config=local,size=1000000000", "--memory-budget=32MiB")
    server.add("large", text_model(COPY), CACHED)
    for n in range(40):
        assert server.infer("large", {"x": np.full(1 << 18, n, np.float32)})["y"][-1] == -n
    assert 0 < server.metric("onnxd_response_cache_bytes") < 32 << 20


def test_without_the_flag_the_config_gets_a_warning(start):
    server = start()
    (finding,) = server.upload("double", scale(2), CACHED).report.findings
    assert finding.code == "config-ignored" and "--cache-config" in finding.advice
    server.infer("double", {"x": X})
    assert lookups(server, "double") == (0, 0)


@pytest.mark.parametrize(
    "other", ["sequence_batching {}", "model_transaction_policy { decoupled: true }"]
)
def test_sequences_and_decoupled_models_cannot_ask_for_it(server, other):
    report = server.check(scale(2), {"config.pbtxt": f"{CACHED['config.pbtxt']} {other}"})
    assert report.verdict == "rejected"
    assert any("response_cache" in finding.message for finding in report.findings)
