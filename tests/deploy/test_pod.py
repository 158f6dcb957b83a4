"""The containers' own commands start the real program, and their probes answer."""

import secrets
import shutil
import urllib.error

import pytest
import yaml

from tests.deploy.tools import DEMO, FULL_VALUES, ROOT, fetch, pod_template, render, run, start

pytestmark = pytest.mark.slow


def assert_probes_answer(container, addresses):
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        probe = container[kind]["httpGet"]
        assert fetch(f"http://{addresses[probe['port']]}{probe['path']}")["live"]


@pytest.mark.parametrize("values", [[], ["--values", FULL_VALUES]], ids=["default", "full"])
def test_chart_container(tmp_path, values):
    (container,) = pod_template(render(*values))["spec"]["containers"]
    for mount in container["volumeMounts"]:
        folder = tmp_path / mount["mountPath"].lstrip("/")
        folder.mkdir(parents=True)
        if mount["name"] in ("admin", "inference"):
            (folder / "token").write_text(secrets.token_hex(20))
        elif mount["name"] == "tls":
            request = (
                "req -x509 -newkey ed25519 -nodes -subj /CN=onnxd -keyout tls.key -out tls.crt"
            )
            run("openssl", *request.split(), cwd=folder)
            shutil.copy(folder / "tls.crt", folder / "ca.crt")
    shutil.copy(DEMO / "digits.onnx", tmp_path / "models")
    with start(container, tmp_path) as server:
        assert_probes_answer(container, {"metrics": server.metrics_address})


def kserve_container():
    text = (ROOT / "deploy" / "kserve" / "runtime.yaml").read_text().replace("{{.Name}}", "mine")
    return yaml.safe_load(text)["spec"]["containers"][0]


@pytest.mark.parametrize("broken", [False, True], ids=["empty", "broken"])
@pytest.mark.parametrize("deployment", ["chart", "kserve"])
def test_a_pod_without_a_working_model_is_live_but_unready(tmp_path, deployment, broken):
    is_chart = deployment == "chart"
    container = pod_template(render())["spec"]["containers"][0] if is_chart else kserve_container()
    models, secret = tmp_path / ("models" if is_chart else "mnt/models"), tmp_path / "secrets/admin"
    for folder in (models, secret):
        folder.mkdir(parents=True)
    (secret / "token").write_text(secrets.token_hex(20))
    if broken:
        (models / "model.onnx").write_text("no model")
    with start(container, tmp_path) as server:
        url = f"http://{server.metrics_address if is_chart else server.http_address}"
        assert fetch(url + container["livenessProbe"]["httpGet"]["path"])["live"]
        with pytest.raises(urllib.error.HTTPError, match="503"):
            fetch(url + container["readinessProbe"]["httpGet"]["path"])


def test_kserve_container_serves_a_bare_model_under_the_services_name(tmp_path):
    container = kserve_container()
    (tmp_path / "mnt" / "models").mkdir(parents=True)
    shutil.copy(DEMO / "digits.onnx", tmp_path / "mnt" / "models")
    with start(container, tmp_path) as server:
        assert_probes_answer(container, {8080: server.http_address})
        assert fetch(f"http://{server.http_address}/v2/models/mine/ready")["ready"]
