"""Noticing that a model no longer consists of the modules and parameters that were bound."""

from collections.abc import Sequence
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from megatron.bridge.models.conversion.utils import persistent_buffers
from torch.distributed.fsdp import FSDPModule

from mx_plugins.errors import LayoutError, listing

_Owned = tuple[torch.nn.Module, torch.Tensor | None]
"""A module and one of its parameters. A buffer is None, since it is looked up at each publish and may be replaced."""


def reshard(chunks: Sequence[torch.nn.Module]) -> None:
    """After a forward pass with no backward pass, torch's FSDP2 leaves gathered copies in the place of parameters."""
    for chunk in chunks:
        for module in chunk.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


class Structure:
    """The parameters and persistent buffers of some model chunks, and the modules that own them, as at bind."""

    def __init__(self, chunks: Sequence[torch.nn.Module]) -> None:
        self._chunks = chunks
        self._bound = self._inventory()
        self._remember()

    def check(self) -> None:
        """Raise if any was added, removed or replaced. While no module changes, this only compares identities."""
        if list(map(id, self._members())) == self._identities:
            return
        reshard(self._chunks)
        found = self._inventory()
        changes = {
            "added": [name for name in found if name not in self._bound],
            "removed": [name for name in self._bound if name not in found],
            "replaced": [name for name, old in self._bound.items() if name in found and not _same(old, found[name])],
        }
        if any(changes.values()):
            said = "; ".join(f"{change} {listing(names, 3)}" for change, names in changes.items() if names)
            raise LayoutError(
                f"the model changed after bind ({said}), so stale weights would be published. "
                "Apply or merge adapters before bind and change values in place, or bind a new publisher"
            )
        self._remember()

    def _remember(self) -> None:
        modules = [module for chunk in self._chunks for module in chunk.modules()]
        self._tables: list[dict[str, Any]] = [
            table for module in modules for table in (module._modules, module._parameters)
        ]
        self._buffer_tables = [module._buffers for module in modules]
        self._kept = self._members()
        """Kept alive, so that no later object can have one of their ids."""
        self._identities = list(map(id, self._kept))

    def _members(self) -> list[object]:
        children = chain.from_iterable(map(methodcaller("values"), self._tables))
        buffer_names = chain.from_iterable(self._buffer_tables)
        return [*self._chunks, *children, *buffer_names]

    def _inventory(self) -> dict[str, _Owned]:
        found: dict[str, _Owned] = {}
        for index, chunk in enumerate(self._chunks):
            tensors: dict[str, torch.Tensor | None] = dict(chunk.named_parameters(remove_duplicate=False))
            tensors.update((name, None) for name, _ in persistent_buffers(chunk))
            modules = dict(chunk.named_modules(remove_duplicate=False))
            suffix = f" in chunk {index}" if index else ""
            for name, tensor in tensors.items():
                found[name + suffix] = (modules[name.rpartition(".")[0]], tensor)
        return found


def _same(bound: _Owned, found: _Owned) -> bool:
    """Megatron-FSDP's modules hold either a master shard or its `orig_param`, by turns."""
    module, tensor = bound
    return found[0] is module and (found[1] is tensor or found[1] is getattr(tensor, "orig_param", tensor))
