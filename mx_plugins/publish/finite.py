"""Finding NaN and Inf, in a bounded amount of memory and with one wait for the GPU."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

_CHUNK = 1 << 22
"""Elements of FP8 that are widened at a time, since it has no reductions."""


class Suspect(NamedTuple):
    """Values to check."""

    values: torch.Tensor
    wire_dtype: torch.dtype
    """They must be finite after a cast to this."""
    is_mask: bool
    """They may hold -inf."""


def can_be_infinite(dtype: torch.dtype) -> bool:
    return dtype.is_complex or (dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2)


def _widened(values: torch.Tensor) -> Iterator[torch.Tensor]:
    if values.numel() <= _CHUNK:
        yield values.float()
        return
    dim = max(range(values.ndim), key=values.size)
    for half in values.chunk(2, dim):
        yield from _widened(half)


def extremes(values: torch.Tensor) -> torch.Tensor:
    """The least and the greatest value. Both are NaN if any value is."""
    if values.is_complex():
        values = torch.view_as_real(values)
    if values.element_size() == 1:
        values = torch.cat([extremes(part) for part in _widened(values)])
    if values.is_contiguous():
        return torch.stack(values.aminmax())
    return torch.stack([values.amin(), values.amax()])  # `aminmax` would make a contiguous copy.


def _on_host(rows: list[torch.Tensor]) -> torch.Tensor:
    device = next((row.device for row in rows if row.is_cuda), None)
    return torch.stack([row.double().to(device) for row in rows]).cpu()


def find_masks(tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """Those that hold -inf, or their dtype's lowest value, which masks also use and a narrower dtype rounds to -inf."""
    floats = {
        key: tensor
        for key, tensor in tensors.items()
        if tensor.is_floating_point() and can_be_infinite(tensor.dtype) and tensor.numel()
    }
    lowest = _on_host([extremes(tensor) for tensor in floats.values()])[:, 0].tolist() if floats else []
    return {key for key, low in zip(floats, lowest, strict=True) if low <= torch.finfo(floats[key].dtype).min}


def find_bad(suspects: Iterable[Suspect]) -> list[int]:
    """The indices of those that have NaN, or an infinity that they may not have. Each is let go of once it is read."""
    indices = []
    rows = []
    masks = []
    for index, (values, wire_dtype, is_mask) in enumerate(suspects):
        if can_be_infinite(values.dtype) and can_be_infinite(wire_dtype) and values.numel():
            indices.append(index)
            rows.append(extremes(values).to(wire_dtype.to_real()))
            masks.append(is_mask)
    if not rows:
        return []
    ranges = _on_host(rows)
    allowed = ranges.isfinite() | (ranges.isneginf() & torch.tensor(masks, device="cpu")[:, None])
    return [index for index, good in zip(indices, allowed.all(1).tolist(), strict=True) if not good]


def surely_finite(regions: Iterable[torch.Tensor]) -> bool:
    """A quick look. A sum is the fastest pass, but may overflow by itself, so False is only a suspicion."""
    probes = [
        region.sum()
        if region.dtype in (torch.bfloat16, torch.float32, torch.float64)
        else extremes(region).double().sum()
        for region in regions
        if can_be_infinite(region.dtype) and region.numel()
    ]
    return not probes or bool(_on_host(probes).isfinite().all())


def surely_within(tensors: list[torch.Tensor], limit: float) -> bool:
    """A quick look at many tensors of one dtype, in a few launches. No value's magnitude exceeds its tensor's norm."""
    return not tensors or bool(torch.stack(torch._foreach_norm(tensors)).max().item() <= limit)
