"""The `TinyJob` in the working directory, as a torchtitan recipe: `--module` this, `--config tiny`."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config import derive
from torchtitan.config.parallelism import ParallelismConfig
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
        if self.num_completed_steps in TinyJob.read().export_steps:
            state = {key: gathered(value) for part in self.model_parts for key, value in part.state_dict().items()}
            save_export(self.num_completed_steps, self.state_dict_adapter.to_hf(state))


class RecordingTrainer(Trainer):
    engine_cls = RecordingEngine

    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        pass


def tiny() -> Trainer.Config:
    job = TinyJob.read()
    degrees = {path.partition(".")[2]: value for path, value in job.changes.items() if path.startswith("parallelism.")}
    parallelism = ParallelismConfig(**{"pipeline_parallel_schedule": "1F1B", "num_pp_microbatches": 2} | degrees)
    stock = resolve_name("torchtitan_recipes.tests.models." + (job.recipe or "llama3:llama3_debugmodel"))
    config = derive(stock(seq_len=SEQUENCE_LENGTH, parallelism=parallelism), RecordingTrainer.Config)
    config.hf_assets_path = job.pretrained or "assets"
    hf = json.loads(Path(config.hf_assets_path, "config.json").read_text())
    if job.recipe:
        config.model.layers = config.model.layers[: hf["num_hidden_layers"]]
    else:
        config.model = llama(hf, parallelism, SEQUENCE_LENGTH)
        config.loss.loss_fn.global_vocab_size = hf["vocab_size"]
        config.optim.optimizer.optimizers[0].lr = 3e-3
    packing = config.dataloader.dataset
    source = replace(packing.dataset.source, load_dataset_kwargs={"data_files": "text.json", "cache_dir": "datasets"})
    config.dataloader.dataset = replace(packing, dataset=replace(packing.dataset, source=source))
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = job.steps, 2 * SEQUENCE_LENGTH
    config.debug.seed = 0
    if job.pretrained:
        config.checkpointer = CheckpointManager.Config(initial_load_in_hf=True, load_only=True)
    elif job.checkpoint_every:
        config.checkpointer = CheckpointManager.Config(interval=job.checkpoint_every, last_save_model_only=False)
    job.apply_changes(config)
    return config if job.mx is None else mx_plugins.torchtitan.enable(config, **job.mx)
