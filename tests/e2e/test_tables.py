"""`POST /v1/models/NAME:predict` with rows, records and CSV."""

import csv
import gzip
import http.client
import io
import json
import unicodedata

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.e2e.rest_client import call, shell
from tests.e2e.serving_models import FOREVER, counter, occupied, scale
from tests.support.engine import text_model
from tests.support.oracle import expected
from tests.support.server import wait_until

IRIS = load_iris()
X = IRIS.data.astype(np.float32)
SPECIES = IRIS.target_names[IRIS.target]
COLUMNS = ["sepal length", "sepal width", "petal length", "petal width"]
ROWS = IRIS.data[::25].tolist()

# The model "echo" gives back what it was given, so the table itself is the expected answer.
ECHO = """g (string[N] city, int64[N,1] rooms, float[N,1] área, bool[N] lift)
       => (string[N] a, int64[N,1] b, float[N,1] c, bool[N] d) {
    a = Identity(city)  b = Identity(rooms)  c = Identity(área)  d = Identity(lift)
}""".replace("área", '"área"')
HEADER = ["city", "rooms", "área", "lift"]
HOUSES = [
    ["Zürich", 3, 1250.5, True],
    ['A "b", c;\nd', 12, -0.25, False],
    ["東京 🏠", 1, 7.0, True],
]


def identity(tensor):
    return text_model(f"g ({tensor} x) => ({tensor} y) {{ y = Identity(x) }}")


def settings(columns):
    return {"onnxd.json": json.dumps({"columns": columns})}


def post(server, model, body, content_type=None, **headers):
    """A list is sent as the instances."""
    body = {"instances": body} if isinstance(body, list) else body
    body = body.encode() if isinstance(body, str) else body
    headers |= {"Content-Type": content_type} if content_type else {}
    return call(server, "POST", f"/v1/models/{model}:predict", body, headers)


def predict(server, model, body, content_type=None):
    reply = post(server, model, body, content_type)
    assert reply.status == 200, reply.body
    return reply.json


def as_csv(rows, end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator=end, **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture(scope="module")
def classifier():
    return LogisticRegression(max_iter=500).fit(X, SPECIES)


@pytest.fixture(scope="module", autouse=True)
def models(server, classifier):
    server.add("iris", to_onnx(classifier, X), settings(COLUMNS))
    server.add("unnamed", to_onnx(classifier, X))
    server.add("echo", text_model(ECHO))
    server.add("double", scale(2))
    server.add("one", identity("float[N]"))


RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]
IRIS_BODIES = {
    "rows": ROWS,
    "inputs": {"inputs": ROWS, "signature_name": "serving_default"},
    "records": [{"id": {"a": [1]}, **dict(reversed(record.items()))} for record in RECORDS],
    "records of lists": [{key: [value] for key, value in record.items()} for record in RECORDS],
    "named input": [{"X": row} for row in ROWS],
    "csv": as_csv([["id", *COLUMNS[::-1]], *(["r", *row[::-1]] for row in ROWS)]),
}


@pytest.mark.parametrize(
    ("model", "body"),
    [
        *(pytest.param("iris", body, id=name) for name, body in IRIS_BODIES.items()),
        ("unnamed", ROWS),
        ("unnamed", IRIS_BODIES["named input"]),
        pytest.param("unnamed", as_csv([list("abcd"), *ROWS]), id="by position"),
        pytest.param(
            "unnamed",
            as_csv([["", 0, 1, 2, 3], *([i, *row] for i, row in enumerate(ROWS))]),
            id="as pandas writes an array",
        ),
    ],
)
def test_a_classifier_agrees_with_scikit_learn(server, classifier, model, body):
    answer = predict(server, model, body)
    assert answer["predictions"] == classifier.predict(ROWS).tolist()
    assert answer["classes"] == classifier.classes_.tolist()
    np.testing.assert_allclose(answer["probabilities"], classifier.predict_proba(ROWS), atol=1e-5)


