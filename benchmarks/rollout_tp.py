"""What ModelExpress's own planner reads of Llama-70B for one TP8 rank, with and without `rollout_tp`.

Each of 64 ranks is bound in turn on meta tensors, through the engine's own export. No bytes move.
"""

from math import prod
from typing import NamedTuple

import torch
import torch.distributed as dist

from mx_plugins import PublishConfig
from mx_plugins.layout.box import Box
from mx_plugins.layout.replicas import Offer, divide
from mx_plugins.testing.launch import RankLauncher

LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


class Cost(NamedTuple):
    needed: int
    read: int
    buffers: int
    descriptors: int


def rank_box(name, shape, rank, ranks):
    """The part of a Llama tensor that one of vLLM's tensor-parallel ranks loads."""
    if len(shape) == 1:
        return Box.whole(shape)
    dim = int(name.endswith(("o_proj.weight", "down_proj.weight")))
    return Box.whole(shape).with_range(dim, rank * shape[dim] // ranks, (rank + 1) * shape[dim] // ranks)


def fsdp64(layers, tiles):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torchtitan.config.parallelism import ParallelismConfig

    from mx_plugins.testing.torchtitan.recipe import llama
    from mx_plugins.torchtitan.model import bind_model

    def shard(parameter):
        """torchtitan shards a stacked pair of projections along their rows."""
        return torch.distributed.tensor.Shard(parameter.ndim - 2 if parameter.ndim > 2 else 0)

    config, offers = llama(LLAMA_70B | {"num_hidden_layers": layers}, ParallelismConfig(), 32), []
    for rank in range(64):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=64)
        with torch.device("meta"):
            model = config.build()
        fully_shard(model, mesh=init_device_mesh("cpu", (64,)), shard_placement_fn=shard)
        settings = PublishConfig(dtype="bfloat16", rollout_tp=tiles)
        offers.append(Offer.of(bind_model([model], model.state_dict_adapter_cls(config, None), settings).layout))
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # It would hand the next rank this one's mesh.
    return offers


def owned_ranges(parameters, rank, ranks):
    """As Megatron lays them out: parameters in reverse order, in buckets of 40M elements or more, each split evenly."""
    ranges, bucket = {}, []
    for parameter in reversed(parameters):
        bucket.append(parameter)
        if (size := sum(map(torch.numel, bucket))) >= max(40_000_000, 1_000_000 * ranks) or parameter is parameters[0]:
            share, at = -(-size // (128 * ranks)) * 128, 0
            for member in bucket:
                ranges[member] = (max(rank * share - at, 0), min((rank + 1) * share - at, member.numel()))
                at += member.numel()
            bucket = []
    return ranges


def tp4_dp16(layers, tiles):
    from types import SimpleNamespace

    from megatron.bridge import AutoBridge
    from transformers import LlamaConfig

    from mx_plugins.megatron import model
    from mx_plugins.testing.megatron.built import build

    bridge = AutoBridge.from_hf_config(LlamaConfig(**LLAMA_70B, num_hidden_layers=layers))
    chunks, offers = build(bridge, meta=True, tensor_model_parallel_size=4), []
    chunks[0].ddp_config = SimpleNamespace(overlap_param_gather=True)
    for rank in range(16):
        model.fresh_ranges = lambda _, rank=rank: owned_ranges(list(chunks[0].parameters()), rank, 16)
        offers.append(Offer.of(model.bind_model(bridge, chunks, None, PublishConfig(rollout_tp=tiles), bool).layout))
    return offers


def slots(launcher, engine, layers, tiles):
    """Each rank's boxes, as tensor name, full shape and box."""
    ranks, bind = (1, fsdp64) if engine == "torchtitan" else (4, tp4_dp16)
    offers = [offer for some in launcher.run(ranks, bind, layers, tiles) for offer in some]
    return [
        [(offer.entries[i].name, offer.shapes[offer.entries[i].name], box) for i, box in share.parts]
        for offer, share in zip(offers, divide(engine, offers, mirror=False).shares, strict=True)
    ]


def plan(slots, rank=3):
    from modelexpress.refit.reshard import plan_transfer, rendezvous

    from mx_plugins.testing.modelexpress import SlicedModel

    tables = [
        [
            rendezvous.PublishedTensor(
                name, "torch.bfloat16", 2, shape, [rendezvous.PublishedShard(f"rank{number}", 0, index << 36, *box)]
            )
            for index, (name, shape, box) in enumerate(slot)
        ]
        for number, slot in enumerate(slots)
    ]
    sources = rendezvous.build_sources(rendezvous.merge_shard_tables(tables))[0]
    wanted = {name: (rank_box(name, source.global_shape, rank, 8), source.dtype) for name, source in sources.items()}
    capture, _ = SlicedModel(wanted).capture([(name, each.dtype, each.global_shape) for name, each in sources.items()])
    planned = plan_transfer(capture, sources)
    assert not planned.fallback
    buffers = sum(2 * prod(pull.global_shape) for pull in planned.full_pulls)
    return Cost(
        sum(2 * box.numel for box, _ in wanted.values()), planned.bytes_planned(), buffers, planned.descriptor_count()
    )


def report():
    print("| Trainer | `rollout_tp` | Read / needed | Full-tensor buffers | Descriptors |\n|---|---|---|---|---|")
    for engine, title in (("torchtitan", "torchtitan, FSDP64"), ("megatron", "Megatron, TP4 x DP16")):
        with RankLauncher(f"mx_plugins.testing.{engine}.recipe") as launcher:
            for tiles in (1, 8):
                cost = plan(slots(launcher, engine, 80, tiles))
                figures = f"{cost.read / cost.needed:.2f} | {cost.buffers / 1e9:.1f} GB | {cost.descriptors:,}"
                print(f"| {title} | {tiles} | {figures} |", flush=True)
