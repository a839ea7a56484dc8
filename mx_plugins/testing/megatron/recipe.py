"""The `TinyJob` in the working directory, as a Bridge recipe. Running this module trains it and records the result."""

from itertools import count
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.recipes.common import _pretrain_common
from megatron.bridge.training.callbacks import Callback, CallbackContext
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.train import force_param_sync
from megatron.bridge.training.utils.checkpoint_utils import get_hf_source_from_model_config
from megatron.core.transformer.enums import AttnBackend
from transformers import AutoConfig

import mx_plugins.megatron
from mx_plugins.testing.megatron import HAVE_TE, ON_CPU
from mx_plugins.testing.tiny import FIRST_WORD, SEQUENCE_LENGTH, WORDS, TinyJob, save_export, save_loss

_FUSIONS = (
    "apply_rope_fusion bias_activation_fusion bias_dropout_fusion cross_entropy_loss_fusion "
    "gradient_accumulation_fusion masked_softmax_fusion moe_grouped_gemm moe_permute_fusion moe_router_fusion "
    "moe_shared_expert_overlap persist_layer_norm"
)


def drop_fusions(model: Any) -> None:
    for name in _FUSIONS.split():
        setattr(model, name, False)


def small(source: str) -> ConfigContainer:
    """Bridge's common pretraining recipe for a Hugging Face model, on mock data, sized to run on this machine."""
    cfg, bridge = _pretrain_common(), AutoBridge.from_hf_pretrained(source)
    cfg.model = bridge.get_model_config()
    if not HAVE_TE:
        drop_fusions(cfg.model)
        cfg.model.transformer_impl, cfg.model.attention_backend = "local", AttnBackend.unfused
    if ON_CPU:
        cfg.dist.distributed_backend, cfg.ddp.average_in_collective = "gloo", False
    cfg.model.pipeline_dtype = torch.bfloat16
    cfg.model.seq_length = cfg.dataset.seq_length = SEQUENCE_LENGTH
    cfg.dataset.num_workers, cfg.dataset.pin_memory, cfg.dataset.persistent_workers = 0, False, False
    cfg.tokenizer.tokenizer_type, cfg.tokenizer.vocab_size = "NullTokenizer", bridge.hf_pretrained.config.vocab_size
    cfg.train.train_iters, cfg.train.global_batch_size, cfg.train.micro_batch_size = 10, 8, 2
    cfg.train.manual_gc, cfg.validation.eval_iters = False, 0
    cfg.scheduler.lr_warmup_iters, cfg.scheduler.lr_decay_style = 0, "constant"
    cfg.logger.log_interval, cfg.logger.tensorboard_dir = 1, None
    cfg.checkpoint.save, cfg.checkpoint.load, cfg.checkpoint.async_save = None, None, False
    return cfg


def tiny() -> ConfigContainer:
    job = TinyJob.read()
    cfg = small(job.pretrained or "assets")
    cfg.train.train_iters, cfg.optimizer.lr, cfg.scheduler.override_opt_param_scheduler = (
        job.steps,
        job.learning_rate,
        True,
    )
    cfg.checkpoint.save = cfg.checkpoint.load = "checkpoints" if job.checkpoint_every else None
    cfg.checkpoint.save_interval, cfg.checkpoint.pretrained_checkpoint = job.checkpoint_every, job.pretrained
    cfg.peft = LoRA(dim=4, alpha=8) if job.lora else None
    job.apply_changes(cfg)
    return cfg if job.mx is None else mx_plugins.megatron.enable(cfg, **job.mx)


def counting_step(state: Any, batches: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Bridge's forward step, on text that counts upwards from each mock sample's first token."""

    def counted(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        words = batch["tokens"][:, :1] + torch.arange(batch["tokens"].shape[1] + 1)
        tokens = FIRST_WORD + words % WORDS
        return batch | {"tokens": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}

    return forward_step(state, batches and (counted(next(batches)) for _ in count()), model, *args, **kwargs)


class Recorder(Callback):
    """Saves each loss, and Bridge's own export. It must come after the plugin's callback, which sees stale weights."""

    def on_train_start(self, context: CallbackContext) -> None:
        self._export(context, context.state.train_state.step)

    def on_train_step_end(self, context: CallbackContext) -> None:
        if context.loss_dict:
            save_loss(context.loss_dict["lm loss"])
        self._export(context, context.state.train_state.step + 1)

    def _export(self, context: CallbackContext, step: int) -> None:
        if step not in TinyJob.read().export_steps:
            return
        cfg = context.state.cfg
        if cfg.ddp.use_megatron_fsdp:
            for chunk in context.model:
                chunk.module._replace_param_with_distributed_if_needed()
        elif cfg.ddp.overlap_param_gather and not cfg.dist.use_torch_fsdp2:
            force_param_sync(context.model, optimizer=context.optimizer)
        bridge = AutoBridge.from_hf_config(AutoConfig.from_pretrained(get_hf_source_from_model_config(cfg.model)[0]))
        save_export(step, dict(bridge.export_hf_weights(context.model, show_progress=False)))


def train(cfg: ConfigContainer) -> None:
    publishing = [mx_plugins.megatron.PublishCallback()] if hasattr(cfg, "mx") else []
    pretrain(cfg, counting_step, callbacks=[*publishing, Recorder()])


if __name__ == "__main__":
    train(tiny())
