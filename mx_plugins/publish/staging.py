"""A rank's staging buffers, and the snapshot that fills one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from mx_plugins.config import PublishConfig
from mx_plugins.errors import LayoutError, PublishError, describe, listing
from mx_plugins.layout.binding import Binding
from mx_plugins.layout.piece import ZERO
from mx_plugins.layout.shards import is_plain, local_tensor
from mx_plugins.layout.source import Source
from mx_plugins.publish import finite
from mx_plugins.publish.arena_layout import ArenaLayout
from mx_plugins.publish.collectives import CollectiveError
from mx_plugins.publish.live import LiveTensors, Reading, Tensors
from mx_plugins.transport.memory import CPU, Copies, allocate, borrowed, typed, work_beside

_NORMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _is_dense(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.is_contiguous()


class _Prepared:
    """The copies from tensors that need nothing but a cast, made once for as long as those stay where they are.

    They read through borrowed pointers, which keep no storage alive. So they may run only while the caller holds a
    `Reading` that has not moved since they were made.
    """

    def __init__(self, steady: Tensors, others: list[str]) -> None:
        self.tensors = {key: borrowed(tensor) for key, tensor in steady.items()}
        self.others = others
        """The keys that need more, at each publish."""
        self.copies: dict[int, Copies] = {}
        """By buffer."""


class Staging:
    """One arena per buffer. Under `in_place` there is one, for the boxes that live storage cannot serve."""

    @torch.no_grad()
    def __init__(self, binding: Binding, sources: Sequence[Source], config: PublishConfig) -> None:
        self.sources = sources
        self._binding = binding
        bound = binding.live()
        local = {key: local_tensor(key, tensor) for key, tensor in bound.items()}
        self._used = {piece.key for source in sources for piece in source.pieces} & local.keys()
        self._live = LiveTensors(binding.live, bound, self._used)
        self._prepared: _Prepared | None = None

        self._gpu, home = _devices(local)
        self.device = CPU if config.staging == "host" else home
        self._side_stream = torch.cuda.Stream(self._gpu) if self._gpu else None
        self._zero = torch.zeros(1, device=self._gpu or CPU)

        self._masks = self._find_masks(local)
        self._mask_indices = [index for index, source in enumerate(sources) if source.name in self._masks]
        self._mask_keys = {piece.key for index in self._mask_indices for piece in sources[index].pieces}
        self._direct = self._find_direct(local) if config.staging == "in_place" else {}
        self._layout = ArenaLayout(sources, self._direct, self._masks)
        self.nbytes = self._layout.nbytes
        pinned = self.device == CPU and self._gpu is not None
        count = 1 if config.staging == "in_place" else config.buffers
        self.arenas = [allocate(self.nbytes, self.device, pinned=pinned) for _ in range(count)]

    def _find_masks(self, local: Tensors) -> set[str]:
        """The names that may hold -inf, because they did at bind."""
        origins = self._binding.layout.origins
        inputs = {source.name: origins[source.name].inputs for source in self.sources}
        wanted = set().union(*inputs.values())
        keys = finite.find_masks({key: tensor for key, tensor in local.items() if key in wanted and is_plain(tensor)})
        return {name for name, own in inputs.items() if not keys.isdisjoint(own)}

    def _find_direct(self, local: Tensors) -> dict[int, tuple[torch.UntypedStorage, int]]:
        """The storage and offset of each source that live memory already holds exactly as a reader needs it."""
        direct = {}
        for index, source in enumerate(self.sources):
            copy, *others = source.copies()
            tensor = local.get(copy.key)
            if tensor is None or others or copy.steps or not copy.flat:
                continue
            if _is_dense(tensor) and tensor.dtype == source.dtype and tensor.device == self.device:
                direct[index] = (tensor.untyped_storage(), int(tensor.storage_offset()) + copy.from_offset)
                self._live.fix(copy.key, tensor)
        return direct

    def _live_box(self, index: int) -> torch.Tensor:
        source = self.sources[index]
        storage, offset = self._direct[index]
        return torch.empty(0, dtype=source.dtype, device=self.device).set_(storage, offset, (source.box.numel,), (1,))

    @property
    def served(self) -> list[torch.Tensor]:
        """All the memory that readers may read."""
        return [*self.arenas, *map(self._live_box, self._direct)]

    @property
    def serves_live_memory(self) -> bool:
        return bool(self._direct)

    def _box(self, buffer: int, index: int) -> torch.Tensor:
        if index in self._direct:
            return self._live_box(index)
        source = self.sources[index]
        return typed(self.arenas[buffer], self._layout.starts[index], source.box.numel, source.dtype)

    def boxes(self, buffer: int) -> Iterator[tuple[Source, torch.Tensor]]:
        """Each source, with the flat tensor that serves it."""
        for index, source in enumerate(self.sources):
            yield source, self._box(buffer, index)

    @torch.no_grad()
    def snapshot(self, buffer: int) -> Callable[[], None]:
        """Copy the weights, on the current stream. Returns the background half: wait for the copy, then check it.

        Collective if the binding is. A rank that fails still takes part to the end.
        """
        reading, prepared = self._visit(lambda tensors: Copies(self._pairs(buffer, tensors)).run())
        if buffer not in prepared.copies:
            prepared.copies[buffer] = Copies(self._pairs(buffer, prepared.tensors))
        prepared.copies[buffer].run()
        del reading
        wait_for_copy = self.mark_stream()

        def finish() -> None:
            wait_for_copy()
            self._check_finite(buffer)

        return finish

    @torch.no_grad()
    def rehearse(self) -> None:
        """Raise whatever a snapshot would fail with, and write nothing. It is as collective, and waits for the GPU."""
        bad: set[str] = set()
        reading, prepared = self._visit(lambda tensors: bad.update(self._bad_keys(tensors)))
        wait_for_step = self.mark_stream()
        wait_for_step()
        bad.update(self._bad_keys(self._suspicious(prepared.tensors)))
        del reading
        if names := {source.name for source in self.sources for piece in source.pieces if piece.key in bad}:
            raise _not_finite(names)

    def _visit(self, action: Callable[[Tensors], None]) -> tuple[Reading, _Prepared]:
        """Call `action` on the tensors that prepared copies do not cover, and return the rest."""
        failure = None
        try:
            for key, tensor in self._binding.derive(self._layout.copies.keys()):
                try:
                    if failure is None:
                        action({key: tensor})
                except RuntimeError as error:
                    failure = error
        except Exception as error:
            if self._binding.collectives:
                raise CollectiveError(f"{listing(self._binding.collectives)} failed: {describe(error)}") from error
            self._read_live()  # It knows better what has changed.
            raise
        reading, prepared = self._read_live()  # Only now, since deriving may move storage.
        if failure is not None:
            raise failure
        others = {key: local_tensor(key, reading.tensors[key]) for key in prepared.others}
        action(others | {ZERO: self._zero})
        return reading, prepared

    def _read_live(self) -> tuple[Reading, _Prepared]:
        prepared = self._prepared
        self._prepared = None  # So that no error or interrupt leaves pointers that the last reading did not vouch for.
        reading = self._live.read()
        if prepared is None or reading.moved:
            local = {key: local_tensor(key, reading.tensors[key]) for key in sorted(self._used)}
            steady = {key: tensor for key, tensor in local.items() if self._is_steady(key, tensor)}
            prepared = _Prepared(steady, [key for key in local if key not in steady])
        self._prepared = prepared
        return reading, prepared

    def _is_steady(self, key: str, tensor: torch.Tensor) -> bool:
        return _is_dense(tensor) and not any(copy.steps for copy, _ in self._layout.copies.get(key, ()))

    def _values(self, key: str, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """What each of a tensor's copies writes, before the last cast."""
        copies = self._layout.copies.get(key, [])
        dense = tensor.contiguous() if copies else tensor
        for copy, _ in copies:
            value = dense.as_strided(copy.sizes, copy.from_strides, dense.storage_offset() + copy.from_offset)
            for step in copy.steps:
                value = value.to(step) if isinstance(step, torch.dtype) else value + step
            yield value

    def _pairs(self, buffer: int, tensors: Tensors) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        arena = self.arenas[buffer]
        for key, tensor in tensors.items():
            for (copy, dtype), value in zip(self._layout.copies.get(key, []), self._values(key, tensor), strict=True):
                yield arena.view(dtype).as_strided(copy.sizes, copy.to_strides, copy.to_offset), value

    def move(self, source: int, target: int) -> None:
        """Copy one buffer, whose snapshot has completed, into another. It does not queue behind training."""
        with self.side_stream():
            self.arenas[target].copy_(self.arenas[source])
            self.synchronize()

    def close(self) -> None:
        """Give the memory back now, whatever still refers to this object, as a kept exception's frames do."""
        self.arenas = []
        self._prepared = None
        self._direct = {}

    def mark_stream(self) -> Callable[[], None]:
        """Returns a function that waits, on any thread, for what the current stream has been given so far."""
        if self._gpu is None:
            return lambda: None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event.synchronize

    def synchronize(self) -> None:
        if self._gpu:
            torch.cuda.current_stream(self._gpu).synchronize()

    def side_stream(self) -> AbstractContextManager[object]:
        """For background work on the arenas, which must not queue behind training."""
        if self._gpu is None:
            return nullcontext()
        work_beside(self._gpu)
        return torch.cuda.stream(self._side_stream)

    def _check_finite(self, buffer: int) -> None:
        regions = [typed(self.arenas[buffer], *region) for region in self._layout.regions]
        regions += [self._live_box(index) for index in self._direct if self.sources[index].name not in self._masks]
        indices = self._mask_indices if finite.surely_finite(regions) else range(len(self.sources))
        suspects = (
            finite.Suspect(self._box(buffer, index), self.sources[index].dtype, self.sources[index].name in self._masks)
            for index in indices
        )
        if bad := finite.find_bad(suspects):
            raise _not_finite({self.sources[indices[place]].name for place in bad})

    def _suspicious(self, tensors: Tensors) -> Tensors:
        """Without the groups of tensors that a quick look clears."""
        groups: dict[tuple[torch.dtype, torch.device], dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            groups[tensor.dtype, tensor.device][key] = tensor
        wire = [region.dtype for region in self._layout.regions if region.dtype in _NORMED]
        limit = min((torch.finfo(dtype).max for dtype in wire), default=0.0)
        return {
            key: tensor
            for (dtype, _), group in groups.items()
            if dtype not in _NORMED or not finite.surely_within(list(group.values()), limit)
            for key, tensor in group.items()
        }

    def _bad_keys(self, tensors: Tensors) -> set[str]:
        keys = [key for key in tensors for _ in self._layout.copies.get(key, [])]
        suspects = (
            finite.Suspect(value, dtype, key in self._mask_keys)
            for key, tensor in tensors.items()
            for (_, dtype), value in zip(self._layout.copies.get(key, []), self._values(key, tensor), strict=True)
        )
        return {keys[place] for place in finite.find_bad(suspects)}


def _devices(local: Tensors) -> tuple[torch.device | None, torch.device]:
    """This rank's GPU if it has one, and the device that has most of its elements."""
    sizes = Counter[torch.device]()
    for tensor in local.values():
        sizes[tensor.device] += tensor.numel()
    gpus = [device for device in sizes if device.type == "cuda"]
    if len(gpus) > 1:
        raise LayoutError(f"this rank has tensors on several GPUs ({listing(gpus)}); run one process for each")
    return next(iter(gpus), None), max(sizes, key=sizes.__getitem__, default=CPU)


def _not_finite(names: set[str]) -> PublishError:
    return PublishError(f"NaN or Inf in {listing(sorted(names))}")
