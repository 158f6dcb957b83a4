"""The calls that the server offers are pasted into real shells and interpreters."""

import json
from urllib.parse import quote

import numpy as np
import onnx
import pytest

from tests.e2e import pipeline_models, task_models
from tests.e2e.generating import place
from tests.e2e.pasting import paste, paste_all, printed_snippets
from tests.e2e.pipeline_models import ensemble, tensor
from tests.e2e.rest_client import call, onnxd, write_files
from tests.e2e.serving_models import make_identity, scale
from tests.support import tiny_generators
from tests.support.engine import text_model

ML = {"ai.onnx.ml": 3}


def zeros(*shape):
    return np.zeros(shape, np.float32)


def example_of(server, name):
    reply = call(server, "GET", f"/onnxd/v1/models/{quote(name, safe='')}/example")
    assert reply.status == 200, reply.body
    return reply.json


def outputs_of(server, name, every_client=False):
    """The outputs that curl gets. Python takes a second to start, so only some tests use it."""
    found = example_of(server, name)
    assert "problem" not in found["example"], found["example"]
    snippets = found["snippets"]
    assert all(len(snippet) < 2000 for snippet in snippets.values())
    if not every_client:
        del snippets["python"]
    return {output["name"]: output for output in paste_all(snippets)["curl"]["outputs"]}


# Each refuses the usual sizes and values, and has one output y. The last item is the shape of y,
# where only one is possible.
PICKY = {
    "flattened image": (
        """(float[N,C,H,W] x) => (float[N,2] y) {
          features = Conv(x, kernel)
          flat = Flatten(features)
          y = MatMul(flat, weights)""",
        {"kernel": zeros(2, 1, 3, 3), "weights": zeros(2 * 26 * 26, 2)},
        [1, 2],
    ),
    "mask over past and new tokens": (
        """(float[N,S,4] x, float[N,P,4] memory, float[N,T,1] mask) => (float[N,T,5] y) {
          all = Concat <axis = 1> (memory, x)
          y = Concat <axis = 2> (all, mask)""",
        {},
        None,
    ),
    "unstated width": (
        "(float[N,F] x) => (float[N,2] y) { y = MatMul(x, weights)",
        {"weights": zeros(37, 2)},
        [1, 2],
    ),
    "one name for two sizes": (
        """(float[N,F] a, float[N,F] b) => (float[N,2] y) {
          left = MatMul(a, narrow)
          right = MatMul(b, wide)
          y = Add(left, right)""",
        {"narrow": zeros(11, 2), "wide": zeros(53, 2)},
        [1, 2],
    ),
    "one token type": (
        "(int64[N,S] segments) => (float[N,S,4] y) { y = Gather(table, segments)",
        {"table": zeros(1, 4)},
        [1, 16, 4],
    ),
    "long signal": (
        "(float[N,1,T] x) => (float[N,1,F] y) { y = Conv(x, kernel)",
        {"kernel": zeros(1, 1, 400)},
        None,
    ),
    "shape as an input": (
        "(float[2,6] x, int64[3] shape) => (float[A,B,C] y) { y = Reshape(x, shape)",
        {},
        None,
    ),
    "divisor": (
        "(int32[N] x, int32[N] type) => (int32[N] y) { y = Div(x, type)",
        {},
        [1],
    ),
    "number as text": (
        "(string[N] x) => (float[N] y) { y = Cast <to = 1> (x)",
        {},
        [1],
    ),
    "categories in columns": (
        """(string[N,1] city, string[N,1] size) => (float[N,1,4] y) {
          both = Concat <axis = 1> (city, size)
          first, second = Split <axis = 1> (both)
          a = ai.onnx.ml.OneHotEncoder <cats_strings = ["Rome", "Oslo"], zeros = 0> (first)
          b = ai.onnx.ml.OneHotEncoder <cats_strings = ["it's big", "small"], zeros = 0> (second)
          y = Concat <axis = 2> (a, b)""",
        {},
        [1, 1, 4],
    ),
    "rows of a known size": (
        "(float[N,3] x) => (float[3,3] y) { y = MatMul(weights, x)",
        {"weights": zeros(3, 13)},
        [3, 3],
    ),
}


