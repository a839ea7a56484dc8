"""The vLLM plugin's pause with deltas, on loopback, beside the stock path's: `python -m benchmarks.deltas_vllm`.

It needs the environment that scripts/test-vllm builds. Each step moves 1.7% of the values to the next bf16 value.
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

import torch

from benchmarks.vllm_pause import DENSE, WARM_UP, Client, checkpoint, weights_of
from mx_plugins import ControlServer, PublishConfig, Publisher
from mx_plugins.testing.remote import Remote

METHODS = {"stock": ("stock", "off"), "plugin, `deltas=off`": ("host", "off"), "plugin, `deltas=on`": ("host", "on")}


class Trainer:
    def __init__(self, folder, deltas):
        self.plane = ControlServer(port=0)
        self.state = {name: tensor.bfloat16() for name, tensor in weights_of(folder).items()}
        self.publisher = Publisher(PublishConfig(model_name="m", server_url=self.plane.address, deltas=deltas))
        self.publisher.bind(self.state)

    def address(self):
        return self.plane.address

    def step(self, step):
        for tensor in self.state.values():
            words = tensor.view(-1).view(torch.int16)
            words[torch.randint(len(words), (round(0.017 * len(words)),))] += 1
        ended = time.monotonic()
        publication = self.publisher.publish(step)
        publication.wait()
        return ended, publication.version_id


def measure(folder, method, deltas, rounds):
    """Milliseconds of pause, and from the step's end until it is installed."""
    with ExitStack() as stack:
        trainer = stack.enter_context(Remote(Trainer, folder, deltas))
        trainer.step(0)
        client = stack.enter_context(Remote(Client, folder, trainer.address(), method, {}))
        stack.callback(client.close)
        rows = []
        for step in range(1, 1 + WARM_UP + rounds):
            ended, version_id = trainer.step(step)
            installed, _, pause, _ = client.first_token(step, version_id)
            rows.append((1e3 * pause, 1e3 * (installed - ended)))
        return [statistics.median(column) for column in zip(*rows[WARM_UP:], strict=True)]


def report(small):
    with tempfile.TemporaryDirectory() as root:
        folder = checkpoint(root, "qwen3", 0, **({} if small else DENSE))
        print("\n| Method | Pause, ms | Step end to installed, ms |\n|---|---|---|")
        for title in list(METHODS)[-1:] if small else METHODS:
            pause, installed = measure(folder, *METHODS[title], rounds=5)
            print(f"| {title} | {pause:.0f} | {installed:.0f} |", flush=True)


if __name__ == "__main__":
    report(small="--small" in sys.argv)
