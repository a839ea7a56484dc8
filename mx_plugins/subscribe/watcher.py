"""Following a model name from run to run, through each run's service on rank 0."""

import logging
import math
from contextlib import suppress
from typing import NamedTuple

from mx_plugins.errors import WaitTimeout
from mx_plugins.protocol import run_pb2, runs
from mx_plugins.protocol.address import unreachable_hint
from mx_plugins.protocol.control import CALL_TIMEOUT, Control
from mx_plugins.protocol.rpc import RUN, Client, RpcError
from mx_plugins.protocol.timing import LONG_POLL, PATIENCE, Deadline

logger = logging.getLogger(__name__)

HOLD = 5.0
"""Seconds for which rank 0 keeps a version READY for us. After that our lease protects it."""


class Offer(NamedTuple):
    version_id: str
    run_id: str | None = None
    step: int | None = None
    trainer_seconds: float | None = None


class Watcher:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._link: tuple[runs.Run, Client] | None = None
        self._installed = ""
        self.error = ""
        """Why the last attempt failed, for `mx-plugins status`."""
        self.following = self._in_doubt = False
        self.ended_run: str | None = None
        """The last run that told us that it was closing and that we had its last version."""

    @property
    def run_id(self) -> str | None:
        return link[0].run_id if (link := self._link) else None

    def _me(self) -> run_pb2.Reader:
        return run_pb2.Reader(
            id=self._control.worker_id, following=self.following, installed=self._installed, error=self.error[:500]
        )

    def _find_run(self, timeout: float) -> runs.Run | None:
        run = runs.newest_run(self._control, timeout)
        if run != (self._link and self._link[0]):
            self.close()
            self._link = (run, Client(RUN, run.endpoint)) if run and not run.closed else None
        return run

    def next(
        self, deadline: Deadline, *, min_step: int | None, newer: bool, until_end: bool = False, hold: float = HOLD
    ) -> Offer | None:
        """Wait for a READY version, and hold it. With `newer`, not the one installed. None only with `until_end`."""
        model, obstacle, quiet = self._control.model_name, "", Deadline(PATIENCE)
        for _ in deadline.attempts(0.2):
            if until_end and self.ended_run:
                return None
            if not quiet.left():
                logger.warning("Still waiting for %r: %s", model, obstacle)
                quiet = Deadline(math.inf)
            hint, found = "", None
            try:
                if self._in_doubt or self._link is None:
                    found = self._find_run(max(deadline.left(CALL_TIMEOUT), 0.5))
                self._in_doubt = True  # If this attempt brings nothing, a newer run may be the reason.
                if self._link is None:
                    obstacle = runs.absence(self._control, found)
                    continue
                run, client = self._link
                wait, hint = deadline.left(LONG_POLL), run.endpoint
                reply = client.call(
                    "Next",
                    wait + LONG_POLL,
                    run_id=run.run_id,
                    reader=self._me(),
                    newer=newer,
                    min_step=min_step,
                    wait_seconds=wait,
                    hold_seconds=hold,
                )
            except RpcError as error:
                obstacle = f"{error}{hint and unreachable_hint(hint, self._control.address)}"
                continue
            if reply.version_id:
                self._in_doubt = False
                return Offer(reply.version_id, run.run_id, reply.step, reply.trainer_seconds)
            self.ended_run = run.run_id if reply.ended else self.ended_run
            obstacle = f"its trainer, whose rank 0 is at {run.endpoint}, published none"
            quiet = Deadline(PATIENCE)  # A trainer that answers may just have long steps.
        wanted = f"step {min_step} or later" if min_step is not None else "a newer version" if newer else "a version"
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {wanted} of {model!r}: {obstacle}")

    def installed(self, offer: Offer) -> Offer:
        """Tell rank 0, and let go of the hold. Returns the offer with its step, which only rank 0 may know."""
        self._installed, self.error = offer.version_id, ""
        step = self.report(release_hold=True)
        if step is None and (offer.run_id is None or offer.run_id != self.run_id):  # It was pulled by id.
            with suppress(RpcError):
                self._find_run(LONG_POLL)
                step = self.report(release_hold=True)
        return offer if step is None else offer._replace(run_id=self.run_id, step=step)

    def report(self, *, release_hold: bool) -> int | None:
        """Tell rank 0 where we are. It copes with silence, so failures are ignored. Returns the installed step."""
        if link := self._link:
            run, client = link
            with suppress(RpcError):
                reply = client.call(
                    "Report", LONG_POLL, run_id=run.run_id, reader=self._me(), release_hold=release_hold
                )
                self.ended_run = run.run_id if reply.ended else self.ended_run
                return reply.step if reply.HasField("step") else None
        return None

    def stop_following(self) -> None:
        self.following = False
        self.report(release_hold=True)

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link[1].close()