@pytest.mark.parametrize("name", PICKY)
def test_a_model_that_refuses_the_usual_inputs_gets_others(server, name):
    graph, initializers, shape = PICKY[name]
    server.add(name, text_model(f"g {graph} }}", initializers=initializers, domains=ML))
    y = outputs_of(server, name)["y"]
    assert y["data"] and shape in (None, y["shape"])


def test_a_scalar_takes_the_constant_that_the_graph_compares_it_with(server):
    graph = "g (int64 rate) => (bool y) { wanted = Constant <value_int = 22050> () "
    server.add("rate", text_model(graph + "y = Equal(rate, wanted) }"))
    assert outputs_of(server, "rate")["y"]["data"] == [True]


def test_a_decoder_on_tensors_starts_with_an_empty_past(server, tmp_path):
    server.add("decoder", (tiny_generators.llama(tmp_path) / "model.onnx").read_bytes())
    assert outputs_of(server, "decoder", every_client=True)["logits"]["shape"][:2] == [1, 16]


def test_an_encoded_image_is_sent_where_the_graph_decodes_one(server):
    graph = "g (uint8[B] file) => (uint8[H,W,3] y) { y = ImageDecoder(file) }"
    server.add("decodes", text_model(graph, opset=20))
    assert outputs_of(server, "decodes")["y"]["shape"] == [32, 32, 3]


def lock():
    """It needs a shape that ends in 91, which is no size of an input."""
    graph = """g (float[A,89] x, int64[2] shape) => (float[B,91] y) {
      turned = Reshape(x, shape)
      y = Concat <axis = 0> (turned, row) }"""
    return text_model(graph, initializers={"row": zeros(1, 91)})


def test_where_nothing_is_accepted_the_snippets_say_so(server, tmp_path):
    graph = "g (int64[1] i) => (float[1] y) { at = Sub(i, key) y = Gather(table, at) }"
    secrets = {"key": np.array([1 << 40]), "table": zeros(1)}
    onnx.save(text_model(graph, initializers=secrets), tmp_path / "locked.onnx")
    text = onnxd("upload", tmp_path / "locked.onnx", server=server).stdout
    assert "No inputs are known to work" in text
    found = example_of(server, "locked")
    assert "Gather" in found["example"]["problem"]
    assert all(each.startswith("# These inputs are a guess") for each in found["snippets"].values())


def test_a_sample_leads_the_way(server):
    inputs = {"x": zeros(91, 89), "shape": np.array([89, 91])}
    files = {
        f"test_data_set_0/input_{i}.pb": onnx.numpy_helper.from_array(array).SerializeToString()
        for i, array in enumerate(inputs.values())
    }
    server.add("sampled", lock(), files)
    assert outputs_of(server, "sampled")["y"]["shape"] == [90, 91]


@pytest.mark.parametrize("half", ["float", "float16", "bfloat16"])
def test_every_type_arrives_with_its_values_however_large(server, half):
    expected = {"int64": 1, "int8": 1, "uint16": 1, "uint64": 1, "double": 1, half: 1}
    expected |= {"bool": True, "string": "example"}
    inputs = ", ".join(f"{kind}[2,1001] {kind}_mask" for kind in expected)
    outputs = ", ".join(f"{kind}[2,1001] {kind}_out" for kind in expected)
    body = " ".join(f"{kind}_out = Identity({kind}_mask)" for kind in expected)
    server.add(half, text_model(f"g ({inputs}) => ({outputs}) {{ {body} }}"))
    got = outputs_of(server, half, every_client=True)
    assert {name: out["data"] for name, out in got.items()} == {
        f"{kind}_out": [value] * 2002 for kind, value in expected.items()
    }


def test_names_stay_text(server, tmp_path):
    model = text_model(
        "g (float[N,3,H,W] x, bool flag) => (float[N,3,1,1] y) { y = GlobalMaxPool(x) }"
    )
    model.graph.input[1].name = f'it\'s "$(touch {tmp_path}/run)" `a` \\ %s /\n<b> \x1b[31m é😀'
    name = '-a b\'s "ü" $HOME?#%41'
    server.add(name, model)
    assert outputs_of(server, name, every_client=True)["y"]["data"] == [0, 0, 0]
    assert not (tmp_path / "run").exists()


