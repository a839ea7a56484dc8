"""What encoding in the background adds to a whole step of the real engines: SmolLM2 on one rank, with a core to spare.

One job runs its first steps without deltas, and the rest with them.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from benchmarks.deltas_actors import MODEL
from mx_plugins import ControlServer
from mx_plugins.publish.schedule import Schedule
from mx_plugins.testing.launch import RankLauncher
from mx_plugins.testing.tiny import TinyJob

WARM_UP = 2


def train(engine, folder, rounds):
    """Returns the seconds of each step, and the metrics after it."""
    os.chdir(folder)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    torch.set_num_threads(1)
    after_step = Schedule.after_step
    ends = []
    stats = []

    def hook(schedule, step):
        if step == rounds:
            schedule.publisher._running.parts.shards.deltas._mode = "on"
        after_step(schedule, step)
        ends.append(time.perf_counter())
        stats.append(schedule.metrics())

    Schedule.after_step = hook
    if engine == "megatron":
        from mx_plugins.testing.megatron import recipe

        recipe.train(recipe.tiny())
    else:
        from torchtitan.train import main

        sys.argv[1:] = ["--module", "mx_plugins.testing.torchtitan.recipe", "--config", "tiny"]
        main()
    return torch.tensor([ends[0], *ends], dtype=torch.float64).diff().tolist(), stats


def report(small):
    model = None if small else snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    rounds = WARM_UP + 5
    print("\n| Engine | Deltas | Changed | Trainer blocked, ms | Whole step, ms |\n|---|---|---|---|---|")
    for engine in ("torchtitan", "megatron"):
        with (
            ControlServer(port=0) as server,
            tempfile.TemporaryDirectory() as folder,
            RankLauncher(f"mx_plugins.testing.{engine}.recipe") as launcher,
        ):
            changes = {"train.global_batch_size": 2, "optimizer.min_lr": 0.0} if engine == "megatron" else {}
            settings = {"server_url": server.address}
            job = TinyJob(pretrained=model, steps=2 * rounds, learning_rate=1e-5, changes=changes, mx=settings)
            job.write(Path(folder))
            ((steps, stats),) = launcher.run(1, train, engine, folder, rounds, timeout=900)
        for mode, part in [("off", slice(WARM_UP, rounds)), ("on", slice(rounds + WARM_UP, None))]:
            share = statistics.median(each["mx/changed_share"] for each in stats[part])
            blocked = statistics.median(each["mx/blocked_seconds"] for each in stats[part])
            figures = f"{share:.2%} | {blocked * 1e3:.0f} | {statistics.median(steps[part]) * 1e3:.0f}"
            print(f"| {engine} | {mode} | {figures} |", flush=True)
