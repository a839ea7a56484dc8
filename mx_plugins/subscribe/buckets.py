"""A version's whole tensors, cut into buckets that take turns in two buffers."""

from collections import defaultdict
from math import prod
from typing import NamedTuple

import torch

from mx_plugins.subscribe.catalog import Catalog
from mx_plugins.subscribe.portion import Portion, Scratch, grouped
from mx_plugins.subscribe.targets import Slice
from mx_plugins.transport.memory import CPU, aligned, allocate, typed

FEWEST_BUCKETS = 16
"""One is read while another is used, so even a version that would fit into one bucket is cut up,"""
SMALL_BUCKET = 16 << 20
"""but not into less than this, since each costs a call to every rank."""


class Bucket(NamedTuple):
    """Tensors that are read together. The bucket after next has the same memory."""

    tensors: dict[str, torch.Tensor]
    """Tied names have the same view."""
    memory: torch.Tensor
    """The bytes behind them all."""
    portion: Portion


def make_buckets(catalog: Catalog, most_bytes: int, *, pinned: bool) -> list[Bucket]:
    """In the order of their names, which keeps a layer's tensors together however the trainer is sharded.

    Args:
        catalog: Of the version.
        most_bytes: Of a bucket, unless one tensor has more.
        pinned: Whether the buffers are page-locked, for fast copies to a GPU.
    """
    tied = defaultdict(list)
    for name in sorted(catalog.specs, key=lambda name: (catalog.ties[name], name)):
        tied[catalog.ties[name]].append(name)
    sizes = {name: aligned(catalog.specs[name].nbytes) for name in tied}
    limit = min(most_bytes, max(sum(sizes.values()) // FEWEST_BUCKETS, SMALL_BUCKET))
    groups = list(grouped((name for name in sizes if sizes[name]), sizes.__getitem__, limit))
    groups[0] += [name for name in sizes if not sizes[name]]  # A portion must have something to read.
    totals = [sum(sizes[name] for name in group) for group in groups]
    buffers = [allocate(max(totals[turn::2], default=0), CPU, pinned=pinned) for turn in range(2)]
    scratch = Scratch(CPU, at_least=max(totals))  # For tensors that arrive in narrow rows.

    buckets = []
    for number, group in enumerate(groups):
        memory = buffers[number % 2][: totals[number]]
        tensors = {}
        slices = []
        start = 0
        for name in group:
            shape, dtype = catalog.specs[name]
            view = typed(memory, start, prod(shape), dtype).view(shape)
            tensors.update(dict.fromkeys(tied[name], view))
            if view.numel():
                slices.append(Slice(name, (0,) * len(shape), view))
            start += sizes[name]
        buckets.append(Bucket(tensors, memory, Portion(slices, scratch, direct=True)))
    return buckets
