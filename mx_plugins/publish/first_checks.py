"""When the checks run: at a job's first publishes, on every rank together."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from mx_plugins.config import PublishConfig
from mx_plugins.layout.binding import Binding
from mx_plugins.protocol.digest import content_digest
from mx_plugins.publish import checks
from mx_plugins.publish.collectives import Ranks
from mx_plugins.publish.staging import Staging
from mx_plugins.publish.versions import Reason, Request

logger = logging.getLogger(__name__)

IDENTICAL_VERSIONS = 3
"""This many in a row, at the start of a job, are warned of."""


class FirstChecks:
    """The audit and `verify` on the first trained weights, and a watch for versions that training does not change.

    An engine's hooks say which weights are untrained. A plain loop may or may not start with those, so there the checks
    run on the first two steps that it publishes.
    """

    def __init__(self, config: PublishConfig, ranks: Ranks, binding: Binding, staging: Staging) -> None:
        self._config = config
        self._ranks = ranks
        self._binding = binding
        self._staging = staging
        self._steps: list[int] = []
        """Those that have passed."""
        self._digests: list[str] = []
        self._same_in_a_row = 1
        self._watching = True

    def are_due(self, request: Request) -> bool:
        """The same on every rank."""
        return self._watching and request.step not in self._steps

    def run(self, request: Request, buffer: int, on_caller: Callable[[Callable[[], Any]], Any]) -> None:
        """Collective. `on_caller` runs whatever touches the model on the training thread. Raises `MismatchError`."""
        ranks = self._ranks.offering_through(on_caller)
        if len(self._steps) < 2:
            trained = request.reason is not Reason.START
            if self._config.verify and trained:
                checks.verify(ranks, self._binding, self._staging, buffer)
            if self._config.audit:
                checks.audit(ranks, self._binding, strict=trained)
        previous = self._digests[-1] if self._digests else None

        def is_unchanged() -> bool:
            self._digests.append(self._digest(buffer))
            return self._digests[-1] == previous

        unchanged = ranks.exchange(is_unchanged, bool, lambda answers: [all(answers)] * len(answers), bool)
        self._steps.append(request.step)
        self._same_in_a_row = self._same_in_a_row + 1 if unchanged else 1
        if self._same_in_a_row == IDENTICAL_VERSIONS:
            self._watching = False
            self._warn()
        elif len(self._steps) > 2 and not unchanged:
            self._watching = False

    def _digest(self, buffer: int) -> str:
        self._staging.synchronize()
        memory = [self._staging.arenas[buffer], *self._staging.served[len(self._staging.arenas) :]]
        return "".join(content_digest(tensor.view(torch.uint8)) for tensor in memory)

    def _warn(self) -> None:
        if self._ranks.rank == 0:
            logger.warning(
                "The versions of steps %s are identical. Unless the learning rate is still near zero, the tensors that "
                "were bound are not the ones being trained: bind the module, after it is wrapped and moved",
                ", ".join(map(str, self._steps[-IDENTICAL_VERSIONS:])),
            )
