"""Merging low-rank adapters into the part of their base weight that a rank holds."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

import torch

from mx_plugins.layout.box import Box, Shape
from mx_plugins.layout.shards import Held

_THIN = 32


class Update(NamedTuple):
    """`scale * (b @ a)`, to be added to a weight. Both factors are whole."""

    b: torch.Tensor
    """Its dimensions are the weight's leading ones, then the rank."""
    a: torch.Tensor
    """Its dimensions are the first `shared` of the weight's, then the rank, then those that `b` lacks."""
    scale: float
    shared: int = 0
    roundings: tuple[torch.dtype, ...] = ()
    """The dtypes that the engine's own merge passes the product through."""

    @property
    def shape(self) -> Shape:
        return (*self.b.shape[:-1], *self.a.shape[self.shared + 1 :])

    def within(self, box: Box) -> torch.Tensor:
        """One box of the update, computed in at least fp32."""
        wide = self._widened(box)
        index = wide.within(Box.whole(wide.shape))
        rows = index[: self.b.ndim - 1]
        columns = index[self.b.ndim - 1 :]
        precise = torch.promote_types(self.b.dtype, torch.float32)
        left = self.b[rows].to(precise).flatten(self.shared, -2)
        right = self.a[(*rows[: self.shared], slice(None), *columns)].to(precise)
        with torch.autocast(left.device.type, enabled=False):
            product = left @ right.reshape(*right.shape[: self.shared + 1], -1)
        product = product.view(wide.shape)[box.within(wide)].mul_(self.scale)
        for dtype in self.roundings:
            product = product.to(dtype)
        return product

    def _widened(self, box: Box) -> Box:
        """A box around this one that is not thin, since thin products are summed in another order than the whole."""
        for dim, size in enumerate(self.shape[self.shared :], self.shared):
            width = min(max(box.shape[dim], _THIN), size)
            start = min(box.offset[dim], size - width)
            box = box.with_range(dim, start, start + width)
        return box


class Adapter(Protocol):
    """What adapts one weight of a state dict."""

    @property
    def factors(self) -> Collection[str]:
        """The keys of its own tensors in the state dict."""

    def updates(self, whole: Callable[[str], torch.Tensor]) -> list[Update]:
        """What it adds to the weight now. `whole` gathers the tensor under a key."""

    def identity(self, state: Mapping[str, torch.Tensor]) -> object:
        """Hashable, and equal for two adapters only if they add the same, so that tied weights stay tied."""


def merge_updates(base: torch.Tensor, box: Box, updates: Iterable[Update]) -> torch.Tensor:
    """The values `base` of one box of a weight, with each update added in turn, in `base`'s dtype."""
    for update in updates:
        base = (base + update.within(box).to(base.device)).to(base.dtype)
    return base


def merge_adapter(base: torch.Tensor, held: Held, b: torch.Tensor, a: torch.Tensor, scale: float) -> torch.Tensor:
    """`base + scale * (b @ a)`, computed in fp32 for the held boxes only, in `base`'s dtype.

    `base` is local; `b` and `a` are whole. `b` has all the weight's leading dimensions, and `a` the first few of them.
    """
    merged = torch.empty_like(base)
    for box, place in held:
        index = place.within(Box.whole(base.shape))
        merged[index] = merge_updates(base[index], box, [Update(b, a, scale, shared=a.ndim - 2)])
    return merged
