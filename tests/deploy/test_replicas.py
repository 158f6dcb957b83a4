"""Three replicas on one store, behind nginx and under steady load."""

import collections
import contextlib
import json
import signal
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton

from tests.deploy.tools import eventually, fetch, free_ports, run, running
from tests.support.server import Server, triton_inputs, wait_until

pytestmark = pytest.mark.slow

# With retries off, nginx hides no failure of a replica.
NGINX = """
daemon off;
pid nginx.pid;
user {user};
events {{}}
http {{
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path unused;
  uwsgi_temp_path unused; scgi_temp_path unused;
  upstream rest {{ {rest} }}
  upstream rpc {{ {rpc} }}
  server {{
    listen {address};
    http2 on;
    location /v2 {{ proxy_pass http://rest; proxy_next_upstream off; }}
    location /inference. {{ grpc_pass grpc://rpc; grpc_next_upstream off; }}
  }}
}}
"""


def adder(amount):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[1] x) => (float[1] y) <float[1] amount = {{{amount}}}> {{ y = Add(x, amount) }}""")


def is_ready(replica):
    with contextlib.suppress(urllib.error.HTTPError):
        return fetch(f"http://{replica.metrics_address}/v2/health/ready")["ready"]
    return False


class Balancer:
    """Routes to the replicas whose readiness probe passes, as a Kubernetes Service does."""

    def __init__(self, folder):
        self.address = f"127.0.0.1:{free_ports(1)[0]}"
        self.config = folder / "nginx.conf"
        self.command = ["nginx", "-p", folder, "-c", self.config, "-e", "stderr"]

    def configure(self, replicas):
        ready = list(filter(is_ready, replicas))
        rest = "".join(f"server {replica.http_address};" for replica in ready)
        rpc = "".join(f"server {replica.grpc_address};" for replica in ready)
        user = f"{self.config.parent.owner()} {self.config.parent.group()}"
        self.config.write_text(NGINX.format(rest=rest, rpc=rpc, address=self.address, user=user))

    def probe(self, replicas):
        self.configure(replicas)
        run(*self.command, "-s", "reload")


def call_rest(address):
    body = {"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [0]}]}
    answer = fetch(f"http://{address}/v2/models/m/infer", json.dumps(body).encode())
    return answer["model_version"], answer["outputs"][0]["data"][0]


def call_grpc(address):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with triton.InferenceServerClient(address, channel_args=options) as client:
        answer = client.infer("m", triton_inputs({"x": np.zeros(1, np.float32)}))
        return answer.get_response().model_version, answer.as_numpy("y")[0]


@contextlib.contextmanager
def steady_load(address):
    """Counts answers by version. Raises at the end if any call failed or was wrong."""
    answers, stop = collections.Counter(), threading.Event()

    def client(call):
        while not stop.wait(0.005):
            version, value = call(address)
            assert value == int(version)
            answers[version] += 1

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, call) for call in (call_rest, call_grpc) * 2]
        try:
            yield answers
        finally:
            stop.set()
            for finished in clients:
                finished.result()


def test_upload_reaches_all_and_a_rolling_restart_fails_no_request(tmp_path):
    with contextlib.ExitStack() as stack:

        def new_replica():
            return stack.enter_context(Server(tmp_path / "store", "--drain-seconds=5"))

        replicas = [new_replica() for _ in range(3)]
        replicas[0].add("m", adder(1))
        balancer = Balancer(tmp_path)
        balancer.configure(replicas)
        nginx = stack.enter_context(running(*balancer.command))
        stack.callback(nginx.wait)
        stack.callback(nginx.terminate)  # Unlike a kill, this ends its workers too.
        eventually(lambda: call_rest(balancer.address), 30)

        with steady_load(balancer.address) as answers:
            wait_until(lambda: answers["1"] > 100)
            replicas[1].add("m", adder(2))
            uploaded = time.monotonic()
            wait_until(lambda: all(call_rest(r.http_address)[0] == "2" for r in replicas))
            print(f"All replicas served the upload after {time.monotonic() - uploaded:.2f} s")

            for old in list(replicas):
                replicas.append(new_replica())
                balancer.probe(replicas)
                old.process.send_signal(signal.SIGTERM)
                wait_until(lambda old=old: not is_ready(old))
                # Routers learn late, so the old replica must go on answering.
                served = old.metric("onnxd_requests_total", outcome="ok")
                wait_until(
                    lambda o=old, n=served: o.metric("onnxd_requests_total", outcome="ok") > n
                )
                balancer.probe(replicas)
                assert old.process.wait(30) == 0
                replicas.remove(old)
        print(f"{answers.total()} requests, none failed")
        assert answers["2"] > 100
        for replica in replicas:
            replica.stop(signal.SIGINT)
