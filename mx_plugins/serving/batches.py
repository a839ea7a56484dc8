"""A placement, cut into batches that bound the memory that a swap takes.

Plain copies go straight to the weights. What must be quantised, reshaped or handed to the engine's loader is first put
together in a small buffer, which every batch uses in turn.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch

from mx_plugins.serving.fp8 import block_shape, in_blocks, quantise
from mx_plugins.serving.model import BlockFormat, Placement, Quantised, Specs, Write
from mx_plugins.serving.settings import PrefetchPlace
from mx_plugins.subscribe.portion import Portion, Scratch, grouped
from mx_plugins.subscribe.targets import Slice
from mx_plugins.transport.memory import CPU, aligned, typed

BATCH_BYTES = 32 << 20
"""The size of the buffer, and of the largest single copy."""
_SMALLEST_BATCH = 1 << 20
_BATCHES_WITHOUT_PREFETCH = 128
"""With no prefetch, a small model gets a buffer that is as small a share of its weights."""


@dataclass(frozen=True)
class Batch:
    """A portion to read, and what is left to do once its slices are filled."""

    portion: Portion
    finish: Callable[[], None] = lambda: None
    """Moves values from the buffer to the weights."""
    whole: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Views of the buffer, for the engine's loader."""
    plain: bool = False
    """Its slices are the weights themselves."""