LABEL_FILE = {
    "config.pbtxt": """max_batch_size: 4
        output [{name: "%s"}, {name: "%s" dims: 3 label_filename: "names.txt"}]""",
    "names.txt": "low\nmid\nhigh\n",
}


@pytest.mark.parametrize(
    ("options", "labelled", "classes"),
    [
        ({}, None, [3, 5, 7]),
        ({"zipmap": False}, None, None),
        ({"zipmap": False, "output_class_labels": True}, None, [3, 5, 7]),
        ({}, ("output_label", "output_probability"), ["low", "mid", "high"]),
        ({"zipmap": False}, ("label", "probabilities"), ["low", "mid", "high"]),
    ],
)
def test_where_classes_come_from(server, options, labelled, classes):
    fitted = LogisticRegression(max_iter=500).fit(X, 2 * IRIS.target + 3)
    name = f"classes{len(server.models())}"
    files = labelled and LABEL_FILE | {"config.pbtxt": LABEL_FILE["config.pbtxt"] % labelled}
    server.add(name, to_onnx(fitted, X, options=options), files)
    for rows in (ROWS, ROWS[:3], ROWS[:1]):
        answer = predict(server, name, rows)
        chosen = fitted.predict_proba(rows).argmax(1)
        assert answer["predictions"] == [(classes or [3, 5, 7])[i] for i in chosen]
        assert answer.get("classes") == classes
        np.testing.assert_allclose(answer["probabilities"], fitted.predict_proba(rows), atol=1e-5)


def test_a_label_file_makes_scores_a_classifier(server):
    config = 'output [{name: "y" label_filename: "names.txt"}]'
    server.add("scores", scale(1), {"config.pbtxt": config, "names.txt": "ash\nelm\noak"})
    assert predict(server, "scores", [[0, 0.25, 0.75], [1, 0, 0], [None, 0, 1]]) == {
        "predictions": ["oak", "ash", None],
        "probabilities": [[0, 0.25, 0.75], [1, 0, 0], [None, 0, 1]],
        "classes": ["ash", "elm", "oak"],
    }


@pytest.mark.parametrize("targets", [X[:, 0], X[:, :2]], ids=["one target", "two"])
def test_a_regressor_agrees_with_scikit_learn(server, targets):
    fitted = LinearRegression().fit(X[:, 2:], targets)
    server.add("regressor", to_onnx(fitted, X[:, 2:]))
    answer = predict(server, "regressor", X[:5, 2:].tolist())
    assert list(answer) == ["predictions"]
    np.testing.assert_allclose(
        np.float32(answer["predictions"]), fitted.predict(X[:5, 2:]), 1e-5, strict=True
    )


def test_distances_are_not_called_probabilities(server):
    model = to_onnx(KMeans(3, n_init=1, random_state=0).fit(X), X)
    server.add("clusters", model)
    labels, scores = expected(model, {"X": np.float32(ROWS)})
    answer = predict(server, "clusters", ROWS)
    assert list(answer) == ["predictions"]
    assert [row["label"] for row in answer["predictions"]] == labels.tolist()
    np.testing.assert_allclose([row["scores"] for row in answer["predictions"]], scores, atol=1e-3)


def test_a_pipeline_with_inputs_of_two_types(server):
    table = np.array(
        [[s, *row] for s, row in zip(SPECIES.tolist(), X[:, :2].tolist(), strict=True)], object
    )
    prepare = make_column_transformer((OneHotEncoder(), [0]), ("passthrough", [1, 2]))
    fitted = make_pipeline(prepare, LinearRegression()).fit(table, X[:, 3])
    types = [
        ("kind", data_types.StringTensorType([None, 1])),
        ("sizes", data_types.FloatTensorType([None, 2])),
    ]
    server.add("pipeline", to_onnx(fitted, initial_types=types))
    rows = table[::40].tolist()
    for body in (
        rows,
        [[row[0], row[1:]] for row in rows],
        [{"sizes": row[1:], "kind": row[0]} for row in rows],
        as_csv([["kind", "length", "width"], *rows]),
    ):
        answer = predict(server, "pipeline", body)["predictions"]
        np.testing.assert_allclose(answer, fitted.predict(table[::40]), atol=1e-4)
    post(server, "pipeline", "a,b,kind\n1,2,3").assert_error(400, '"kind" must be column 1')


