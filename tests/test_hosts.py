"""Two ranks, the server and a reader on four hosts: network namespaces on a bridge, with TCP between them."""

import psutil
import pytest
from support import Job, until

from mx_plugins import ConfigError, ControlServer, WaitTimeout
from mx_plugins.testing.actors import Reader


def listening_on(actor):
    found = psutil.Process().net_connections()
    return {each.laddr.ip.removeprefix("::ffff:") for each in found if each.status == psutil.CONN_LISTEN}


@pytest.mark.slow
def test_a_token_and_an_address_are_enough_and_cut_links_heal(network, spawn, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    env = {"MX_AUTH_TOKEN_PATH": str(token), "UCX_TLS": "tcp", "GLOO_SOCKET_IFNAME": "eth0"}
    server, reading, *training = hosts = [network.add_host() for _ in range(4)]
    place = {host: {"env": env, "namespace": host.namespace} for host in hosts}
    url = f"{server.address}:8001"
    spawn(ControlServer, server.address, **place[server]).made.result()
    job, reader = (
        Job(spawn, url, places=[place[host] for host in training]),
        spawn(Reader, "m", url, 3, **place[reading]),
    )
    reader.follow()
    reader.reach(0)
    for actor, host in zip([reader, *job.ranks], hosts[1:], strict=True):
        assert actor.apply(listening_on) == {host.address}
    with pytest.raises(ConfigError, match="No token was sent"):
        spawn(Reader, "m", url, namespace=reading.namespace).pull()

    for host in (reading, server):
        with network.cut(host):
            job.train(5, pause=0.05)
            stuck = reader.at()
            assert sum(seconds > 0.2 for seconds in job.train(60, pause=0.05)) <= 3
            assert reader.at() == stuck
        until(lambda: job.train(pause=0.05) and reader.at() > stuck + 65)  # noqa: B023
    job.finish()
    reader.reach(job.at())


def test_a_reader_is_told_when_the_trainer_is_on_another_hosts_loopback(network, spawn):
    here, there = network.add_host(), network.add_host()
    spawn(open_server, namespace=here.namespace).made.result()
    Job(spawn, "127.0.0.1:8001", 1, places=[{"namespace": here.namespace}]).stats()
    with pytest.raises(WaitTimeout, match="listens on loopback only"):
        spawn(Reader, "m", f"{here.address}:8001", namespace=there.namespace).pull(timeout=0.5)


def open_server():
    return ControlServer("0.0.0.0", no_auth=True)
