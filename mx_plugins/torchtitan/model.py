"""Finding a torchtitan model's tensors and its Hugging Face export."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torchtitan.models.common.linear import GroupedLinear

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, LayoutError, listing
from mx_plugins.layout.binding import Binding, is_row_parallel
from mx_plugins.layout.lora import Update
from mx_plugins.layout.state_dict import bind_state_dict, fp32_keys, tied_keys

logger = logging.getLogger(__name__)

HEAD = "lm_head.weight"
"""The output head's name, in torchtitan and on the hub alike."""


class _Lora(NamedTuple):
    """The keys of a LoRA adapter's two matrices, and its scale."""

    a: str
    b: str
    scale: float

    @property
    def factors(self) -> tuple[str, str]:
        return self.a, self.b

    def updates(self, whole: Callable[[str], torch.Tensor]) -> list[Update]:
        a = whole(self.a)
        return [Update(whole(self.b), a, self.scale, shared=a.ndim - 2)]

    def identity(self, state: Mapping[str, torch.Tensor]) -> object:
        return self


def with_defaults(config: PublishConfig, assets: str) -> PublishConfig:
    """Take the model name and dtype that were not set from the recipe's `hf_assets_path`."""
    dtype, file = config.dtype, Path(assets, "config.json")
    if dtype is None and file.is_file():
        try:
            described = json.loads(file.read_bytes())
        except ValueError as error:
            raise ConfigError(f"{file} is not valid JSON ({error}); fix it, or set dtype") from None
        described = (described.get("text_config") or {}) | described
        dtype = described.get("dtype") or described.get("torch_dtype")
    return replace(config, model_name=config.model_name or Path(assets).absolute().name, dtype=dtype or "bfloat16")


def _sums_columns(module: Any, model: Any) -> bool:
    """Routed experts have no tensor parallelism here, but readers split their down projections like any other."""
    down = isinstance(module, GroupedLinear) and module.weight.shape[1:-1] == (model.dim,)
    return down or is_row_parallel(module)


def _replica_group(key: str, tensor: torch.Tensor) -> str:
    if not isinstance(tensor, torch.nn.Parameter):
        return f"buffer on {dist.get_rank()}"
    mesh = tensor.device_mesh if isinstance(tensor, DTensor) else None
    return f"tp {mesh.get_local_rank('tp')}" if mesh and "tp" in (mesh.mesh_dim_names or ()) else ""


def bind_model(parts: Sequence[Any], adapter: Any, config: PublishConfig) -> Binding:
    """Bind this rank's pipeline stages through the model's state dict adapter."""
    if adapter is None:
        raise LayoutError(f"{type(parts[0]).__name__} has no state dict adapter, so it has no Hugging Face names")

    def read() -> dict[str, torch.Tensor]:
        items = (item for part in parts for item in part.state_dict(keep_vars=True).items())
        return {key: value for key, value in items if isinstance(value, torch.Tensor)}

    state = read()
    keys = {id(tensor): key for key, tensor in state.items()}
    modules = [module for part in parts for module in part.modules()]
    adapters = {
        keys[id(module.weight)]: _Lora(
            keys[id(module.lora_a.weight)], keys[id(module.lora_b.weight)], module._lora_scaling
        )
        for module in modules
        if hasattr(module, "lora_a")
    }
    # Parameters are fp32 only as master copies. Buffers and (since 0.5.0) preserved parameters are fp32 in use too.
    preserved = {id(tensor) for part in parts for _, tensor in getattr(part, "named_preserve_dtype_params", list)()}
    keep_fp32 = fp32_keys(state) + [
        key
        for key, tensor in state.items()
        if tensor.dtype == torch.float32 and (id(tensor) in preserved or not isinstance(tensor, torch.nn.Parameter))
    ]
    dtype = getattr(torch, str(config.dtype))
    binding = bind_state_dict("torchtitan", read, dtype, keep_fp32, adapter.to_hf, adapters, _replica_group)
    binding.layout.tile(
        {keys[id(module.weight)] for module in modules if _sums_columns(module, parts[0].config)}, config.rollout_tp
    )
    owners = tied_keys(state, adapters)
    if HEAD in owners and list(owners.values()).count(owners[HEAD]) > 1:
        binding.layout.tie(HEAD, owners[HEAD])
    used = {key for origin in binding.layout.origins.values() for key in origin.inputs}
    if HEAD in owners and owners[HEAD] not in used:
        raise LayoutError(
            f"torchtitan's export leaves out {HEAD} as tied to the embedding, but it is trained apart from it, "
            "so readers would never see it; tie the two again, or turn off enable_weight_tying"
        )
    used.update(key for each in adapters.values() for key in each.factors)
    trained = [key for key, tensor in state.items() if tensor.requires_grad and tensor.numel()]
    if dropped := [key for key in trained if owners[key] not in used]:
        logger.warning("torchtitan's Hugging Face export leaves out these trained tensors: %s", listing(dropped))
    return binding