def test_columns_keep_the_names_that_the_exporter_changed(server):
    names = ["length (cm)", "2nd-width"]
    prepare = make_column_transformer(("passthrough", [0, 1]))
    fitted = make_pipeline(prepare, LinearRegression()).fit(X[:, :2], X[:, 3])
    types = [(name, data_types.FloatTensorType([None, 1])) for name in names]
    model = to_onnx(fitted, initial_types=types)
    assert not {each.name for each in model.graph.input} & set(names)
    server.add("renamed", model)
    for body in ([{names[1]: 3, names[0]: 5}], as_csv([names[::-1], [3, 5]])):
        answer = predict(server, "renamed", body)["predictions"]
        np.testing.assert_allclose(answer, fitted.predict([[5, 3]]), atol=1e-4)


def test_instances_of_higher_rank(server):
    model = text_model("g (float[N,2,W] x) => (float[N,W,2] y) { y = Transpose<perm=[0,2,1]>(x) }")
    server.add("images", model)
    x = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    flat = x.reshape(4, 6).tolist()
    for body in (x.tolist(), [{"x": row} for row in x.tolist()], flat, as_csv(["abcdef", *flat])):
        assert predict(server, "images", body) == {"predictions": x.transpose(0, 2, 1).tolist()}
    post(server, "images", [[[1], [2]], [[1, 2], [3, 4]]]).assert_error(400, "row 2", "[2,1]")
    post(server, "images", [[[1], [2, 3]]]).assert_error(400, "row 1", "differ in length")
    post(server, "images", "a,b,c\n1,2,3").assert_error(400, "[2,?]", "3 values")


def echoed(rows):
    return {"predictions": [dict(zip("abcd", row, strict=True)) for row in rows]}


def test_one_input_a_column(server):
    records = [dict(zip(HEADER, row, strict=True)) for row in HOUSES]
    assert predict(server, "echo", records) == predict(server, "echo", HOUSES) == echoed(HOUSES)
    gaps = echoed([["", 2**63 - 1, None, False]])
    assert predict(server, "echo", [[None, 2**63 - 1, None, 0]]) == gaps
    assert predict(server, "echo", as_csv([HEADER, ["", 2**63 - 1, "", 0]])) == gaps


def test_an_empty_cell_is_nan(server):
    server.add("gaps", text_model("g (float[N,2] x) => (bool[N,2] y) { y = IsNaN(x) }"))
    wanted = {"predictions": [[False, True], [True, True], [True, False]]}
    assert predict(server, "gaps", "a,b\n1,\n,\nNaN,inf\n,\n") == wanted
    assert predict(server, "gaps", [[1, None], [None, None], [np.nan, np.inf]]) == wanted
    assert predict(server, "one", 'x\n1\n""\n2\n\n\n') == {"predictions": [1, None, 2]}


