"""What a checkpoint holds, without its values."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import prod

import torch

from mx_plugins.layout.box import Shape


@dataclass(frozen=True)
class Contents:
    """The tensors of one version."""

    tensors: Mapping[str, tuple[Shape, torch.dtype]]
    """Each name's shape and dtype."""
    identities: Mapping[str, Hashable]
    """For each name, a value that is equal only among names of the same tensor."""

    def nbytes(self, name: str) -> int:
        shape, dtype = self.tensors[name]
        return prod(shape) * dtype.itemsize

    def ties(self) -> list[list[str]]:
        """The groups of names that share a tensor. Empty tensors have nothing to share."""
        groups: dict[Hashable, list[str]] = {}
        for name in self.tensors:
            if self.nbytes(name):
                groups.setdefault(self.identities[name], []).append(name)
        return [names for names in groups.values() if len(names) > 1]
