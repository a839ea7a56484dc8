"""Where the values of one Megatron parameter are: in place, in an FSDP shard, quantised, or behind an adapter."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge.peft.lora_layers import LinearAdapter
from megatron.bridge.peft.utils import GroupedExpertLinearAdapter, ParallelLinearAdapter
from megatron.bridge.utils.common_utils import extract_expert_number_from_param
from megatron.core.distributed.fsdp.src.megatron_fsdp.uneven_dtensor import gather_and_compute_chunk_metadata
from megatron.core.fp8_utils import is_float8tensor
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer
from torch.distributed.tensor import DTensor

from mx_plugins.errors import LayoutError, listing
from mx_plugins.layout.binding import Replica
from mx_plugins.layout.box import Box
from mx_plugins.layout.lora import merge_adapter
from mx_plugins.layout.piece import Piece
from mx_plugins.layout.shards import held_boxes, is_plain, local_tensor, range_pieces, shard_pieces
from mx_plugins.layout.source import DERIVED

Ranges = dict[torch.Tensor, tuple[int, int]]


def fresh_ranges(optimizer: Any) -> Ranges | None:
    """The flat range of each parameter that this rank's optimizer step has just written, if that is known."""
    if optimizer is None:
        return None
    parts = optimizer.chained_optimizers if type(optimizer) is ChainedOptimizer else [optimizer]
    ranges: Ranges = {}
    for part in parts:
        if type(part) is not DistributedOptimizer or part.config.optimizer_cpu_offload:
            return None
        ddp = part.ddp_config
        if ddp.reuse_grad_buf_for_mxfp8_param_ag or ddp.fp8_param_gather or ddp.fp4_param_gather:
            return None
        for parameter in () if part.is_stub_optimizer else part.model_param_gbuf_map:
            owned = part._get_model_param_range_map(parameter)["param"]
            ranges[parameter] = (owned.start, owned.end)
    return ranges


