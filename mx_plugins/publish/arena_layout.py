"""Where each of a rank's boxes lies in a staging buffer, and the copies that put it there. No memory is touched."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from mx_plugins.layout.source import Copy, Source
from mx_plugins.transport.memory import aligned


class Region(NamedTuple):
    """Neighbouring boxes of one dtype, and the padding between them."""

    start: int
    numel: int
    dtype: torch.dtype


class ArenaLayout:
    """The same for every buffer.

    Attributes:
        starts: In bytes, by the index of each source that is staged.
        copies: By the key of the local tensor that they read, each with the dtype that it writes.
        regions: They cover every staged box but the masks, which are checked one by one.
    """

    def __init__(self, sources: Sequence[Source], unstaged: Collection[int], masks: Collection[str]) -> None:
        self.starts: dict[int, int] = {}
        self.copies: dict[str, list[tuple[Copy, torch.dtype]]] = defaultdict(list)
        self.regions: list[Region] = []
        self.nbytes = 0

        def kind(index: int) -> tuple[str, bool]:
            return str(sources[index].dtype), sources[index].name in masks

        # Following the order of the local tensors lets neighbouring boxes, such as experts, share one copy.
        staged = [index for index in range(len(sources)) if index not in unstaged]
        staged.sort(key=lambda index: (kind(index), sources[index].pieces[0].key, sources[index].pieces[0].offset))
        for (_, is_mask), group in groupby(staged, kind):
            indices = list(group)
            start = self.nbytes
            dtype = sources[indices[0]].dtype
            for index in indices:
                self._place(index, sources[index])
            if not is_mask:
                self.regions.append(Region(start, (self.nbytes - start) // dtype.itemsize, dtype))

    def _place(self, index: int, source: Source) -> None:
        self.starts[index] = self.nbytes
        for copy in source.copies(self.nbytes // source.dtype.itemsize):
            copies = self.copies[copy.key]
            if copies and copies[-1][1] == source.dtype and _continues(copies[-1][0], copy):
                last, _ = copies.pop()
                copy = last._replace(sizes=(last.sizes[0] + copy.sizes[0],))
            copies.append((copy, source.dtype))
        self.nbytes += aligned(source.nbytes)


def _continues(last: Copy, copy: Copy) -> bool:
    if not (last.flat and copy.flat and last.steps == copy.steps):
        return False
    size = last.sizes[0]
    return copy.from_offset == last.from_offset + size and copy.to_offset == last.to_offset + size
