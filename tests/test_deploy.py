"""The commands in `deploy/`, on hosts that are network namespaces. The scheduler is a few lines, and the model tiny."""

import json
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml
from support import TITAN_RECIPE, until
from vllm_models import ENVIRONMENT, OPTIONS, flags

from mx_plugins.testing.tiny import LLAMA, TinyJob

ROOT = Path(__file__).parents[1]
SETTINGS = {"model_name": "policy", "max_lag_steps": 0, "on_error": "raise", "timeout": 600}
TRAIN = ["-m", "mx_plugins.testing.torchtitan", *TITAN_RECIPE]
TRAIN += ["--override", f"mx_plugins.torchtitan.publish={json.dumps(SETTINGS)}"]
FOLLOWER = """
import argparse
from mx_plugins import Subscriber

parser = argparse.ArgumentParser()
parser.add_argument("--load-format", choices=["mx_plugins"], required=True)
parser.add_argument("--served-model-name", required=True)
for weights in Subscriber(parser.parse_known_args()[0].served_model_name).follow():
    print(f"Now at step {weights.step} of run {weights.run_id}")
"""
"""Finds its trainer as the plugin does: by the served name, and the address and the token in its environment."""
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    """Starts a command on a host, with `tmp_path/bin` first on its path."""
    (tmp_path / "bin").mkdir()
    common = {"PATH": f"{tmp_path / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}", "UCX_TLS": "tcp"}
    common |= {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}

    def stop(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()

    with ExitStack() as stack, open(tmp_path / "log", "a") as log:

        def run(host, command, env):
            options = {"cwd": tmp_path, "env": os.environ | common | env, "stdout": log, "stderr": log}
            stack.callback(stop, process := subprocess.Popen(host.command(*command), start_new_session=True, **options))
            return process

        yield run


def program(folder, name, text):
    (folder / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
    (folder / "bin" / name).chmod(0o755)


def stand_in_for_vllm(folder):
    program(folder, "vllm", shlex.join(["exec", sys.executable, "-uc", FOLLOWER]) + ' "$@"')


@pytest.mark.parametrize(
    "vllm", ["stand-in", pytest.param("real", marks=[pytest.mark.vllm, pytest.mark.timeout(1800)])]
)
def test_the_slurm_script(network, run, tmp_path, vllm):
    hosts = [network.add_host() for _ in range(3)]
    program(tmp_path, "scontrol", "printf '%s\\n' " + " ".join(host.address for host in hosts))
    program(tmp_path, "srun", f'exec ip netns exec "{network.switch}-${{3##*.}}" "${{@:4}}"')
    if vllm == "real":
        variables = {name: value for name, value in ENVIRONMENT.items() if name != "UCX_NET_DEVICES"}
        command = ["exec", "env", *(f"{name}={value}" for name, value in variables.items())]
        command.append(f"{os.environ['MX_VLLM_ENV']}/bin/vllm")
        program(tmp_path, "vllm", f'{shlex.join(command)} "$@" {shlex.join(flags(OPTIONS))}')
    else:
        stand_in_for_vllm(tmp_path)
    wider_heads = {"num_attention_heads": 4}  # vLLM's CPU attention has no narrower ones.
    TinyJob(hf_config=wider_heads).write(tmp_path)
    (model := tmp_path / "config-alone").mkdir()
    (model / "config.json").write_text(json.dumps(LLAMA | wider_heads | {"max_position_embeddings": 256}))
    job = run(hosts[0], [ROOT / "deploy/slurm.sh", *TRAIN], {"MODEL": str(model), "VLLM_NODES": "1", "GPUS": "1"})
    assert job.wait() == 0, (tmp_path / "log").read_text()[-6000:]
    log = (tmp_path / "log").read_text()
    assert "with a token" in log and "Now at step 2 of run" in log
    assert not list(tmp_path.glob(".mx-token*"))


def test_the_kubernetes_manifests_commands(network, run, tmp_path):
    pods = {name: network.add_host() for name in ("mx-control", "trainer-0", "trainer-1", "vllm-0", "vllm-1")}
    (token := tmp_path / "token").write_text("secret")
    text = (ROOT / "deploy/kubernetes.yaml").read_text().replace("per-node=8", "per-node=1")
    text = text.replace("/etc/mx/token", str(token)).replace("mx-control:", f"{pods['mx-control'].address}:")
    for name, host in pods.items():
        text = text.replace(f"{name}.mx", host.address)
    items = {
        item["metadata"]["name"]: item["spec"] for item in yaml.safe_load(text)["items"] if "template" in item["spec"]
    }
    stand_in_for_vllm(tmp_path)
    TinyJob().write(tmp_path)

    def start(pod, container):
        env = {each["name"]: each.get("value", pod[-1]) for each in container["env"]}
        words = container["command"] + (TRAIN if "trainer" in pod else container.get("args", []))
        return run(pods[pod], [word.replace("$(NODE)", env.get("NODE", "")) for word in words], env)

    started = {
        pod: [start(pod, each) for each in items[pod.rstrip("-01")]["template"]["spec"]["containers"]] for pod in pods
    }
    assert [started[f"trainer-{node}"][0].wait() for node in (0, 1)] == [0, 0], (tmp_path / "log").read_text()[-6000:]
    until(lambda: (tmp_path / "log").read_text().count("Now at step 2 of run") == 2)
