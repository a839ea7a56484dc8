"""New tensors for a pull that has no target."""

import weakref
from collections.abc import Collection
from math import prod

import numpy as np
import psutil
import torch

from mx_plugins.errors import PullError
from mx_plugins.subscribe.catalog import Catalog
from mx_plugins.subscribe.targets import Slice
from mx_plugins.transport.memory import CPU, aligned, allocate, typed


class HostTensors:
    """Host memory for some of a version's names. It is used again only once the caller has dropped every tensor.

    Args:
        catalog: Of the version.
        names: Those to make room for. Tied names share it.
        spare: One that is no longer needed, whose memory is taken over if it is free and large enough.
    """

    def __init__(self, catalog: Catalog, names: Collection[str], spare: "HostTensors | None" = None) -> None:
        self._specs = catalog.specs
        self._owners = {name: catalog.ties[name] for name in names}
        self._starts: dict[str, int] = {}
        size = 0
        for owner in dict.fromkeys(self._owners.values()):
            self._starts[owner] = size
            size += aligned(self._specs[owner].nbytes)
        if size > psutil.virtual_memory().total:
            raise PullError(f"the version takes {size / 1e9:,.0f} GB, more than this host has; pull a part with into=")
        if spare and not spare.in_use and len(spare._arena) >= size:
            self._arena: torch.Tensor = spare._arena
        else:
            self._arena = allocate(size, CPU)  # Takes no memory until it is written.
        self._lent: weakref.ref[np.ndarray] | None = None

    @property
    def in_use(self) -> bool:
        return self._lent is not None and self._lent() is not None

    def slices(self) -> list[Slice]:
        """What a read must fill."""
        slices = []
        for owner, start in self._starts.items():
            shape, dtype = self._specs[owner]
            if prod(shape):
                view = typed(self._arena, start, prod(shape), dtype).view(shape)
                slices.append(Slice(owner, (0,) * len(shape), view))
        return slices

    def lend(self) -> dict[str, torch.Tensor]:
        """Tensors with a storage each, so that saving or moving one does not take the whole arena along."""
        array = self._arena.numpy()
        self._lent = weakref.ref(array)
        tensors = {}
        for owner, start in self._starts.items():
            shape, dtype = self._specs[owner]
            if prod(shape):
                tensors[owner] = torch.frombuffer(array, dtype=dtype, count=prod(shape), offset=start).view(shape)
            else:
                tensors[owner] = torch.empty(shape, dtype=dtype, device=CPU)
        return {name: tensors[owner] for name, owner in self._owners.items()}
