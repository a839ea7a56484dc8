"""Megatron models in their own layer specs, built but not trained: only Transformer Engine can run those."""

import os
import sys
import zlib
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.core import parallel_state
from megatron.core.extensions import transformer_engine_spec_provider
from megatron.core.models import backends
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import attention, multi_token_prediction, transformer_block
from megatron.core.transformer.moe import moe_layer

from mx_plugins.testing.megatron import HAVE_TE, ON_CPU, te
from mx_plugins.testing.megatron.recipe import drop_fusions

_SIZES = [f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")]


def _choose_stand_ins() -> None:
    """Tell the layer specs that their GPU-only packages are there."""
    backends.require = lambda *_, **__: None
    transformer_engine_spec_provider.is_te_min_version = lambda *_, **__: True
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    moe_layer.HAVE_TE = True
    moe_layer.TELinear = te.TELinear
    transformer_block.LayerNormImpl = attention.TENorm = te.RMSNorm
    for name, module in sys.modules.items():
        if name.startswith(("megatron.bridge.models.", "megatron.core.ssm.")):
            vars(module).update(dict.fromkeys(vars(module).keys() & {"HAVE_TE", "HAVE_FLA", "HAVE_FLA_KDA"}, True))
        if name.startswith("megatron.core.ssm."):
            kernels = vars(module).keys() & {"chunk_gated_delta_rule", "chunk_kda"}
            vars(module).update(dict.fromkeys(kernels, NotImplemented))
        if name.startswith("megatron.bridge.models.") and "TELayerNorm" in vars(module):
            vars(module)["TELayerNorm"] = te.layer_norm


def _stay_on_meta() -> None:
    for name, module in sys.modules.items():
        if name.startswith("megatron.") and "to_empty_if_meta_device" in vars(module):
            vars(module)["to_empty_if_meta_device"] = lambda model, **_: model


def build(bridge: AutoBridge, *, builder: bool = False, **changes: Any) -> list[torch.nn.Module]:
    """Collective: this rank's chunks, with random values that are equal on replicas. `changes` go to its config.

    Where a family has both, Bridge's provider makes the model, or with `builder` its builder.
    """
    if not HAVE_TE:
        _choose_stand_ins()
    try:
        config = bridge.get_model_config() if builder else bridge.to_megatron_provider(load_weights=False)
    except NotImplementedError:  # Some families have only a builder, and some only a provider.
        config = bridge.to_megatron_provider(load_weights=False) if builder else bridge.get_model_config()
    return build_config(bridge, config, **changes)


def build_config(bridge: AutoBridge, config: Any, *, meta: bool = False, **changes: Any) -> list[torch.nn.Module]:
    """`build`, from a recipe's model config. With `meta` its tensors have no values."""
    if not dist.is_initialized():
        if not ON_CPU:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo" if ON_CPU else "nccl")
    if meta:
        _stay_on_meta()
        changes |= {
            "init_model_with_meta_device": True,
            "use_cpu_initialization": True,
            "perform_initialization": False,
        }
    if not HAVE_TE:
        _choose_stand_ins()
        drop_fusions(config)
        if getattr(config, "moe_token_dispatcher_type", None) == "flex":  # It needs DeepEP.
            config.moe_token_dispatcher_type = "alltoall"
        spec = getattr(config, "transformer_layer_spec", None)
        if isinstance(spec, partial) and "use_transformer_engine" in spec.keywords:  # Decided when Bridge was imported.
            config.transformer_layer_spec = partial(spec, use_transformer_engine=True)
    for name, value in ({"pipeline_dtype": torch.bfloat16, "moe_grouped_gemm": True} | changes).items():
        setattr(config, name, value)
    if hasattr(config, "provide_distributed_model"):
        config.finalize()
        if not parallel_state.model_parallel_is_initialized():
            config.initialize_model_parallel(seed=0)
        make = partial(config.provide_distributed_model, wrap_with_ddp=False)
    else:
        sizes = {name: getattr(config, name) for name in _SIZES}
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(**sizes)
        model_parallel_cuda_manual_seed(0)
        make = partial(bridge.get_model, config, load_weights=False, wrap_with_ddp=False)
    with torch.device("meta") if meta else nullcontext():
        chunks = make()
    for chunk in chunks:
        for name, tensor in chunk.state_dict(keep_vars=True).items():
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_floating_point() and not tensor.is_meta:
                generator = torch.Generator().manual_seed(_seed(name, tensor))
                tensor.data.copy_(torch.randn(tensor.shape, generator=generator))
    return list(chunks)


def _seed(name: str, tensor: torch.Tensor) -> int:
    """The same for the replicas of a partition, and for the copies of a tied embedding on other stages."""
    expert = ".experts." in name
    part = parallel_state.get_expert_tensor_parallel_rank if expert else parallel_state.get_tensor_model_parallel_rank
    tied = getattr(tensor, "shared_embedding", False)
    place = (
        getattr(tensor, "tensor_model_parallel", False) and part(),
        expert and parallel_state.get_expert_model_parallel_rank(),
        not tied and parallel_state.get_pipeline_model_parallel_rank(),
    )
    return zlib.crc32(str([*map(int, place), "embedding" if tied else name]).encode())
