"""The trainer's own tensors, checked at every publish to be the ones that were bound."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch

from mx_plugins.errors import LayoutError, listing
from mx_plugins.layout.shards import fingerprint, local_tensor

Tensors = Mapping[str, torch.Tensor]


class Reading(NamedTuple):
    """The tensors as they are now. Whoever reads their memory must hold on to this meanwhile."""

    tensors: Tensors
    moved: bool
    """Some tensor shows other memory than at the last reading, or shows it differently."""


def _signature(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, getattr(tensor, "placements", ())


class LiveTensors:
    """Keeps none of the tensors, since that would pin storage which the trainer lets go of between steps."""

    def __init__(self, read: Callable[[], Tensors], bound: Tensors, used: Collection[str]) -> None:
        self._read = read
        self._signatures = {key: _signature(tensor) for key, tensor in bound.items()}
        self._local_shapes = {key: local_tensor(key, bound[key]).shape for key in used}
        self._fixed: dict[str, tuple[torch.UntypedStorage, int]] = {}
        self._fingerprint: list[object] | None = None

    def fix(self, key: str, local: torch.Tensor) -> None:
        """Readers will read this tensor where it is, so it must stay there."""
        self._fixed[key] = (local.untyped_storage(), local.data_ptr())

    def read(self) -> Reading:
        tensors = self._read()
        marks = fingerprint(tensors)
        if marks == self._fingerprint:
            return Reading(tensors, moved=False)
        self._fingerprint = None
        self._check(tensors)
        self._fingerprint = marks
        return Reading(tensors, moved=True)

    def _check(self, tensors: Tensors) -> None:
        if tensors.keys() != self._signatures.keys():
            changed = listing(sorted(tensors.keys() ^ self._signatures.keys()))
            raise LayoutError(f"tensors were added or removed after bind: {changed}")
        for key, tensor in tensors.items():
            if _signature(tensor) != self._signatures[key]:
                raise LayoutError(f"{key} changed after bind, from {self._signatures[key]} to {_signature(tensor)}")
        for key, shape in self._local_shapes.items():
            local = local_tensor(key, tensors[key])
            if local.shape != shape:
                raise LayoutError(f"this rank's shard of {key} changed after bind, from {shape} to {local.shape}")
            if key in self._fixed and not _is_at(local, *self._fixed[key]):
                raise LayoutError(f"the storage of {key} moved after bind, which staging=in_place cannot follow")


def _is_at(local: torch.Tensor, storage: torch.UntypedStorage, address: int) -> bool:
    return local.untyped_storage() is storage and local.data_ptr() == address and local.is_contiguous()
