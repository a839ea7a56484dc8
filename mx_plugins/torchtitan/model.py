"""Finding a torchtitan model's tensors and its Hugging Face export."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, LayoutError, listing
from mx_plugins.layout.source import Binding
from mx_plugins.layout.state_dict import Adapter, bind_state_dict, fp32_keys, tied_keys

logger = logging.getLogger(__name__)

HEAD = "lm_head.weight"
"""The output head's name, in torchtitan and on the hub alike."""


def with_defaults(config: PublishConfig, assets: str) -> PublishConfig:
    """Take the model name and dtype that were not set from the recipe's `hf_assets_path`."""
    dtype, file = config.dtype, Path(assets, "config.json")
    if dtype is None and file.is_file():
        try:
            described = json.loads(file.read_bytes())
        except ValueError as error:
            raise ConfigError(f"{file} is not valid JSON ({error}); fix it, or set dtype") from None
        described = described.get("text_config", {}) | described
        dtype = described.get("dtype") or described.get("torch_dtype")
    return replace(config, model_name=config.model_name or Path(assets).absolute().name, dtype=dtype or "bfloat16")


def bind_model(parts: Sequence[Any], adapter: Any, dtype: str | None) -> Binding:
    """Bind this rank's pipeline stages through the model's state dict adapter."""
    if adapter is None:
        raise LayoutError(f"{type(parts[0]).__name__} has no state dict adapter, so it has no Hugging Face names")

    def read() -> dict[str, torch.Tensor]:
        items = (item for part in parts for item in part.state_dict(keep_vars=True).items())
        return {key: value for key, value in items if isinstance(value, torch.Tensor)}

    state = read()
    keys = {id(tensor): key for key, tensor in state.items()}
    adapters = {
        keys[id(module.weight)]: Adapter(
            keys[id(module.lora_a.weight)], keys[id(module.lora_b.weight)], module._lora_scaling
        )
        for part in parts
        for module in part.modules()
        if hasattr(module, "lora_a")
    }
    # Parameters are fp32 only as master copies. Buffers and (since 0.5.0) preserved parameters are fp32 in use too.
    preserved = {id(tensor) for part in parts for _, tensor in getattr(part, "named_preserve_dtype_params", list)()}
    keep_fp32 = fp32_keys(state, ()) + [
        key
        for key, tensor in state.items()
        if tensor.dtype == torch.float32 and (id(tensor) in preserved or not isinstance(tensor, torch.nn.Parameter))
    ]
    binding = bind_state_dict("torchtitan", read, getattr(torch, str(dtype)), keep_fp32, adapter.to_hf, adapters)
    owners = tied_keys(state)
    if HEAD in owners and list(owners.values()).count(owners[HEAD]) > 1:
        binding.layout.tie(HEAD, owners[HEAD])
    used = {key for origin in binding.layout.origins.values() for key in origin.inputs}
    used.update(key for each in adapters.values() for key in (each.a, each.b))
    if dropped := [key for key, tensor in state.items() if tensor.requires_grad and owners[key] not in used]:
        logger.warning("torchtitan's Hugging Face export leaves out these trained tensors: %s", listing(dropped))
    return binding
