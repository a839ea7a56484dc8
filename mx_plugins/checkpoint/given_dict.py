"""A state dict that was bound in place of its model, and may stop showing that model's weights."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Module

from mx_plugins.checkpoint import fsdp1
from mx_plugins.checkpoint.unwrap import clean_names
from mx_plugins.errors import LayoutError, listing
from mx_plugins.layout.shards import local_tensor

_ADVICE = "bind the module itself, which is followed"


class Holder(NamedTuple):
    """A module that had an entry's memory at bind, as its parameter or buffer `name`."""

    module: "weakref.ref[Module]"
    name: str

    def tensor(self) -> torch.Tensor | None:
        module = self.module()
        if module is None:
            return None
        return module._parameters.get(self.name, module._buffers.get(self.name))


class GivenDict:
    """Reads a dict under clean names, and raises once an entry shows memory that its module has left.

    A state dict's tensors are detached views: they keep the old values alive when the model takes new storage, and
    nothing leads from them to the model. So the modules that hold their memory are looked up once, among all modules.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._names = clean_names(given.keys())
        _refuse_wrapped(given)
        state = self._tensors()
        self.holders = _living(_find_holders(state))
        """For each entry that showed a module's tensor at bind, those modules."""
        self._shown = {key: weakref.ref(_storage(state[key])) for key in self.holders}

    def _tensors(self) -> dict[str, torch.Tensor]:
        names = self._names
        return {names.get(key, key): value for key, value in self._given.items() if isinstance(value, torch.Tensor)}

    def read(self) -> dict[str, torch.Tensor]:
        state = self._tensors()
        if stale := [key for key in self.holders if key in state and self._is_stale(key, state[key])]:
            raise LayoutError(
                f"the storage of {listing(stale)} moved after bind, so the state dict no longer shows the model; "
                + _ADVICE
            )
        return state

    def _is_stale(self, key: str, entry: torch.Tensor) -> bool:
        """An entry that the caller has replaced with a tensor of their own is theirs to keep current."""
        storage = _storage(entry)
        current = [tensor for holder in self.holders[key] if (tensor := holder.tensor()) is not None]
        if isinstance(entry, DTensor) and current:  # FSDP2 shows gathered parameters for a while after a forward pass.
            current = [tensor for tensor in current if isinstance(tensor, DTensor)] or [entry]
        if current and all(_storage(tensor) is storage for tensor in current):
            self._shown[key] = weakref.ref(storage)
            return False
        return self._shown[key]() is storage


def _refuse_wrapped(given: Mapping[str, Any]) -> None:
    if fsdp1.made_state_dict(given) or any(map(fsdp1.is_copy, given.values())):
        raise _copied_by_fsdp()
    adapted = [key for key in given if ".base_layer." in key]
    if adapted and any("base_model." in key or ".lora_" in key for key in given):
        raise LayoutError(
            f"this dict is from a PEFT model ({adapted[0]}), and does not say how its adapters are merged; "
            "bind the module itself, whose LoRA adapters are merged on the way out"
        )


def _copied_by_fsdp() -> LayoutError:
    return LayoutError(f"this dict holds FSDP's copies or flattened parts of the weights, not the weights; {_ADVICE}")


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()


def _find_holders(state: Mapping[str, torch.Tensor]) -> dict[str, list[Holder]]:
    entries: dict[torch.UntypedStorage, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    for key, tensor in state.items():
        local = local_tensor(key, tensor)
        entries[local.untyped_storage()].append((key, local))
    if not any(_may_be_a_modules(tensor) for tensor in state.values()):
        return {}
    modules = [each for each in gc.get_objects() if issubclass(type(each), Module)]
    holders: dict[str, list[Holder]] = defaultdict(list)
    for module in modules:
        for name, own in _dense_tensors(module):
            for key, entry in entries.get(own.untyped_storage(), ()):
                if _overlap(entry, own):
                    holders[key].append(Holder(weakref.ref(module), name))
    unheld = [tensor for key, tensor in state.items() if key not in holders]
    if any(isinstance(tensor, DTensor) for tensor in unheld) and any(map(fsdp1.makes_sharded_copies, modules)):
        raise _copied_by_fsdp()
    return dict(holders)


def _living(holders: Mapping[str, list[Holder]]) -> dict[str, list[Holder]]:
    """Leaves out a model that is already garbage: it will not train again, and its end must not look like a move."""
    if holders:
        gc.collect()
    living = {key: [holder for holder in own if holder.module() is not None] for key, own in holders.items()}
    return {key: own for key, own in living.items() if own}


def _may_be_a_modules(tensor: torch.Tensor) -> bool:
    """False for a plain tensor that shares its memory with nothing, which saves the search."""
    if isinstance(tensor, torch.nn.Parameter | DTensor):
        return True
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # The tensor, and `storage` itself.


def _dense_tensors(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A module's own local tensors. It may be half built, or of a kind that keeps them elsewhere."""
    for table in ("_parameters", "_buffers"):
        for name, tensor in list(vars(module).get(table, {}).items()):
            local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
            if local is not None and not torch.nn.parameter.is_lazy(local) and torch._C._has_storage(local):
                yield name, local


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """For two tensors in one storage, as the views of a flat buffer are: whether either starts within the other."""
    first, second = sorted((one, other), key=lambda tensor: tensor.storage_offset() * tensor.element_size())
    gap = second.storage_offset() * second.element_size() - first.storage_offset() * first.element_size()
    return bool(gap < max(first.numel() * first.element_size(), 1))
