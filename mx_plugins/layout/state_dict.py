"""Binding a state dict of tensors and DTensors, as it is or through a function that renames and re-indexes it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, LayoutError, listing
from mx_plugins.layout.binding import Binding, Replica
from mx_plugins.layout.lora import merge_adapter
from mx_plugins.layout.shards import Held, held_boxes, local_tensor, shard_pieces
from mx_plugins.layout.source import DERIVED, EXPORTED, lay_out
from mx_plugins.layout.trace import Traced

logger = logging.getLogger(__name__)

StateDict = Mapping[str, torch.Tensor]
Export = Callable[[dict[str, torch.Tensor]], StateDict]


class Adapter(NamedTuple):
    """The keys of a LoRA adapter's two matrices, and its scale."""

    a: str
    b: str
    scale: float

    def merge(self, state: StateDict, base: torch.Tensor, held: Held) -> torch.Tensor:
        """Collective if the matrices are DTensors."""
        return merge_adapter(base, held, gathered(state[self.b]), gathered(state[self.a]), self.scale)


def read_state(model: StateDict | torch.nn.Module) -> Mapping[str, object]:
    if isinstance(model, torch.nn.Module):
        return model.state_dict(keep_vars=True)
    if not isinstance(model, Mapping):
        raise LayoutError(f"expected a state dict or a module, not a {type(model).__name__}")
    return model


