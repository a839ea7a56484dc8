"""Stock torchtitan recipes that publish. From the checkout:

    torchrun --nproc_per_node=8 -m torchtitan.train --module recipes.torchtitan --config llama3_8b
    torchrun --nproc_per_node=2 -m mx_plugins.testing.torchtitan --module recipes.torchtitan --config smollm2_135m

The second also runs on a CPU.
"""

from pathlib import Path

from huggingface_hub import snapshot_download
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.trainer import Trainer
from torchtitan_recipes.models import llama3
from torchtitan_recipes.tests.models import qwen3

import mx_plugins.torchtitan


def smollm2_135m() -> Trainer.Config:
    """The Llama debug recipe, fine-tuning SmolLM2 on this project's docs."""
    from mx_plugins.testing.torchtitan.recipe import small

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assets = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
    config = small(assets, ParallelismConfig(), data_files=str(Path(__file__).parents[1] / "docs/*.md"))
    config.checkpointer = CheckpointManager.Config(initial_load_in_hf=True, load_only=True)
    return mx_plugins.torchtitan.enable(config, model_name=model)


def llama3_8b() -> Trainer.Config:
    return mx_plugins.torchtitan.enable(llama3.llama3_8b(), model_name="meta-llama/Llama-3.1-8B")


def qwen3_30b_a3b() -> Trainer.Config:
    return mx_plugins.torchtitan.enable(qwen3.qwen3_30b_a3b(), model_name="Qwen/Qwen3-30B-A3B")
