"""What reading a version took."""

from typing import NamedTuple


class Traffic(NamedTuple):
    """Counts of bytes."""

    bytes_read: int = 0
    """From the trainer, in full reads and in deltas."""
    bytes_saved: int = 0
    """What deltas stood in for, less their own size."""
    bytes_patched: int = 0
    """What deltas stood in for."""
    bytes_changed: int = 0
    """Of those. A word that changed in two deltas of a chain counts twice."""

    @property
    def changed_share(self) -> float | None:
        """None if no delta was used."""
        return self.bytes_changed / self.bytes_patched if self.bytes_patched else None

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))
