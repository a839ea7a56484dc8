"""Which parts of its global tensor a plain tensor or DTensor holds on this rank."""

import weakref
from collections.abc import Mapping, Sequence
from itertools import accumulate, product
from math import prod

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from mx_plugins.errors import LayoutError
from mx_plugins.layout.box import Box, Shape, row_major_strides
from mx_plugins.layout.piece import Piece, reshape

Held = list[tuple[Box, Box]]
"""Pairs of a box of the global tensor and the box of the local tensor that holds it."""


def is_plain(tensor: torch.Tensor) -> bool:
    """Not a subclass, such as a quantised tensor, whose storage may hold something other than its values."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def local_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, checked to have memory behind it: touching freed storage crashes the process."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if local.is_meta:
        raise LayoutError(f"{name} is a meta tensor and holds no values; materialise the model first")
    if local.layout is not torch.strided:
        raise LayoutError(f"{name} has the layout {local.layout}; only dense tensors are supported")
    if local.is_contiguous():
        span = local.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(local.shape, local.stride(), strict=True))
    if span and local.untyped_storage().nbytes() < (local.storage_offset() + span) * local.element_size():
        raise LayoutError(f"the storage of {name} has been freed; is the model offloaded or resharded?")
    return local


def fingerprint(tensors: Mapping[str, torch.Tensor]) -> list[object]:
    """Equal between two calls only if the same names show the same memory in the same way. It is taken every step.

    Addresses are reused, so each storage is also named by a weak reference, which equals no later storage's.
    """
    marks: list[object] = list(tensors)
    for tensor in tensors.values():
        if isinstance(tensor, DTensor):
            marks.append(tensor._spec)
            tensor = tensor._local_tensor
        marks += (weakref.ref(tensor.untyped_storage()), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    return marks


def held_boxes(name: str, tensor: torch.Tensor) -> Held:
    if not isinstance(tensor, DTensor):
        whole = Box.whole(tensor.shape)
        return [(whole, whole)] if whole.numel else []
    if not dist.is_initialized():
        raise LayoutError(f"{name} is a DTensor, but there is no process group; call init_process_group first")
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return []
    held = place(name, tuple(tensor.shape), tensor.placements, tensor.device_mesh.shape, coordinate)
    shape = tuple(tensor._local_tensor.shape)
    expected = _local_shape(held) if held else None
    if expected != (shape if prod(shape) else None):
        raise LayoutError(
            f"{name}: its placements {tensor.placements} give this rank {expected or 'nothing'}, but it holds {shape}"
        )
    return held


def place(name: str, shape: Shape, placements: Sequence[Placement], mesh: Shape, coordinate: Sequence[int]) -> Held:
    """What one position in a device mesh holds of a tensor."""
    runs = [[range(size)] if size else [] for size in shape]
    for placement, count, index in zip(placements, mesh, coordinate, strict=True):
        if isinstance(placement, Shard | _StridedShard):
            stripes = int(placement.split_factor) if isinstance(placement, _StridedShard) else 1
            runs[placement.dim] = [
                run
                for stripe in range(stripes)
                for run in _chunk(_chunk(runs[placement.dim], stripes, stripe), count, index)
            ]
        elif not placement.is_replicate():
            raise LayoutError(f"{name} has the placement {placement!r}; redistribute it to Shard or Replicate first")
    held = []
    for parts in product(*(zip(dim, accumulate(map(len, dim), initial=0), strict=False) for dim in runs)):
        size = tuple(len(run) for run, _ in parts)
        held.append((Box(tuple(run.start for run, _ in parts), size), Box(tuple(at for _, at in parts), size)))
    return held


def _local_shape(held: Held) -> Shape:
    """The last box ends at the local tensor's far corner."""
    return tuple(map(sum, zip(*held[-1][1], strict=True)))


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """One of the `count` parts that `torch.chunk` makes of these indices."""
    size = -(-sum(map(len, runs)) // count)
    starts = accumulate(map(len, runs), initial=-index * size)
    return [part for run, at in zip(runs, starts, strict=False) if (part := run[max(-at, 0) : max(size - at, 0)])]


def shard_pieces(key: str, held: Held) -> list[Piece]:
    """The pieces of a global tensor that the local tensor `key` fills."""
    if not held:
        return []
    strides = row_major_strides(_local_shape(held))
    return [Piece.of(key, box, local.position((0,) * len(strides), strides), strides) for box, local in held]


def range_pieces(key: str, shape: Shape, start: int, stop: int) -> list[Piece]:
    """The pieces of a local tensor that lie in a range of its flattened elements."""
    return (
        reshape([Piece.of(key, Box((start,), (stop - start,)), start)], (prod(shape),), shape) if start < stop else []
    )
