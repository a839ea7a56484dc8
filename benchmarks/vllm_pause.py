"""The vLLM plugin beside vLLM's stock ModelExpress path: `python -m benchmarks.vllm_pause [loopback capped experts]`.

It needs the environment that scripts/test-vllm builds, and root for the capped link. The stock path gets no more than
the five calls that an update needs. Each pause is timed from asking for it until the server runs again.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import torch

from mx_plugins import ControlServer, PublishConfig, Publisher
from mx_plugins.testing.launch import free_port
from mx_plugins.testing.remote import Remote

sys.path.append(str(Path(__file__).parents[1] / "tests"))
os.environ.setdefault("MX_VLLM_ENV", str(Path.home() / ".cache/mx-plugins/vllm-0.36.0"))

from network import Network
from vllm_models import checkpoint, weights_of
from vllm_server import PROMPT, Server

DENSE = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 8192,
}
"""A Qwen3 of 252 MB."""
MANY_EXPERTS = {"hidden_size": 64, "num_hidden_layers": 58, "num_experts": 256, "moe_intermediate_size": 32}
"""A Qwen3-MoE with DeepSeek-V3's 45,000 tensors."""
ONLY_TCP = {"UCX_TLS": "tcp", "NIXL_UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
"""Shared memory would go round the cap."""
WARM_UP = 2


class Trainer:
    """Publishes a checkpoint whose values change at each step."""

    def __init__(self, folder, host):
        self.plane = ControlServer(host, 0, no_auth=True)
        self.state = weights_of(folder)
        self.publisher = Publisher(PublishConfig(model_name="m", server_url=self.plane.address))
        self.publisher.bind(self.state)

    def address(self):
        return self.plane.address

    def step(self, step):
        """Returns when the step ended, and its version."""
        torch._foreach_mul_(list(self.state.values()), 1.01)
        ended = time.monotonic()
        publication = self.publisher.publish(step)
        publication.wait()
        return ended, publication.version_id


class Client:
    """A vLLM server, and whoever asks it for tokens. `method` is "stock", or the plugin's `prefetch`."""

    def __init__(self, folder, address, method, variables):
        self.method = method
        options = {"served_model_name": "m"}
        if method == "stock":
            options["weight_transfer_config"] = {"backend": "modelexpress"}
            variables = variables | {"VLLM_SERVER_DEV_MODE": "1", "MX_METADATA_PORT": str(free_port())}
        else:
            options["load_format"] = "mx_plugins"
            options["model_loader_extra_config"] = {"server_url": address, "prefetch": method}
        self.server = Server(folder, folder.with_name(f"{method}.log"), options, variables)
        self.server.until(self.server.healthy, 900)
        self.last = self.server.generate(prompt=PROMPT[:2])
        self.worker = psutil.Process(int(re.search(r"\(Worker\S* pid=(\d+)", self.server.log.read_text())[1]))
        self.memory_at_start = self.memory()[0]
        if method == "stock":
            self.post("/init_weight_transfer_engine", init_info={"model_name": "m", "server_url": address})

    def post(self, route, **body):
        reply = self.server.http.post(route, json=body)
        assert reply.is_success, self.server.log.read_text()[-8000:]

    def memory(self):
        """The worker's private bytes: now, and at their peak since the last call."""
        folder = Path("/proc", str(self.worker.pid))
        kilobytes = dict(re.findall(r"(\w+):\s+(\d+) kB", (folder / "status").read_text()))
        (folder / "clear_refs").write_text("5")
        now, resident, peak = (1024 * int(kilobytes[key]) for key in ("RssAnon", "VmRSS", "VmHWM"))
        return now, now + peak - resident

    def start_memory(self):
        return self.memory_at_start

    def first_token(self, step, version_id):
        """Returns when the version was installed and when the token came, the pause, and the peak memory."""
        if self.method == "stock":
            paused = time.monotonic()
            self.post("/pause?mode=keep")
            self.post("/start_weight_update")
            self.post("/update_weights", update_info={"version_id": version_id})
            self.post("/finish_weight_update", weight_version=f"{step}@")
            self.post("/resume")
            pause = time.monotonic() - paused
        else:
            while not (line := re.search(rf"Now at step {step} .* (\d+) ms", self.server.log.read_text())):
                assert self.server.process.poll() is None
                time.sleep(0.003)
            pause = int(line[1]) / 1e3
        installed = time.monotonic()
        choice = self.server.generate(prompt=PROMPT[:2])
        came = time.monotonic()
        assert choice["weight_versions"][0]["version"].startswith(f"{step}@")
        assert choice["logprobs"] != self.last["logprobs"]
        self.last = choice
        return installed, came, pause, self.memory()[1]

    def close(self):
        self.server.close()


def measure(folder, method, rounds, hosts=None):
    """Milliseconds of pause, until installed and until a token; then the worker's memory at start and at its peak."""
    with ExitStack() as stack:
        variables = ONLY_TCP if hosts else {}
        spaces = [host.namespace for host in hosts] if hosts else [None, None]
        address = hosts[0].address if hosts else "127.0.0.1"
        trainer = stack.enter_context(Remote(Trainer, folder, address, env=variables, namespace=spaces[0]))
        trainer.step(0)
        if hosts:
            variables = variables | {"MX_WORKER_HOST": hosts[1].address}
        client = stack.enter_context(Remote(Client, folder, trainer.address(), method, variables, namespace=spaces[1]))
        stack.callback(client.close)
        rows = []
        for step in range(1, 1 + WARM_UP + rounds):
            ended, version_id = trainer.step(step)
            installed, came, pause, memory = client.first_token(step, version_id)
            rows.append((1e3 * pause, 1e3 * (installed - ended), 1e3 * (came - ended), memory))
        *times, peak = (statistics.median(column) for column in zip(*rows[WARM_UP:], strict=True))
        return *times, client.start_memory(), peak


def compare(title, folder, methods, rounds, hosts=None):
    size = (folder / "model.safetensors").stat().st_size
    print(f"\n{title}, {size / 1e6:.0f} MB\n")
    print("| Method | Pause, ms | Step end to installed | To first token | Extra memory |\n|---|---|---|---|---|")
    plain = None
    for method in methods:
        *times, start, peak = measure(folder, method, rounds, hosts)
        if method == "stock":
            plain = start  # Before its transfer engine starts, it is a server that has only loaded from disk.
        name = method if method == "stock" else f"plugin, `prefetch={method}`"
        extra = f"{(peak - plain) / size:.1%}" if plain else ""
        print(f"| {name} | " + " | ".join(f"{each:.0f}" for each in times) + f" | {extra} |", flush=True)


def report(parts=("loopback", "capped")):
    with tempfile.TemporaryDirectory() as root:
        folder = checkpoint(root, "qwen3", 0, **DENSE)
        if "loopback" in parts:
            compare("Loopback", folder, ["stock", "host", "off"], rounds=7)
        if "capped" in parts:
            with closing(Network()) as network:
                hosts = [network.add_host(), network.add_host()]
                cap = f"tc -n {hosts[0].namespace} qdisc add dev eth0 root tbf rate 1gbit burst 1mb limit 64mb"
                subprocess.run(cap.split(), check=True)
                compare("A 1 Gbit/s link", folder, ["stock", "host"], rounds=3, hosts=hosts)
        if "experts" in parts:
            folder = checkpoint(root, "qwen3_moe", 0, **MANY_EXPERTS)
            compare("45,000 tensors", folder, ["host"], rounds=3)
            print("\nAt start:", re.search(r"load plan: \d{5} names.*", folder.with_name("host.log").read_text())[0])


if __name__ == "__main__":
    report(sys.argv[1:] or ("loopback", "capped"))
