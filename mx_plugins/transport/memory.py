"""Flat arenas to register with the transport, and batched copies in and out of them."""

import contextlib
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch

ALIGNMENT = 16
"""Of each box in an arena, in bytes: enough for every dtype and for vector loads."""
CPU = torch.device("cpu")
LANE_BYTES = 4 << 20
"""Less than this is not worth another thread."""


def host_lanes() -> int:
    """How many threads a reader copies host memory with. One cannot use all of the memory's bandwidth."""
    return min(len(os.sched_getaffinity(0)), 4)


def memory_kind(device: torch.device) -> Literal["DRAM", "VRAM"]:
    return "VRAM" if device.type == "cuda" else "DRAM"


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def allocate(nbytes: int, device: torch.device, *, pinned: bool = False) -> torch.Tensor:
    """Zeroed bytes, in an allocation of their own."""
    nbytes = aligned(max(nbytes, 1))
    if device.type == "cuda":
        return torch.as_tensor(_DeviceMemory(nbytes, device), device=device).zero_()
    # Huge pages make NIXL's reads between processes about half again as fast, and the first touch eight times.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, np.uint8)
    if pinned:  # torch's pinned allocator would round the size up to a power of two.
        _cuda("cudaHostRegister", array.ctypes.data, nbytes, 1)
        weakref.finalize(array, _cuda, "cudaHostUnregister", array.ctypes.data).atexit = False
    return torch.from_numpy(array)


def typed(arena: torch.Tensor, start: int, numel: int, dtype: torch.dtype) -> torch.Tensor:
    """A flat view of `numel` elements from byte `start` of an arena."""
    return arena[start : start + numel * dtype.itemsize].view(dtype)


class _DeviceMemory:
    """Plain `cudaMalloc` memory. Peers cannot map what torch allocates under `expandable_segments`."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
            (address,) = _cuda("cudaMalloc", nbytes)
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (int(address), False),
            "version": 2,
        }
        weakref.finalize(self, _cuda, "cudaFree", address).atexit = False


def work_beside(gpu: torch.device) -> None:
    """For a thread of ours. It would start on GPU 0, and its waits would break a CUDA graph that is being captured."""
    from cuda.bindings import runtime

    torch.cuda.set_device(gpu)
    _cuda("cudaThreadExchangeStreamCaptureMode", runtime.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed)


def reader_stream(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """For a reader's background work on a GPU, which must not queue among a model's. On a CPU it does nothing."""
    return torch.cuda.stream(_stream_of(device)) if device.type == "cuda" else contextlib.nullcontext()


@cache
def _stream_of(gpu: torch.device) -> torch.cuda.Stream:
    """Always the same, since torch keeps freed memory for each stream apart."""
    return torch.cuda.Stream(gpu)


def _cuda(function: str, *args: object) -> list[Any]:
    from cuda.bindings import runtime  # Comes with torch's CUDA builds.

    status, *results = getattr(runtime, function)(*args)
    if status != runtime.cudaError_t.cudaSuccess:
        raise RuntimeError(f"{function}{args} failed with {status.name}")
    return results


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor that does not keep its memory alive. Check its address before each use."""
    return at_address(tensor.data_ptr(), tensor.numel(), tensor.dtype, tensor.device)


def at_address(address: int, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A flat view of memory that something else keeps alive."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, numel * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (numel,), (1,))


class Copies:
    """Copies each second tensor into the first, casting. On CUDA they are only enqueued, in a few launches."""

    def __init__(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._batches: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        for target, source in pairs:
            # One odd pair would send a whole batch down torch's launch-per-tensor path.
            kind = (
                source.dtype,
                source.device,
                source.is_contiguous(),
                target.dtype,
                target.device,
                target.is_contiguous(),
            )
            targets, sources = self._batches[kind]
            targets.append(target)
            sources.append(source)

    @torch.inference_mode()
    def run(self) -> None:
        for targets, sources in self._batches.values():
            to_pinned = sources[0].is_cuda and targets[0].is_contiguous() and targets[0].is_pinned()
            torch._foreach_copy_(targets, sources, non_blocking=to_pinned)


class SpreadCopies:
    """`Copies` in host memory, shared among threads if torch itself has only one, as under torchrun and Ray."""

    def __init__(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        pairs = list(pairs)
        ends = np.cumsum([0, *(target.nbytes for target, _ in pairs)])
        lanes = max(min(host_lanes(), ends[-1] // LANE_BYTES), 1) if torch.get_num_threads() == 1 else 1
        cuts = np.searchsorted(ends, np.linspace(0, ends[-1], lanes + 1))
        self._parts = [Copies(pairs[start:stop]) for start, stop in pairwise(cuts)]

    def run(self) -> None:
        with ThreadPoolExecutor(len(self._parts), "mx-install") as pool:
            others = pool.map(Copies.run, self._parts[1:])
            self._parts[0].run()
            list(others)
