"""Seeing through the wrappers of torch and PEFT, to the model inside and its tensors under the model's own names.

It imports none of the wrappers, so it needs no PEFT and does not load the compiler.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module

from mx_plugins.checkpoint import fsdp1
from mx_plugins.errors import LayoutError
from mx_plugins.layout.box import Shape
from mx_plugins.layout.flat import FlatRange

_FSDP1 = "torch.FullyShardedDataParallel"
_SAVED_MODULE = "peft.ModulesToSaveWrapper"
_ADAPTED_LAYER = "peft.BaseTunerLayer"
_WRAPPERS = {
    "torch.DistributedDataParallel": "module",
    "torch.DataParallel": "module",
    "torch.OptimizedModule": "_orig_mod",
    "torch.ActivationWrapper": "_checkpoint_wrapped_module",
    _FSDP1: "_fsdp_wrapped_module",
    "peft.PeftModel": "base_model",
    "peft.PeftMixedModel": "base_model",
    "peft.BaseTuner": "model",
    "peft.TrainableTokensWrapper": "token_adapter",
    _ADAPTED_LAYER: "base_layer",
    _SAVED_MODULE: "original_module",
}
"""The child that each wrapper wraps, by the wrapper's package and class."""
_NAME_PARTS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
"""What wrappers put into names, and no model would."""

T = TypeVar("T")


class AdaptedLayer(NamedTuple):
    """A PEFT layer, such as a LoRA `Linear`."""

    module: Any
    prefix: str
    """Starts the names of the tensors that it adapts, as in `model.layers.0.mlp.up_proj.`."""
    own_prefix: str
    """Starts the names of its own tensors in `Unwrapped.adapter_tensors`."""


@dataclass
class Unwrapped:
    """A module or a state dict at one moment, without its wrappers."""

    model: Module | None = None
    """What the outermost wrappers wrap, or None for a dict. Wrappers may remain inside it: see `skeleton`."""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """The state dict's tensors, of any dtype, as the model would name them if nothing were wrapped or adapted."""
    flat: dict[str, FlatRange] = field(default_factory=dict)
    """For each tensor that is a one-dimensional FSDP1 shard, the part of its parameter that it holds."""
    not_tensors: list[str] = field(default_factory=list)
    """The names of the state dict's other entries."""
    adapter_tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    adapted_layers: list[AdaptedLayer] = field(default_factory=list)
    peft_wrappers: list[Any] = field(default_factory=list)
    """PEFT's wrappers other than `adapted_layers`."""
    fsdp1_units: list[tuple[str, Any]] = field(default_factory=list)
    """Each FSDP1 wrapper, after the prefix of the names within it."""

    def shape(self, name: str) -> Shape:
        """The shape of the whole tensor, of which this rank may hold a part."""
        if name in self.flat:
            return self.flat[name].shape
        return tuple((self.tensors[name] if name in self.tensors else self.adapter_tensors[name]).shape)

    def skeleton(self) -> Any:
        """A copy of `model` with no wrapper at any depth, whose parameters are meta tensors of their whole shapes.

        It is for code that looks up modules and shapes by name, as transformers' conversions do.
        """
        assert self.model is not None
        return _Skeleton(self).copy(self.model, "")


def unwrap(target: Module | Mapping[str, Any]) -> Unwrapped:
    """Read a module or a state dict. It never communicates, and copies only what the module's own hooks copy."""
    if isinstance(target, Module):
        return _Walk().run(target)
    if not isinstance(target, Mapping):
        raise LayoutError(f"expected a state dict or a module, not a {type(target).__name__}")
    names = clean_names(target.keys())
    return _sorted_out(Unwrapped(), {names[key]: value for key, value in target.items()})


def clean_names(keys: Collection[str]) -> dict[str, str]:
    """Each key of a state dict without what torch's wrappers add. `module.` goes only if every key starts with it."""
    if others := [key for key in keys if not isinstance(key, str)]:
        raise LayoutError(f"the keys of a state dict must be names, not {others[0]!r}")
    names = {key: _without_wrappers(key) for key in keys}
    while names and all(name.startswith("module.") for name in names.values()):
        names = {key: name.removeprefix("module.") for key, name in names.items()}
    first: dict[str, str] = {}
    for key, name in names.items():
        if first.setdefault(name, key) != key:
            raise LayoutError(f"{first[name]} and {key} are both {name} once their wrappers are left out")
    return names


