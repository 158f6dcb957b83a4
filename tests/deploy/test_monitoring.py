"""The alert rules and the dashboard, on a real Prometheus."""

import json
import math
import re
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.deploy.tools import DEMO, ROOT, eventually, fetch, free_ports, run, running
from tests.support import tiny_generators
from tests.support.server import Server

pytestmark = pytest.mark.slow

ALERTS = ROOT / "deploy" / "monitoring" / "alerts.yaml"
ALERT_TESTS = Path(__file__).parent / "alerts_test.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


def test_every_alert_fires():
    run("promtool", "test", "rules", ALERT_TESTS)
    groups = yaml.safe_load(ALERT_TESTS.read_text())["tests"]
    checks = [check for group in groups for check in group["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}


def test_dashboard_has_data_and_a_healthy_server_sets_off_no_alert(tmp_path):
    dashboard = json.loads((ROOT / "deploy" / "monitoring" / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def values(query):
        query = query.replace("$__rate_interval", "1m").replace("$model", ".*")
        answer = fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}")
        found = [float(series["value"][1]) for series in answer["data"]["result"]]
        return list(filter(math.isfinite, found))

    tiny_generators.llama(tmp_path / "store" / "llama")
    with Server(tmp_path / "store") as server:
        server.add("digits", DEMO / "digits.onnx")
        job = {"job_name": "onnxd", "static_configs": [{"targets": [server.metrics_address]}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))

        def load_and_query(query):
            server.infer("digits", {"image": np.load(DEMO / "seven.npy")})
            server.infer("llama", {"text_input": np.array(["Tell me a story"], object)})
            return values(query)

        with running("prometheus", f"--web.listen-address={address}", cwd=tmp_path):
            for query in queries:
                print(query)
                eventually(lambda query=query: load_and_query(query), 60)
            for rule in RULES:
                assert values(rule["expr"]) == []
                for metric in re.findall(r"onnxd_\w+", rule["expr"]):
                    assert values(metric), f"{rule['alert']} reads {metric}, which nothing exports"
