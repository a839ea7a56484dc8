"""One version, from rank 0's decision to make it until it is READY."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import NamedTuple

from mx_plugins.errors import PublishError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.node import Node


class Decision(NamedTuple):
    """What rank 0 tells the others at each publish."""

    number: int = 0
    """Of the version to stage; 0 for none."""
    version_id: str = ""
    buffer: int = 0
    skipped: str = ""
    failures: int = 0
    """Of earlier versions, since the last decision."""
    last_failure: str = ""


class Publication:
    """One version, on its way to READY. `version_id` is None if it was skipped, or publishing is disabled."""

    def __init__(
        self, step: int, node: Node | None = None, decision: Decision | None = None, staged: Future[None] | None = None
    ) -> None:
        self.step, self._node, self._staged = step, node, staged
        self._number = decision.number if decision else 0
        self.version_id = decision.version_id if decision else None
        self._ready = False

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the version has turned READY. Raises `PublishError` if it never will."""
        if self._node is None or self._staged is None or self._ready:
            return
        deadline = Deadline(self._node.config.timeout if timeout is None else timeout)
        with suppress(TimeoutError, CancelledError):
            self._staged.result(deadline.left())
        if error := self._node.outcome(self._number, str(self.version_id), deadline, freed=False):
            raise PublishError(f"{self.version_id} was abandoned: {error}")
        self._ready = True

    def release(self) -> None:
        """Retire the version and wait for its readers to finish. Call it on every rank.

        Under `staging="in_place"` the weights may change once this returns. Otherwise it is optional.
        """
        if self._node is not None:
            self._node.release(self._number, str(self.version_id))


def complete(node: Node, decision: Decision, finish: Callable[[], None]) -> None:
    """The background half of a publish."""
    try:
        with node.staging.side_stream():
            finish()
            if node.slot and node.slot.offer(decision.version_id, decision.buffer):
                node.settle(decision.number)
    except Exception as error:
        node.settle(decision.number, error)
    if node.slot:
        node.slot.tidy()
