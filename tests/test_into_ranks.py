"""`into=` a model that is sharded over real ranks."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import publisher
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from mx_plugins import LayoutError, Subscriber
from mx_plugins.testing.launch import RankLauncher

TOKENS = torch.arange(3, 11)[None]


def new_model():
    sizes = {"hidden_size": 16, "moe_intermediate_size": 12, "num_hidden_layers": 2, "vocab_size": 49, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, tie_word_embeddings=True, experts_implementation="eager")).eval()


def fsdp1(model, **options):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def fsdp2(model, expert_dim=0):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, shard_placement_fn=lambda each: Shard(expert_dim if each.ndim == 3 else 0))
    # After this, no module has the class by which transformers finds its conversions.
    fully_shard([model.model.embed_tokens, model.lm_head], mesh=mesh)
    fully_shard(model.model, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "fsdp1": fsdp1,
    "fsdp1 with original parameters": partial(fsdp1, use_orig_params=True),
    "fsdp1 that stays gathered": partial(fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1 that stays gathered, with original parameters": partial(
        fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True
    ),
    "fsdp1 without shards, in mixed precision": partial(
        fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD, mixed_precision=MixedPrecision(torch.bfloat16)
    ),
    "fsdp1 in mixed precision": partial(fsdp1, mixed_precision=MixedPrecision(torch.bfloat16), use_orig_params=True),
    "fsdp2 by expert": fsdp2,
    "fsdp2 across the gate and up halves": partial(fsdp2, expert_dim=1),
}


@torch.no_grad()
def fill_each(url, states):
    """Returns the wrappers that were left with other logits than the same wrapper around the version's model."""
    dist.init_process_group("gloo")
    wrong = []
    with Subscriber("pull", url) as puller, Subscriber("prefetch", url) as prefetcher:
        for label, wrap in WRAPPERS.items():
            target = wrap(new_model())
            for how, state in states.items():
                target(TOKENS)  # After this, FSDP holds a gathered copy of some weights.
                if how == "pull":
                    puller.pull(into=target)
                else:
                    pending = prefetcher.prefetch(into=target)
                    target(TOKENS)
                    pending.install()
                source = new_model()
                source.load_state_dict(state)
                if not torch.equal(target(TOKENS).logits, wrap(source)(TOKENS).logits):
                    wrong.append((label, how))
        with pytest.raises(LayoutError, match="is FSDP's copy"):
            puller.pull(into=fsdp1(new_model()).state_dict())
    return wrong


def test_sharded_models_run_the_version_even_after_a_forward_pass(url, tmp_path):
    states = {}
    with ExitStack() as stack:
        for how in ("pull", "prefetch"):
            source = new_model()
            source.save_pretrained(tmp_path / how)
            states[how] = source.state_dict()
            trainer = stack.enter_context(publisher(url, model_name=how))
            trainer.bind(load_file(tmp_path / how / "model.safetensors"))
            trainer.publish(1).wait()
        launcher = stack.enter_context(RankLauncher(__name__))
        assert launcher.run(3, fill_each, url, states) == [[]] * 3
