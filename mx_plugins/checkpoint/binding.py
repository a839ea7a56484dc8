"""Binding what a user hands to `Publisher.bind`: a module in any wrappers, or a state dict."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module

from mx_plugins.checkpoint import fsdp1, saving
from mx_plugins.checkpoint.adapters import find_adapters, refuse_other_adapters
from mx_plugins.checkpoint.given_dict import GivenDict
from mx_plugins.checkpoint.unwrap import Unwrapped, clean_names, unwrap
from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, LayoutError, listing
from mx_plugins.layout.binding import Binding
from mx_plugins.layout.lora import Adapter
from mx_plugins.layout.state_dict import Export, StateDict, bind_state_dict, fp32_keys, matches, tied_keys
from mx_plugins.layout.trace import Traced

logger = logging.getLogger(__name__)


def bind_plain(
    model: StateDict | Module,
    config: PublishConfig,
    keep_fp32: Collection[str],
    row_parallel: Collection[str],
    export: Export | None = None,
) -> Binding:
    """Bind a transformers model as `save_pretrained` would write it, and anything else under its own names.

    Args:
        model: A module, in any wrappers, or a state dict.
        config: Gives `dtype`, `rollout_tp` and `replicas`.
        keep_fp32: Name patterns of fp32 tensors that `dtype` must not round.
        row_parallel: Name patterns of the weights that `rollout_tp` tiles.
        export: For a module: a framework's own names and layouts, in place of those.
    """
    found = unwrap(model)
    if found.not_tensors:
        logger.warning("Not publishing entries that are not tensors: %s", listing(found.not_tensors))
    if packed := [key for key, tensor in found.tensors.items() if tensor.is_quantized]:
        raise LayoutError(f"{listing(packed)} hold torch's quantised values, whose scales would be lost")
    if isinstance(model, Module):
        return _bind_module(model, found, config, _patterns(keep_fp32), _patterns(row_parallel), export)
    return _bind_dict(GivenDict(model), config, _patterns(keep_fp32), _patterns(row_parallel))


def _bind_dict(given: GivenDict, config: PublishConfig, keep_fp32: list[str], row_parallel: list[str]) -> Binding:
    state = given.read()
    _refuse_emptied((key, holder.module(), holder.name) for key in given.holders for holder in given.holders[key])
    kept = fp32_keys(state) + [key for key in state if state[key].dtype == torch.float32 and matches(key, keep_fp32)]
    binding = bind_state_dict("torch", given.read, _wire_dtype(config), kept)
    _tile(binding, state, row_parallel, config)
    return binding


def _bind_module(
    module: Module,
    found: Unwrapped,
    config: PublishConfig,
    keep_fp32: list[str],
    row_parallel: list[str],
    export: Export | None,
) -> Binding:
    skeleton = found.skeleton()
    _refuse_emptied(
        (f"{path}.{name}".removeprefix("."), owner, name)
        for path, owner in skeleton.named_modules()
        for name, _ in owner.named_parameters(recurse=False)
    )
    adapters = find_adapters(found)
    given = _GivenModule(module, found)
    state = given.read()
    # Whole shapes, so that every rank decides alike.
    metas = {key: torch.empty(found.shape(key), dtype=state[key].dtype, device="meta") for key in found.tensors}
    tied = _tied_copies(skeleton, state, found.tensors, adapters)
    export = export or _export(skeleton, tied)
    dtype = _wire_dtype(config)
    kept = _uncast(skeleton, metas, dtype, _chosen(metas, export, keep_fp32)) if dtype else []

    # Each rank keeps its own running statistics. Mirrors all serve theirs, so there they must agree.
    buffers = set(dict(skeleton.named_buffers(remove_duplicate=False))) if config.replicas == "split" else set()
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    binding = bind_state_dict(
        "torch",
        given.read,
        dtype,
        kept,
        export,
        adapters,
        lambda key, _: f"buffer on {rank}" if key in buffers else "",
        flat=found.flat,
        bundle=saving.layer_of if saving.is_transformers_model(skeleton) else str,
    )
    origins = binding.layout.origins
    binding.layout.rank_local = {name for name, origin in origins.items() if origin.inputs and origin.inputs <= buffers}
    _tile(binding, metas, row_parallel or saving.row_parallel_patterns(skeleton), config)
    return binding


def _export(skeleton: Module, tied: Collection[str]) -> Export:
    if saving.is_transformers_model(skeleton):
        return saving.checkpoint_export(skeleton, tied)
    if inner := [prefix.removesuffix(".") for prefix, _ in saving.transformers_models(skeleton)]:
        logger.warning("Publishing your module's own names; for the names of a checkpoint, bind its %r", inner[0])
    return dict


def _tied_copies(
    skeleton: Module, state: StateDict, keys: Collection[str], adapters: Mapping[str, Adapter]
) -> set[str]:
    """The keys that a checkpoint drops as tied to another. Raises if the config ties what the model trains apart."""
    declared = saving.declared_ties(skeleton)
    owners = tied_keys(state, adapters, sorted(keys, key=declared.__contains__))
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))
    for name, owner in declared.items():
        if name not in owners or owner not in owners or owners[name] == owners[owner]:
            continue
        # A state dict hook may give two copies of what is one parameter.
        shared = name in parameters and parameters[name] is parameters.get(owner)
        if not shared or name in adapters or owner in adapters:
            raise LayoutError(
                f"the model's config ties {name} to {owner}, but they are separate tensors or have separate adapters, "
                f"so a server with that config would ignore {name}. Tie them (in PEFT, ensure_weight_tying=True), "
                "or set tie_word_embeddings=False in the config, here and for the readers"
            )
    return {key for key, owner in owners.items() if key != owner}


def _uncast(skeleton: Module, metas: StateDict, dtype: torch.dtype, chosen: Collection[str]) -> list[str]:
    """The keys whose tensors keep their own dtype."""
    kept = fp32_keys(metas) + [key for key in chosen if metas[key].dtype == torch.float32]
    for prefix, model in saving.transformers_models(skeleton):
        dtypes = {key.removeprefix(prefix): meta.dtype for key, meta in metas.items() if key.startswith(prefix)}
        kept += [prefix + key for key in saving.uncast_keys(model, dtypes, dtype)]
    return kept


class _GivenModule:
    """Reads a module at every publish: its tensors, and its adapters' tensors."""

    def __init__(self, module: Module, found: Unwrapped) -> None:
        self._module = module
        self._layers = [layer.module for layer in found.adapted_layers]
        saved = {
            buffer: dtype for _, unit in found.fsdp1_units for buffer, dtype in fsdp1.saved_buffer_dtypes(unit).items()
        }
        self._saved_dtypes = {key: saved[tensor] for key, tensor in found.tensors.items() if tensor in saved}

    def read(self) -> dict[str, torch.Tensor]:
        found = unwrap(self._module)
        if [layer.module for layer in found.adapted_layers] != self._layers:
            raise LayoutError("PEFT adapters were added to the model or unloaded after bind; bind it afterwards")
        refuse_other_adapters(found)
        state = found.tensors | found.adapter_tensors
        for key in self._saved_dtypes.keys() & state.keys():
            state[key] = state[key].to(self._saved_dtypes[key])
        return state


