import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import wait_for_port

from mx_plugins.protocol.server import ControlServer
from mx_plugins.testing.launch import LOCAL_ENVIRONMENT, RankLauncher, free_port

os.environ.update(LOCAL_ENVIRONMENT)
for name in ("MODEL_EXPRESS_URL", "MX_SERVER_ADDRESS"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def url():
    with ControlServer(port=0) as server:
        yield server.address


@pytest.fixture(scope="session")
def launcher():
    with RankLauncher("mx_plugins.publish.publisher", "mx_plugins.subscribe.subscriber") as launcher:
        yield launcher


@pytest.fixture(scope="session")
def smollm2():
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="session")
def titan_launchers():
    """A launcher for each torchtitan version, started on first use."""
    with ExitStack() as stack:

        @cache
        def launcher(version):
            overlay = Path(sys.prefix, f"torchtitan-{version}")
            if version != "0.4.0" and not overlay.is_dir():
                pytest.skip(f"torchtitan {version} is not installed; scripts/test installs it")
            modules = ("mx_plugins.testing.torchtitan.__main__", "mx_plugins.testing.torchtitan.recipe", "datasets")
            return stack.enter_context(RankLauncher(*modules, path=[str(overlay)]))

        yield launcher


@pytest.fixture(params=["0.4.0", "0.5.0"])
def titan(request, titan_launchers):
    return titan_launchers(request.param)


@pytest.fixture(scope="session")
def megatron():
    with RankLauncher("mx_plugins.testing.megatron.recipe") as launcher:
        yield launcher


@pytest.fixture(scope="session")
def real_url(tmp_path_factory):
    """The ModelExpress 0.7.0 server and its Redis, on loopback."""
    server = shutil.which("modelexpress-server", path=Path.home() / ".cache/mx-plugins/server/bin")
    if not (server and shutil.which("redis-server")):
        stop = pytest.fail if os.environ.get("MX_REQUIRE_SERVER") else pytest.skip
        stop("the ModelExpress server is not installed; scripts/install-server installs it")
    folder, redis_port, port = tmp_path_factory.mktemp("server"), free_port(), free_port()
    environment = os.environ | {"MX_METADATA_BACKEND": "redis", "REDIS_URL": f"redis://127.0.0.1:{redis_port}"}
    commands = {
        redis_port: ["redis-server", "--bind", "127.0.0.1", "--save", ""],
        port: [server, "--host", "127.0.0.1", "--metrics-port", "0", "--cache-directory", folder],
    }
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "log.txt", "w"))
        for number, command in commands.items():
            process = subprocess.Popen(
                [*command, "--port", str(number)], cwd=folder, env=environment, stdout=log, stderr=log
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            wait_for_port(number, process, folder / "log.txt")
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="session")
def stock():
    """ModelExpress's clients change their process, so they run in forked ones."""
    with RankLauncher("mx_plugins.testing.modelexpress", "mx_plugins.subscribe.subscriber") as launcher:
        yield launcher
