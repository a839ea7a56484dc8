"""What `publish` returns."""

from collections.abc import Callable
from typing import NamedTuple

from mx_plugins.arguments import Seconds, clean
from mx_plugins.errors import PublishError
from mx_plugins.protocol import run_pb2


class Pending(NamedTuple):
    """How to wait for a snapshot, and to release it."""

    wait: Callable[[float | None], run_pb2.OutcomeReply]
    release: Callable[[], None]


class Publication:
    """One version, on its way to READY.

    Attributes:
        step: The step that it was published as.
        version_id: None if the step was skipped, or publishing is disabled. If the control plane loses the version,
            it is offered again under a new id, which `wait` puts here.
    """

    def __init__(self, step: int, version_id: str | None = None, pending: Pending | None = None) -> None:
        self.step = step
        self.version_id = version_id
        self._pending = pending
        self._ready = False

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the version has turned READY.

        Args:
            timeout: Seconds. The default is the publisher's `timeout`.

        Raises:
            PublishError: It never will. The message names every rank that failed.
            WaitTimeout: It has not yet.
        """
        timeout = clean("timeout", timeout, Seconds | None)
        if self._pending is None or self._ready:
            return
        outcome = self._pending.wait(timeout)
        if outcome.error:
            raise PublishError(f"{self.version_id} was abandoned: {outcome.error}")
        self.version_id = outcome.version_id
        self._ready = True

    def release(self) -> None:
        """Retire the version and wait for its readers to finish. Call it on every rank.

        Under `staging="in_place"` the weights may change once this returns. Otherwise it is optional.
        """
        if self._pending is not None:
            self._pending.release()
