"""`mx-plugins pull --follow`, from the end of a step until its folder on tmpfs is current, beside `save_file` alone."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.side_by_side import WARM_UP, WORKLOADS, values
from mx_plugins import ControlServer, PublishConfig, Publisher


def peak_megabytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure(shapes, url, scratch, rounds=5):
    state, ours, alone = {name: values(name, shape, 0).bfloat16() for name, shape in shapes.items()}, [], []
    command = [
        Path(sys.executable).with_name("mx-plugins"),
        "pull",
        "m",
        scratch / "m",
        "--follow",
        "--server-url",
        url,
    ]
    with (
        Publisher(PublishConfig(model_name="m", server_url=url)) as publisher,
        subprocess.Popen(command, stdout=subprocess.PIPE) as pull,
    ):
        try:
            publisher.bind(state)
            for step in range(WARM_UP + rounds):
                torch._foreach_mul_(list(state.values()), 2)
                start = time.monotonic()
                publisher.publish(step)
                assert f"is at step {step} " in pull.stdout.readline().decode()
                ours.append(time.monotonic() - start)
                start = time.monotonic()
                save_file(state, scratch / "alone.safetensors")
                alone.append(time.monotonic() - start)
            memory = peak_megabytes(pull)
        finally:
            pull.terminate()
    stored = {name: each for file in (scratch / "m").glob("*.safetensors") for name, each in load_file(file).items()}
    assert stored.keys() == state.keys() and all(torch.equal(stored[name], state[name]) for name in state)
    return *(1e3 * statistics.median(each[WARM_UP:]) for each in (ours, alone)), memory


def report():
    print("\n| Workload | `pull --follow` | `save_file` alone | The command's peak memory, MB |\n|---|---|---|---|")
    for workload in ("135m", "1.2b", "moe"):
        with ControlServer(port=0) as server, tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
            cells = measure(WORKLOADS[workload][0], server.address, Path(scratch))
        print(f"| {workload} | " + " | ".join(f"{cell:.0f}" for cell in cells) + " |", flush=True)
