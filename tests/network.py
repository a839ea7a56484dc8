"""Test hosts: network namespaces on a bridge in a namespace of its own, cut off from the machine's network."""

import subprocess
import uuid
from contextlib import contextmanager
from typing import NamedTuple


class Host(NamedTuple):
    namespace: str
    address: str
    port: str

    def command(self, *words):
        return ["ip", "netns", "exec", self.namespace, *words]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


class Network:
    def __init__(self):
        self.switch, self.hosts = f"mx-{uuid.uuid4().hex[:8]}", []
        ip(f"netns add {self.switch}")
        ip(f"-n {self.switch} link add switch0 up type bridge")

    def add_host(self):
        number = len(self.hosts) + 1
        host = Host(f"{self.switch}-{number}", f"10.77.0.{number}", f"port{number}")
        ip(f"netns add {host.namespace}")
        self.hosts.append(host)
        ip(f"-n {self.switch} link add {host.port} up master switch0 type veth peer eth0 netns {host.namespace}")
        for command in (f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {host.namespace} {command}")
        return host

    @contextmanager
    def cut(self, host):
        """Packets vanish, and the host's own interface stays up."""
        ip(f"-n {self.switch} link set {host.port} nomaster")
        yield
        ip(f"-n {self.switch} link set {host.port} master switch0")

    def close(self):
        for namespace in (*(host.namespace for host in self.hosts), self.switch):
            ip(f"netns delete {namespace}")
