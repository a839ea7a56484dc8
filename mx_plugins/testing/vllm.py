"""Runs the official vLLM wheel on a CPU: `--worker-cls mx_plugins.testing.vllm.Worker`.

That wheel has no CPU kernels, so plain torch stands in for the few that a Llama or a Qwen3, dense or with experts,
needs in eager mode. It also needs VLLM_TARGET_DEVICE=cpu, TRITON_INTERPRET=1 and an empty CUDA_VISIBLE_DEVICES.
"""

from itertools import pairwise
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.platforms import PlatformEnum
from vllm.v1.worker.cpu_worker import CPUWorker

Tensor = torch.Tensor


def _map_slots(starts: Tensor, positions: Tensor, blocks: Tensor, slots: Tensor, block_size: int) -> None:
    request = torch.repeat_interleave(starts.diff().long())
    position = positions[: len(request)]
    slots[: len(request)] = blocks[request, position // block_size] * block_size + position % block_size


def _cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: object, **__: object
) -> None:
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new[: len(slots)]


def _attend(*, query: Tensor, output: Tensor, scale: float, **given: Tensor) -> None:
    for request, (start, stop) in enumerate(pairwise(given["query_start_loc"].tolist())):
        seen = torch.arange(int(given["seq_lens"][request]))
        size = given["key_cache"].shape[2]
        blocks = given["block_table"][request, seen // size].long()
        keys, values = (given[name][blocks, :, seen % size].transpose(0, 1) for name in ("key_cache", "value_cache"))
        visible = seen <= seen[start - stop :, None]
        output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def _pack_experts(weight: Tensor, output: Tensor, isa: str) -> None:
    """The real kernel has a layout of its own, so this has one too: weights that were left unpacked then show."""
    output.copy_(weight.flip(-1))


def _run_experts(
    self: object,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    expert_map: Tensor | None = None,
    **_: object,
) -> None:
    """SwiGLU experts without biases."""
    chosen = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in range(len(w1)):
        gate, up = (hidden_states @ w1[expert].flip(-1).T).chunk(2, -1)
        share = (topk_weights * (chosen == expert)).sum(-1, keepdim=True)
        total += share * ((torch.nn.functional.silu(gate) * up) @ w2[expert].flip(-1).T)
    output.copy_(total)


def _gather_uneven(self: Any, given: Tensor | list[Tensor], dim: int = 0, sizes: object = None) -> Any:
    parts: list[Any] = [None] * self.world_size
    torch.distributed.all_gather_object(parts, given, self.device_group)
    if isinstance(given, list):
        return [torch.cat(each, dim) for each in zip(*parts, strict=True)]
    return torch.cat(parts, dim)


def _scatter_uneven(self: Any, given: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Any:
    parts = self.all_reduce(given.clone()).split(sizes or given.shape[dim] // self.world_size, dim)
    return parts[self.rank_in_group]


class _RestoringKernel(Fp8BlockLinearKernel):
    """FP8 weights with unquantised activations, so that transformers can be the oracle."""

    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        scales = Bs.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
        return A.float() @ (B.float() * scales[: B.shape[0], : B.shape[1]]).T


def _prepare_stock_reader() -> None:
    from modelexpress.engines.vllm import adapter

    from mx_plugins.testing.modelexpress import HostBackend, prepare

    prepare()
    vars(adapter).update(accelerator_backend_for=lambda device: HostBackend(), _get_vllm_device_id=lambda device: 0)


vars(torch.ops._C).update(
    init_cpu_memory_env=lambda nodes: None,
    greedy_argmax=lambda logits: logits.argmax(-1).flatten(),
    compute_slot_mapping_kernel_impl=_map_slots,
    prepack_moe_weight=_pack_experts,
    causal_conv1d_weight_pack=lambda weight: weight.flip(-1),
)
vars(_cpu_ops).update(
    cpu_attn_get_scheduler_metadata=lambda **_: None,
    cpu_attn_reshape_and_cache=_cache,
    cpu_attention_with_kv_cache=_attend,
)
CpuCommunicator.all_gatherv = _gather_uneven
CpuCommunicator.reduce_scatterv = _scatter_uneven
CPUUnquantizedExperts.apply = _run_experts
register_linear_kernel(_RestoringKernel, PlatformEnum.CPU, "fp8_block")


class Worker(CPUWorker):
    """Naming this class makes each worker process import the stand-ins."""

    def init_device(self) -> None:
        if self.vllm_config.weight_transfer_config is not None:
            _prepare_stock_reader()
        super().init_device()
