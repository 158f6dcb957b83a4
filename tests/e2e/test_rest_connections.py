"""HTTP framing, idle and stalled connections, tokens and TLS."""

import contextlib
import json
import resource
import signal
import ssl

import pytest

from tests.e2e.rest_client import ROW, call, connect, factor_of, onnxd, read_to_end, snapshot
from tests.e2e.serving_models import FOREVER, counter, make_identity, scale
from tests.support.server import wait_until

ADMIN, INFERENCE = "admin-token-for-tests", "inference-token-for-tests"
BODY = json.dumps({"inputs": [ROW]}).encode()
LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
LAST = b"GET /v2/health/live HTTP/1.1\r\nConnection: close\r\n\r\n"


def head(length, path="/v2/models/double/infer", more=""):
    headers = f"Host: localhost\r\nContent-Length: {length}\r\n{more}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n".encode()


def exchange(server, data):
    connection = connect(server)
    connection.sendall(data)
    return read_to_end(connection)


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def test_one_connection_takes_requests_in_a_row_however_they_are_cut(server):
    server.add("double", scale(2))
    chunked = b"POST /v2/models/double/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunked += b"".join(b"%x\r\n%s\r\n" % (len(c), c) for c in (BODY[:9], BODY[9:], b""))
    refused = head(len(BODY), "/nowhere") + BODY
    stream = head(len(BODY)) + BODY + refused + chunked + b"HEAD" + LIVE[3:] + LAST
    for step in (1, 7, len(stream)):
        connection = connect(server)
        for start in range(0, len(stream), step):
            connection.sendall(stream[start : start + step])
        answers = read_to_end(connection).split(b"HTTP/1.1 ")[1:]
        assert [answer[:3] for answer in answers] == [b"200", b"404", b"200", b"200", b"200"]
        assert answers[0].endswith(b"[2.0,4.0,6.0]}]}") and answers[2] == answers[0]
        assert answers[3].endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"hello\r\n\r\n", b"400"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"400"),
        (head(-1), b"400"),
        (head(2, more="Content-Length: 3\r\n"), b"400"),
        (head(2, more="Transfer-Encoding: chunked\r\n"), b"400"),
        (b"POST /v2/repository/index HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", b"400"),
        (head(0, more="X: " + "a" * 100_000 + "\r\n"), b"431"),
        (head(2**50), b"413"),
    ],
    ids=range(8),
)
def test_broken_framing_is_answered_and_ends_the_connection(server, data, status):
    answer = exchange(server, data)
    assert answer[9:12] == status and b"Connection: close" in answer and b'{"error":' in answer


def test_a_thousand_idle_connections_do_not_get_in_the_way(server):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server.add("double", scale(2))
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(1000)]
        assert factor_of(server, "double") == (1, 2)
        idle[0].sendall(LAST)
        assert read_to_end(idle[0]).endswith(b'{"live":true}')


def test_stalled_connections_are_closed_and_give_up_their_upload(start):
    server = start("--idle-timeout-seconds=0.5", "--max-uploads=1")
    stalled = [connect(server) for _ in range(4)]
    stalled[1].sendall(LIVE[:20])
    stalled[2].sendall(head(100) + b"{")
    stalled[3].sendall(head(100, "/onnxd/v1/models/slow") + b"x")
    assert [read_to_end(connection) for connection in stalled] == [b""] * 4
    wait_until(lambda: snapshot(server.repository) == {})
    wait_until(lambda: call(server, "PUT", "/onnxd/v1/models/next", scale()).status == 200)


def test_a_client_that_hangs_up_stops_its_run(server):
    server.add("counter", counter())
    tensor = {"name": "n", "datatype": "INT64", "shape": [], "data": [FOREVER]}
    body = json.dumps({"inputs": [tensor]}).encode()
    with connect(server) as connection:
        connection.sendall(head(len(body), "/v2/models/counter/infer") + body)
        wait_until(lambda: server.metric("onnxd_runs_in_progress") == 1)
    wait_until(lambda: server.metric("onnxd_runs_in_progress") == 0, 30)


def test_a_request_in_progress_is_answered_at_shutdown(start):
    server = start()
    server.add("double", scale(2))
    with connect(server) as idle, connect(server) as busy:
        busy.sendall(head(len(BODY), more="Expect: 100-continue\r\n"))
        assert busy.recv(100).startswith(b"HTTP/1.1 100")
        server.process.send_signal(signal.SIGTERM)
        assert read_to_end(idle) == b""
        busy.sendall(BODY)
        answer = read_to_end(busy)
    assert b"Connection: close" in answer and answer.endswith(b"[2.0,4.0,6.0]}]}")


def test_old_connections_are_asked_to_reconnect(start):
    with connect(start("--max-connection-age-seconds=0.2")) as connection:

        def is_asked():
            connection.sendall(LIVE)
            return b"Connection: close" in connection.recv(1000)

        wait_until(is_asked)


