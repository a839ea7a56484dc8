"""Runs the official vLLM wheel on a CPU: `--worker-cls mx_plugins.testing.vllm.Worker`, with VLLM_TARGET_DEVICE=cpu.

That wheel has no CPU kernels, so plain torch stands in for the few that a Llama needs in eager mode.
"""

from itertools import pairwise

import torch
from modelexpress.engines.vllm import adapter
from vllm import _custom_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from mx_plugins.testing.modelexpress import HostBackend, prepare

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


vars(torch.ops._C).update(
    init_cpu_memory_env=lambda nodes: None,
    greedy_argmax=lambda logits: logits.argmax(-1).flatten(),
    compute_slot_mapping_kernel_impl=_map_slots,
)
vars(_custom_ops).update(
    cpu_attn_get_scheduler_metadata=lambda **_: None,
    cpu_attn_reshape_and_cache=_cache,
    cpu_attention_with_kv_cache=_attend,
)
prepare()
vars(adapter).update(accelerator_backend_for=lambda device: HostBackend(), _get_vllm_device_id=lambda device: 0)


class Worker(CPUWorker):
    """Naming this class makes each worker process import the stand-ins."""
