"""The deltas that a rank keeps: a chain, each link of which leads on from the one before."""

import time
from dataclasses import dataclass, field

MOST_LINKS = 64
_FRAME_OVERHEAD = 100
"""About the bytes that Python takes to keep a frame and its digest."""


@dataclass(eq=False)
class Link:
    """The changes from the previous link's bytes to a snapshot's. Its frames are served as they are added."""

    number: int | None
    """None if the snapshot was overwritten halfway. The link then leads to no version, but later ones need it."""
    share: float
    """Of the words that it changes: an estimate until it is finished."""
    frames: list[bytes] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    """Of each frame's new bytes."""
    nbytes: int = 0
    finished: bool = False
    started: float = field(default_factory=time.monotonic)

    def add(self, frames: list[bytes], digests: list[bytes]) -> None:
        self.frames += frames
        self.digests += digests
        self.nbytes += sum(map(len, frames)) + _FRAME_OVERHEAD * len(frames)


class Ring:
    """It is not thread-safe.

    Args:
        slot_bytes: The links take at most a quarter of this, and 1 MiB.
    """

    def __init__(self, slot_bytes: int) -> None:
        self.limit = slot_bytes // 4 + (1 << 20)
        self._start: int | None = None
        """The snapshot that the first link leads on from."""
        self._links: list[Link] = []

    @property
    def nbytes(self) -> int:
        return sum(link.nbytes for link in self._links)

    def restart(self, number: int | None) -> None:
        """Drop every link. The next leads on from this snapshot."""
        self._start = number
        self._links = []

    def append(self, link: Link) -> None:
        self._links.append(link)

    def trim(self) -> bool:
        """Drop the oldest links until the rest fit. Returns whether the newest does."""
        while self.nbytes > self.limit or len(self._links) > MOST_LINKS:
            self._start = self._links.pop(0).number
        return bool(self._links)

    def _numbers(self) -> list[int | None]:
        return [self._start, *(link.number for link in self._links)]

    def __contains__(self, number: int) -> bool:
        return number in self._numbers()

    def chain(self, base: int, number: int) -> list[Link] | None:
        """The links from one snapshot to the same or a later one, if they are all here."""
        numbers = self._numbers()
        if base > number or base not in numbers or number not in numbers:
            return None
        return self._links[numbers.index(base) : numbers.index(number)]
