"""Random stacks of wrappers, dtypes, shardings and storage moves, on a trainer and a reader, over real ranks.

The oracles are an unwrapped twin of the trainer's model: what `save_pretrained` writes of it, and its logits.
"""

import copy
import random
from dataclasses import dataclass

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import assert_same, publisher
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import AutoConfig, AutoModelForCausalLM

from mx_plugins import Subscriber
from mx_plugins.testing.launch import RankLauncher

TOKENS = torch.arange(3, 11)[None]
SIZES = {"hidden_size": 24, "intermediate_size": 12, "num_hidden_layers": 2, "vocab_size": 47, "num_attention_heads": 3}
EXPERTS = {"num_experts_per_tok": 2, "num_key_value_heads": 1, "head_dim": 8, "experts_implementation": "eager"}
ARCHITECTURES = {
    "llama": {"num_key_value_heads": 1},
    "gpt_neox": {},
    "mixtral": EXPERTS | {"num_local_experts": 5},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 6},
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclass
class Stack:
    """How one side wraps its model."""

    dtype: torch.dtype
    lora: bool
    parallel: str
    seed: int

    @classmethod
    def draw(cls, rng):
        parallel = rng.choice(["none", "ddp", "fsdp1", "fsdp1", "fsdp2", "fsdp2"])
        return cls(rng.choice(DTYPES), rng.random() < 0.35, parallel, rng.getrandbits(32))

    def adapt(self, model):
        if not self.lora:
            return model
        rng = random.Random(self.seed)
        names = [name for name, each in model.base_model.named_modules() if isinstance(each, torch.nn.Linear)]
        config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=rng.sample(names, 3))
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)

    def wrap(self, model, mesh):
        rng = random.Random(self.seed)
        layers = next(each for name, each in model.named_modules() if name.endswith(".layers"))
        original = self.lora or rng.random() < 0.5  # FSDP1 cannot otherwise mix frozen and trained parameters.
        strategy = rng.choice([ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD])
        expert_dim = rng.randrange(3)

        def decorate(module):
            for wrapper in rng.sample([checkpoint_wrapper, torch.compile], rng.randint(0, 2)):
                module = wrapper(module)
            return module

        def shard(module):
            if self.parallel == "fsdp1":
                options = {"use_orig_params": original, "sharding_strategy": strategy}
                return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)
            if self.parallel == "fsdp2":
                fully_shard(module, mesh=mesh, shard_placement_fn=lambda each: Shard(expert_dim * (each.ndim == 3)))
            return module

        for number, layer in enumerate(layers):
            layer.mlp = decorate(layer.mlp)
            layers[number] = decorate(shard(layer) if rng.random() < 0.7 else layer)
        model = torch.nn.parallel.DistributedDataParallel(model) if self.parallel == "ddp" else shard(model)
        return torch.compile(model) if rng.random() < 0.5 else model

    def move_storage(self, model, rng):
        """As offloading does: the tensors get new storage, or their storage gets new memory."""
        how = rng.choice(["stay", "new storage", "new memory"])
        if how == "new storage" and self.parallel != "fsdp1":
            model._apply(torch.clone)
        elif how != "stay":
            tensors = [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]
            for storage in {tensor.untyped_storage() for tensor in tensors}:
                values = storage.clone()
                storage.resize_(0)
                occupant = torch.full((values.nbytes(),), 255, dtype=torch.uint8)  # It likely takes the old address.
                storage.resize_(len(occupant)).copy_(values)


def new_model(config, dtype):
    model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype).eval()
    model.base_model.register_buffer("table", torch.randint(1 << 62, (5,)))
    return model


@torch.no_grad()
def change(model, step):
    """Stands for an optimiser. It acts on each element alone, so it is the same whatever the sharding."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.neg_().add_(step / 8)
    for buffer in model.buffers():
        if not buffer.is_floating_point():
            buffer += 1


def check_one(url, folder, seed, mesh):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kind = rng.choice(list(ARCHITECTURES))
    config = AutoConfig.for_model(kind, **SIZES, **ARCHITECTURES[kind], tie_word_embeddings=rng.random() < 0.5)
    config.use_cache = False
    training, reading = Stack.draw(rng), Stack.draw(rng)
    wire = rng.choice([None, "bfloat16"])
    if dist.get_rank() == 0:
        print(f"seed {seed}: {kind}, {training}, {reading}, {wire} on the wire", flush=True)

    twin = training.adapt(new_model(config, training.dtype))
    if training.lora:
        twin.get_input_embeddings().requires_grad_()  # FSDP1 fails on a unit whose tied weights are all frozen.
        for parameter in twin.parameters():  # Eighths, so that merging is exact in any dtype and order.
            parameter.data = torch.randint_like(parameter, -2, 3) / 8
    model = training.wrap(copy.deepcopy(twin), mesh)
    target = reading.wrap(reading.adapt(new_model(config, reading.dtype)), mesh)
    reference = new_model(config, reading.dtype)

    with publisher(url, model_name=f"m{seed}", dtype=wire) as trainer, Subscriber(f"m{seed}", url) as reader:
        trainer.bind(model)
        for step in (1, 2):
            model(TOKENS).logits.float().sum().backward()
            model.zero_grad()
            change(model, step)
            change(twin, step)
            training.move_storage(model, rng)
            trainer.publish(step).wait()

            plain = copy.deepcopy(twin).merge_and_unload() if training.lora else copy.deepcopy(twin)
            if wire:
                plain.to(getattr(torch, wire))
            plain.save_pretrained(folder / f"{seed}-{step}")
            dist.barrier()  # Only rank 0 writes.
            saved = load_file(folder / f"{seed}-{step}/model.safetensors")
            version = dict(reader.pull(min_step=step).tensors)
            for alias in version.keys() - saved.keys():
                assert config.tie_word_embeddings and torch.equal(version.pop(alias), plain.lm_head.weight), alias
            assert_same(version, saved)

            reading.move_storage(target, rng)
            filled = reader.pull(into=target, direct=rng.random() < 0.5).tensors
            reference.load_state_dict(plain.state_dict())
            with torch.no_grad():
                assert torch.equal(target(TOKENS).logits, reference(TOKENS).logits)
            assert torch.equal(filled[f"{plain.base_model_prefix}.table"], plain.base_model.table)


def check_all(url, folder, seeds):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with torch.compiler.set_stance("force_eager"):  # The wrapper matters here, and compiling takes seconds.
        for seed in seeds:
            try:
                check_one(url, folder, seed, mesh)
            except Exception as error:
                error.add_note(f"with the seed {seed}")
                raise
    return len(seeds)


@pytest.mark.parametrize(
    ("ranks", "seeds"), [(2, range(12)), pytest.param(3, range(12, 120), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_any_stack_publishes_its_checkpoint_and_any_stack_runs_it(url, tmp_path, ranks, seeds):
    with RankLauncher(__name__) as launcher:
        assert launcher.run(ranks, check_all, url, tmp_path, seeds, timeout=900) == [len(seeds)] * ranks
