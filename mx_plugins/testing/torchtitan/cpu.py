"""Stand-ins, installed on import, for the parts of torchtitan that need CUDA or NCCL."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


def _nothing(*_: object, **__: object) -> None:
    return None


# Other torchtitan modules copy these two names when they are imported.
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    **dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats", "synchronize"), _nothing),
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda *_: "cpu",
    get_device_properties=lambda *_: SimpleNamespace(total_memory=1 << 34),
    memory_stats=lambda *_: {},
)

from torchtitan.models.common.attention import VarlenInnerAttention  # noqa: E402

torch.compiler.set_stance("force_eager")


def _mm(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return a.to(dtype) @ b.to(dtype)


def _addmm(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, **options: Any) -> torch.Tensor:
    return torch.addmm(c.to(dtype), a.to(dtype), b.to(dtype), **options)


# Matrix products with an output dtype have CUDA kernels only.
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("mm.dtype", _mm, "CPU")
_kernels.impl("addmm.dtype_out", _addmm, "CPU")

_set_divide_factor = FSDPModule.set_gradient_divide_factor


def _divide_after_summing(module: FSDPModule, factor: float, **options: Any) -> None:
    """A custom factor selects a reduction that gloo lacks."""
    _set_divide_factor(module, factor, **options)
    module.set_force_sum_reduction_for_comms(True)


def _all_to_all(
    outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any = None, async_op: bool = False
) -> None:
    """gloo takes parts of different sizes only in the single-tensor form."""
    received, sent = ([part.numel() for part in parts] for parts in (outputs, inputs))
    flat = inputs[0].new_empty(sum(received))
    dist.all_to_all_single(flat, torch.cat([part.flatten() for part in inputs]), received, sent, group=group)
    for output, values in zip(outputs, flat.split(received), strict=True):
        output.copy_(values.view_as(output))


FSDPModule.set_gradient_divide_factor = _divide_after_summing  # type: ignore[method-assign, assignment]
dist.all_to_all = _all_to_all  # type: ignore[assignment]


def _attend(
    self: VarlenInnerAttention,
    q_THK: torch.Tensor,  # torchtitan finds its sharding rules by these names.
    k_THK: torch.Tensor,
    v_THV: torch.Tensor,
    *,
    attention_metadata: Any,
    scale: float | None = None,
    out_transform: Any = None,
    **_: object,
) -> torch.Tensor:
    """Causal attention within each packed document, in plain operations."""
    length, heads, width = q_THK.shape
    keys, values = (x.float().repeat_interleave(heads // x.shape[1], dim=1) for x in (k_THK, v_THV))
    document = torch.bucketize(torch.arange(length), attention_metadata.cu_seq_q.long(), right=True)
    scores = torch.einsum("qhd,khd->hqk", q_THK.float(), keys) * (scale or width**-0.5)
    scores = scores.masked_fill(~(document[:, None] == document).tril(), -torch.inf)
    result = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q_THK.dtype)
    return out_transform(result, scores.logsumexp(-1).T) if out_transform else result


VarlenInnerAttention.forward = _attend
