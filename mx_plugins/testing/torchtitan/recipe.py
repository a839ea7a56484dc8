"""The `TinyJob` in the working directory, as a torchtitan recipe: `--module` this, `--config tiny`."""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config import derive
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform, LoRATransform, apply_transforms
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.common.attention.cp_attention import UlyssesVarlenInnerAttention
from torchtitan.models.llama3 import flavors
from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine

import mx_plugins.torchtitan
from mx_plugins.layout.state_dict import gathered
from mx_plugins.testing.tiny import SEQUENCE_LENGTH, TinyJob, save_export, save_loss


def llama(hf: dict[str, Any], parallelism: ParallelismConfig, seq_len: int) -> Any:
    """torchtitan's model config for a Hugging Face Llama config."""
    width, words, heads = hf["hidden_size"], hf["vocab_size"], hf["num_attention_heads"]
    flavor = "1B" if hf["tie_word_embeddings"] else "debugmodel"
    model = flavors.build_model_config(flavor, parallelism=parallelism, seq_len=seq_len)
    model.dim = model.norm.normalized_shape = model.tok_embeddings.embedding_dim = model.lm_head.in_features = width
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = words
    model.layers = flavors._build_llama3_layers(
        n_layers=hf["num_hidden_layers"],
        dim=width,
        n_heads=heads,
        n_kv_heads=hf["num_key_value_heads"],
        hidden_dim=hf["intermediate_size"],
        rope=flavors.ComplexRoPE.Config(dim=width // heads, max_context_length=seq_len, theta=hf["rope_theta"]),
        attn_backend="varlen",
        enable_sp=parallelism.enable_sequence_parallel,
    )
    return model


class RecordingEngine(TrainingEngine):
    """Saves each loss, and torchtitan's own export of the gathered weights."""

    def load_checkpoint(self) -> bool:
        loaded = super().load_checkpoint()
        self._export()
        return loaded

    def optim_step(self) -> Any:
        result = super().optim_step()
        save_loss(self.loss)
        self._export()
        return result

    def _export(self) -> None:
        """Parameters are fp32 master copies, so they are saved in the dtype that the job asks to publish."""
        job = TinyJob.read()
        if self.num_completed_steps not in job.export_steps:
            return
        dtype = _wanted_dtype(job)
        state = {}
        for part in self.model_parts:
            for key, value in part.state_dict(keep_vars=True).items():
                whole = gathered(value.detach())
                state[key] = whole.to(dtype) if isinstance(value, torch.nn.Parameter) else whole
        save_export(self.num_completed_steps, self.state_dict_adapter.to_hf(state))


def _wanted_dtype(job: TinyJob) -> Any:
    """What the job's settings or the command line's override ask for, or else the tiny models' own."""
    settings = dict(job.mx or {})
    for argument in sys.argv:
        if override := argument.partition("mx_plugins.torchtitan.publish=")[2]:
            settings |= json.loads(override)
    return getattr(torch, settings.get("dtype", "bfloat16"))


class RecordingTrainer(Trainer):
    engine_cls = RecordingEngine

    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        pass


def small(assets: str, parallelism: ParallelismConfig, recipe: str | None = None, **data: Any) -> Trainer.Config:
    """A stock debug recipe on local `data`, by default with the Llama that `assets` describes."""
    stock = resolve_name("torchtitan_recipes.tests.models." + (recipe or "llama3:llama3_debugmodel"))
    config = stock(seq_len=SEQUENCE_LENGTH, parallelism=replace(parallelism, context_parallel_degree=1))
    config.hf_assets_path = assets
    hf = json.loads(Path(assets, "config.json").read_text())
    if recipe:
        config.model.layers = config.model.layers[: hf["num_hidden_layers"]]
    else:
        config.model = llama(hf, parallelism, SEQUENCE_LENGTH)
        config.loss.loss_fn.global_vocab_size = hf["vocab_size"]
    packing = config.dataloader.dataset
    source = replace(packing.dataset.source, path="text", load_dataset_kwargs=data)
    config.dataloader.dataset = replace(packing, dataset=replace(packing.dataset, source=source))
    config.training.num_tokens_per_microbatch_per_dp_rank = 2 * SEQUENCE_LENGTH
    return config


def tiny() -> Trainer.Config:
    job = TinyJob.read()
    degrees = {path.partition(".")[2]: value for path, value in job.changes.items() if path.startswith("parallelism.")}
    defaults = {"pipeline_parallel_schedule": "1F1B", "num_pp_microbatches": 2, "context_parallel_load_balancer": None}
    parallelism = ParallelismConfig(**defaults | degrees)
    stock = small(job.pretrained or "assets", parallelism, job.recipe, data_files="text.txt", cache_dir="datasets")
    config = derive(stock, RecordingTrainer.Config)
    config.training.steps, config.debug.seed, config.optim.optimizer.optimizers[0].lr = job.steps, 0, job.learning_rate
    if job.pretrained:
        config.checkpointer = CheckpointManager.Config(initial_load_in_hf=True, load_only=True)
    elif job.checkpoint_every:
        config.checkpointer = CheckpointManager.Config(interval=job.checkpoint_every, last_save_model_only=False)
    job.apply_changes(config)
    transforms = [LoRATransform(rank=4, alpha=8.0)] if job.lora else []
    if parallelism.context_parallel_degree > 1:
        transforms.append(
            ContextParallelTransform(inner_attention_map={VarlenInnerAttention: UlyssesVarlenInnerAttention})
        )
    config = apply_transforms(config, transforms) if transforms else config
    return config if job.mx is None else mx_plugins.torchtitan.enable(config, **job.mx)
