import os
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from mx_plugins.protocol.server import ControlServer
from mx_plugins.testing.launch import LOCAL_ENVIRONMENT, RankLauncher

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
