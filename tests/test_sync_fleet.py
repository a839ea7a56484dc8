"""Rolling updates, and what `sync` says before it reaches an SGLang server. `test_sglang_server.py` has real ones."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import cli, until
from test_sync import publish, vllm  # noqa: F401

from mx_plugins import ConfigError, Sync, VllmSync


@pytest.mark.parametrize(("max_paused", "expected"), [(1, 1), (2, 2), (None, 4)])
def test_no_more_than_max_paused_servers_are_paused_at_once(url, publish, vllm, max_paused, expected):  # noqa: F811
    servers = [vllm() for _ in range(4)]
    counts = []
    together = threading.Barrier(expected)

    def count():
        together.wait(30)
        time.sleep(0.1)
        counts.append(sum(each.paused for each in servers))

    for server in servers:
        server.before["update_weights"] = count
    with VllmSync("m", [each.url for each in servers], url, max_paused=max_paused) as fleet:
        publish(1)
        assert set(fleet.sync().values()) == {1}
    assert max(counts) == expected and [each.values for each in servers] == [[1]] * 4


@pytest.mark.parametrize("end", ["it is mended", "it dies"])
def test_a_server_that_is_left_paused_keeps_its_turn(url, publish, vllm, monkeypatch, end):  # noqa: F811
    monkeypatch.setattr("mx_plugins.serving.turns.STUCK_SECONDS", 0.2)
    servers = [vllm(), vllm()]
    for server in servers:
        server.workers[0].broken = True
    stop = threading.Event()
    with Sync("m", url, vllm=[each.url for each in servers], max_paused=1) as fleet:
        following = threading.Thread(target=fleet.follow, args=(stop,))
        following.start()
        until(lambda: "max_paused is 1, and a failed swap has left" in str(fleet.errors))
        (stuck,) = (each for each in servers if each.paused)
        (other,) = (each for each in servers if "pause" not in each.calls)
        other.workers[0].broken = False
        if end == "it dies":
            stuck.close()
        stuck.workers[0].broken = False
        until(lambda: fleet.steps[other.url] == 0 and not other.paused)
        stop.set()
        following.join()


@pytest.mark.parametrize(
    ("arguments", "key", "message"),
    [
        ([], "k", "at least one"),
        (["--sglang", "localhost:1", "--max-paused", "0"], "k", "max_paused"),
        (["--sglang", "localhost:1", "--vllm", "http://localhost:1/v1"], "k", "both"),
        (["--sglang", "ftp://localhost"], "k", "an SGLang server must be given as"),
        (["--sglang", "localhost:1"], " ", "set SGLANG_ADMIN_API_KEY"),
        (["--sglang", "localhost:1"], "se\ncret", "a character that an HTTP header cannot carry"),
        (["--sglang", "localhost:1"], "sé cret", "a character that an HTTP header cannot carry"),
    ],
)
def test_bad_arguments_are_named(url, monkeypatch, arguments, key, message):
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", key)
    with pytest.raises(ConfigError, match=message) as raised:
        cli("sync", "m", *arguments, url=url)
    assert "cret" not in str(raised.value)


def test_an_older_sglang_is_refused_by_its_release(url, publish, monkeypatch):  # noqa: F811
    keys = []

    class OlderSglang(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"version": "0.5.23"}).encode())

        def do_POST(self):
            keys.append(self.headers["Authorization"])
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(404)

    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", " from-a-file\n")
    with HTTPServer(("127.0.0.1", 0), OlderSglang) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        with pytest.raises(ConfigError, match=r"it is SGLang 0\.5\.23; .* pip install sglang==1\.0\.1"):
            cli("sync", "m", "--once", "--sglang", f"127.0.0.1:{http.server_port}", url=url)
        http.shutdown()
    assert keys == ["Bearer from-a-file"]
