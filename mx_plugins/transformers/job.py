"""What a Trainer's arguments and state say about its weights."""

from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState
from accelerate.utils import gather
from transformers import TrainerState, TrainingArguments, utils
from transformers.training_args import ParallelMode

from mx_plugins.checkpoint.unwrap import unwrap
from mx_plugins.errors import ConfigError, LayoutError, PublishError, listing

_USE_INSTEAD = "use FSDP2, DDP or DeepSpeed ZeRO-2"
_WEIGHT_FILES = (
    utils.SAFE_WEIGHTS_NAME,
    utils.SAFE_WEIGHTS_INDEX_NAME,
    utils.WEIGHTS_NAME,
    utils.WEIGHTS_INDEX_NAME,
    utils.ADAPTER_SAFE_WEIGHTS_NAME,
    utils.ADAPTER_WEIGHTS_NAME,
)


def default_model_name(model: torch.nn.Module) -> str:
    """The id or path that `from_pretrained` was given, which is also the name that vLLM serves a model under."""
    if name := getattr(unwrap(model).model, "name_or_path", None):
        return str(name)
    raise ConfigError("model_name must be set, since the model was not loaded by name: PublishCallback(model_name=...)")


def refuse_inexact(args: TrainingArguments, optimizer: Any) -> None:
    """Raise if the model's tensors are not what the Trainer saves, in ways that the tensors themselves do not show."""
    if backend := _hiding_backend(args):
        raise LayoutError(f"{backend} splits the weights in a way that PublishCallback cannot follow; {_USE_INSTEAD}")
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    if callable(getattr(optimizer, "eval", None)) and args.eval_strategy != "no":
        raise LayoutError(
            f"{type(optimizer).__name__} swaps other weights in for each evaluation, as schedule-free optimizers do, "
            "so a checkpoint would differ from its step's version; use another optimizer, or set eval_strategy='no'"
        )


def _hiding_backend(args: TrainingArguments) -> str | None:
    if args.parallel_mode is ParallelMode.SAGEMAKER_MODEL_PARALLEL:
        return "SageMaker's model parallelism"
    state = AcceleratorState()
    if state.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        return f"accelerate's {state.distributed_type.value} backend"
    if state.distributed_type is not DistributedType.DEEPSPEED:
        return None
    setting = state.deepspeed_plugin.get_value
    if setting("zero_optimization.stage") == 3:
        return "DeepSpeed ZeRO-3"
    if (setting("tensor_parallel.autotp_size") or 0) > 1:
        return "DeepSpeed's tensor parallelism"
    if setting("expert_parallel.enabled"):
        return "DeepSpeed's expert parallelism"
    return None


def final_step(args: TrainingArguments, state: TrainerState) -> int:
    """Collective: the step whose weights the model holds at the end. `load_best_model_at_end` goes back to one."""
    # A pruned trial ends without the summary, and without going back.
    summarised = bool(state.log_history) and "train_runtime" in state.log_history[-1]
    if not (args.load_best_model_at_end and summarised):
        return int(state.global_step)
    best = state.best_model_checkpoint
    own = int(best.rpartition("-")[2]) if best and _could_load(Path(best)) else state.global_step
    steps = gather(torch.tensor([own], device=args.device)).unique().tolist()
    if len(steps) > 1:
        raise PublishError(
            f"load_best_model_at_end left the ranks with the weights of different steps ({listing(steps)}), since "
            "some cannot see the best checkpoint; share output_dir among them, or set save_on_each_node"
        )
    return int(own)


def _could_load(checkpoint: Path) -> bool:
    """FSDP and DeepSpeed load on all ranks or raise. Otherwise a rank that finds no file keeps the weights it has."""
    loads_together = AcceleratorState().distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
    return loads_together or any((checkpoint / name).exists() for name in _WEIGHT_FILES)
