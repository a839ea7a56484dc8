"""`bind` on several ranks, against `save_pretrained` of the same model trained without wrappers."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import assert_same
from tiny_models import TOKENS, published, saved, tiny, without_aliases
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

from mx_plugins import LayoutError, PublishConfig
from mx_plugins.checkpoint import fsdp1
from mx_plugins.checkpoint.binding import bind_plain
from mx_plugins.checkpoint.unwrap import unwrap
from mx_plugins.testing.launch import RankLauncher

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def ranks():
    families = ("llama", "qwen3_moe", "llava", "clip")
    models = [f"transformers.models.{family}.modeling_{family}" for family in families]
    with RankLauncher(__name__, "peft", "mx_plugins.publish.publisher", *models) as launcher:
        yield launcher


def is_layer(module):
    return type(module).__name__.endswith(("DecoderLayer", "EncoderLayer"))


def flattened(model, units=is_layer, **options):
    return FSDP(model, device_id=CPU, auto_wrap_policy=partial(lambda_auto_wrap_policy, lambda_fn=units), **options)


def sharded(model, **options):
    for layer in filter(is_layer, list(model.modules())):
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def step(model):
    """One step of SGD, then an evaluation, after which FSDP keeps some weights gathered."""
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        model(TOKENS, use_cache=False)


def check(url, bare, wrap, finish=saved, tolerance=1e-5, collectives=()):
    model = wrap(copy.deepcopy(bare))
    assert bind_plain(model, PublishConfig(), (), ()).collectives == collectives
    before = finish(bare)
    tensors = published(url, model, lambda: None, lambda: step(model))
    step(bare)
    after = finish(bare)
    torch.testing.assert_close(without_aliases(tensors, after), after, atol=tolerance, rtol=0)
    assert any((after[name] - before[name]).abs().max() > 3 * tolerance for name in after)
    return model, tensors


def stacked(model):
    apply_activation_checkpointing(model, check_fn=is_layer)
    return torch.compile(flattened(model, use_orig_params=True), backend="eager", disable=True)


def with_fsdp1(url):
    dist.init_process_group("gloo")
    for original in (False, True):
        wrap = partial(flattened, use_orig_params=original)
        check(url, tiny("Qwen3Moe", tie_word_embeddings=True), wrap)
        strategy = ShardingStrategy.SHARD_GRAD_OP if original else ShardingStrategy.NO_SHARD
        check(url, tiny(), partial(wrap, sharding_strategy=strategy))
    check(url, tiny(), stacked)
    bare = tiny("Llava")
    towers = flattened(copy.deepcopy(bare), lambda module: hasattr(module, "save_pretrained"))
    assert_same(published(url, towers), saved(bare))


@pytest.mark.slow
def test_fsdp1_is_published_from_its_shards(ranks, url):
    ranks.run(3, with_fsdp1, url)


def with_fsdp1_options(url):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    bare = nn.Sequential(nn.Conv2d(3, 5, 2), nn.BatchNorm2d(5), nn.Conv2d(5, 3, 2)).to(
        memory_format=torch.channels_last
    )
    half = fsdp.MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    hybrid["device_mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    images = torch.randn(2, 3, 4, 4)

    def train():
        model(images).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        next(model.parameters()).data = next(model.parameters()).data + 1

    for options in ({"mixed_precision": half}, hybrid, {"use_orig_params": True}):
        model = flattened(copy.deepcopy(bare), lambda module: isinstance(module, nn.Conv2d), **options)
        with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            tensors = published(url, model, lambda: None, train)
        assert_same(tensors, model.state_dict())

    model = flattened(copy.deepcopy(bare), device_mesh=init_device_mesh("cpu", (4,)), use_orig_params=True)
    for kind in (StateDictType.FULL_STATE_DICT, StateDictType.SHARDED_STATE_DICT):
        FSDP.set_state_dict_type(model, kind)
        for state in (model.state_dict(), dict(model.state_dict()), dict(model.named_parameters())):
            with pytest.raises(LayoutError, match="FSDP's copies"):
                published(url, state)
    with FSDP.summon_full_params(model), pytest.raises(LayoutError, match="inside summon_full_params"):
        published(url, model)
    model = flattened(copy.deepcopy(bare))
    next(model.parameters()).data = torch.empty(0)
    with pytest.raises(LayoutError, match="has been emptied"):
        published(url, model)


def test_fsdp1s_options_change_nothing_and_its_state_dicts_are_refused(ranks, url):
    ranks.run(4, with_fsdp1_options, url)


def with_shards_written(url):
    dist.init_process_group("gloo")
    for options in ({}, {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}):
        bare = tiny()
        model = flattened(copy.deepcopy(bare), **options)
        with torch.no_grad():
            model(TOKENS)
            found = unwrap(model)
            for tensor in [*found.tensors.values(), *bare.parameters()]:
                tensor.mul_(2)
            for _, unit in found.fsdp1_units:
                fsdp1.drop_gathered(unit)
            torch.testing.assert_close(model(TOKENS).logits, bare(TOKENS).logits)


def test_fsdp1_uses_what_is_written_into_its_shards(ranks, url):
    ranks.run(2, with_shards_written, url)


def with_dtensors(url, folder):
    from transformers.distributed import DistributedConfig

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    model, tensors = check(url, tiny("Qwen3Moe", tie_word_embeddings=True), partial(sharded, mesh=mesh))
    assert tensors["lm_head.weight"] is tensors["model.embed_tokens.weight"]
    whole = tiny("Llava")
    towers = copy.deepcopy(whole)
    for part in (towers.model.vision_tower, towers.model.language_model, towers.model, towers):
        fully_shard(part, mesh=mesh)
    assert_same(published(url, towers), saved(whole))
    state = model.state_dict()
    tensors = published(url, state, lambda: step(model))
    assert_same(tensors, {name: tensor.full_tensor() for name, tensor in model.state_dict().items()})

    bare = tiny("Qwen3Moe", vocab_size=38, num_experts=4)
    bare.save_pretrained(folder)
    dist.barrier()
    split = type(bare).from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    experts = split.model.layers[0].mlp.experts.gate_up_proj
    assert experts.to_local().numel() < experts.numel()
    assert_same(published(url, split, rollout_tp=2, dtype="bfloat16"), saved(bare.bfloat16()))


def test_fused_experts_are_split_under_fsdp2_and_tensor_parallelism(ranks, url, tmp_path):
    ranks.run(2, with_dtensors, url, tmp_path)


def with_lora(url):
    import peft

    dist.init_process_group("gloo")
    options = {"r": 3, "init_lora_weights": False, "modules_to_save": ["norm"]}
    dense = peft.LoraConfig(target_modules=["q_proj", "down_proj", "embed_tokens"], **options)
    experts = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj"], **options)

    def merged(model):
        return saved(copy.deepcopy(model).merge_and_unload())

    def trained_leaves(module):
        own = list(module.parameters(recurse=False))
        return is_layer(module) or (bool(own) and all(parameter.requires_grad for parameter in own))

    gathers = ("gathering LoRA adapters",)
    fsdp2 = partial(sharded, mesh=init_device_mesh("cpu", (2,)))
    check(url, peft.get_peft_model(tiny(), dense), nn.parallel.DistributedDataParallel, merged)
    check(url, peft.get_peft_model(tiny(), dense), partial(flattened, use_orig_params=True), merged, 1e-5, gathers)
    check(url, peft.get_peft_model(tiny("Qwen3Moe"), experts), fsdp2, merged, 1e-5, gathers)
    linear = peft.LoraConfig(target_modules=["q_proj", "down_proj"], **options)
    check(url, peft.get_peft_model(tiny(), linear), partial(flattened, units=trained_leaves), merged, 1e-5, gathers)


def test_lora_is_merged_into_each_ranks_shards(ranks, url):
    ranks.run(2, with_lora, url)


def with_running_statistics(url):
    dist.init_process_group("gloo")
    bare = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model = nn.parallel.DistributedDataParallel(bare)
    torch.manual_seed(dist.get_rank())
    tensors = published(url, model, lambda: [bare(torch.randn(4, 3)) for _ in range(1 + dist.get_rank())])
    return tensors, bare.state_dict()


def test_buffers_that_differ_between_replicas_are_the_first_ranks(ranks, url):
    (tensors, first), (_, second) = ranks.run(2, with_running_statistics, url)
    assert_same(tensors, first)
    assert second["1.num_batches_tracked"] == 2
