"""Tokens, and what a default run exposes."""

import logging
import os
import subprocess
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest
import torch
from support import COMMAND, on_policy, publisher, train_megatron, train_titan, until

from mx_plugins import ConfigError, ControlServer, Subscriber
from mx_plugins.protocol import auth
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.testing.tiny import TinyJob

SECRET = "s3cret-Token_1"


@pytest.fixture
def token(tmp_path, monkeypatch):
    (path := tmp_path / "token").write_text(SECRET + "\n")
    monkeypatch.setenv(auth.VARIABLE, str(path))
    return path


@pytest.fixture
def guarded(token):
    with ControlServer(port=0) as server:
        yield server.address


@pytest.mark.parametrize("text", [SECRET, f" {SECRET}\r\n\r\n", f"\ufeff{SECRET}\n"])
def test_a_token_lets_trainers_and_readers_in(guarded, token, monkeypatch, caplog, capfd, text):
    (own := token.with_name("own")).write_text(text, newline="")
    monkeypatch.setenv(auth.VARIABLE, str(own))
    with caplog.at_level(logging.DEBUG), publisher(guarded) as trainer, Subscriber("m", guarded) as reader:
        trainer.bind({"w": torch.ones(2)})
        trainer.publish(3)
        assert reader.pull().step == 3
    assert SECRET not in caplog.text + str(capfd.readouterr()) + str(asdict(trainer.config))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, f"No token was sent: {auth.VARIABLE} is set, but is not the path"),
        ("", "File name too long"),
        ("wrong-one", "does not accept the token in"),
        ("wrong-one\nsecond line", "must hold just the token"),
        ("wrong-one" * 1000, "must hold just the token"),
    ],
)
def test_without_the_token_both_sides_stop_at_once(guarded, token, monkeypatch, capfd, text, message):
    monkeypatch.chdir(token.parent)
    mistakes = {None: "wrong-one", "": "wrong-one" * 99}  # The token itself, where its path belongs.
    monkeypatch.setenv(auth.VARIABLE, mistakes.get(text, "own"))
    Path("own").write_text(text or "")
    with pytest.raises(ConfigError, match=message) as first:
        publisher(guarded, timeout=600).bind({"w": torch.ones(2)})
    with pytest.raises(ConfigError, match=message) as second, Subscriber("m", guarded, timeout=600) as reader:
        reader.pull()
    assert "wrong-one" not in f"{first.value} {second.value} {capfd.readouterr()}"


def test_a_rotated_token_is_followed_and_a_deleted_one_does_not_open_the_server(guarded, token, monkeypatch):
    (own := token.with_name("own")).write_text(SECRET)
    monkeypatch.setenv(auth.VARIABLE, str(own))

    def admitted():
        try:
            return client.version("v") is None
        except RpcError:
            return False

    with closing(Control(guarded, "m", 1, "test")) as client:
        assert admitted()
        token.write_text("second")
        until(lambda: not admitted())
        token.unlink()
        own.write_text("second")
        until(admitted)
    own.unlink()
    with pytest.raises(ConfigError, match="No token was sent"), closing(Control(guarded, "m", 1, "test")) as client:
        client.version("v")


def with_the_stock_client(url, path):
    import grpc
    from modelexpress_rl import ModelExpressControlClient

    os.environ[auth.VARIABLE] = path
    with ModelExpressControlClient.connect(server_url=url) as client, pytest.raises(grpc.RpcError) as error:
        client.get_weight_version("absent")
    return error.value.code().name


def test_the_stock_client_sends_what_the_server_takes(stock, guarded, token):
    assert stock.run(1, with_the_stock_client, guarded, str(token)) == ["NOT_FOUND"]
    assert stock.run(1, with_the_stock_client, guarded, "/dev/null") == ["UNAUTHENTICATED"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "--no-auth"),
        (["--host", "[::]"], "--no-auth"),
        (["--token-file", "/dev/null"], "missing or empty"),
    ],
)
def test_serve_refuses_to_start_open(options, message):
    command = [COMMAND, "serve", "--port", "0", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 1 and message in done.stderr and not done.stdout


def sockets(process):
    return {
        (each.laddr.ip.removeprefix("::ffff:"), each.laddr.port)
        for each in process.net_connections("inet")
        if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)
    }


def noting_the_process(train, folder, token):
    os.environ[auth.VARIABLE] = str(token)
    (folder / f"pid-{os.environ['RANK']}").write_text(f"{os.getpid()} {os.environ['MASTER_PORT']}")
    train(folder)


@pytest.mark.parametrize("engine", ["torchtitan", "megatron"])
@pytest.mark.slow
def test_every_socket_of_a_default_run_is_on_loopback_and_no_saved_file_has_the_token(
    titan_launchers, megatron, token, tmp_path, engine
):
    launcher, train = (megatron, train_megatron) if engine == "megatron" else (titan_launchers("0.4.0"), train_titan)
    folder = tmp_path / "job"
    TinyJob(steps=2, checkpoint_every=2, mx=on_policy(None)).write(folder)
    job = launcher.start(2, noting_the_process, train, folder, token)
    with Subscriber("m") as reader:
        reader.pull(timeout=120)
        found = sockets(psutil.Process())
        for file in folder.glob("pid-*"):
            pid, store = map(int, file.read_text().split())
            for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
                found |= {address for address in sockets(process) if address[1] != store}  # torch's own store.
        reader.pull(min_step=1), reader.pull(min_step=2)
    job.result()
    assert ("127.0.0.1", 8001) in found and {host for host, _ in found} == {"127.0.0.1"} and len(found) > 6
    assert not [file for file in folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
