"""Slices of memory that stays where it is, such as a server's weights. They are read in portions, each planned once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from mx_plugins.subscribe.targets import Slice
from mx_plugins.transport.memory import allocate

T = TypeVar("T")


class Scratch:
    """Memory for bytes to land in. It outlives plans, so a restarted trainer costs no new allocation.

    Args:
        device: Where it is. That need not be where the slices are.
        pinned: Whether host memory is page-locked, for fast copies to a GPU.
        at_least: The bytes that it starts with.
    """

    def __init__(self, device: torch.device, *, pinned: bool = False, at_least: int = 0) -> None:
        self.device = device
        self._pinned = pinned
        self._at_least = at_least
        self._memory: torch.Tensor | None = None

    def take(self, nbytes: int) -> torch.Tensor:
        """This many bytes or more: the same as last time, if those are enough."""
        if self._memory is None or len(self._memory) < nbytes:
            self._memory = None  # First, so that the old and the new are not held together.
            size = nbytes + -nbytes % (self._at_least or 1)
            self._memory = allocate(max(size, self._at_least), self.device, pinned=self._pinned)
        return self._memory


@dataclass(frozen=True, eq=False)
class Portion:
    """Slices that are read together. Its maker vouches that they fit the version, and that their memory stays put."""

    slices: Sequence[Slice]
    """None is empty. Two that start at one address must be the same view, and are checked to get the same values."""
    scratch: Scratch
    direct: bool = False
    """Bytes may land in the slices themselves. `scratch` is then on their device, and other portions may share it."""


def grouped(items: Iterable[T], size: Callable[[T], int], limit: float) -> Iterator[list[T]]:
    """Runs of items that stay within the limit, unless one alone exceeds it."""
    group: list[T] = []
    total = 0
    for item in items:
        if group and total + size(item) > limit:
            yield group
            group = []
            total = 0
        group.append(item)
        total += size(item)
    if group:
        yield group
