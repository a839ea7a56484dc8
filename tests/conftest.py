import logging
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings
from network import Network
from planes import EmbeddedPlane, RealPlane

from mx_plugins.protocol.server import ControlServer
from mx_plugins.testing.launch import LOCAL_ENVIRONMENT, RankLauncher
from mx_plugins.testing.remote import Remote

os.environ.update(LOCAL_ENVIRONMENT)
for name in ("MODEL_EXPRESS_URL", "MX_SERVER_ADDRESS"):
    os.environ.pop(name, None)
os.environ["MX_AUTH_TOKEN_PATH"] = os.devnull

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """When tests run side by side, a file stays in one process, and so do all that listen on the default port."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            group = "default_port" if item.path.stem in ("test_access", "test_publisher") else item.path.stem
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow; --all runs it")


@pytest.fixture(autouse=True)
def log_levels():
    """Commands and engines that run in this process raise them, which would change what later tests capture."""
    levels = {logger: logger.level for logger in (logging.getLogger(), logging.getLogger("mx_plugins"))}
    yield
    for logger, level in levels.items():
        logger.setLevel(level)


@pytest.fixture
def url():
    from support import StepRecorder  # Only now, when the environment is set.

    service = StepRecorder()
    with patch("mx_plugins.protocol.server.RefitService", lambda: service):
        server = ControlServer(port=0)
    with server, patch.dict(StepRecorder.by_url, {server.address: service}):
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
    with closing(RealPlane(tmp_path_factory.mktemp("server"))) as plane:
        yield plane.url


@pytest.fixture(params=["embedded", pytest.param("real", marks=pytest.mark.slow)])
def plane(request, tmp_path):
    """A control plane in processes of its own."""
    with closing(EmbeddedPlane() if request.param == "embedded" else RealPlane(tmp_path)) as plane:
        yield plane


@pytest.fixture
def spawn(tmp_path):
    """Makes an actor in a process of its own, which is killed after the test."""
    with ExitStack() as stack:

        def spawn(*args, **options):
            return stack.enter_context(Remote(*args, **options))

        spawn.folder = tmp_path
        yield spawn


@pytest.fixture(scope="session")
def stock():
    """ModelExpress's clients change their process, so they run in forked ones."""
    with RankLauncher("mx_plugins.testing.modelexpress", "mx_plugins.subscribe.subscriber") as launcher:
        yield launcher


@pytest.fixture
def network():
    try:
        network = Network()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs root and iproute2, to make network namespaces")
    with closing(network):
        yield network


@pytest.fixture(scope="session")
def forker():
    """Starts SGLang servers. `sync` gets their admin key."""
    from sglang_server import KEY, Forker

    with closing(Forker()) as forker, patch.dict(os.environ, SGLANG_ADMIN_API_KEY=KEY):
        yield forker
