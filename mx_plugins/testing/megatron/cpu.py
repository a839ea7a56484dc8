"""Stand-ins, installed on import, for the CUDA calls that megatron-core and Bridge make while training."""

import linecache
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge.training import initialize, setup
from megatron.core.distributed.torch_fully_sharded_data_parallel import TorchFullyShardedDataParallel
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.tensor_parallel import random
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")


def _nothing(*_: object, **__: object) -> None:
    return None


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function, which gets the original first."""

    def replace(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return replace


class _Idle:
    """A stream or event with nothing to wait for."""

    __init__ = _nothing

    def __getattr__(self, name: str) -> type:
        return _Idle


class _StayOnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def redirect(value: object) -> object:
            return CPU if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        kwargs = {name: redirect(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return func(*(map(redirect, args) if func is torch.Tensor.to else args), **kwargs)


def _current_device() -> torch.device | int:
    """Most callers pass the result as a device. The others build `cuda:N` from it, on the same line."""
    caller = sys._getframe(1)
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno).replace("torch.cuda", "")
    return 0 if "torch.device(" in line and "cuda" in line else CPU


def _set_rng_state(state: torch.Tensor, *_: object, **__: object) -> None:
    torch.set_rng_state(state)


vars(torch.cuda).update(
    dict.fromkeys(("synchronize", "set_device", "empty_cache"), _nothing),
    **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Idle),
    current_device=_current_device,
    device_count=lambda: 1,  # Bridge seeds its generators only if there is a device.
    stream=nullcontext,
    is_current_stream_capturing=lambda: False,
    memory_stats=lambda *_, **__: defaultdict(int),
    manual_seed=torch.default_generator.manual_seed,
    get_rng_state=lambda *_, **__: torch.get_rng_state(),
    set_rng_state=_set_rng_state,
)
torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
random._set_cuda_rng_state = _set_rng_state
setup.initialize_megatron = partial(initialize.initialize_megatron, allow_no_cuda=True)
initialize.compile_helpers = _nothing  # The wheel ships them built.


@_around(torch.Tensor, "cuda")
def _cuda(_: object, tensor: torch.Tensor, *__: object, **___: object) -> torch.Tensor:
    return tensor


@_around(torch.Tensor, "type")
def _type(original: Any, *args: Any, **kwargs: Any) -> object:
    """The optimizer recognises parameters by type names such as `torch.cuda.BFloat16Tensor`."""
    result, caller = original(*args, **kwargs), sys._getframe(2).f_globals["__name__"]
    return result.replace(".", ".cuda.", 1) if isinstance(result, str) and caller.startswith("megatron.") else result


@_around(dist, "all_to_all_single")
def _all_to_all(original: Any, *args: Any, **kwargs: Any) -> object:
    """The MoE dispatcher turns split sizes into lists only when they are on a GPU."""
    return original(
        *args, **{name: value.tolist() if torch.is_tensor(value) else value for name, value in kwargs.items()}
    )


@_around(dist, "all_gather")
def _all_gather(original: Any, outputs: list[torch.Tensor], own: torch.Tensor, **options: Any) -> object:
    """gloo cannot gather parts of different sizes, as the export of Megatron-FSDP's shards does."""
    if len({output.shape for output in outputs}) == 1:
        return original(outputs, own, **options)
    outputs[dist.get_rank(options["group"])].copy_(own)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=options["group"], group_src=rank)
    return None


@_around(DeviceMesh, "from_group")
def _from_group(original: Any, group: object, device_type: str, *args: Any, **kwargs: Any) -> object:
    return original(group, "cpu", *args, **kwargs)


@_around(DistributedOptimizer, "state_dict")
def _save_optimizer(original: Any, self: Any) -> object:
    """Resuming needs Adam's state to exist before the first step, as it does with the fused Adam."""
    for parameter in (parameter for group in self.optimizer.param_groups for parameter in group["params"]):
        if not (state := self.optimizer.state[parameter]):
            state.update(
                step=torch.zeros(()), exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
            )
    return original(self)


@_around(DistributedOptimizer, "load_state_dict")
def _load_optimizer(original: Any, self: Any, saved: object) -> None:
    """It gives all parameters one step counter, which torch's Adam would raise once for each."""
    original(self, saved)
    for state in self.optimizer.state.values():
        state["step"] = state["step"].clone()


# Without Transformer Engine, every projection is of the class that FSDP2 singles out for the output layer.
for _default in TorchFullyShardedDataParallel.__init__.__defaults__:
    if isinstance(_default, set):
        _default -= {kind for kind in _default if kind.__name__ == "ColumnParallelLinear"}

_StayOnCpu().__enter__()
