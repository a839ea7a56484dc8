"""A reader's lease. No leased version is overwritten, so one that lived from before a read until after proves it."""

import threading
import time

from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import Control


class Lease:
    """On one version at a time. `renew` is for the heartbeat's thread."""

    def __init__(self, control: Control, seconds: int) -> None:
        self._control, self.seconds = control, seconds
        self._lock = threading.Lock()
        self._lease: pb.Lease | None = None
        self._good_until = 0.0
        self._broken = False

    def take(self, version_id: str, timeout: float) -> bool:
        with self._lock:
            self._good_until, self._broken = time.monotonic() + self.seconds, False
            self._lease = self._control.lease(version_id, timeout, self.seconds)
            return self._lease is not None

    def renew(self) -> None:
        with self._lock:
            if self._lease is not None:
                asked = time.monotonic()
                renewed = self._control.lease(self._lease.version_id, self.seconds / 3, self.seconds)
                # The control plane gives a new lease in the same words as it renews one.
                self._broken |= renewed is None or time.monotonic() > self._good_until
                self._good_until = asked + self.seconds

    def release(self, timeout: float) -> bool:
        """Returns whether it lived without a break."""
        with self._lock:
            lease, self._lease = self._lease, None
        return lease is not None and self._control.release(lease, timeout) and not self._broken
