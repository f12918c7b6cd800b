import contextlib
import http.client
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from workers.reward_model.router import Router


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("Replica", self.server.server_port)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def replicas():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Echo) for _ in range(3)]
    for server in servers:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield [server.server_address for server in servers]
    for server in servers:
        server.shutdown()
        server.server_close()


def ask(connection, body):
    connection.request("POST", "/v1/chat/completions", body)
    reply = connection.getresponse()
    assert reply.read() == body
    return int(reply.headers["Replica"])


def test_connections_are_spread_evenly_and_stay_with_their_replica(replicas):
    with contextlib.closing(Router("127.0.0.1", replicas)) as router:
        connections = [http.client.HTTPConnection(*router.endpoint) for _ in range(6)]
        ports = [ask(connection, b"question") for connection in connections]
        assert sorted(ports) == sorted(2 * [port for _, port in replicas])
        assert [ask(connection, bytes(range(256)) * 4096) for connection in connections] == ports
    for connection in connections:
        assert connection.sock.recv(1) == b""
        connection.close()


def test_a_replica_that_is_down_breaks_the_connection():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with contextlib.closing(Router("127.0.0.1", [unused.getsockname()])) as router, pytest.raises(ConnectionError):
            ask(http.client.HTTPConnection(*router.endpoint), b"question")
