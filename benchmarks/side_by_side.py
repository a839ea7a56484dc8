"""mx_plugins and its peers on the same weights, in one run, with every result's bytes checked.

Two ranks hold fp32 FSDP2 shards in host memory, and readers want them in bf16. Times are medians, in milliseconds.
Memory is what stays resident, as a multiple of the wire bytes (trainers together) or of what a reader needs.
"""

import ctypes
import gc
import logging
import os
import statistics
import tempfile
import time
import warnings
import zlib
from math import prod
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from benchmarks.methods import BF16, METHODS
from benchmarks.rollout_tp import rank_box
from mx_plugins.layout.box import Box
from mx_plugins.protocol.server import ControlServer
from mx_plugins.testing.launch import RankLauncher

WARM_UP = 2


def decoder(layers, width, kv, inner, words, experts=0):
    mlps = [f"experts.{number}." for number in range(experts)] or [""]
    layer = {"q_proj": (width, width), "k_proj": (kv, width), "v_proj": (kv, width), "o_proj": (width, width)}
    layer |= {"norm1": (width,), "norm2": (width,)}
    for mlp in mlps:
        layer |= {f"{mlp}gate_proj": (inner, width), f"{mlp}up_proj": (inner, width), f"{mlp}down_proj": (width, inner)}
    blocks = {f"layers.{number}.{name}.weight": shape for number in range(layers) for name, shape in layer.items()}
    return {"embed.weight": (words, width), "norm.weight": (width,)} | blocks


SMALL, LARGE = decoder(30, 576, 192, 1536, 49152), decoder(16, 2048, 512, 8192, 128256)
WORKLOADS = {  # Shapes, readers, and how the readers shard.
    "135m": (SMALL, 1, "whole"),
    "1.2b": (LARGE, 1, "whole"),
    "moe": (decoder(16, 256, 64, 128, 32000, experts=96), 1, "whole"),
    "135m-4-whole": (SMALL, 4, "whole"),
    "135m-4-rows": (SMALL, 4, "rows"),
    "135m-4-tp": (SMALL, 4, "tp"),
}


def values(name, shape, step):
    """Cheap to make again, and different at every position, name and step."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows = torch.rand(shape[0], *[1] * (len(shape) - 1), generator=generator)
    return (rows + torch.rand(shape[1:], generator=generator)) * 2.0**step


def set_up(workload, url, scratch, rounds):
    shapes, readers, sharding = WORKLOADS[workload]
    dist.init_process_group("gloo")
    rank, everyone = dist.get_rank(), list(range(2 + readers))
    trainers, link, fleet = (dist.new_group(ranks) for ranks in (everyone[:2], [0, *everyone[2:]], everyone[2:]))
    job = SimpleNamespace(shapes=shapes, readers=readers, url=url, scratch=scratch, rounds=rounds, trains=rank < 2)
    vars(job).update(trainers=trainers, link=link, nonce=scratch.name, cores=len(os.sched_getaffinity(0)), bytes_read=0)
    job.tiles = readers if sharding == "tp" else 1
    mesh = DeviceMesh.from_group(trainers if job.trains else fleet, "cpu")
    job.boxes, job.local, job.state, job.target = {}, {}, {}, {}
    for name, shape in shapes.items():
        whole, part, parts = Box.whole(shape), mesh.get_local_rank(), mesh.size()
        rows = whole.with_range(0, part * shape[0] // parts, (part + 1) * shape[0] // parts)
        choices = {"whole": whole, "rows": rows, "tp": rank_box(name, shape, part, parts)}
        box = job.boxes[name] = rows if job.trains else choices[sharding]
        local = job.local[name] = torch.zeros(box.shape, dtype=torch.float32 if job.trains else BF16)
        placement = next((Shard(dim) for dim, size in enumerate(shape) if size != box.shape[dim]), Replicate())
        tensor = DTensor.from_local(local, mesh, [placement]) if job.trains or sharding != "whole" else local
        (job.state if job.trains else job.target)[name] = tensor
    return job


def expected(job, name, step):
    return values(name, job.shapes[name], step)[job.boxes[name].within(Box.whole(job.shapes[name]))]


def private_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def time_method(job, kind):
    for name, local in job.local.items():
        local.copy_(expected(job, name, -1) if job.trains else 0)
    before = private_bytes()
    method, spans = kind(job), []
    for step in range(job.rounds):
        if job.trains:
            torch._foreach_mul_(list(job.local.values()), 2)
        gc.collect()
        dist.barrier()
        start = time.monotonic()  # One clock for all processes of a host.
        if job.trains:
            method.send(step)
            sent = time.monotonic()
            method.signal()
        else:
            method.receive(step)
        marks = torch.tensor([-start, sent - start if job.trains else 0, time.monotonic()], dtype=torch.float64)
        dist.all_reduce(marks, dist.ReduceOp.MAX)
        spans.append((marks[1].item(), (marks[2] + marks[0]).item()))
    held = 2 * sum(map(prod, job.shapes.values())) if job.trains else sum(local.nbytes for local in job.local.values())
    memory = max(private_bytes() - before, 0) / held
    if method.exact and not job.trains:
        for name, local in job.local.items():
            assert torch.equal(local, expected(job, name, job.rounds - 1).to(BF16)), f"{kind.title} got {name} wrong"
    method.close()
    dist.barrier()
    return [1e3 * statistics.median(column) for column in zip(*spans[WARM_UP:], strict=True)] + [memory]


def run(workload, url, scratch, rounds):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    job = set_up(workload, url, scratch, rounds + WARM_UP)
    gc.freeze()  # Keeps the collections between rounds short.
    results = {kind.title: time_method(job, kind) for kind in METHODS}
    return results, job.bytes_read / sum(local.nbytes for local in job.local.values())


def report(workloads, rounds=5):
    """Prints the tables, and returns each workload's end-to-end times by method."""
    totals = {}
    with RankLauncher("benchmarks.side_by_side", "mx_plugins.testing.modelexpress") as launcher:
        for workload in workloads:
            shapes, readers, _ = WORKLOADS[workload]
            with ControlServer(port=0) as server, tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
                ranks = launcher.run(2 + readers, run, workload, server.address, Path(scratch), rounds, timeout=1800)
            (results, ratio), size = ranks[-1], 2 * sum(map(prod, shapes.values()))
            print(f"\n{workload}: {len(shapes)} tensors, {size / 1e6:.0f} MB; ours reads {ratio:.2f}x what is needed\n")
            print("| Method | Trainer blocked | End to end | Trainer memory | Reader memory |\n" + "|---" * 5 + "|")
            for title, (blocked, total, memory) in results.items():
                trainers = sum(each[title][2] for each, _ in ranks[:2])
                print(f"| {title} | {blocked:.0f} | {total:.0f} | {trainers:.2f} | {memory:.2f} |", flush=True)
            totals[workload] = {title: result[1] for title, result in results.items()}
    return totals