def _wire_dtype(config: PublishConfig) -> torch.dtype | None:
    return getattr(torch, config.dtype) if config.dtype else None


def _patterns(patterns: Collection[str]) -> list[str]:
    """Each pattern as it was given, and without the prefixes of wrappers, which names no longer have."""
    given = [patterns] if isinstance(patterns, str) else list(patterns)
    return given + [clean_names([pattern])[pattern] for pattern in given]


def _chosen(metas: StateDict, export: Export, patterns: list[str]) -> set[str]:
    """The keys that match a pattern, or from which a name that matches is exported."""
    if not patterns:
        return set()
    exported: Mapping[str, Any] = export({key: Traced.input(key, t.shape, t.dtype, ()) for key, t in metas.items()})
    inputs = {key for name, tensor in exported.items() if matches(name, patterns) for key in tensor.origin.inputs}
    return inputs | {key for key in metas if matches(key, patterns)}


def _tile(binding: Binding, state: StateDict, patterns: list[str], config: PublishConfig) -> None:
    if config.rollout_tp == 1:
        return
    if not patterns:
        raise ConfigError("rollout_tp needs the row-parallel weights: bind a transformers model, or pass row_parallel=")
    keys = {key for key in state if matches(key, patterns)}
    keys.update(*(origin.inputs for name, origin in binding.layout.origins.items() if matches(name, patterns)))
    binding.layout.tile({key for key in keys if state[key].ndim > 1}, config.rollout_tp)


def _refuse_emptied(places: Iterable[tuple[str, Module | None, str]]) -> None:
    """Each place is a key, the module that holds its tensor, and the tensor's name there."""
    if emptied := sorted({key for key, module, name in places if module is not None and _was_emptied(module, name)}):
        raise LayoutError(
            f"these parameters have been emptied, as offloading and ZeRO-3 do: {listing(emptied)}; "
            "bind the model while it holds its weights"
        )


def _was_emptied(module: Module, name: str) -> bool:
    """Tells `parameter.data = torch.empty(0)` from a layer of no width, or an empty marker beside real weights."""
    parameter = module._parameters.get(name)
    if parameter is None or not parameter.shape or any(parameter.shape):
        return False
    if any(any(other.shape) and not other.numel() for other in module.parameters(recurse=False)):
        return False
    is_stock_layer = type(module).__module__.startswith("transformers.") and not saving.is_transformers_model(module)
    is_all_empty = not any(other.numel() for other in module.parameters())
    return "weight" in name or "bias" in name or is_stock_layer or is_all_empty
