"""How long a publish keeps the training thread as data-parallel replicas double.

The times are that thread's CPU time, since the ranks may outnumber the cores.
"""

import statistics
import time
from math import prod

import torch
import torch.distributed as dist

from benchmarks.side_by_side import SMALL, private_bytes
from mx_plugins import ControlServer, PublishConfig, Publisher
from mx_plugins.testing.launch import RankLauncher
from mx_plugins.transport.memory import CPU, allocate

COUNT = sum(map(prod, SMALL.values()))


def timed(action, after=bool):
    seconds = []
    for step in range(9):
        dist.barrier()
        start = time.thread_time()
        result = action(step)
        seconds.append(time.thread_time() - start)
        after(result)
    return 1e3 * statistics.median(seconds[2:])


def rank(url):
    dist.init_process_group("gloo")
    state, share = {name: torch.ones(shape) for name, shape in SMALL.items()}, COUNT // dist.get_world_size()
    source, target = torch.ones(share), allocate(2 * share, CPU).view(torch.bfloat16)[:share]
    flat, before = timed(lambda _: target.copy_(source), id), private_bytes()
    with Publisher(PublishConfig(model_name="replicas", server_url=url, dtype="bfloat16")) as publisher:
        publisher.bind(state)
        return timed(publisher.publish, lambda publication: publication.wait()), flat, private_bytes() - before


def report():
    print("\n| Replicas | Blocked | A flat cast of its share | Memory, all ranks |\n|---|---|---|---|")
    with RankLauncher("benchmarks.replicas") as launcher, ControlServer(port=0) as server:
        for ranks in (1, 2, 4, 8):
            blocked, flat, memory = zip(*launcher.run(ranks, rank, server.address), strict=True)
            print(f"| {ranks} | {max(blocked):.1f} | {max(flat):.1f} | {sum(memory) / (2 * COUNT):.2f} |", flush=True)