def test_the_metrics_port_has_only_metrics_and_probes(server):
    for path, status in [("/metrics", 200), ("/v2/health/ready", 200), ("/v2", 404), ("/", 404)]:
        assert call(server, "GET", path, port="metrics").status == status


def test_every_route_but_probes_metrics_and_the_page_needs_its_token(start):
    server = start(env={"ONNXD_ADMIN_TOKEN": ADMIN, "ONNXD_INFERENCE_TOKEN": INFERENCE})
    routes = call(server, "GET", "/onnxd/v1", headers=bearer(INFERENCE)).json["routes"]
    assert len(routes) > 30
    for route in routes:
        path = route["path"].format(name="main.js", version=1).replace("*", "status")
        method = route["method"].replace("*", "GET")
        is_open = method == "GET" and (
            path in ("/", "/metrics", "/health") or path.startswith(("/v2/health/", "/page/"))
        )
        is_admin = path.startswith("/onnxd/v1/") and not path.endswith("/example")
        is_admin |= path.endswith("load")
        is_admin |= path.startswith("/v2/systemsharedmemory/") and path.endswith("register")
        status = {
            token: call(server, method, path, headers=bearer(token)).status
            for token in (ADMIN, INFERENCE, None, "guess", ADMIN[:-1])
        }
        assert status.pop(ADMIN) not in (401, 403, 405), route
        assert (status.pop(INFERENCE) == 403) == is_admin, route
        assert set(status.values()) == {200 if is_open else 401}, route
    assert ADMIN[:-1] not in server.log and INFERENCE not in server.log


def test_other_sites_pages_cannot_make_admin_calls(server):
    own = {"Origin": f"http://{server.http_address}"}
    assert call(server, "POST", "/onnxd/v1/check", scale(), own).status == 200
    rebound = {"Host": "rebound.example", "Origin": "http://rebound.example"}
    for headers in ({"Origin": "http://other.example"}, {"Origin": "null"}, rebound):
        call(server, "POST", "/onnxd/v1/models/planted", scale(), headers).assert_error(403)
    assert not (server.repository / "planted").exists()


def test_the_command_line_shows_its_tokens(start, tmp_path):
    server = start(
        env={"ONNXD_ADMIN_TOKEN": ADMIN, "ONNXD_INFERENCE_TOKEN": INFERENCE}, token=ADMIN
    )
    server.add("double", scale(2))
    (tmp_path / "token").write_text(f"\ufeff{ADMIN}\r\n")
    lesser = {"ONNXD_INFERENCE_TOKEN": INFERENCE}
    assert "--token-file" in onnxd("models", server=server, env=lesser, code=3).stderr
    assert "double" in onnxd("models", "--token-file", tmp_path / "token", server=server).stdout
    assert "2, 4, 6" in onnxd("infer", "double", "[1,2,3]", server=server, env=lesser).stdout
    assert onnxd("health", server=server).stdout == "ready\n"


def test_tls_takes_up_a_new_certificate_without_a_restart(start, tmp_path):
    (first, key), (second, second_key) = (make_identity(tmp_path, n) for n in ("first", "second"))
    server = start("--tls-cert-file", first, "--tls-key-file", key)
    trusts_first, trusts_second = (ssl.create_default_context(cafile=c) for c in (first, second))

    def answers(context):
        with contextlib.suppress(ssl.SSLError, ConnectionError):
            return call(server, "GET", "/v2/health/live", tls=context).status == 200

    assert answers(trusts_first) and not answers(trusts_second) and not answers(None)
    assert call(server, "PUT", "/onnxd/v1/check", bytes(3_000_000), tls=trusts_first).status == 200
    first.write_bytes(second.read_bytes())
    wait_until(lambda: answers(trusts_first) and "keeps its previous TLS files" in server.log)
    key.write_bytes(second_key.read_bytes())
    wait_until(lambda: answers(trusts_second))


def test_mutual_tls_admits_only_known_clients(start, tmp_path):
    own, known, stranger = (make_identity(tmp_path, n) for n in ("own", "known", "stranger"))
    server = start(
        "--tls-cert-file", own[0], "--tls-key-file", own[1], "--tls-client-ca-file", known[0]
    )
    for identity in (known, stranger, None):
        context = ssl.create_default_context(cafile=own[0])
        flags = ["--tls-ca-file", own[0]]
        if identity:
            context.load_cert_chain(*identity)
            flags += ["--tls-cert-file", identity[0], "--tls-key-file", identity[1]]
        onnxd("models", *flags, server=server, code=0 if identity is known else 3)
        with contextlib.nullcontext() if identity is known else pytest.raises(OSError):
            assert call(server, "GET", "/v2", tls=context).status == 200
