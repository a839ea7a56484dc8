"""A rank's staging buffers: where each of its boxes lies, and the snapshot that fills them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby

import torch

from mx_plugins.config import PublishConfig
from mx_plugins.errors import LayoutError, PublishError, describe, listing
from mx_plugins.layout.binding import Binding
from mx_plugins.layout.piece import ZERO
from mx_plugins.layout.shards import fingerprint, is_plain, local_tensor
from mx_plugins.layout.source import Copy, Source
from mx_plugins.publish.collectives import CollectiveError
from mx_plugins.transport.memory import CPU, Copies, aligned, allocate, borrowed, typed, work_beside

Tensors = Mapping[str, torch.Tensor]


def _signature(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, getattr(tensor, "placements", ())


def _is_dense(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.is_contiguous()


class Staging:
    """One arena per buffer. Under `in_place` there is one, for the boxes that live storage cannot serve."""

    def __init__(self, binding: Binding, sources: Sequence[Source], config: PublishConfig) -> None:
        self._binding = binding
        tensors = binding.live()
        self._signatures = {key: _signature(tensor) for key, tensor in tensors.items()}
        live = {key: local_tensor(key, tensor) for key, tensor in tensors.items()}
        sizes = Counter[torch.device]()
        for tensor in live.values():
            sizes[tensor.device] += tensor.numel()
        gpus = [device for device in sizes if device.type == "cuda"]
        if len(gpus) > 1:
            raise LayoutError(f"this rank has tensors on several GPUs ({listing(gpus)}); run one process for each")
        self._gpu = gpus[0] if gpus else None
        self._side_stream = torch.cuda.Stream(self._gpu) if self._gpu else None
        self.device = CPU if config.staging == "host" or not sizes else sizes.most_common(1)[0][0]
        self._zero = torch.zeros(1, device=self._gpu or CPU)

        # Following the order of the local tensors lets neighbouring boxes, such as experts, share one copy.
        self.sources = sorted(sources, key=lambda source: (str(source.dtype), *source.pieces[0][:2]))
        self._used = {key: live[key].shape for source in sources for key, *_ in source.pieces if key in live}
        self._direct = self._find_direct(live) if config.staging == "in_place" else {}
        keys = {self.sources[index].pieces[0].key for index in self._direct}
        self._pinned_addresses = {key: live[key].data_ptr() for key in keys}

        self._fingerprint: list[object] | None = None
        self._batched: dict[int, Copies] = {}
        self._starts: dict[int, int] = {}
        self._regions: dict[torch.dtype, tuple[int, int]] = {}
        self._copies: dict[str, list[tuple[Copy, torch.dtype]]] = defaultdict(list)
        self.nbytes = 0
        for dtype, group in groupby(enumerate(self.sources), lambda item: item[1].dtype):
            start = self.nbytes
            for index, source in (item for item in group if item[0] not in self._direct):
                self._starts[index] = self.nbytes
                for copy in source.copies(self.nbytes // dtype.itemsize):
                    self._add_copy(copy, dtype)
                self.nbytes += aligned(source.nbytes)
            self._regions[dtype] = (start, (self.nbytes - start) // dtype.itemsize)
        pinned = self.device == CPU and self._gpu is not None
        count = 1 if config.staging == "in_place" else config.buffers
        self.arenas = [allocate(self.nbytes, self.device, pinned=pinned) for _ in range(count)]
        self._targets = [
            {
                key: [
                    arena.view(dtype).as_strided(copy.sizes, copy.to_strides, copy.to_offset) for copy, dtype in copies
                ]
                for key, copies in self._copies.items()
            }
            for arena in self.arenas
        ]

    def _find_direct(self, live: Tensors) -> dict[int, tuple[torch.UntypedStorage, int]]:
        """The storage and offset of each source that live memory already holds exactly as a reader needs it."""
        direct = {}
        for index, source in enumerate(self.sources):
            copy, *others = source.copies()
            tensor = live.get(copy.key)
            if (
                tensor is not None
                and _is_dense(tensor)
                and (tensor.dtype, tensor.device) == (source.dtype, self.device)
                and copy.flat
                and not (others or copy.steps)
            ):
                direct[index] = (tensor.untyped_storage(), int(tensor.storage_offset()) + copy.from_offset)
        return direct

    def _add_copy(self, copy: Copy, dtype: torch.dtype) -> None:
        copies = self._copies[copy.key]
        if copies and copy.flat:
            last, size = copies[-1][0], copies[-1][0].sizes[0]
            follows = last._replace(
                sizes=copy.sizes, from_offset=last.from_offset + size, to_offset=last.to_offset + size
            )
            if (follows, copies[-1][1]) == (copy, dtype):
                copy = copies.pop()[0]._replace(sizes=(size + copy.sizes[0],))
        copies.append((copy, dtype))

    def _live_box(self, index: int) -> torch.Tensor:
        source, (storage, offset) = self.sources[index], self._direct[index]
        return torch.empty(0, dtype=source.dtype, device=self.device).set_(storage, offset, (source.box.numel,), (1,))

    @property
    def served(self) -> list[torch.Tensor]:
        """All the memory that readers may read."""
        return [*self.arenas, *map(self._live_box, self._direct)]

    def boxes(self, buffer: int) -> Iterator[tuple[Source, torch.Tensor]]:
        """Each source, with the flat tensor that serves it."""
        for index, source in enumerate(self.sources):
            if index in self._direct:
                yield source, self._live_box(index)
            else:
                yield source, typed(self.arenas[buffer], self._starts[index], source.box.numel, source.dtype)

    def read_live(self) -> Tensors:
        """Check that the tensors are the ones that were bound. Returns those that need more than a prepared copy."""
        tensors = self._binding.live()
        if (marks := fingerprint(tensors)) != self._fingerprint:
            self._fingerprint = None
            # Borrowed, since a kept view would pin storage that the trainer lets go of between steps.
            self._steady = {
                key: borrowed(each) for key, each in self._check(tensors).items() if self._is_steady(key, each)
            }
            self._others = [key for key in self._used if key not in self._steady]
            self._batched, self._fingerprint = {}, marks
        return {key: local_tensor(key, tensors[key]) for key in self._others}

    def _is_steady(self, key: str, tensor: torch.Tensor) -> bool:
        return _is_dense(tensor) and not any(copy.steps for copy, _ in self._copies.get(key, ()))

    def _check(self, tensors: Tensors) -> Tensors:
        if tensors.keys() != self._signatures.keys():
            changed = listing(sorted(tensors.keys() ^ self._signatures.keys()))
            raise LayoutError(f"tensors were added or removed after bind: {changed}")
        for key, tensor in tensors.items():
            if _signature(tensor) != self._signatures[key]:
                raise LayoutError(f"{key} changed after bind, from {self._signatures[key]} to {_signature(tensor)}")
        live = {key: local_tensor(key, tensors[key]) for key in self._used}
        for key, shape in self._used.items():
            if live[key].shape != shape:
                raise LayoutError(f"this rank's shard of {key} changed after bind, from {shape} to {live[key].shape}")
        for key, address in self._pinned_addresses.items():
            if live[key].data_ptr() != address or not live[key].is_contiguous():
                raise LayoutError(f"the storage of {key} moved after bind, which staging=in_place cannot follow")
        return live

    @torch.no_grad()
    def snapshot(self, buffer: int, live: Tensors | None) -> Callable[[], None]:
        """Copy the weights, on the current stream. Returns the background half: wait for the copy, then check it.

        Collective if the binding is. A rank that has no `live` tensors, or fails, still takes part to the end.
        """
        failure = None
        try:
            for key, tensor in self._binding.derive(self._copies.keys()):
                try:
                    if live is not None and failure is None:
                        Copies(self._pairs(buffer, {key: tensor})).run()
                except RuntimeError as error:
                    failure = error
        except Exception as error:
            if self._binding.collectives:
                raise CollectiveError(f"{listing(self._binding.collectives)} failed: {describe(error)}") from error
            raise
        if failure is not None:
            raise failure
        if live is not None:
            if buffer not in self._batched:
                self._batched[buffer] = Copies(self._pairs(buffer, self._steady))
            self._batched[buffer].run()
            Copies(self._pairs(buffer, {**live, ZERO: self._zero})).run()
        copied = (
            torch.cuda.current_stream(self._gpu).record_event(torch.cuda.Event(blocking=True)) if self._gpu else None
        )

        def finish() -> None:
            if copied is not None:
                copied.synchronize()
            self._check_finite(buffer)

        return finish

    def side_stream(self) -> AbstractContextManager[object]:
        """For background work on the arenas, which must not queue behind training."""
        if self._gpu is None:
            return nullcontext()
        work_beside(self._gpu)
        return torch.cuda.stream(self._side_stream)

    def synchronize(self) -> None:
        if self._gpu:
            torch.cuda.current_stream(self._gpu).synchronize()

    def _pairs(self, buffer: int, tensors: Tensors) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        targets = self._targets[buffer]
        for key in filter(targets.__contains__, tensors):
            tensor = tensors[key].contiguous()
            start = tensor.storage_offset()
            for (copy, _), target in zip(self._copies[key], targets[key], strict=True):
                value = tensor.as_strided(copy.sizes, copy.from_strides, start + copy.from_offset)
                for step in copy.steps:
                    value = value.to(step) if isinstance(step, torch.dtype) else value + step
                yield target, value

    def _check_finite(self, buffer: int) -> None:
        regions = [typed(self.arenas[buffer], *region, dtype) for dtype, region in self._regions.items() if region[1]]
        probes = [_probe(values) for values in (*regions, *map(self._live_box, self._direct))]
        if probes and not torch.stack(probes).isfinite().all():
            bad = {source.name for source, values in self.boxes(buffer) if not values.double().isfinite().all()}
            if bad:
                raise PublishError(f"NaN or Inf in {listing(sorted(bad))}")


def _probe(values: torch.Tensor) -> torch.Tensor:
    """One number that is not finite if any value is not. A sum is the fastest; its own overflow is a false alarm."""
    if values.element_size() == 1:  # FP8 has no reductions.
        return torch.stack([part.float().sum() for part in values.split(1 << 22)]).sum()
    return (torch.stack(values.aminmax()) if values.dtype == torch.float16 else values).sum().float()
