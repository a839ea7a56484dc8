"""New tensors for a pull that has no target."""

import weakref
from collections.abc import Callable, Collection, Mapping
from math import prod

import psutil
import torch

from mx_plugins.errors import PullError
from mx_plugins.subscribe.catalog import Catalog
from mx_plugins.transport.memory import CPU, aligned, allocate, typed


class Fresh:
    """Host memory for some of a version's names. It is used again only once the caller has dropped every tensor."""

    def __init__(self, catalog: Catalog, names: Collection[str], spare: "Fresh | None" = None) -> None:
        self._kinds = catalog.kinds
        self._starts: dict[str, int] = {}
        by_identity: dict[bytes, int] = {}
        size = 0
        for name in names:
            self._starts[name] = by_identity.setdefault(catalog.identity(name), size)
            size += aligned(self._kinds[name].nbytes) if self._starts[name] == size else 0
        if size > psutil.virtual_memory().total:
            raise PullError(f"the version takes {size / 1e9:,.0f} GB, more than this host has; pull a part with into=")
        if spare and not spare.in_use and len(spare._arena) >= size:
            self._arena: torch.Tensor = spare._arena
        else:
            self._arena = allocate(size, CPU)  # Takes no memory until it is written.
        self._lent: Callable[[], object] = lambda: None

    @property
    def in_use(self) -> bool:
        return self._lent() is not None

    def targets(self) -> Mapping[str, torch.Tensor]:
        targets = {}
        for name, start in self._starts.items():
            shape, dtype = self._kinds[name]
            targets[name] = typed(self._arena, start, prod(shape), dtype).view(shape)
        return targets

    def lend(self) -> Mapping[str, torch.Tensor]:
        """Tensors with a storage each, so that saving or moving one does not take the whole arena along."""
        array = self._arena.numpy()
        self._lent = weakref.ref(array)
        tensors: dict[int, torch.Tensor] = {}
        for name, start in self._starts.items():
            if start not in tensors:
                shape, dtype = self._kinds[name]
                flat = torch.frombuffer(array, dtype=dtype, count=prod(shape), offset=start)
                tensors[start] = flat.view(shape)
        return {name: tensors[start] for name, start in self._starts.items()}
