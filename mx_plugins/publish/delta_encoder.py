"""Turning a rank's snapshots into deltas, in the background, against a host copy of the last one.

The copy is the encoder's own, because a buffer may be given to a new snapshot at any publish. So nothing waits for the
encoder, and it works with one buffer, with live weights, and while a slow reader holds the other buffer.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import numpy as np
import psutil
import torch
from rich.filesize import decimal

from mx_plugins.delta.codec import Codec, catch_up
from mx_plugins.delta.frames import digest
from mx_plugins.publish.delta_layout import Chunk, DeltaLayout
from mx_plugins.publish.delta_ring import Link, Ring
from mx_plugins.transport.memory import CPU, allocate, typed

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Snapshots(Protocol):
    """What the rank's buffers hold."""

    def staged(self) -> list[tuple[int, int]]:
        """The number and the buffer of each snapshot that has been copied and checked."""

    def holds(self, buffer: int, number: int) -> bool:
        """If it does now, then everything read from that buffer since the snapshot was staged was the snapshot's."""

    def looking(self) -> AbstractContextManager[object]:
        """Around a look at a buffer. Live weights are not given back to the trainer meanwhile."""


class Encoder:
    """One thread calls `encode` and `rest`. Others may read `ring`, `passed` and `share` while they hold `lock`.

    Attributes:
        passed: Every snapshot up to this one that will ever be in the ring is there.
        share: Of the words that the last snapshot changed. It is an estimate if no delta was made.
    """

    def __init__(self, layout: DeltaLayout, snapshots: Snapshots) -> None:
        self.layout = layout
        self.lock = threading.Lock()
        self.ring = Ring(layout.nbytes)
        self.passed = 0
        self.share = 0.0
        self._snapshots = snapshots
        self._codec = Codec()
        self._base: list[np.ndarray] = []
        """For each chunk, the words that the ring's last link leads to. Empty if there is no chain."""
        self._sample: torch.Tensor | None = None
        self._warned = False

    def encode(self, number: int, buffer: int, most_changed: float) -> None:
        """Add a snapshot to the ring, unless it changes more than this share of the words."""
        try:
            settled = self._encode(number, buffer, most_changed)
        except Exception as error:
            self._drop_chain()
            settled = True
            logger.log(logging.DEBUG if self._warned else logging.WARNING, "Readers get no delta: %s", error)
            self._warned = True
        if settled:
            with self.lock:
                self.passed = number

    def rest(self) -> None:
        """Give the memory back."""
        self._drop_chain()
        self._sample = None

    def look(self, number: int, buffer: int, read: Callable[[], T]) -> tuple[T | None, bool]:
        """Call `read` if a buffer has a snapshot. Returns its result, and whether the snapshot outlasted it."""
        with self._snapshots.looking():
            if not self._snapshots.holds(buffer, number):
                return None, False
            return read(), self._snapshots.holds(buffer, number)

    def _encode(self, number: int, buffer: int, most_changed: float) -> bool:
        """Returns false if the buffer was overwritten. The snapshot may yet be in another."""
        sample, intact = self.look(number, buffer, lambda: self.layout.sample(buffer))
        if sample is None or not intact:
            return False
        share = 0.0 if self._sample is None else float((sample != self._sample).float().mean())
        self._sample = sample
        with self.lock:
            self.share = share
        if share > most_changed:
            self._drop_chain()
            return True
        return self._extend(number, buffer, share) if self._base else self._begin(number, buffer)

    def _drop_chain(self) -> None:
        self._base = []
        with self.lock:
            self.ring.restart(None)

    def _begin(self, number: int, buffer: int) -> bool:
        layout = self.layout
        if 2 * layout.nbytes > psutil.virtual_memory().available:
            raise MemoryError(f"this host has no room for a copy of this rank's {decimal(layout.nbytes)}")
        memory = allocate(layout.nbytes, CPU)
        base = []
        for chunk in layout.chunks:
            words = chunk.words[buffer]
            copy = typed(memory, chunk.base_start, len(words), words.dtype)
            _, intact = self.look(number, buffer, lambda: copy.copy_(words))  # noqa: B023
            if not intact:
                return False
            base.append(copy.numpy())
        self._base = base
        with self.lock:
            self.ring.restart(number)
        return True

    def _extend(self, number: int, buffer: int, estimate: float) -> bool:
        link = Link(number, estimate)
        with self.lock:
            self.ring.append(link)
        changed = 0
        for chunk, old in zip(self.layout.chunks, self._base, strict=True):
            changed += self._add_chunk(link, number, buffer, chunk, old)
            with self.lock:
                fits = self.ring.trim()
            if not fits:
                self._drop_chain()
                return True
            if link.number is None:
                break
        with self.lock:
            link.add([b""] * (len(self.layout.frame_bytes) - len(link.frames)), [])
            link.share = changed / sum(map(len, self._base))
            link.finished = True
            self.share = link.share
        return link.number is not None

    def _add_chunk(self, link: Link, number: int, buffer: int, chunk: Chunk, old: np.ndarray) -> int:
        """Returns how many words changed."""
        changes, intact = self.look(number, buffer, lambda: catch_up(old, chunk.words[buffer]))
        if not intact:
            with self.lock:
                link.number = None
        if changes is None:
            return 0
        edges = zip(chunk.starts.tolist(), chunk.stops.tolist(), strict=True)
        digests = [digest([old[start:stop]]) for start, stop in edges]
        frames = self._codec.pack(changes, chunk.starts)
        with self.lock:
            link.add(frames, digests)
        return len(changes.positions)
