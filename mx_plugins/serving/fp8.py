"""Block-scaled FP8 from a trainer's wider floats. A worker's slices are whole blocks, so it needs no other's values."""

from collections.abc import Sequence

import torch

from mx_plugins.errors import LayoutError
from mx_plugins.layout.box import Box, Shape
from mx_plugins.serving.model import BlockFormat, Quantised, Write

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max
_SMALLEST_MAXIMUM = 1e-4
"""Keeps the scale of a block of zeros from being zero."""


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether a float means nothing without a scale."""
    return dtype.is_floating_point and dtype.itemsize == 1


def quantise(weights: torch.Tensor, blocks: BlockFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 values, and for each block of the last two dimensions the fp32 factor that restores them.

    Blocks at the edges may be smaller. The operations and their order are those of DeepGEMM's and vLLM's quantiser,
    since dividing by the scale, for one, would round some values the other way.
    """
    height, width = weights.shape[-2:]
    if height % blocks.rows or width % blocks.columns:
        weights = torch.nn.functional.pad(weights, (0, -width % blocks.columns, 0, -height % blocks.rows))
    tiles = weights.unflatten(-1, (-1, blocks.columns)).unflatten(-3, (-1, blocks.rows))
    scales = tiles.abs().amax((-3, -1), keepdim=True).float().clamp(min=_SMALLEST_MAXIMUM) / _LARGEST
    if blocks.power_of_two:
        scales = torch.pow(2.0, scales.log2().ceil())
    values = (tiles * (1.0 / scales)).to(FP8).reshape(weights.shape)
    return values[..., :height, :width], scales[..., 0, :, 0]


def block_shape(ndim: int, blocks: BlockFormat) -> Shape:
    return (1,) * (ndim - 2) + (blocks.rows, blocks.columns)


def in_blocks(box: Box, blocks: BlockFormat) -> Box:
    """The blocks that a box of values touches, as a box of the scales."""
    sizes = block_shape(len(box.shape), blocks)
    first = tuple(start // size for start, size in zip(box.offset, sizes, strict=True))
    stop = (-(-(start + length) // size) for start, length, size in zip(*box, sizes, strict=True))
    return Box(first, tuple(end - begin for begin, end in zip(first, stop, strict=True)))


def with_scales(values: Write, shape: Shape, scales: Sequence[Write], blocks: BlockFormat) -> Quantised:
    """Join a write into an FP8 weight with the one that the engine would make for its scales.

    Args:
        values: The write into the weight.
        shape: Of the whole tensor.
        scales: All of the writes for that tensor's scales.
        blocks: The engine's format.

    Raises:
        LayoutError: The worker holds part of a block, or keeps the scales in some other way.
    """
    sizes = block_shape(len(shape), blocks)
    for start, length, size, end in zip(*values.box, sizes, shape, strict=True):
        if start % size or (length % size and start + length != end):
            raise LayoutError(
                f"{values.name} cannot be quantised here: this worker's slice, {values.box.shape} at "
                f"{values.box.offset}, cuts through its {blocks.rows} x {blocks.columns} blocks. Use expert "
                "parallelism, or less tensor parallelism"
            )
    wanted = in_blocks(values.box, blocks)
    matching = [each for each in scales if each.box == wanted and each.view.shape == wanted.shape]
    if len(matching) != 1 or values.view.shape != values.box.shape or values.view.dtype != FP8:
        raise LayoutError(f"{values.name} cannot be quantised here: its loader does not copy plain E4M3 blocks")
    return Quantised(values.name, values.box, values.view, matching[0].view)
