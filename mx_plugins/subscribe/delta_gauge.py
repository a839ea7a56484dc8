"""Whether a reader gains by deltas, judged by how fast its own reads have been."""

from mx_plugins.delta.costs import MOST_CHANGED, paying_share

FIRST_READ_SECONDS = 0.5
"""What a plan's first read may spend on connections and on new pages, however fast the link is."""
READ_SECONDS = 0.02
"""What a later one may spend on round trips."""
_REST_READS = 32
_LOSSES_BORNE = 3


class Gauge:
    """Remembers the speed of the last sizeable full read, and whether deltas have since beaten it."""

    def __init__(self) -> None:
        self._largest = 0
        self._seconds_per_byte = 0.0
        self._losses = 0
        self._resting = 0
        """How many more full reads to make before deltas get another try."""

    def most_changed(self, mode: str, *, same_host: bool) -> float:
        """The largest share of changed words at which to take a delta, or 0 to take none.

        Args:
            mode: The trainer's `deltas` setting.
            same_host: The trainer is here. A slow read then means a busy CPU, which a delta needs more of.
        """
        if mode == "on":
            return MOST_CHANGED
        if mode == "off" or same_host or self._resting:
            return 0.0
        return paying_share(self._seconds_per_byte)

    def _is_sizeable(self, nbytes: int) -> bool:
        self._largest = max(self._largest, nbytes)
        return nbytes * 4 > self._largest

    def note_read(self, nbytes: int, seconds: float, *, first: bool) -> None:
        if self._is_sizeable(nbytes):
            overhead = FIRST_READ_SECONDS if first else READ_SECONDS
            self._seconds_per_byte = max(seconds - overhead, 0.0) / nbytes
            self._resting = max(self._resting - 1, 0)

    def note_patch(self, nbytes: int, seconds: float) -> None:
        """A trainer or a reader may be too busy to do as well as `paying_share` expects."""
        if not self._is_sizeable(nbytes):
            return
        lost = seconds > nbytes * self._seconds_per_byte + READ_SECONDS
        self._losses = self._losses + 1 if lost else 0
        if self._losses == _LOSSES_BORNE:
            self._losses = 0
            self._resting = _REST_READS
