"""Staging and a pull between two processes on one GPU, with Llama-8B's shapes in bf16 on the wire.

Without a GPU it runs on the CPU with 135M shapes, which only shows that the benchmark works.
"""

import os
import statistics
import time
from math import prod

import torch
import torch.distributed as dist

from benchmarks.side_by_side import SMALL, decoder, values
from mx_plugins import PublishConfig, Publisher, Subscriber
from mx_plugins.layout.box import Box
from mx_plugins.protocol import refit_pb2
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.server import ControlServer
from mx_plugins.testing.launch import RankLauncher

BF16 = torch.bfloat16


def setting():
    return ("cuda", decoder(32, 4096, 1024, 14336, 128256)) if torch.cuda.is_available() else ("cpu", SMALL)


def timed(action, rounds=7):
    """Median milliseconds until it returns, and until the stream has finished too."""
    spans = []
    for step in range(rounds):
        start = time.perf_counter()
        finish = action(step)
        launched = time.perf_counter()
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()
        spans.append((launched - start, time.perf_counter() - start))
        getattr(finish, "wait", bool)()
    return [1e3 * statistics.median(column) for column in zip(*spans[2:], strict=True)]


def staging(url, mode):
    device, shapes = setting()
    sizes = list(map(prod, shapes.values()))
    flat = torch.rand(sum(sizes), device=device, dtype=torch.float32 if mode == "device" else BF16)
    target = torch.empty(
        len(flat),
        dtype=BF16,
        device=device if mode == "device" else "cpu",
        pin_memory=(device, mode) == ("cuda", "host"),
    )
    limit = timed(lambda _: target.copy_(flat, non_blocking=True))
    target = None
    with Publisher(
        PublishConfig(model_name=mode, server_url=url, dtype="bfloat16", staging=mode, buffers=1)
    ) as publisher:
        publisher.bind(
            {name: part.view(shape) for (name, shape), part in zip(shapes.items(), flat.split(sizes), strict=True)}
        )
        return timed(publisher.publish), limit


def pull(url, trainer, reader, allocator):
    """Rank 0 publishes once, and rank 1 pulls that version again and again."""
    from modelexpress_rl import WeightVersionRef

    from mx_plugins.testing.modelexpress import StockReader, stock_trainer

    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    dist.init_process_group("gloo")
    (device, shapes), alone, name, version = setting(), dist.new_group([0]), f"{trainer}-{reader}-{allocator}", [None]
    if dist.get_rank() == 0:
        state = {key: values(key, shape, 0).to(device, BF16) for key, shape in shapes.items()}
        if trainer == "ours":
            source = Publisher(PublishConfig(model_name=name, server_url=url, buffers=1), alone)
            source.bind(state)
            version[0] = source.publish(0).version_id
        else:
            source, version[0] = stock_trainer(name, url), name
            Control(url, name, refit_pb2.TRAINER, "").create_version(name, name, [source.bind_tensors(state)])
            source.publish_version(version=WeightVersionRef(name))
        while Control(url, name, refit_pb2.TRAINER, "").version(version[0]).state != refit_pb2.READY:
            time.sleep(0.05)
        del state
    dist.broadcast_object_list(version)
    result = None
    if dist.get_rank() == 1:
        if reader == "ours":
            end, target = (
                Subscriber(name, url),
                {key: torch.zeros(shape, dtype=BF16, device=device) for key, shape in shapes.items()},
            )
            result = timed(lambda _: end.pull(version_id=version[0], into=target))[1]
        else:
            end = StockReader(name, url, {key: (Box.whole(shape), BF16) for key, shape in shapes.items()})
            result, target = timed(lambda _: end.pull(version[0]))[1], end.tensors
        assert all(torch.equal(tensor.cpu(), values(key, shapes[key], 0).to(BF16)) for key, tensor in target.items())
    dist.barrier()
    return result


def report():
    with ControlServer(port=0) as server, RankLauncher() as launcher:
        print(f"\nOn {launcher.run(1, setting)[0][0]}, in milliseconds:")
        for mode in ("device", "host"):
            (launch, stream), (_, limit) = launcher.run(1, staging, server.address, mode)[0]
            print(f"staging={mode}: launch {launch:.1f}, stream {stream:.1f}; one flat copy {limit:.1f}", flush=True)
        for trainer, reader, expandable in (
            ("ours", "ours", False),
            ("ours", "ours", True),
            ("stock", "stock", False),
            ("ours", "stock", False),
        ):
            allocator = f"expandable_segments:{expandable}"
            result = launcher.run(2, pull, server.address, trainer, reader, allocator, timeout=1800)[1]
            print(f"{trainer} trainer to {reader} reader, {allocator}: {result:.1f}, bit-exact", flush=True)
