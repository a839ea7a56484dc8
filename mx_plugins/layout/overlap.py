"""Whether strided views share memory, decided exactly from their addresses. The memory is never touched."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch


def overlaps_itself(view: torch.Tensor) -> bool:
    """Whether two of its elements lie at one address, as in an expanded view."""
    if view.is_contiguous():
        return False
    rest = _addresses(view)
    while rest.ndim:
        if np.shares_memory(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def overlapping_pairs(views: Sequence[torch.Tensor]) -> Iterator[tuple[int, int]]:
    """The positions of each two views that share a byte, the lower position first. No view may be empty."""
    starts = [(view.get_device(), view.data_ptr()) for view in views]
    ends = [(device, start + _extent(view)) for (device, start), view in zip(starts, views, strict=True)]
    arrays: dict[int, np.ndarray] = {}
    reaching: list[int] = []
    for later in sorted(range(len(views)), key=starts.__getitem__):
        reaching = [earlier for earlier in reaching if ends[earlier] > starts[later]]
        for earlier in reaching:
            for position in (earlier, later):
                if position not in arrays:
                    arrays[position] = _addresses(views[position])
            if np.shares_memory(arrays[earlier], arrays[later]):
                yield min(earlier, later), max(earlier, later)
        reaching.append(later)


def _extent(view: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return (last + 1) * view.itemsize


def _addresses(view: torch.Tensor) -> np.ndarray:
    """An array over the same addresses, which may be a GPU's. It must never be read."""
    interface = {
        "version": 3,
        "data": (view.data_ptr(), True),
        "shape": tuple(view.shape),
        "strides": tuple(stride * view.itemsize for stride in view.stride()),
        "typestr": f"|V{view.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