def float_tensors(state: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {
        name: value for name, value in state.items() if isinstance(value, torch.Tensor) and value.is_floating_point()
    }


def tied_keys(state: StateDict) -> dict[str, str]:
    """For each key, the first key whose tensor is the same view of the same memory."""
    first: dict[object, str] = {}
    owners = {}
    for key, tensor in state.items():
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        address = (local.device, local.data_ptr()) if local.layout is torch.strided and local.data_ptr() else id(tensor)
        owners[key] = first.setdefault((address, tensor.shape, tensor.stride(), tensor.dtype), key)
    return owners


@torch.no_grad()
def bind_state_dict(
    engine: str,
    read: Callable[[], StateDict],
    dtype: torch.dtype | None,
    keep_fp32: Collection[str],
    export: Export = dict,
    adapters: Mapping[str, Adapter] = {},
    replica_group: Callable[[torch.Tensor], str] = lambda tensor: "",
) -> Binding:
    """Bind what `export` makes of the state dict that `read` gives.

    Tensors from `keep_fp32` keys are not cast to `dtype`. `adapters` are merged into the weights under their keys.
    """
    state = read()
    held = {key: held_boxes(key, tensor) for key, tensor in state.items()}
    owners = tied_keys(state)
    factors = {key for adapter in adapters.values() for key in (adapter.a, adapter.b)}
    inputs: dict[str, torch.Tensor] = {}
    for key, owner in owners.items():
        if key not in factors:
            pieces = shard_pieces(DERIVED + owner if owner in adapters else owner, held[key])
            inputs[key] = Traced.input(owner, state[key].shape, state[key].dtype, pieces)
    kept = {owners[key] for key in keep_fp32}
    layout = lay_out(export(inputs).items(), lambda own, keys: own if dtype is None or kept & set(keys) else dtype)
    untraced = layout.untraced

    ties = [(key, owner) for key, owner in owners.items() if key != owner]

    def live() -> StateDict:
        state = read()
        for key, owner in ties:
            if key in state and owner in state and tied_keys({owner: state[owner], key: state[key]})[key] != owner:
                raise LayoutError(f"{key} was tied to {owner} at bind, and no longer is")
        return state

    def whole(state: StateDict, key: str) -> torch.Tensor:
        tensor = gathered(state[key])
        return adapters[key].merge(state, tensor, held_boxes(key, tensor)) if key in adapters else tensor

    def exported(names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """The engine's own export of these names, gathering only the inputs of a few at a time."""
        state, groups = read(), defaultdict(list)
        for name in names:
            groups[layout.origins[name].inputs].append(name)
        for keys, group in groups.items():
            given = {key: whole(state, owners[key]) for key in inputs if owners[key] in keys}
            while True:
                try:
                    tensors = export(dict(given))
                    break
                except KeyError as missing:  # It exports some tensors only together.
                    if (key := missing.args[0]) in given or key not in inputs:
                        raise
                    given[key] = whole(state, owners[key])
            yield from ((name, tensors[name]) for name in group)

    def derive(_: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        state = read() if adapters else {}
        for key, adapter in adapters.items():
            yield DERIVED + key, adapter.merge(state, local_tensor(key, state[key]), held[key])
        if untraced:
            yield from ((EXPORTED + name, tensor) for name, tensor in exported(untraced))

    def replicas() -> Iterator[Replica]:
        for key, tensor in read().items():
            if owners[key] == key:
                yield Replica(key, str([box for box, _ in held[key]]), replica_group(tensor), local_tensor(key, tensor))

    collectives = ["gathering LoRA adapters"] * bool(adapters) + [f"gathering {listing(untraced)}"] * bool(untraced)
    return Binding(
        engine=engine,
        layout=layout,
        live=live,
        derive=derive,
        collectives=tuple(collectives),
        replicas=replicas,
        reference=lambda: exported(layout.origins),
        merged={name for name, origin in layout.origins.items() if origin.inputs & adapters.keys()},
    )


def bind_plain(
    model: StateDict | torch.nn.Module, config: PublishConfig, keep_fp32: Collection[str], row_parallel: Collection[str]
) -> Binding:
    """Bind a model's floating-point tensors under their own names. The last two arguments hold name patterns."""
    everything = read_state(model)
    state = float_tensors(everything)
    if skipped := [name for name in everything if name not in state]:
        logger.warning("Not publishing entries that are not floating-point tensors: %s", listing(skipped))
    dtype = getattr(torch, config.dtype) if config.dtype else None
    # `Module.state_dict()` gives detached views, which keep the old values alive if the model takes new storage.
    views = {key: tensor for key, tensor in state.items() if not isinstance(tensor, torch.nn.Parameter)}
    detached = hasattr(model, "_metadata") and not isinstance(model, torch.nn.Module)
    abandoned = _watch_owners(views if detached and len(views) == len(state) else {})

    def read() -> StateDict:
        if keys := abandoned():
            raise LayoutError(
                f"the storage of {listing(keys)} moved after bind, so the state dict no longer shows the model; "
                "bind the module itself, which is followed"
            )
        return float_tensors(read_state(model))

    binding = bind_state_dict("torch", read, dtype, fp32_keys(state, keep_fp32))
    if config.rollout_tp > 1:
        plan = getattr(getattr(model, "config", None), "base_model_tp_plan", None) or {}
        patterns = row_parallel or [f"*{layer}.weight" for layer, style in plan.items() if "rowwise" in style]
        if not patterns:
            raise ConfigError(
                "rollout_tp needs the row-parallel weights: bind a transformers model, or pass row_parallel="
            )
        binding.layout.tile(
            {key for key in state if state[key].ndim > 1 and _matches(key, patterns)}, config.rollout_tp
        )
    return binding


def _watch_owners(views: StateDict) -> Callable[[], list[str]]:
    """Returns a function that lists the views whose storage had another owner, and now has none."""
    sharing: dict[torch.UntypedStorage, list[str]] = defaultdict(list)
    for key, view in views.items():
        sharing[local_tensor(key, view).untyped_storage()].append(key)

    def shared(storage: torch.UntypedStorage) -> bool:
        return bool(torch._C._storage_Use_Count(storage._cdata) > len(sharing[storage]) + 1)  # One is this object.

    watched = [storage for storage in sharing if shared(storage)]
    return lambda: [key for storage in watched if not shared(storage) for key in sharing[storage]]


def _matches(key: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns))


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """Collective for a DTensor: the whole tensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def fp32_keys(state: Mapping[str, object], patterns: Collection[str]) -> list[str]:
    """The keys that match a pattern and, in a model that is mostly narrower than fp32, its fp32 tensors."""
    tensors = float_tensors(state)
    narrow = sum(tensor.numel() * (1 if tensor.element_size() < 4 else -1) for tensor in tensors.values()) > 0
    return [
        key for key, tensor in tensors.items() if tensor.dtype == torch.float32 and (narrow or _matches(key, patterns))
    ]
