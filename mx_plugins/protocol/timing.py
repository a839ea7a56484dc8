"""Deadlines and heartbeats."""

import logging
import threading
import time
from collections.abc import Callable, Iterator

from mx_plugins.errors import MxError

logger = logging.getLogger(__name__)

LONG_POLL = 2.0
"""The longest that a server keeps one request waiting, in seconds."""
PATIENCE = 10.0
"""After this many seconds, a wait that may be a mistake is logged."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds

    def left(self, at_most: float = float("inf")) -> float:
        return min(max(self._end - time.monotonic(), 0.0), at_most)

    def expire(self) -> None:
        self._end = time.monotonic()

    def attempts(self, longest_pause: float = 0.05) -> Iterator[None]:
        """Yields at once, then after growing pauses, until the time is up."""
        pause = 0.001
        yield
        while self.left():
            time.sleep(self.left(pause))
            pause = min(pause * 1.5, longest_pause)
            yield


class Heartbeat:
    """Calls `beat` on a thread of its own every `interval` seconds, and every second while it fails."""

    def __init__(self, beat: Callable[[], None], interval: float) -> None:
        self._wake, self._stopped = threading.Event(), False
        self._thread = threading.Thread(target=self._run, args=(beat, interval), name="mx-heartbeat", daemon=True)
        self._thread.start()

    def _run(self, beat: Callable[[], None], interval: float) -> None:
        pause = interval
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            if self._stopped:
                return
            try:
                beat()
                pause = interval
            except Exception as error:  # Without heartbeats, nothing would ever recover.
                logger.log(logging.DEBUG if isinstance(error, MxError) else logging.WARNING, "Heartbeat: %r", error)
                pause = min(interval, 1.0)

    def hurry(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()
        self._thread.join()
