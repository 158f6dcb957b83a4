"""The deployment files on a real API server. It has no nodes, so no pod starts."""

import base64
import contextlib
import json
import os
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import (
    CHART,
    FULL_VALUES,
    ROOT,
    eventually,
    fetch,
    free_ports,
    pod_template,
    render,
    run,
    running,
    start,
)
from tests.docs.manual import PAGES, QUICK, RECIPES, blocks, steps
from tests.docs.terminal import Terminal

pytestmark = pytest.mark.slow

# Stands in for the Prometheus Operator's definition, and checks only the metadata.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


class Cluster:
    def __init__(self, folder, port):
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "clusters": [
                {
                    "name": "test",
                    "cluster": {
                        "server": f"https://127.0.0.1:{port}",
                        "certificate-authority": str(folder / "apiserver.crt"),
                    },
                }
            ],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
        }

    def run(self, *command, **options):
        return run(*command, env=self.environment, **options)

    def create(self, namespace, text):
        strict = ("--validate=strict", "--warnings-as-errors")
        return self.run("kubectl", "create", "-n", namespace, *strict, "-f", "-", input=text)

    def define(self, text):
        self.create("default", text)
        eventually(
            lambda: self.run("kubectl", "wait", "--for=condition=Established", "--all", "crd")
        )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    client, peer, port = free_ports(3)
    client, peer = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    run("openssl", "genrsa", "-out", folder / "accounts.key")
    (folder / "tokens.csv").write_text("test,admin,1,system:masters\n")
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={client} --advertise-client-urls={client}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
        --initial-cluster=default={peer}"""
    apiserver = f"""kube-apiserver --etcd-servers={client} --cert-dir=. --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file=tokens.csv --service-cluster-ip-range=10.0.0.0/24
        --service-account-issuer=test --service-account-key-file=accounts.key
        --service-account-signing-key-file=accounts.key
        --disable-admission-plugins=ServiceAccount"""
    with running(*etcd.split(), cwd=folder), running(*apiserver.split(), cwd=folder):
        cluster = Cluster(folder, port)
        eventually(lambda: cluster.run("kubectl", "get", "namespace", "default"))
        cluster.define(SERVICE_MONITORS)
        yield cluster


@pytest.fixture
def namespace(cluster):
    """A new namespace that enforces the restricted profile."""
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    metadata = {"generateName": "test-", "labels": labels}
    text = json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    return cluster.create("default", text).split()[0].removeprefix("namespace/")


def pod(spec):
    return json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec})


@pytest.mark.parametrize(
    "values",
    [
        [],
        ["--values", FULL_VALUES],
        ["--set", "replicaCount=3,storage.accessMode=ReadOnlyMany,storage.existingClaim=mine"],
    ],
    ids=["default", "full", "read-only"],
)
def test_chart_and_its_pod_are_accepted(cluster, namespace, values):
    run("helm", "lint", "--strict", CHART, *values)
    objects = render(*values)
    assert cluster.create(namespace, yaml.safe_dump_all(objects)).count("created") == len(objects)
    assert "created" in cluster.create(namespace, pod(pod_template(objects)["spec"]))


def test_the_namespace_does_refuse_an_unrestricted_pod(cluster, namespace):
    spec = pod_template(render())["spec"]
    del spec["securityContext"]
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        cluster.create(namespace, pod(spec))


def test_upgrade_keeps_the_generated_token(cluster, namespace):
    tokens = []
    for _ in range(2):
        cluster.run("helm", "upgrade", "--install", "-n", namespace, "onnxd", CHART)
        secret = cluster.run("kubectl", "get", "-n", namespace, "secret/onnxd-admin", "-o", "json")
        tokens.append(json.loads(secret)["data"]["token"])
    assert tokens[0] == tokens[1] and len(tokens[0]) >= 40


def test_chart_serves_a_bucket_without_a_claim():
    values = "s3.url=s3://b/models,s3.credentialsSecret=keys,s3.region=eu-west-3,replicaCount=3"
    objects = render("--set", values + ",serviceAccountName=reader")
    assert "PersistentVolumeClaim" not in [item["kind"] for item in objects]
    spec = pod_template(objects)["spec"]
    (container,) = spec["containers"]
    assert {"--model-repository=s3://b/models", "--cache-folder=/cache"} <= set(container["args"])
    assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert {"name": "AWS_REGION", "value": "eu-west-3"} in container["env"]
    assert {"name": "cache", "mountPath": "/cache"} in container["volumeMounts"]
    assert {"name": "cache", "emptyDir": {}} in spec["volumes"]
    assert spec["serviceAccountName"] == "reader" and "affinity" not in spec


def test_plain_manifest_is_accepted_and_is_the_charts(cluster, namespace):
    text = (ROOT / "deploy" / "kubernetes" / "onnxd.yaml").read_text()
    assert "deployment.apps/onnxd created" in cluster.create(namespace, text)
    rendered = render("--set", "auth.adminTokenSecret=onnxd-admin")
    assert list(filter(None, yaml.safe_load_all(text))) == rendered, "run `make manifests`"


@pytest.mark.parametrize(
    "example", [b.text for page in PAGES if page not in RECIPES for b in blocks(page, "sh deploy")]
)
def test_the_manuals_commands_deploy_it(cluster, namespace, example):
    cluster.run("kubectl", "config", "set-context", "--current", "--namespace", namespace)
    cluster.run("bash", "-euo", "pipefail", "-c", example, cwd=ROOT)
    cluster.run("kubectl", "get", "-n", namespace, "deployment/onnxd", "secret/onnxd-admin")


def test_the_recipe_rolls_a_canary_out_to_every_replica(cluster, namespace, tmp_path, monkeypatch):
    """Local processes stand in for the pods, and the first one's ports for the forwarded ones."""

    def get(name):
        return json.loads(cluster.run("kubectl", "get", name, "-o", "json"))

    recipe = ROOT / "docs" / "recipes" / "kubernetes.md"
    cluster.run("kubectl", "config", "set-context", "--current", "--namespace", namespace)
    monkeypatch.chdir(tmp_path)
    Path("deploy").symlink_to(ROOT / "deploy")
    with contextlib.ExitStack() as stack:
        terminal = Terminal(stack)
        terminal.variables |= cluster.environment
        terminal.follow(steps(recipe, "sh deploy"))

        Path("secrets/admin").mkdir(parents=True)
        token = base64.b64decode(get("secret/onnxd-admin")["data"]["token"])
        Path("secrets/admin/token").write_bytes(token)
        spec = get("deployment/onnxd")["spec"]
        (container,) = spec["template"]["spec"]["containers"]
        pods = [stack.enter_context(start(container, tmp_path)) for _ in range(spec["replicas"])]
        terminal.server = pods[0]
        terminal.follow(steps(recipe, *QUICK))

        def served():
            return [fetch(f"http://{pod.http_address}/v2/models/iris")["versions"] for pod in pods]

        eventually(lambda: served() == [["2"]] * 3)


