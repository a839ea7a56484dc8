"""Both control planes, as processes that a test can kill, freeze and start again on the same port."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from support import wait_for_port

from mx_plugins import ControlServer
from mx_plugins.testing.launch import free_port
from mx_plugins.testing.remote import Remote


class EmbeddedPlane:
    def __init__(self):
        self.port = free_port()
        self.url = f"127.0.0.1:{self.port}"
        self.start()

    def start(self):
        self.remote = Remote(ControlServer, "127.0.0.1", self.port)
        self.process = self.remote.process
        self.remote.made.result()

    def save(self):
        pass

    def close(self):
        self.remote.kill()


class RealPlane:
    """The ModelExpress 0.7.0 server and its Redis, which starts again from the last `save`, or empty."""

    def __init__(self, folder):
        self.server = shutil.which("modelexpress-server", path=Path.home() / ".cache/mx-plugins/server/bin")
        if not (self.server and shutil.which("redis-server")):
            stop = pytest.fail if os.environ.get("MX_REQUIRE_SERVER") else pytest.skip
            stop("the ModelExpress server is not installed; scripts/install-server installs it")
        self.folder, self.redis_port, self.port, self.processes = folder, free_port(), free_port(), []
        self.url = f"127.0.0.1:{self.port}"
        self.start()

    def start(self):
        redis = {"MX_METADATA_BACKEND": "redis", "REDIS_URL": f"redis://127.0.0.1:{self.redis_port}"}
        commands = {
            self.redis_port: ["redis-server", "--bind", "127.0.0.1", "--save", ""],
            self.port: [self.server, "--host", "127.0.0.1", "--metrics-port", "0", "--cache-directory", self.folder],
        }
        with open(self.folder / "server.log", "a") as log:
            for port, command in commands.items():
                options = {"cwd": self.folder, "env": os.environ | redis, "stdout": log, "stderr": log}
                self.processes.append(subprocess.Popen([*command, "--port", str(port)], **options))
                wait_for_port(port, self.processes[-1], Path(log.name))
        self.process = psutil.Process(self.processes[-1].pid)

    def save(self):
        subprocess.run(["redis-cli", "-p", str(self.redis_port), "save"], check=True, capture_output=True)

    def close(self):
        while self.processes:
            with self.processes.pop() as process:
                process.kill()
