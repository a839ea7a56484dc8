"""Merging a low-rank adapter into the part of its base weight that a rank holds."""

import torch

from mx_plugins.layout.box import Box
from mx_plugins.layout.shards import Held


def merge_adapter(base: torch.Tensor, held: Held, b: torch.Tensor, a: torch.Tensor, scale: float) -> torch.Tensor:
    """`base + scale * (b @ a)`, computed in fp32 for the held boxes only, in `base`'s dtype.

    `base` is local; `b` and `a` are whole. `b` has all the weight's leading dimensions, and `a` the first few of them.
    """
    merged = torch.empty_like(base)
    for box, place in held:
        *rows, columns = box.within(Box.whole(box.shape))
        left, right = b[tuple(rows)].float(), a[(*rows[: a.ndim - 2], slice(None), columns)].float()
        delta = left.flatten(a.ndim - 2, -2) @ right
        index = place.within(Box.whole(base.shape))
        merged[index] = base[index].float() + scale * delta.view(box.shape)
    return merged