def test_a_config_gives_the_shapes(server):
    config = f"""max_batch_size: 4
        input [ {tensor("x", [7, 5], more="reshape { shape: [ 35 ] }")} ]"""
    model = text_model("g (float[N,F] x) => (float[N,F] y) { y = Relu(x) }")
    server.add("configured", model, {"config.pbtxt": config})
    assert example_of(server, "configured")["example"]["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [1, 7, 5], "values": [0]}
    ]
    assert outputs_of(server, "configured")["y"]["shape"] == [1, 35]


def test_what_the_protocol_cannot_carry_is_left_out(server):
    graph = """g (float[2] x) => (float[2] y, seq(float[2]) all) {
      y = Relu(x)
      all = SequenceConstruct(x) }"""
    server.add("lists", text_model(graph))
    assert list(outputs_of(server, "lists", every_client=True)) == ["y"]
    server.add(
        "listed", text_model("g (seq(float[2]) all) => (int64 y) { y = SequenceLength(all) }")
    )
    found = example_of(server, "listed")
    assert "snippets" not in found and 'carry input "all"' in found["example"]["problem"]


def test_sequences_and_ensembles(server):
    server.add("total", pipeline_models.accumulator(), {"config.pbtxt": pipeline_models.stateful()})
    assert outputs_of(server, "total", every_client=True)["y"]["data"] == [0, 0, 0]
    config = ensemble(
        ("total", {"x": "IN"}, {"y": "OUT"}),
        inputs=[tensor("IN", [-1, -1])],
        outputs=[tensor("OUT", [-1, -1])],
    )
    place(server, "totals", lambda folder: write_files(folder, {"config.pbtxt": config}))
    server.client.load_model("totals")
    assert outputs_of(server, "totals")["OUT"]["shape"] == [1, 3]


def test_an_ensemble_that_takes_an_image_file(server):
    task_models.add_folder(server, "colours", task_models.image_classifier())
    config = ensemble(
        ("colours", {"image": "FILE"}, {"label": "LABEL"}),
        inputs=[tensor("FILE", [-1], "STRING")],
        outputs=[tensor("LABEL", [-1, -1], "STRING")],
    )
    place(server, "labels", lambda folder: write_files(folder, {"config.pbtxt": config}))
    server.client.load_model("labels")
    assert outputs_of(server, "labels", every_client=True)["LABEL"]["data"]


@pytest.mark.parametrize(
    "kind", ["embedder", "reranker", "classifier", "tagger", "image_classifier", "detector"]
)
def test_tasks(server, kind):
    task_models.add_folder(server, kind, getattr(task_models, kind)())
    assert "task" in example_of(server, kind)["snippets"]
    assert outputs_of(server, kind, every_client=kind == "detector")


@pytest.mark.parametrize("kind", ["llama", "whisper"])
def test_generators(server, tmp_path, kind):
    onnxd("upload", getattr(tiny_generators, kind)(tmp_path / kind), server=server)
    assert "text_output" in outputs_of(server, kind, every_client=kind == "llama")


def test_every_command_offers_the_inputs_that_were_found(server, tmp_path):
    graph, initializers, shape = PICKY["unstated width"]
    path = tmp_path / "wide.onnx"
    onnx.save(text_model(f"g {graph} }}", initializers=initializers), path)
    local = onnxd("check", path).stdout.replace("127.0.0.1:8000", server.http_address)
    texts = [local, onnxd("check", path, server=server).stdout]
    texts += [
        onnxd("upload", path, server=server).stdout,
        onnxd("models", "wide", server=server).stdout,
    ]
    snippets = [printed_snippets(text)["curl"] for text in texts]
    snippets.append(
        call(server, "PUT", "/onnxd/v1/models/wide", path.read_bytes()).json["snippets"]["curl"]
    )
    for snippet in snippets:
        assert paste("curl", snippet)["outputs"][0]["shape"] == shape
    assert "float32[1,37]" in onnxd("bench", path, "--runs=1").stdout


