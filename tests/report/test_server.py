import http.client
import json
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from menobit import MenobitError
from menobit.report.workbench import server

JSON_HEADERS = {"Content-Type": "application/json"}


def send_request(server_url, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(server_url).netloc)
    connection.request(method, path, body, JSON_HEADERS | headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_server_binds_loopback_and_reports_port_in_use():
    with server.create_server(None) as first:
        assert first.socket.getsockname()[0] == "127.0.0.1"
        with pytest.raises(MenobitError, match="another --port"):
            server.create_server(None, first.port)


@pytest.mark.parametrize(("method", "path"), [("GET", "/"), ("POST", "/render/vector")])
def test_foreign_host_and_origin_are_rejected(server_url, method, path):
    assert send_request(server_url, method, path, "{}", Origin=server_url)[0] == 200
    assert send_request(server_url, method, path, "{}", Host="other.test")[0] == 400
    for origin in ("http://other.test", "http://127.0.0.1:1", "null"):
        assert send_request(server_url, method, path, "{}", Origin=origin)[0] == 403


@pytest.mark.parametrize("path", ["../pages.py", "..%2Fpages.py", "pages.py"])
def test_static_route_serves_only_listed_assets(server_url, path):
    assert send_request(server_url, "GET", f"/static/{path}")[0] == 404


def test_oversized_request_is_rejected_before_its_body(server_url):
    length = {"Content-Length": str(server.MAX_REQUEST_BYTES + 1)}
    assert send_request(server_url, "POST", "/render/vector", **length)[0] == 413


def test_invalid_settings_get_an_error_message(server_url):
    assert send_request(server_url, "POST", "/render/vector", "[1]")[0] == 400
    assert send_request(server_url, "POST", "/render/model", "{}")[0] == 404
    for settings, reason in [({"source": 3}, "must be text"), ({"source": "x"}, "cannot be “x”")]:
        _, text = send_request(server_url, "POST", "/render/vector", json.dumps(settings))
        assert reason in json.loads(text)["error"]


def test_closing_the_stream_cancels_rendering():
    steps = []

    def render_view(_, writer):
        advance = writer.start_stage("Counting", 100)
        try:
            for step in range(100):
                steps.append(step)
                advance(1)
        finally:
            steps.append("cleaned up")

    lines = server._stream_view("vector", render_view, None)
    assert [json.loads(next(lines))["done"] for _ in range(3)] == [0, 0.01, 0.02]
    lines.close()
    assert steps == [0, 1, "cleaned up"]


def test_explore_serves_until_sigterm():
    command = [sys.executable, "-m", "menobit", "explore", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            status, text = send_request(process.stdout.readline().split()[1], "GET", "/model")
        finally:
            process.send_signal(signal.SIGTERM)
    assert status == 200 and "No model is open" in text
    assert process.returncode == 0