class Batcher:
    """Makes one placement's batches, and owns their buffers."""

    def __init__(self, placement: Placement, prefetch: PrefetchPlace) -> None:
        self._placement = placement
        self._prefetch = prefetch
        self._limit = BATCH_BYTES
        if prefetch == "off":
            share = sum(each.view.nbytes for each in placement.writes) + sum(
                each.values.nbytes for each in placement.quantised
            )
            self._limit = min(max(share // _BATCHES_WITHOUT_PREFETCH, _SMALLEST_BATCH), BATCH_BYTES)
        self._buffer = Scratch(placement.device, at_least=self._limit)
        self._host_buffer = Scratch(CPU)
        self._shared = {device: Scratch(device, at_least=2 * self._limit) for device in (placement.device, CPU)}
        self._key: object = None
        self._batches: list[Batch] = []

    def batches(self, specs: Specs, ties: Mapping[str, str]) -> list[Batch]:
        """The same ones as last time, unless a version has changed something that they depend on.

        Args:
            specs: Of a version that has passed the contract.
            ties: For each of its names, the first name that has the same bytes.
        """
        placement = self._placement
        twins = {name: alias for alias, name in placement.aliases.items() if ties.get(alias, ties[name]) != ties[name]}
        key = (twins, [specs[name] for name in placement.whole])
        if key != self._key:
            writes = [part for write in placement.writes for part in _cut_write(write, self._limit)]
            self._batches = [
                *self._copied([each for each in writes if each.view.shape == each.box.shape], twins),
                *self._reshaped([each for each in writes if each.view.shape != each.box.shape]),
                *(self._quantised(placement.blocks) if placement.blocks else ()),
                *self._whole(specs),
            ]
            self._key = key
        return self._batches

    def _portion(self, slices: Sequence[Slice]) -> Portion:
        device = slices[0].tensor.device
        if self._prefetch == "off":
            return Portion(slices, self._shared[device], direct=True)
        if self._prefetch == "host":
            return Portion(slices, Scratch(CPU, pinned=device.type == "cuda"))
        return Portion(slices, Scratch(device))

    def _copied(self, writes: Sequence[Write], twins: Mapping[str, str]) -> Iterator[Batch]:
        limit = self._limit if self._prefetch == "off" else float("inf")
        for group in grouped(writes, lambda each: each.view.nbytes, limit):
            slices = [Slice(name, box.offset, view) for name, box, view in group]
            slices += [Slice(twins[name], box.offset, view) for name, box, view in group if name in twins]
            yield Batch(self._portion(slices), plain=True)

    def _reshaped(self, writes: Sequence[Write]) -> Iterator[Batch]:
        for group in grouped(writes, lambda each: aligned(each.view.nbytes), self._limit):
            parts = _carve(self._buffer, [(each.box.shape, each.view.dtype) for each in group])
            slices = [Slice(each.name, each.box.offset, part) for each, part in zip(group, parts, strict=True)]
            yield Batch(self._portion(slices), _reshaper(group, parts))

    def _quantised(self, blocks: BlockFormat) -> Iterator[Batch]:
        dtype = blocks.source_dtype
        most = self._limit // dtype.itemsize
        parts = [part for each in self._placement.quantised for part in _cut_quantised(each, most, blocks)]
        parts.sort(key=lambda each: each.box.shape)
        for group in grouped(parts, lambda each: each.box.numel, most):
            # Boxes of one shape, such as experts, are stacked, so that they cost a few kernels together.
            runs = [list(run) for _, run in groupby(group, lambda each: each.box.shape)]
            stacks = _carve(self._buffer, [((len(run), *run[0].box.shape), dtype) for run in runs])
            slices = [
                Slice(each.name, each.box.offset, part)
                for run, stack in zip(runs, stacks, strict=True)
                for each, part in zip(run, stack, strict=True)
            ]
            yield Batch(self._portion(slices), _quantiser(runs, stacks, blocks))

    def _whole(self, specs: Specs) -> Iterator[Batch]:
        groups = list(grouped(self._placement.whole, lambda name: aligned(specs[name].nbytes), self._limit))
        if groups:
            self._host_buffer.take(max(sum(aligned(specs[name].nbytes) for name in group) for group in groups))
        for group in groups:
            tensors = dict(zip(group, _carve(self._host_buffer, [specs[name] for name in group]), strict=True))
            slices = [Slice(name, (0,) * tensor.ndim, tensor) for name, tensor in tensors.items()]
            yield Batch(self._portion(slices), whole=tensors)


def _carve(buffer: Scratch, specs: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[torch.Tensor]:
    """Tensors of these shapes and dtypes, side by side in a buffer."""
    counts = [torch.Size(shape).numel() for shape, _ in specs]
    sizes = [aligned(count * dtype.itemsize) for count, (_, dtype) in zip(counts, specs, strict=True)]
    memory = buffer.take(sum(sizes))
    tensors = []
    start = 0
    for (shape, dtype), count, size in zip(specs, counts, sizes, strict=True):
        tensors.append(typed(memory, start, count, dtype).view(tuple(shape)))
        start += size
    return tensors


def _cut_write(write: Write, limit: int) -> Iterator[Write]:
    """Parts of at most `limit` bytes, cut along the outermost dimension."""
    name, box, view = write
    if view.nbytes <= limit:
        yield write
        return
    box_dim = next(dim for dim, length in enumerate(box.shape) if length > 1)
    view_dim = next(dim for dim, length in enumerate(view.shape) if length > 1)
    rows_per_index = box.shape[box_dim] // view.shape[view_dim]
    start = box.offset[box_dim]
    for part in view.split(max(limit * view.shape[view_dim] // view.nbytes, 1), view_dim):
        stop = start + part.shape[view_dim] * rows_per_index
        yield from _cut_write(Write(name, box.with_range(box_dim, start, stop), part), limit)
        start = stop


def _cut_quantised(whole: Quantised, most: int, blocks: BlockFormat) -> Iterator[Quantised]:
    """Parts of at most `most` values, made of whole blocks."""
    name, box, values, scales = whole
    dim = next((dim for dim, length in enumerate(scales.shape) if length > 1), None)
    if box.numel <= most or dim is None:
        yield whole
        return
    size = block_shape(values.ndim, blocks)[dim]
    step = max(most * box.shape[dim] // box.numel // size, 1) * size
    stop = box.offset[dim] + box.shape[dim]
    for start in range(box.offset[dim], stop, step):
        part = box.with_range(dim, start, min(start + step, stop))
        part_scales = scales[in_blocks(part, blocks).within(in_blocks(box, blocks))]
        yield from _cut_quantised(Quantised(name, part, values[part.within(box)], part_scales), most, blocks)


def _reshaper(writes: Sequence[Write], parts: Sequence[torch.Tensor]) -> Callable[[], None]:
    views = [each.view for each in writes]
    sources = [part.view(view.shape) for part, view in zip(parts, views, strict=True)]

    @torch.inference_mode()
    def finish() -> None:
        torch._foreach_copy_(views, sources)

    return finish


def _quantiser(
    runs: Sequence[Sequence[Quantised]], stacks: Sequence[torch.Tensor], blocks: BlockFormat
) -> Callable[[], None]:
    @torch.inference_mode()
    def finish() -> None:
        for run, stack in zip(runs, stacks, strict=True):
            values, scales = quantise(stack, blocks)
            torch._foreach_copy_([each.values.view(torch.uint8) for each in run], values.view(torch.uint8).unbind())
            torch._foreach_copy_([each.scales for each in run], scales.unbind())

    return finish