class Parameter:
    """One of Bridge's conversion tasks on this rank. `adapter` is the LoRA adapter on its module, if any."""

    def __init__(self, task: Any, adapter: Any) -> None:
        self.task = task
        self.key = task.global_param_name
        self.bare_key = self.key.replace(".to_wrap", "")
        """The key that it would have without an adapter's wrapper."""
        self.adapter = adapter
        weight = task.param_weight
        if isinstance(weight, torch.nn.Parameter) and weight.shape == (0,):
            raise LayoutError(f"{self.key} has been emptied; bind while the parameters are loaded, not offloaded")
        self.quantised = is_float8tensor(weight)
        self.sharded = isinstance(weight, DTensor)
        if not (self.quantised or is_plain(weight.to_local() if self.sharded else weight)) or hasattr(
            weight, "is_gtp_weight_remat"
        ):
            raise LayoutError(f"{self.key} is a {type(weight).__name__}, whose layout this plugin does not know")
        if self.sharded and not self.master_copy and task.mapping.tp_size > 1:
            raise LayoutError(f"{self.key}: Bridge's export is not defined for torch FSDP2 with tensor parallelism")
        if adapter is not None:
            if type(adapter) not in (ParallelLinearAdapter, GroupedExpertLinearAdapter, LinearAdapter):
                raise LayoutError(f"{self.key} has a {type(adapter).__name__} adapter; only plain LoRA can be merged")
            if self.sharded or not all(map(is_plain, adapter.parameters())):
                raise LayoutError(f"{self.key} has a LoRA adapter under FSDP, which cannot be merged")

    @property
    def master_copy(self) -> bool:
        """Megatron-FSDP keeps the values in fp32 master shards. The module's own parameters have no storage."""
        return hasattr(self.task.param_weight, "orig_param")

    @property
    def derived(self) -> bool:
        return self.quantised or self.adapter is not None

    def tensor(self) -> torch.Tensor:
        """The current tensor. Buffers, such as router biases, may be replaced; FSDP swaps parameters in and out."""
        weight = self.task.param_weight
        if self.sharded or isinstance(weight, torch.nn.Parameter):
            return weight
        return getattr(self.task.megatron_module, self.task.param_name.rpartition(".")[2])

    def check_storage(self) -> None:
        """Raise if the weight or its adapter is offloaded, since touching freed storage crashes the process."""
        if not self.quantised:
            local_tensor(self.key, self.tensor())
        for factor in self.adapter.parameters() if self.adapter is not None else ():
            local_tensor(f"the adapter of {self.bare_key}", factor)

    def pieces(self, ranges: Ranges | None) -> Sequence[Piece]:
        """Collective under Megatron-FSDP, whose shards are uneven and known only to each other."""
        weight, key = self.task.param_weight, DERIVED + self.key if self.derived else self.key
        if self.master_copy:
            chunk = gather_and_compute_chunk_metadata(weight)
            box = Box(tuple(chunk.offsets), tuple(chunk.sizes))
            return [Piece.of(key, box)] if box.numel else []
        if ranges is not None and weight.requires_grad:
            return range_pieces(key, tuple(weight.shape), *ranges.get(weight, (0, 0)))
        return shard_pieces(key, held_boxes(self.key, weight))

    def derive(self, wanted: bool) -> torch.Tensor | None:
        """The dequantised, merged local weight, if it is wanted. Collective over tensor parallelism under LoRA."""
        factors = self._factors() if self.adapter is not None else None
        if not wanted:
            return None
        weight = (
            self.task.mapping.maybe_dequantize(self.tensor())
            if self.quantised
            else local_tensor(self.key, self.tensor())
        )
        if factors is None:
            return weight
        return merge_adapter(weight, held_boxes(self.key, weight), *factors, self.adapter.alpha / self.adapter.dim)

    def replicas(self) -> Iterator[Replica]:
        """The weight and its adapter's matrices. Under FSDP a partition is what this rank's shard covers."""
        mapping, weight = self.task.mapping, self.tensor()
        place = f"tp {mapping.tp_rank} ep {mapping.ep_rank if mapping.is_expert else 0}"
        tensors = {self.key: weight}
        for name, factor in self.adapter.named_parameters() if self.adapter is not None else ():
            tensors[f"{self.key.partition('.to_wrap')[0]}.adapter.{name}"] = factor
        for name, tensor in tensors.items():
            split = mapping.is_expert or getattr(tensor, "tensor_model_parallel", False)
            part = place * split + str([piece.box for piece in self.pieces(None)] if self.sharded else "")
            group = place if isinstance(tensor, torch.nn.Parameter) else f"buffer on {dist.get_rank()}"
            values = mapping.maybe_dequantize(tensor) if is_float8tensor(tensor) else local_tensor(name, tensor)
            yield Replica(name, part, group, values)

    def _factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """B and A, each gathered along the dimensions in which it is smaller than the local weight needs."""
        (rows, columns), rank, mapping = self.task.param_weight.shape, self.adapter.dim, self.task.mapping
        factors = []
        for linear, shape in ((self.adapter.linear_out, (rows, rank)), (self.adapter.linear_in, (rank, columns))):
            factor = local_tensor(f"the adapter of {self.bare_key}", linear.weight)
            if factor.ndim == 3:  # One adapter per local expert.
                factor = factor[extract_expert_number_from_param(self.task.param_name) % len(factor)]
            for dim, size in enumerate(shape):
                if factor.shape[dim] < size:
                    parts = [torch.empty_like(factor) for _ in range(mapping.tp_size)]
                    dist.all_gather(parts, factor.contiguous(), group=mapping.tp_group)
                    factor = torch.cat(parts, dim)
            if factor.shape != shape:
                raise LayoutError(f"{self.key}: its adapter's {tuple(factor.shape)} matrix does not fit the weight")
            factors.append(factor)
        return factors[0], factors[1]


def find_parameters(tasks: Sequence[Any], modules: Sequence[torch.nn.Module]) -> dict[str, Parameter]:
    """This rank's parameters by key, each with its adapter, from the conversion tasks of all pipeline stages."""
    wrappers = {
        module.to_wrap: (name, module)
        for chunk in modules
        for name, module in chunk.named_modules()
        if hasattr(module, "to_wrap")
    }
    unmerged = dict(wrappers.values())
    parameters = {}
    for task in tasks:
        if task.param_weight is None:
            continue
        adapter = None
        if ".to_wrap.weight" in task.param_name:
            name, wrapper = wrappers[task.megatron_module]
            adapter = getattr(wrapper, "adapter", wrapper)
            unmerged.pop(name, None)
        parameters[task.global_param_name] = Parameter(task, adapter)
    if unmerged:
        raise LayoutError(f"Bridge exports no weight into which to merge the adapters of {listing(unmerged)}")
    return parameters
