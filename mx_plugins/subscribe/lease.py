"""A reader's lease. No leased version is overwritten, so one that lived from before a read until after proves it."""

import math
import threading
import time

from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import Control


class Lease:
    """On one version at a time. `renew` is for the heartbeat's thread."""

    def __init__(self, control: Control, seconds: int) -> None:
        self._control = control
        self.seconds = seconds
        self._lock = threading.Lock()
        self._lease: pb.Lease | None = None
        self._good_until = 0.0
        self._wanted_until = math.inf
        self._broken = False

    def take(self, version_id: str, timeout: float) -> bool:
        """Returns False if the version is not READY."""
        with self._lock:
            self._good_until = time.monotonic() + self.seconds
            self._wanted_until = math.inf
            self._broken = False
            self._lease = self._control.lease(version_id, timeout, self.seconds)
            return self._lease is not None

    def keep_for(self, seconds: float) -> None:
        """Renew it for no longer than this, so that a reader that is stuck gives the trainer its buffer back."""
        self._wanted_until = time.monotonic() + seconds

    def renew(self) -> None:
        with self._lock:
            if self._lease is not None and time.monotonic() < self._wanted_until:
                asked = time.monotonic()
                renewed = self._control.lease(self._lease.version_id, self.seconds / 3, self.seconds)
                # The control plane gives a new lease in the same words as it renews one.
                self._broken |= renewed is None or time.monotonic() > self._good_until
                self._good_until = asked + self.seconds

    def release(self, timeout: float) -> bool:
        """Returns whether it lived without a break."""
        with self._lock:
            lease = self._lease
            self._lease = None
        return lease is not None and self._control.release(lease, timeout) and not self._broken