@pytest.mark.skipif("KSERVE_CRDS" not in os.environ, reason="KSERVE_CRDS names no folder of CRDs")
def test_kserve_files_are_accepted(cluster, namespace):
    for definition in Path(os.environ["KSERVE_CRDS"]).glob("*.yaml"):
        cluster.define(definition.read_text())
    runtime, example = (
        (ROOT / "deploy" / "kserve" / name).read_text() for name in ("runtime.yaml", "example.yaml")
    )
    for text in (
        runtime,
        runtime.replace("kind: ServingRuntime", "kind: ClusterServingRuntime"),
        example,
        pod({"containers": yaml.safe_load(runtime)["spec"]["containers"]}),
    ):
        assert "created" in cluster.create(namespace, text)


@pytest.mark.parametrize(
    ("values", "mentions"),
    [
        ("replicaCount=2", "share one store"),
        ("autoscaling.enabled=true", "share one store"),
        ("storage.accessMode=ReadOnlyMany", "existingClaim"),
        ("storage.accessMode=Shared", "Shared"),
        ("tls.requireClientCertificate=true", "tls.secret"),
        ("extraArgs={--model-store=/tmp}", "--model-store"),
        ("{several},extraArgs={--model-control-mode=explicit}", "polling"),
        ("{several},extraArgs={--model-control-mode,none}", "polling"),
        ("{several},extraArgs={--file_system_poll_wait_seconds=0}", "polling"),
    ],
)
def test_chart_refuses_values_that_cannot_work(values, mentions):
    values = values.replace("{several}", "replicaCount=2,storage.accessMode=ReadWriteMany")
    with pytest.raises(RuntimeError) as refusal:
        render("--set", values)
    assert mentions in str(refusal.value).partition("Error:")[2]
