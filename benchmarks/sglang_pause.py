"""The SGLang plugin beside SGLang's own update from tmpfs: `python -m benchmarks.sglang_pause [126m 500m experts]`.

It needs the environment that scripts/test-sglang builds. Each method has a server of its own, and they take turns.
The trainer of the stock path saves one safetensors file, and nothing else. A pause is the time of the one call that
updates the server. Each step moves 1.7% of the values to the next bf16 value.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.vllm_pause import DENSE, PROMPT, WARM_UP, checkpoint, weights_of
from mx_plugins import ControlServer, PublishConfig, Publisher

os.environ.setdefault("MX_SGLANG_ENV", str(Path.home() / ".cache/mx-plugins/sglang-1.0.1"))

from sglang_server import KEY, Forker, Sglang

MODELS = {
    "126m": ("qwen3", DENSE),
    "500m": ("qwen3", DENSE | {"hidden_size": 1536, "intermediate_size": 5120}),
    "experts": ("qwen3_moe", {"hidden_size": 256, "num_hidden_layers": 16, "num_experts": 64}),
}
ROUNDS = 7


class FromDisk:
    title = "`update_weights_from_disk`, on tmpfs"

    def __init__(self, stack, server, folder, state):
        self.server = server
        self.state = state
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        shutil.copy(folder / "config.json", self.folder)

    def update(self, step):
        """Returns the pause, once the server has this step."""
        save_file(self.state, self.folder / "model.safetensors")
        paused = time.monotonic()
        self.server.post("/update_weights_from_disk", model_path=str(self.folder), weight_version=f"{step}@")
        return time.monotonic() - paused


class Plugin:
    def __init__(self, stack, server, state, deltas):
        self.title = f"`sync --sglang`, `deltas={deltas}`"
        self.server = server
        plane = stack.enter_context(ControlServer(port=0))
        config = PublishConfig(model_name="m", server_url=plane.address, deltas=deltas)
        self.publisher = stack.enter_context(Publisher(config))
        self.publisher.bind(state)
        command = [Path(sys.executable).with_name("mx-plugins"), "sync", "m", "--server-url", plane.address]
        environment = os.environ | {"SGLANG_ADMIN_API_KEY": KEY}
        self.sync = stack.enter_context(
            subprocess.Popen([*command, "--sglang", server.url], env=environment, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(self.sync.terminate)

    def update(self, step):
        self.publisher.publish(step)
        lines = (re.search(rf"Now at step {step} .* (\d+) ms", line) for line in self.sync.stderr)
        return int(next(filter(None, lines))[1]) / 1e3


def train(state):
    for tensor in state.values():
        words = tensor.view(-1).view(torch.int16)
        words[torch.randint(len(words), (round(0.017 * len(words)),))] += 1


def compare(forker, folder):
    state = weights_of(folder)
    with ExitStack() as stack:
        logs = [folder / f"{number}.log" for number in range(3)]
        servers = [stack.enter_context(closing(Sglang(forker.start, folder, log))).started() for log in logs]
        methods = [
            FromDisk(stack, servers[0], folder, state),
            Plugin(stack, servers[1], state, "auto"),
            Plugin(stack, servers[2], state, "on"),
        ]
        rows = {method.title: [] for method in methods}
        for step in range(WARM_UP + ROUNDS):
            train(state)
            answers = []
            for method in methods:
                time.sleep(0.3)  # For the background work of the method before.
                ended = time.monotonic()
                pause = method.update(step)
                installed = time.monotonic()
                choice = method.server.generate(prompt=PROMPT[:2])
                rows[method.title].append((pause, installed - ended, time.monotonic() - ended))
                assert choice["weight_versions"][0]["version"].startswith(f"{step}@")
                answers.append(choice["logprobs"])
            assert answers[0] == answers[1] == answers[2]
        assert servers[0].checksums() == servers[1].checksums() == servers[2].checksums()

    print(f"\n{sum(each.nbytes for each in state.values()) / 1e6:.0f} MB in {len(state)} tensors\n")
    print("| Method | Pause, ms | Step end to installed | To first token |\n|---|---|---|---|")
    for title, timed in rows.items():
        medians = [1e3 * statistics.median(column) for column in zip(*timed[WARM_UP:], strict=True)]
        print(f"| {title} | " + " | ".join(f"{each:.0f}" for each in medians) + " |", flush=True)
    print("\n" + re.search(r"mx_plugins planned.*", logs[1].read_text())[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, closing(Forker()) as forker:
        for name in sys.argv[1:] or MODELS:
            kind, changes = MODELS[name]
            compare(forker, checkpoint(root, kind, 0, **changes))
