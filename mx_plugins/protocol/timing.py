"""Deadlines, heartbeats, and what to say of a long wait."""

import logging
import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mx_plugins.errors import MxError

logger = logging.getLogger(__name__)

LONG_POLL = 10.0
"""The longest that a server keeps one request waiting, in seconds."""
PATIENCE = 8.0
"""After this many seconds, a wait that may be a mistake is logged."""
WARNING_INTERVAL = 60.0
"""What may happen at every step is logged at most this often."""


class Deadline:
    """A moment that lies `seconds` ahead."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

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
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(beat, interval), name="mx-heartbeat", daemon=True)
        self._thread.start()

    def _run(self, beat: Callable[[], None], interval: float) -> None:
        pause = interval
        while not self._stopped.wait(pause):
            try:
                beat()
                pause = interval
            except Exception as error:  # Without heartbeats, nothing would ever recover.
                logger.log(logging.DEBUG if isinstance(error, MxError) else logging.WARNING, "Heartbeat: %r", error)
                pause = min(interval, 1.0)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()


class Reminder:
    """Logs the waits that outlast `PATIENCE`, from a thread of its own, so that it also works for blocking calls."""

    def __init__(self) -> None:
        self._waits: dict[Deadline, Callable[[], str]] = {}
        self._quiet: dict[str, Deadline] = {}
        """By message, without its numbers, so that the same wait at the next step is not logged again at once."""
        self._heartbeat = Heartbeat(self._remind, PATIENCE / 8)

    @contextmanager
    def during(self, message: Callable[[], str]) -> Iterator[None]:
        """Around a wait. `message` says whom it is for."""
        patience = Deadline(PATIENCE)
        try:
            self._waits[patience] = message
            yield
        finally:
            self._waits.pop(patience, None)

    def _remind(self) -> None:
        self._quiet = {kind: quiet for kind, quiet in self._quiet.items() if quiet.left()}
        for patience, message in list(self._waits.items()):
            if patience.left():
                continue
            text = message()
            if (kind := re.sub(r"\d+", "", text)) not in self._quiet:
                self._quiet[kind] = Deadline(WARNING_INTERVAL)
                logger.warning("%s", text)

    def close(self) -> None:
        self._heartbeat.stop()


class RoundTrips:
    """How long the recent calls to one server took."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque([0.0], maxlen=32)
        self._under_way: dict[object, float] = {}

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Around a call."""
        call = object()
        started = self._under_way[call] = time.monotonic()
        try:
            yield
        finally:
            del self._under_way[call]
            self._recent.append(time.monotonic() - started)

    @property
    def shortest(self) -> float:
        """The network's own delay, since a busy host only ever adds to it."""
        return min(self._recent.copy())

    @property
    def latest(self) -> float:
        """Of the last call, or of one that is still under way if that is longer."""
        oldest = min(self._under_way.copy().values(), default=math.inf)
        return max(self._recent[-1], time.monotonic() - oldest)
