"""The parameter gather that Megatron's DDP leaves to the next forward pass, under `overlap_param_gather`."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.bridge.training.train import force_param_sync
from megatron.core import utils
from megatron.core.distributed import DistributedDataParallel

from mx_plugins.errors import ConfigError, LayoutError
from mx_plugins.megatron.older import IS_OLDER


def gathers_lazily(chunks: Sequence[Any]) -> bool:
    """Whether, after an optimizer step, a rank's parameters are fresh only in the range that it has updated."""
    return isinstance(chunks[0], DistributedDataParallel) and chunks[0].ddp_config.overlap_param_gather


def check_no_hidden_wrapper(trained: Sequence[torch.Tensor]) -> None:
    """For chunks that do not seem to gather lazily. A DDP that does so leaves a mark on its trained parameters."""
    if not IS_OLDER and any(hasattr(parameter, utils.PARAM_READY_CALLBACK_ATTR) for parameter in trained):
        raise LayoutError(
            "the model is inside a DistributedDataParallel with overlap_param_gather that bind was not given, so "
            "its parameters are partly stale after each step. Bind the chunks once they are wrapped, with that wrapper"
        )


def check_can_gather(chunks: Sequence[Any], optimizer: Any) -> None:
    if not chunks[0].ddp_config.reuse_grad_buf_for_mxfp8_param_ag:
        return
    if IS_OLDER:
        raise ConfigError("overlap_param_gather with reuse_grad_buf_for_mxfp8_param_ag needs Megatron-Bridge 0.8")
    if optimizer is None:
        raise ConfigError(
            "pass the optimizer to bind: under reuse_grad_buf_for_mxfp8_param_ag, "
            "a parameter sync without it would overwrite the parameters with gradients"
        )


def gather_now(chunks: Sequence[Any], optimizer: Any) -> None:
    """Collective: gather the parameters, and leave the next forward pass to do what it would have done anyway.

    A forced sync marks every gather as dispatched, so that the next forward pass would skip them. A CUDA graph that
    captured that pass would then never gather again. Gathers that the optimizer step dispatched stay marked.
    """
    groups = [group for chunk in chunks for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups)]
    dispatched = [group.param_gather_dispatched for group in groups]
    if IS_OLDER:
        force_param_sync(chunks)
    else:
        force_param_sync(chunks, optimizer=optimizer)
    for group, before in zip(groups, dispatched, strict=True):
        group.param_gather_dispatched = before
