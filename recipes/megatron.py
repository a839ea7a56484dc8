"""Stock Megatron-Bridge recipes that publish, each under its Hugging Face model id. From the checkout:

    torchrun --nproc_per_node=8 -m mx_plugins.megatron --recipe recipes.megatron:llama31_8b mx.every_n_steps=10
    torchrun --nproc_per_node=2 -m mx_plugins.testing.megatron --recipe recipes.megatron:smollm2_135m

The second also runs on a CPU.
"""

from huggingface_hub import snapshot_download
from megatron.bridge import recipes
from megatron.bridge.training.config import ConfigContainer

import mx_plugins.megatron


def smollm2_135m() -> ConfigContainer:
    """The common pretraining recipe, continuing from SmolLM2 on mock data."""
    from mx_plugins.testing.megatron.recipe import small

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    cfg = small(model)
    cfg.checkpoint.pretrained_checkpoint = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
    return mx_plugins.megatron.enable(cfg)


def llama31_8b() -> ConfigContainer:
    return mx_plugins.megatron.enable(recipes.llama31_8b_pretrain_config())


def qwen3_30b_a3b() -> ConfigContainer:
    return mx_plugins.megatron.enable(recipes.qwen3_30b_a3b_pretrain_config())
