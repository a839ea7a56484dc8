"""Tiny transformers models, and what `save_pretrained` and a `Publisher` make of them."""

import copy
import tempfile
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from support import publisher

from mx_plugins import Subscriber

TOKENS = torch.arange(3, 15)[None]
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 37,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
OPTIONS = {
    "Qwen3Moe": EXPERTS | {"num_experts": 5},
    "Mixtral": {"num_local_experts": 3},
    "Glm4Moe": EXPERTS | {"n_routed_experts": 4, "head_dim": 8},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "DeepseekV4": EXPERTS
    | {"num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 16, "n_routed_experts": 4}
    | {"o_groups": 2, "o_lora_rank": 8, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 4},
}


def tiny(family="Llama", **changes):
    """The same model on every call and rank, with no two tensors alike."""
    torch.manual_seed(0)
    if family == "Llava":
        sizes = {key: SMALL[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")}
        vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=28, patch_size=14)
        text = transformers.LlamaConfig(**SMALL | changes)
        config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_id=36, **changes)
        model = transformers.LlavaForConditionalGeneration(config)
    else:
        config = getattr(transformers, f"{family}Config")(**SMALL | OPTIONS.get(family, {}) | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return scrambled(model).eval()


@torch.no_grad()
def scrambled(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.2)
        else:
            tensor.random_(2)
    return model


def saved(model):
    """What `save_pretrained` writes, on any rank."""
    model = copy.deepcopy(model)
    model.should_save_on_this_rank = lambda _: True
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}


def published(url, model, *changes, options=None, **settings):
    """Bind, make each change and publish after it, and return the last version. `verify` is on."""
    names = [uuid.uuid4().hex]
    if dist.is_initialized():
        dist.broadcast_object_list(names)
    settings = {"model_name": names[0], "verify": True, "timeout": 20} | settings
    with publisher(url, **settings) as trainer, Subscriber(names[0], url) as reader:
        trainer.bind(model, **options or {})
        for step, change in enumerate(changes or [lambda: None]):
            change()
            publication = trainer.publish(step)
            tensors = dict(reader.pull(min_step=step, timeout=30).tensors)
            if dist.is_initialized():
                dist.barrier()
            publication.release()
    return tensors


def without_aliases(tensors, expected):
    """Leaves out the names that `expected` lacks and that are the very tensor of a name that it has."""
    owners = {id(tensors[name]) for name in expected if name in tensors}
    return {name: tensor for name, tensor in tensors.items() if name in expected or id(tensor) not in owners}
