"""Rolling updates: only so many of a fleet's servers are paused at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable

from mx_plugins.errors import MxError, listing
from mx_plugins.subscribe.worker import Cancelled

_LOOK_SECONDS = 0.1
STUCK_SECONDS = 10.0
"""How long a server waits when every turn is with one that a failed swap has left paused."""


class Turns:
    """The right to pause, given in the order of asking. Each server asks from a thread of its own.

    Args:
        most: How many servers may have it at once. None is no limit.
    """

    def __init__(self, most: int | None = None) -> None:
        self._most = most
        self._changed = threading.Condition()
        self._queue: deque[str] = deque()
        self._holders: set[str] = set()
        self._stuck_since: dict[str, float] = {}

    def take(self, name: str, cancelled: Callable[[], bool]) -> None:
        """Wait for a turn, unless this server still has one.

        Raises:
            MxError: Servers that cannot resume have every turn.
        """
        with self._changed:
            if name in self._holders:
                return
            self._queue.append(name)
            try:
                while self._most is not None and (self._queue[0] != name or len(self._holders) >= self._most):
                    self._check_not_stuck(self._most)
                    if cancelled():
                        raise Cancelled("the update was cancelled before its turn came")
                    self._changed.wait(_LOOK_SECONDS)
                self._holders.add(name)
            finally:
                self._queue.remove(name)
                self._changed.notify_all()

    def _check_not_stuck(self, most: int) -> None:
        stuck = sorted(name for name, since in self._stuck_since.items() if time.monotonic() - since > STUCK_SECONDS)
        if len(stuck) >= most:
            raise MxError(f"max_paused is {most}, and a failed swap has left {listing(stuck)} paused")

    def keep(self, name: str) -> None:
        """The server stays paused, and so keeps its turn: a version that breaks servers must not reach them all."""
        with self._changed:
            self._stuck_since.setdefault(name, time.monotonic())

    def give_back(self, name: str) -> None:
        """It is harmless for a server that has no turn."""
        with self._changed:
            self._holders.discard(name)
            self._stuck_since.pop(name, None)
            self._changed.notify_all()