def _by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers the answer for each class, since it is asked for every module at every publish and pull."""
    return lru_cache(maxsize=1024)(function)


def _without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _NAME_PARTS)


@_by_class
def _wrapper_kind(kind: type) -> str | None:
    names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return next((name for name in names if name in _WRAPPERS), None)


@_by_class
def own_class(kind: type) -> type[Module]:
    """The class that a module had before `fully_shard` or `replicate` gave it one that they derived from it."""

    def is_derived(base: type) -> bool:
        return any(each.__module__.startswith("torch.distributed.") for each in base.__mro__)

    return next(base for base in kind.__mro__ if issubclass(base, Module) and not is_derived(base))


def _wrapped(wrapper: Any, kind: str) -> Module:
    if kind == _SAVED_MODULE and not wrapper.disable_adapters:
        active = wrapper.active_adapters
        if active and all(name in wrapper.modules_to_save for name in active):
            return wrapper.modules_to_save[active[0]]
    return getattr(wrapper, _WRAPPERS[kind])


def _innermost(module: Module) -> Module:
    while kind := _wrapper_kind(type(module)):
        module = _wrapped(module, kind)
    return module


def _children(module: Module) -> Iterator[tuple[str, Module]]:
    return ((name, child) for name, child in module._modules.items() if child is not None)


class _Skeleton:
    """Copies modules for `Unwrapped.skeleton`. Parameters that are one object in the model stay one."""

    def __init__(self, found: Unwrapped) -> None:
        self._found = found
        self._metas: dict[torch.Tensor, torch.nn.Parameter] = {}
        self._flat_names: dict[str, list[str]] = defaultdict(list)
        for name in found.flat.keys() & found.tensors.keys():
            path, dot, leaf = name.rpartition(".")
            self._flat_names[path + dot].append(leaf)

    def copy(self, module: Module, prefix: str) -> Module:
        module = _innermost(module)
        # Read at once, since FSDP1 sets and deletes attributes in a forward pass, which another thread may be running.
        attributes = vars(module).copy()
        registered = list(module._parameters.items())
        flat_names = sorted(self._flat_names[prefix])
        parameters = {
            name: None if tensor is None else self._meta(tensor, tuple(tensor.shape))
            for name, tensor in registered
            if name != fsdp1.FLAT_PARAMETER and name not in flat_names
        }
        for name in flat_names:
            attributes.pop(name, None)
            parameters[name] = self._meta(self._found.tensors[prefix + name], self._found.shape(prefix + name))
        children = {name: self.copy(child, f"{prefix}{name}.") for name, child in _children(module)}
        kind = own_class(type(module))
        bare = object.__new__(Module if hasattr(kind, "__del__") else kind)  # It would free what the original owns.
        vars(bare).update(attributes, _modules=children, _parameters=parameters, _state_dict_pre_hooks={})
        return bare

    def _meta(self, tensor: torch.Tensor, shape: Shape) -> torch.nn.Parameter:
        if tensor not in self._metas:
            meta = torch.empty(shape, dtype=tensor.dtype, device="meta")
            self._metas[tensor] = torch.nn.Parameter(meta, requires_grad=False)
        return self._metas[tensor]


def _sorted_out(found: Unwrapped, state: Mapping[str, object]) -> Unwrapped:
    found.tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    if len(found.tensors) < len(state):
        found.not_tensors = [name for name in state if name not in found.tensors]
    return found


class _Walk:
    """`Module.state_dict(keep_vars=True)`, except that it steps over wrappers, and so over the hooks that gather."""

    def __init__(self) -> None:
        self._found = Unwrapped()
        self._shards: dict[Module, list[fsdp1.FlatShard]] = defaultdict(list)
        self._placed: dict[str, fsdp1.FlatShard] = {}

    def run(self, root: Module) -> Unwrapped:
        state: dict[str, Any] = {}
        self._visit(root, "", state)
        found = _sorted_out(self._found, state)
        found.model = _innermost(root)
        for name, shard in self._placed.items():
            if state.get(name, found.adapter_tensors.get(name)) is not shard.local:
                raise LayoutError(f"a state dict hook changes {name}, of which FSDP leaves this rank only a part")
            found.flat[name] = shard.range
        return found

    def _visit(self, module: Module, prefix: str, state: dict[str, Any]) -> None:
        while kind := _wrapper_kind(type(module)):
            self._note_wrapper(module, kind, prefix)
            module = _wrapped(module, kind)
        if type(module).state_dict is not Module.state_dict or "state_dict" in module.__dict__:
            self._ask(module, prefix, state)
            return
        for hook in module._state_dict_pre_hooks.values():
            hook(module, prefix, True)
        module._save_to_state_dict(state, prefix, True)
        if self._shards:
            state.pop(prefix + fsdp1.FLAT_PARAMETER, None)
            for shard in self._shards.get(module, ()):
                state[prefix + shard.name] = shard.local
                self._placed[prefix + shard.name] = shard
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.", state)
        for hook in module._state_dict_hooks.values():
            replacement = hook(module, state, prefix, {"version": module._version})
            if replacement is not None and replacement is not state and not prefix:  # As torch, only from the root.
                state.clear()
                state.update(replacement)

    def _note_wrapper(self, wrapper: Any, kind: str, prefix: str) -> None:
        found = self._found
        if kind == _FSDP1:
            found.fsdp1_units.append((prefix, wrapper))
            for shard in fsdp1.flat_shards(wrapper):
                self._shards[shard.owner].append(shard)
        elif kind == _ADAPTED_LAYER:
            # Adapters of several parameters of one module wrap each other, and so share a prefix.
            own_prefix = f"{prefix}{getattr(wrapper, 'parameter_name', 'weight')}."
            found.adapted_layers.append(AdaptedLayer(wrapper, prefix, own_prefix))
            for name, child in _children(wrapper):
                if name in wrapper.adapter_layer_names:
                    self._visit(child, f"{own_prefix}{name}.", found.adapter_tensors)
        elif kind.startswith("peft."):
            found.peft_wrappers.append(wrapper)

    def _ask(self, module: Module, prefix: str, state: dict[str, Any]) -> None:
        """Take the word of a module that has a `state_dict` method of its own."""
        for inner in module.modules():
            if _wrapper_kind(type(inner)) in (_FSDP1, _ADAPTED_LAYER, _SAVED_MODULE) or inner in self._shards:
                raise LayoutError(
                    f"{type(module).__name__} has a state_dict method of its own, which hides what FSDP or PEFT does "
                    "inside it; pass the model that it holds"
                )
        own: dict[str, Any] = {}
        if prefix:
            module.state_dict(destination=own, prefix=prefix, keep_vars=True)
        else:
            own = module.state_dict(keep_vars=True)
        state.update({_without_wrappers(key): value for key, value in own.items()})
