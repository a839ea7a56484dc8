"""Large jobs, by simulation. No weights exist and no bytes move.

One rank's trace is real: the engine's model on meta tensors, under a fake process group. For the whole job, every
rank's boxes are written down directly, as its engine shards them, and go through the real division, manifests and plan.
"""

import ctypes
import gc
import mmap
import resource
import time
from unittest.mock import patch

import msgspec
import psutil
import torch
import torch.distributed as dist

from benchmarks.rollout_tp import LLAMA_70B, owned_ranges
from mx_plugins import PublishConfig
from mx_plugins.layout.box import Box
from mx_plugins.layout.bulk import paused_gc
from mx_plugins.layout.replicas import Entry, Offer, divide
from mx_plugins.layout.shards import place, range_pieces
from mx_plugins.protocol import manifest
from mx_plugins.testing.launch import RankLauncher

JOBS = [("Llama-70B", 64, 1, 1), ("DeepSeek-V3", 256, 4, 32), ("DeepSeek-V3", 2048, 16, 64)]  # Ranks, PP and EP.


def measured(action):
    """Its result, seconds, and growth of the peak resident memory in MiB."""
    gc.collect()  # The first one after a fork copies the whole heap.
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    result = action()
    return (
        result,
        time.perf_counter() - start,
        (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 2**20,
    )


def fake_group(ranks):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def torchtitan_rank(model, ranks, pp, ep):
    from importlib import import_module

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torchtitan.config.parallelism import ParallelismConfig

    from mx_plugins.torchtitan.model import bind_model

    family, flavor = ("llama3", "70B") if model == "Llama-70B" else ("deepseek_v3", "671B")
    config = import_module(f"torchtitan.models.{family}.flavors").build_model_config(
        flavor, parallelism=ParallelismConfig()
    )
    with torch.device("meta"):
        stage = config.build()
    adapter = stage.state_dict_adapter_cls(config, None)
    shapes = {name: tuple(tensor.shape) for name, tensor in adapter.to_hf(stage.state_dict()).items()}
    for number in list(stage.layers)[: len(stage.layers) + len(stage.layers) // -pp]:
        del stage.layers[number]
    fake_group(ranks // pp)
    dense, sparse = init_device_mesh("cpu", (ranks // pp,)), init_device_mesh("cpu", (ranks // pp // ep, ep))
    for module in stage.modules():
        for name, whole in list(module.named_parameters(recurse=False)):
            rows = Shard(max(whole.ndim - 2, 0))
            mesh, placements = (sparse, [rows, Shard(0)]) if "Grouped" in type(module).__name__ else (dense, [rows])
            held = place(name, tuple(whole.shape), placements, mesh.shape, mesh.get_coordinate())
            local = torch.empty(held[0][0].shape, device="meta")
            setattr(
                module,
                name,
                torch.nn.Parameter(
                    DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
                ),
            )
    return *measured(lambda: bind_model([stage], adapter, PublishConfig(dtype="bfloat16")))[1:], shapes


def megatron_rank(model, ranks, pp, ep):
    import transformers
    from megatron.bridge import AutoBridge

    from mx_plugins.megatron.model import bind_model
    from mx_plugins.testing.megatron.built import build

    if model == "Llama-70B":
        config, sizes = transformers.LlamaConfig(**LLAMA_70B, num_hidden_layers=80), {"tensor_model_parallel_size": 4}
    else:  # One pipeline stage, as a model of its own.
        layers = {"num_hidden_layers": -(-61 // pp), "first_k_dense_replace": 0, "num_nextn_predict_layers": 0}
        config = transformers.DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16", **layers)
        sizes = {"expert_model_parallel_size": ep}
    fake_group(ranks // pp)
    bridge = AutoBridge.from_hf_config(config)
    with patch("megatron.core.parallel_state.create_group", lambda ranks, **_: dist.new_group(ranks)):
        chunks = build(bridge, meta=True, **sizes)
    return *measured(lambda: bind_model(bridge, chunks, None, PublishConfig(), bool))[1:], None


def expert_of(name):
    return int(name.partition(".experts.")[2].partition(".")[0] or -1)


def rank_boxes(engine, shapes, rank, ranks, ep):
    """torchtitan gives each rank rows of every tensor, and Megatron a range of every bucket. Experts have their own."""
    dense = {name: shape for name, shape in shapes.items() if expert_of(name) < 0}
    own = {name: shape for name, shape in shapes.items() if name not in dense}
    for group, place_in_group, size in ((dense, rank, ranks), (own, rank // ep, ranks // ep)):
        if engine == "torchtitan":
            for name, shape in group.items():
                yield from (
                    (name, box)
                    for box, _ in place(name, shape, [torch.distributed.tensor.Shard(0)], (size,), [place_in_group])
                )
        else:
            tensors = {name: torch.empty(shape, device="meta") for name, shape in group.items()}
            ranges = owned_ranges(list(tensors.values()), place_in_group, size)
            for name, tensor in tensors.items():
                yield from ((name, piece.box) for piece in range_pieces(name, group[name], *ranges[tensor]))


def encoded_offers(engine, shapes, ranks, pp, ep):
    names, offers = list(shapes), []
    layer = {name: int(name.split(".")[2]) if ".layers." in name else 0 for name in names}
    depth = 1 + max(layer.values())
    for stage in range(pp):
        own = {name: shapes[name] for name in names if layer[name] * pp // depth == stage}
        by_group = [
            {name: shape for name, shape in own.items() if expert_of(name) < 0 or expert_of(name) * ep // 256 == group}
            for group in range(ep)
        ]
        for rank in range(ranks // pp):
            entries = [
                Entry(name, box, "torch.bfloat16", 2)
                for name, box in rank_boxes(engine, by_group[rank % ep], rank, ranks // pp, ep)
            ]
            offers.append(msgspec.msgpack.encode(Offer(own if rank == 0 else {}, {}, entries)))
    return offers


@paused_gc()  # As at bind.
def division(engine, offers):
    return measured(lambda: divide(engine, [msgspec.msgpack.decode(offer, type=Offer) for offer in offers], False))[1:]


def manifests_of(offers, shapes):
    for rank, offer in enumerate(offers):
        agent, tensors, address = f"mx-{rank:016x}", {}, 0x7F00_0000_0000
        for name, box, dtype, size in msgspec.msgpack.decode(offer, type=Offer).entries:
            tensor = tensors.setdefault(name, manifest.Tensor(name, dtype, size, shapes[name], []))
            tensor.shards.append(manifest.Shard(agent, 0, address, *box))
            address += box.numel * size
        yield manifest.encode(
            manifest.Manifest("mx.reshard.shard_table.v1", agent, "h:1", bytes(500), list(tensors.values()), "DRAM")
        )


def wanted_boxes(shapes):
    """One of eight reader ranks: an eighth of the experts, and of every other matrix's rows."""
    return {
        name: Box.whole(shape)
        if expert_of(name) >= 0 or len(shape) == 1
        else Box.whole(shape).with_range(0, 0, shape[0] // 8)
        for name, shape in shapes.items()
        if expert_of(name) < 32
    }


def our_plan(manifests, shapes):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    from mx_plugins.subscribe import catalog, landing
    from mx_plugins.subscribe.targets import Targets

    def untouched(nbytes, _=None):
        return torch.frombuffer(
            mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000), dtype=torch.uint8
        )

    fake_group(8)
    mesh, targets, landing.allocate = init_device_mesh("cpu", (8,)), {}, untouched
    for name, box in wanted_boxes(shapes).items():
        local = untouched(2 * box.numel).view(torch.bfloat16).view(box.shape)
        targets[name] = local if box.shape == shapes[name] else DTensor.from_local(local, mesh, [Shard(0)])

    needed = sum(2 * box.numel for box in wanted_boxes(shapes).values())

    recorded = [(data, manifest.digest(data), "") for data in manifests]  # The trainer's part.

    def parse_and_plan():
        with paused_gc():  # As in a pull.
            tables = [catalog.SlotTable(manifest.decode(*each)) for each in recorded]
            found = catalog.Catalog(tables)
            made = landing.Landing(found, Targets(targets).slices(found.specs, found.ties), direct=False)
        assert made.bytes_read == needed and made.batches(tables, direct=False)

    return measured(parse_and_plan)[1]


def stock_plan(manifests, shapes):
    from modelexpress.refit.reshard import plan_transfer, rendezvous
    from modelexpress_rl.inference.nixl_staged_transfer import _resolve_sources

    from mx_plugins.testing.modelexpress import SlicedModel

    model = SlicedModel({name: (box, torch.bfloat16) for name, box in wanted_boxes(shapes).items()})

    def parse_and_plan():
        for data in manifests:
            manifest.digest(data), rendezvous.structural_manifest_digest(data)
        sources = _resolve_sources(manifests).sources
        assert not plan_transfer(
            model.capture([(name, each.dtype, each.global_shape) for name, each in sources.items()])[0], sources
        ).fallback

    return measured(parse_and_plan)[1]


def report():
    print(
        "\n| Job | Engine | A rank's trace | Rank 0's division | Manifests | Parse and plan | The stock reader's |\n"
        + "|---" * 7
        + "|"
    )
    with (
        RankLauncher("mx_plugins.testing.torchtitan.recipe") as titan,
        RankLauncher("mx_plugins.testing.megatron.built") as megatron,
        RankLauncher("mx_plugins.testing.modelexpress", "mx_plugins.subscribe.landing") as reader,
    ):
        for model, ranks, pp, ep in JOBS:
            shapes = None
            for engine, launcher, trace in (
                ("torchtitan", titan, torchtitan_rank),
                ("megatron", megatron, megatron_rank),
            ):
                seconds, memory, found = launcher.run(1, trace, model, ranks, pp, ep)[0]
                shapes = found or shapes
                offers = encoded_offers(engine, shapes, ranks, pp, ep)
                divided, more = reader.run(1, division, engine, offers)[0]
                manifests = list(manifests_of(offers, shapes))
                ours, stock = (reader.run(1, planner, manifests, shapes)[0] for planner in (our_plan, stock_plan))
                cells = [
                    f"{model}, {ranks} ranks",
                    engine,
                    f"{seconds:.1f} s, {memory:.0f} MiB",
                    f"{divided:.1f} s, {more:.0f} MiB",
                ]
                cells += [f"{sum(map(len, manifests)) / 1e6:.0f} MB", f"{ours:.2f} s", f"{stock:.1f} s"]
                print("| " + " | ".join(cells) + " |", flush=True)
