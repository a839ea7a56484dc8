"""Whether filling a target's tensors would make it the version. These checks run at every pull, so they are cheap."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from mx_plugins.checkpoint import fsdp1
from mx_plugins.checkpoint.unwrap import AdaptedLayer, Unwrapped, own_class, unwrap
from mx_plugins.errors import LayoutError
from mx_plugins.layout.shards import is_plain, local_tensor

_ZERO_AT_FIRST = ("lora_B", "lora_embedding_A")
"""The factors that a new LoRA adapter holds zeros in, so that it adds nothing."""
_REMEDY = "so the model's outputs would not be the version's; unload or disable the adapter first"


def open_module(module: torch.nn.Module) -> Unwrapped:
    """A module's own tensors, with FSDP's gathered copies dropped so that its next forward pass uses what is filled."""
    found = unwrap(module)
    found.tensors = {name: tensor for name, tensor in found.tensors.items() if not _is_extra_state(name, tensor)}
    for name, tensor in found.tensors.items():
        check_dense(name, tensor)
    _check_no_copies(module, found)
    for wrapper in found.peft_wrappers:
        _check_no_prompt(wrapper)
    for layer in found.adapted_layers:
        _check_adds_nothing(layer, found.adapter_tensors)
    for _, unit in found.fsdp1_units:
        fsdp1.drop_gathered(unit)
    return found


def open_dict(state: Mapping[str, Any]) -> Unwrapped:
    """A state dict's tensors, under its own keys."""
    tensors = {}
    for name, value in state.items():
        if not isinstance(name, str):
            raise LayoutError(f"the keys of a state dict must be names, not {name!r}")
        if fsdp1.is_copy(value):
            raise LayoutError(
                f"{name} is FSDP's copy, so filling it would not change the model; pass the module itself"
            )
        if isinstance(value, torch.Tensor) and not _is_extra_state(name, value):
            check_dense(name, value)
            tensors[name] = value
    return Unwrapped(tensors=tensors)


def check_dense(name: str, tensor: torch.Tensor) -> None:
    """Refuse a tensor whose memory holds something other than its values."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if not is_plain(local):
        if is_lazy(local):
            raise LayoutError(f"{name} belongs to a lazy module and has no shape yet; run a forward pass first")
        if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise LayoutError(f"{name} is a {type(local).__name__}, which stores its values in a form of its own")
    if local.is_quantized:
        raise LayoutError(f"{name} is quantised to {local.dtype}, and cannot hold a version's values")
    if local.layout is not torch.strided:
        raise LayoutError(f"{name} has the layout {local.layout}; only dense tensors are supported")


def _is_extra_state(name: str, tensor: torch.Tensor) -> bool:
    """Whether it is a module's serialised settings, such as Transformer Engine's, rather than a weight."""
    return name.endswith("_extra_state") and not tensor.is_floating_point()


def _check_no_copies(module: torch.nn.Module, found: Unwrapped) -> None:
    own: list[torch.Tensor | None] = []
    modules: list[torch.nn.Module | None] = [module]
    for each in modules:  # Several times as fast as `parameters()` and `buffers()`, which make names.
        if each is not None:
            own += each._parameters.values()
            own += each._buffers.values()
            modules += each._modules.values()
    identities = set(map(id, own))
    others = [name for name, tensor in found.tensors.items() if id(tensor) not in identities and name not in found.flat]
    if not others:
        return
    shards = [tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in own if tensor is not None]
    storages = {shard.untyped_storage() for shard in shards if shard.layout is torch.strided}
    for name in others:
        if local_tensor(name, found.tensors[name]).untyped_storage() not in storages:
            raise LayoutError(f"the module's state dict gives a copy of {name}, so filling it would change nothing")


def _check_no_prompt(wrapper: Any) -> None:
    if not hasattr(type(wrapper), "active_peft_config"):  # Of the class, since wrappers forward attributes.
        return
    config = wrapper.active_peft_config
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise LayoutError(
            f"the target has a {config.peft_type.value} adapter, so its outputs would not be the version's; "
            "pass its base model"
        )


def _check_adds_nothing(layer: AdaptedLayer, tensors: Mapping[str, torch.Tensor]) -> None:
    """A version has its adapters merged in, so one that acts here would count on top of them."""
    module = layer.module
    if module.merged != module.disable_adapters:
        return  # Only the base layer runs. If both are true, the next forward pass subtracts the adapter.
    place = layer.prefix.removesuffix(".") or "the model"
    for adapter in module.merged_adapters or module.active_adapters:
        if not any(adapter in getattr(module, store, ()) for store in module.adapter_layer_names):
            continue
        variant = getattr(module, "lora_variant", {}).get(adapter)
        kind = type(variant) if variant else own_class(type(module))
        if kind.__module__ != "peft.tuners.lora.layer":
            raise LayoutError(f"{place} has the adapter {adapter!r} ({kind.__module__}.{kind.__name__}), {_REMEDY}")
        for store in _ZERO_AT_FIRST:
            for suffix in ("", ".weight", ".bias"):
                name = f"{layer.own_prefix}{store}.{adapter}{suffix}"
                if name in tensors and local_tensor(name, tensors[name]).any():
                    raise LayoutError(f"{place} has the LoRA adapter {adapter!r}, which is not zero, {_REMEDY}")