CLEAN = as_csv([HEADER, *HOUSES])
SEMICOLONS = as_csv([HEADER, *HOUSES], delimiter=";")
TABS = as_csv([HEADER, *HOUSES], delimiter="\t", end="\r\n")
SAVED_FORMS = {
    "clean": CLEAN,
    "crlf": as_csv([HEADER, *HOUSES], end="\r\n"),
    "cr": as_csv([HEADER, *HOUSES], end="\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1),
    "no final line end": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n   \n", 2) + "\n\n",
    "rows of separators": ",,,\n" + CLEAN + ',,,\n"","","",""\n',
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": ("\ufeff" + TABS).encode("utf-16-le"),
    "big-endian utf-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas with tabs": TABS.replace(".", ","),
    "commas in names": as_csv(
        [[*row, "a, b, c, d, e"] for row in [HEADER, *HOUSES]], delimiter=";"
    ),
    "sep line": "sep=|\r\n" + as_csv([HEADER, *HOUSES], delimiter="|"),
    "all quoted": as_csv([HEADER, *HOUSES], quoting=csv.QUOTE_ALL),
    "spaces": CLEAN.replace(",", " , ", 6).replace('"A', ' "A').replace('d"', 'd" '),
    "capitals": CLEAN.replace(",".join(HEADER), ",".join(HEADER).upper()).replace("True", "TRUE"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "trailing separator": as_csv([[*row, ""] for row in [HEADER, *HOUSES]]),
    "other order": as_csv([row[::-1] for row in [HEADER, *HOUSES]]),
    "exponents": CLEAN.replace("1250.5", "1.2505E+03").replace(",12,", ",12.0,"),
    "other encoding in an unused column": as_csv([[*row, "?"] for row in [HEADER, *HOUSES]])
    .encode()
    .replace(b"?", b"\xe9"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_csv_as_spreadsheets_save_it(server, form):
    for content_type in ("text/csv; charset=utf-8", "application/vnd.ms-excel", None):
        assert predict(server, "echo", SAVED_FORMS[form], content_type) == echoed(HOUSES)


TOP = "city,rooms,área,lift\n"
TOP_SEMICOLONS = TOP.replace(",", ";")


@pytest.mark.parametrize(
    ("model", "body", "words"),
    [
        ("echo", "lift,town\n1,a", ['lacks the columns "city", "rooms", "área"', '"town"']),
        ("echo", [{"lift": 1}], ["instances[0]", 'lacks the columns "city", "rooms", "área"']),
        ("iris", [RECORDS[0], {"petal width": 1}], ["row 2", *COLUMNS[:3]]),
        ("unnamed", RECORDS, ['"columns" in onnxd.json']),
        ("unnamed", "a,b,c,d,e\n1,2,3,4,5", ["4 columns by position", "names 5"]),
        ("unnamed", ",a,b,c\n0,1,2,3", ["4 columns by position", "names 3"]),
        ("unnamed", as_csv(ROWS), ["row 1", "expected a header"]),
        ("echo", "Report,,,\n\n" + CLEAN, ["row 1", '"Report"', "no title"]),
        ("echo", "City," + CLEAN.replace("city", "CITY"), ['"city" twice']),
        ("echo", TOP + "a,1,2,1\n\nb,,2,1", ['row 4, column "rooms"', "integer", "no value"]),
        ("echo", TOP + "a,1.5,2,1", ['row 2, column "rooms"', "1.5"]),
        ("echo", TOP + "a,9223372036854775808,2,1", ['row 2, column "rooms"', "int64"]),
        ("echo", TOP + "a,1,#DIV/0!,1", ['row 2, column "área"', "#DIV/0!"]),
        ("echo", TOP + "a,1,1e39,1", ['row 2, column "área"', "float32"]),
        ("echo", TOP + "a,1,1e999,1", ['row 2, column "área"', "too large"]),
        ("echo", TOP + "a,1,2,2", ['row 2, column "lift"', "true or false"]),
        ("echo", TOP + 'a,1,"1,5",1', ['row 2, column "área"', "decimal commas"]),
        ("echo", TOP + "a,1,1,5,1", ["row 2 has 5 cells", "has 4"]),
        ("echo", TOP + "a,1", ["row 2 has 2 cells"]),
        ("echo", TOP + 'a,1,"2,1\nb,1,2,1', ["row 2, column 3", "never closed"]),
        ("echo", TOP + '"a"b,1,2,1', ["row 2, column 1", "closing quote"]),
        ("echo", TOP_SEMICOLONS + "a;1;1.234,5;1", ['row 2, column "área"', "Thousands"]),
        ("echo", TOP_SEMICOLONS + "a;1;2,5;1\nb;1;1.234;1", ["row 3", "row 2 has a comma"]),
        ("echo", TOP_SEMICOLONS + "a;1.000;2;1", ['row 2, column "rooms"', "thousands"]),
        ("echo", TOP.encode() + b"Z\xfcrich,1,2,1", ['row 2, column "city"', "not UTF-8"]),
        ("echo", (TOP + "a,1,2,1").encode("cp1252"), ['lacks the column "área"', "not UTF-8"]),
        ("echo", CLEAN.encode("utf-16-le"), ["byte-order mark"]),
        ("echo", CLEAN.encode("utf-16")[:-1], ["middle of a character"]),
        ("echo", b"PK\x03\x04\x14\x00", ["workbook"]),
        ("echo", TOP, ["one line"]),
        ("echo", TOP + ",,,\n", ["no rows"]),
        ("one", "x\n1\n\n2", ["row 3 is blank"]),
        ("echo", b"", ["empty"]),
        ("echo", [], ["no rows"]),
        ("echo", [["a", None, 2, True]], ['row 1 (instances[0]), column "rooms"', "no value"]),
        ("echo", [[5, 1, 2, True]], ['column "city"', "expected a string"]),
        ("echo", [["a", 1]], ["row 1", "too few"]),
        ("echo", [["a", 1, 2, True, 5]], ["row 1", "too many"]),
        ("iris", [ROWS[0], [1, 2, "x", 4]], ['row 2 (instances[1]), column 3 ("petal length")']),
        ("iris", [ROWS[0], [1, 2, 3]], ["row 2", "expected 4 values, but got 3"]),
        ("iris", [RECORDS[0] | {"sepal width": [1, 2]}], ['column "sepal width"', "1 value"]),
        ("one", '{"instances": [{"x": 1, "x": 2}]}', ['"x" twice']),
        ("one", '{"instances": [1, 2,]}', ["malformed JSON"]),
        ("one", '{"instances": [' + "[" * 200 + "]" * 200 + "]}", ["nested"]),
        ("one", {"inputs": {"x": [1]}}, ['"inputs" is not a list']),
        ("one", {"rows": [1]}, ['"instances" is missing']),
        ("one", "[1, 2]", ['{"instances": [...]}']),
        ("one", '{"instances": [1]}'.encode("utf-16"), ["JSON", "UTF-8"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refusal_names_the_cause(server, model, body, words):
    post(server, model, body).assert_error(400, *words)


def test_what_curl_sends(server, tmp_path):
    (tmp_path / "t.csv").write_text("a,b,c\n1,2,3\n")

    def curl(options):
        url = f"http://{server.http_address}/v1/models/double:predict"
        return json.loads(shell(f"curl -sS {url} {options}", tmp_path))

    for options in (
        "--data-binary @t.csv",
        "--data-binary @t.csv -H 'Content-Type: text/csv'",
        """-d '{"instances": [[1, 2, 3]]}'""",
    ):
        assert curl(options) == {"predictions": [[2, 4, 6]]}
    for options in ("-d @t.csv", "-F file=@t.csv", "--data-binary t.csv"):
        assert "--data-binary @FILE" in curl(options)["error"]
    assert "text/csv" in curl("--data-binary @t.csv -H 'Content-Type: application/json'")["error"]


@pytest.mark.parametrize(
    ("name", "tensor", "config", "runs"),
    [
        ("limited", "float[N,3]", "max_batch_size: 8", 126),
        ("single", "float[1,3]", None, 1002),
        ("pairs", "float[2,3]", None, 501),
    ],
)
def test_a_table_is_split_to_fit_the_batch_size(server, name, tensor, config, runs):
    server.add(name, identity(tensor), config and {"config.pbtxt": config})
    rows = np.arange(3006).reshape(-1, 3).tolist()
    assert predict(server, name, rows) == {"predictions": rows}
    assert server.metric("nv_inference_request_success", model=name) == runs


def test_models_whose_tensors_are_not_rows(server):
    server.add("triples", identity("float[3,1]"))
    post(server, "triples", [1, 2]).assert_error(400, "fixed at 3", "got 2")
    server.add("sum", text_model("g (float[N] x) => (float y) { y = ReduceSum<keepdims=0>(x) }"))
    post(server, "sum", [1, 2]).assert_error(400, 'output "y"', "2 rows", "/v2/")
    server.add("scalar", counter())
    assert predict(server, "scalar", "n\n3\n0\n5") == {"predictions": [3, 0, 5]}


def test_a_failed_run_names_its_rows(server):
    graph = "g (int64[1] x) => (float[1] y) { y = Gather(table, x) }"
    server.add("lookup", text_model(graph, initializers={"table": np.float32([4, 5])}))
    post(server, "lookup", [0, 1, 9, 0]).assert_error(400, "data row 3")


def test_an_optional_input_is_not_ignored(server):
    graph = "g (float[N] x, float k) => (float[N] y) { y = Mul(x, k) }"
    config = {"config.pbtxt": 'input [{name: "k" optional: true}]'}
    server.add("optional", text_model(graph, initializers={"k": np.float32(2)}), config)
    assert predict(server, "optional", [{"x": 4}]) == {"predictions": [8]}
    for body in ([{"x": 4, "k": 3}], "x,k\n4,3"):
        post(server, "optional", body).assert_error(400, '"k" is an optional input')


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (scale(), '2 names, but input "x" is [?,3]'),
        (identity("float[N,2,2]"), "[?,2,2]"),
        (text_model(ECHO), "4 inputs"),
    ],
    ids=["count", "rank", "inputs"],
)
def test_columns_that_do_not_fit_refuse_the_model(server, model, words):
    report = server.upload("misfit", model, settings(["a", "b"])).report
    (finding,) = report.findings
    assert (report.verdict, finding.code) == ("rejected", "config-mismatch")
    assert "onnxd.json" in finding.place and words in finding.message


def test_a_large_compressed_table(server):
    rows = np.arange(150_000).reshape(-1, 3)
    body = gzip.compress(as_csv(["abc", *rows.tolist()]).encode(), 1)
    reply = post(server, "double", body, **{"Content-Encoding": "gzip", "Accept-Encoding": "gzip"})
    assert json.loads(gzip.decompress(reply.body)) == {"predictions": (2 * rows).tolist()}


def test_tokens_memory_and_statistics(start):
    env = {"ONNXD_INFERENCE_TOKEN": "secret"}
    server = start("--memory-budget=64MiB", "--max-request-bytes=8000000", env=env, token="secret")
    server.add("words", identity("string[N]"))
    token = {"Authorization": "Bearer secret"}
    post(server, "words", ["a"]).assert_error(401)
    post(server, "absent", ["a"], **token).assert_error(404, "absent")
    post(server, "words", [1], **token).assert_error(400)
    post(server, "words", "a\n" * 2_500_000, **token).assert_error(503, "--memory-budget")
    assert post(server, "words", ["a", "b"], **token).json == {"predictions": ["a", "b"]}
    assert server.metric("nv_inference_request_failure", model="words") == 2
    assert server.metric("nv_inference_request_success", model="words") == 1
    assert server.metric("nv_inference_count", model="words") == 2


def test_timeouts_and_clients_that_leave(start):
    server = start("--threads=1")
    server.add("counter", counter())
    with occupied(server):
        body = {"instances": [1], "parameters": {"timeout": 1000}}
        post(server, "counter", body).assert_error(503, "timeout expired")
    connection = http.client.HTTPConnection(server.http_address)
    connection.request("POST", "/v1/models/counter:predict", f"n\n1\n{FOREVER}\n{FOREVER}")
    wait_until(lambda: server.metric("nv_inference_request_success", model="counter") == 1)
    connection.close()
    wait_until(lambda: server.metric("nv_inference_request_failure", model="counter") == 2)
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 0)