def test_a_check_offers_a_call_to_a_large_model_of_plain_inputs(server, tmp_path):
    graph = "g (float[N,4096] x) => (float[N,4100] y) { y = MatMul(x, w) }"
    path = tmp_path / "large.onnx"
    onnx.save(text_model(graph, initializers={"w": zeros(4096, 4100)}), path)
    text = onnxd("check", path).stdout.replace("127.0.0.1:8000", server.http_address)
    assert "guess" not in text
    onnxd("upload", path, server=server)
    assert paste("curl", printed_snippets(text)["curl"])["outputs"][0]["shape"] == [1, 4100]


def test_a_check_prints_nothing_but_its_json_and_runs_nothing_huge(tmp_path):
    folder = write_files(tmp_path / "m", {"model.onnx": scale(), "config.pbtxt": 'name: "m"'})
    assert "problem" not in json.loads(onnxd("check", folder, "--json").stdout)["example"]
    graph = "g (float[65536,65536] x) => (float[65536,65536] y) { y = Relu(x) }"
    onnx.save(text_model(graph), tmp_path / "huge.onnx")
    assert json.loads(onnxd("check", tmp_path / "huge.onnx", "--json").stdout)["example"]["problem"]


def test_a_canary_is_called_by_its_version(server, tmp_path):
    server.add("tried", scale())
    onnx.save(
        text_model("g (int64[2] other) => (int64[2] y) { y = Neg(other) }"), tmp_path / "m.onnx"
    )
    done = onnxd(
        "upload", tmp_path / "m.onnx", "--name=tried", "--canary=1", "--json", server=server
    )
    assert paste_all(json.loads(done.stdout)["snippets"])["curl"]["model_version"] == "2"


def test_the_search_is_not_counted_and_follows_the_version(server):
    server.add("quiet", scale())
    assert example_of(server, "quiet")["example"]["inputs"][0]["shape"] == [1, 3]
    (stats,) = call(server, "GET", "/v2/models/quiet/stats").json["model_stats"]
    assert stats["inference_count"] == stats["execution_count"] == 0
    server.add("quiet", text_model("g (float[5] x) => (float[5] y) { y = Relu(x) }"))
    assert example_of(server, "quiet")["example"]["inputs"][0]["shape"] == [5]
    assert call(server, "GET", "/onnxd/v1/models/absent/example").status == 404


def test_on_demand_only_the_example_loads_a_model(start, tmp_path):
    store = write_files(tmp_path / "store", {"lazy/1/model.onnx": scale()})
    server = start("--model-control-mode=on-demand", repository=store)
    assert "curl" not in onnxd("models", "lazy", server=server).stdout
    assert outputs_of(server, "lazy")["y"]["shape"] == [1, 3]


def test_tokens_and_mutual_tls(start, tmp_path):
    own, friend = make_identity(tmp_path, "own"), make_identity(tmp_path, "it's mine")
    tokens = {
        "ONNXD_ADMIN_TOKEN": "admin-token-for-tests",
        "ONNXD_INFERENCE_TOKEN": "token-for-tests",
    }
    write_files(tmp_path / "store", {"guarded/1/model.onnx": scale()})
    flags = ["--tls-cert-file", own[0], "--tls-key-file", own[1], "--tls-client-ca-file", friend[0]]
    server = start(*flags, env=tokens)
    flags = ["--tls-ca-file", own[0], "--tls-cert-file", friend[0], "--tls-key-file", friend[1]]
    text = onnxd("models", "guarded", *flags, server=server, env=tokens).stdout
    assert "token-for-tests" not in text
    snippets = printed_snippets(text)
    assert list(snippets) == ["curl", "python", "grpcurl"]
    del tokens["ONNXD_ADMIN_TOKEN"]
    assert paste_all(snippets, tokens)["curl"]["outputs"][0]["data"] == [0, 0, 0]


def test_the_demo_call_has_the_token(start):
    token = {"ONNXD_INFERENCE_TOKEN": "token-for-tests"}
    log = start("--demo", env=token).log
    snippet = log[log.index("curl ") : log.index("]}]}'") + len("]}]}'")]
    assert ["seven"] in [output["data"] for output in paste("curl", snippet, token)["outputs"]]
