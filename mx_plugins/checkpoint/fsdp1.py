"""All that is known of the insides of `FullyShardedDataParallel`, whose state dict gathers and copies."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mx_plugins.errors import LayoutError, listing
from mx_plugins.layout.flat import FlatRange
from mx_plugins.layout.shards import local_tensor

FLAT_PARAMETER = "_flat_param"
"""The name under which a unit's flat parameter may be registered in place of the parameters that it holds."""
_MARKS = ("_has_been_cloned", "_is_flat_param", "_fsdp_flattened", "local_shards")


class FlatShard(NamedTuple):
    """This rank's part of the parameter `name` of the module `owner`."""

    owner: torch.nn.Module
    name: str
    local: torch.Tensor
    range: FlatRange


def flat_shards(unit: Any) -> Iterator[FlatShard]:
    """The parameters that one FSDP1 wrapper flattened, as views of its local shard. It never communicates."""
    handle = unit._handle
    if handle is None:
        return
    flat = handle.flat_param
    if unit.training_state.name == "SUMMON_FULL_PARAMS":
        raise LayoutError("FSDP's shards may be out of date inside summon_full_params; make this call outside it")
    if any(extension is not None for extension in flat._param_extensions):
        raise LayoutError("FSDP1 on top of tensor parallelism is not supported; use fully_shard (FSDP2)")
    shard = local_tensor("FSDP's flat parameter", getattr(flat, "_local_shard", flat) if _is_in_use(flat) else flat)
    if shard.size() != flat._sharded_size:
        raise LayoutError(f"FSDP's flat parameter for {listing(flat._fqns, 2)} has been emptied; is it offloaded?")
    shard = shard.detach()
    # Under use_orig_params, a parameter that was given new storage is copied back only by the next forward pass.
    may_move = handle._use_orig_params and not _is_in_use(flat) and not handle._skipped_use_sharded_views
    group = handle.process_group if handle.uses_sharded_strategy else None
    found = {}
    for (name, owner, _), shape, strides, part in zip(
        flat._param_infos, flat._shapes, flat._strides, flat._shard_param_infos, strict=True
    ):
        order = tuple(sorted(range(len(shape)), key=strides.__getitem__, reverse=True))
        start = part.intra_param_start_idx or 0
        count = part.numel_in_shard or 0
        local = shard.narrow(0, part.offset_in_shard or 0, count)
        if may_move and count and (own := getattr(owner, name)).data_ptr() != local.data_ptr():
            if own.numel() != count:
                raise LayoutError(f"FSDP's shard of a {type(owner).__name__}'s {name} has been emptied or resized")
            local = (own.permute(order) if own.ndim > 1 else own).detach().reshape(-1)
        held = FlatRange(tuple(shape), order, start, start + count, group, handle.device)
        found[owner, name] = FlatShard(owner, name, local, held)
    yield from found.values()
    for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
        yield found[first_owner, first_name]._replace(owner=owner, name=name)


def _is_in_use(flat: Any) -> bool:
    """Whether the flat parameter shows a gathered or low-precision copy, as it does around a forward pass."""
    if flat.size() != flat._sharded_size:
        return True
    return hasattr(flat, "_mp_shard") and flat.untyped_storage() is flat._mp_shard.untyped_storage()


def saved_buffer_dtypes(unit: Any) -> dict[torch.Tensor, torch.dtype]:
    """The dtypes that FSDP's state dict gives back to the buffers that its mixed precision casts."""
    if unit.mixed_precision.buffer_dtype is None:
        return {}
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    dtypes = unit._buffer_name_to_orig_dtype
    return {buffer: dtypes.get(clean_tensor_name(name), buffer.dtype) for name, buffer in unit.module.named_buffers()}


def drop_gathered(unit: Any) -> None:
    """Free the whole copy that a unit may keep after a forward pass, so that the next one gathers the shards again."""
    handle = unit._handle
    if handle and handle.uses_sharded_strategy and hasattr(handle.flat_param, "_full_param_padded"):
        if not handle.needs_unshard():
            handle.reshard(free_unsharded_flat_param=True)
        handle._prefetched = False


def is_copy(value: object) -> bool:
    """Whether a dict's entry is one that FSDP1 made: a gathered clone, a flattened part or a `ShardedTensor`."""
    return any(hasattr(value, mark) for mark in _MARKS)


def made_state_dict(state: object) -> bool:
    """Whether `state_dict()` passed through FSDP1 to make this dict, which records the path of every module."""
    return any("_fsdp_wrapped_module" in path for path in getattr(state, "_metadata", ()))


def makes_sharded_copies(module: Any) -> bool:
    """Whether this is an FSDP1 wrapper whose state dict holds DTensors, which are copies and bear no mark."""
    return bool(getattr(vars(module).get("_state_dict_config"), "_use_dtensor", False))
