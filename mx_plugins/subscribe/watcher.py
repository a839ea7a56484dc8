"""Following a model name from run to run, through each run's service on rank 0."""

from contextlib import suppress
from typing import NamedTuple

from mx_plugins.errors import WaitTimeout
from mx_plugins.protocol import run_pb2, runs
from mx_plugins.protocol.control import CALL_TIMEOUT, Control
from mx_plugins.protocol.rpc import RUN, Client, RpcError
from mx_plugins.protocol.timing import LONG_POLL, Deadline

HOLD = 5.0
"""Seconds for which rank 0 keeps a version READY for us. After that our lease protects it."""


class Offer(NamedTuple):
    version_id: str
    trainer_seconds: float


class Watcher:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._link: tuple[runs.Run, Client] | None = None
        self._installed: tuple[str | None, int] = (None, 0)
        self.following = self._in_doubt = False
        self.ended_run: str | None = None
        """The last run that told us that it was closing and that we had its last version."""

    def _me(self, run: runs.Run) -> run_pb2.Reader:
        installed = self._installed[1] if self._installed[0] == run.run_id else 0
        return run_pb2.Reader(id=self._control.worker_id, following=self.following, installed=installed)

    def _find_run(self, timeout: float) -> None:
        run = runs.newest_run(self._control, timeout)
        if run != (self._link and self._link[0]):
            self.close()
            self._link = (run, Client(RUN, run.endpoint)) if run and not run.closed else None

    def next(
        self, deadline: Deadline, *, min_step: int | None, newer: bool, until_end: bool = False, hold: float = HOLD
    ) -> Offer | None:
        """Wait for a READY version, and hold it. With `newer`, not the one installed. None only with `until_end`."""
        model, obstacle = self._control.model_name, ""
        for _ in deadline.attempts(0.2):
            if until_end and self.ended_run:
                return None
            try:
                if self._in_doubt or self._link is None:
                    self._find_run(max(deadline.left(CALL_TIMEOUT), 0.5))
                self._in_doubt = True  # If this attempt brings nothing, a newer run may be the reason.
                if self._link is None:
                    obstacle = f"no running trainer publishes that name at {self._control.address}"
                    continue
                run, client = self._link
                me, wait = self._me(run), deadline.left(LONG_POLL)
                reply = client.call(
                    "Next",
                    wait + LONG_POLL,
                    run_id=run.run_id,
                    reader=me,
                    after=me.installed if newer else 0,
                    min_step=min_step,
                    wait_seconds=wait,
                    hold_seconds=hold,
                )
            except RpcError as error:
                obstacle = str(error)
                continue
            if reply.number:
                self._in_doubt = False
                return Offer(runs.version_id(model, run.run_id, reply.number), reply.trainer_seconds)
            self.ended_run = run.run_id if reply.ended else self.ended_run
            obstacle = f"its trainer, whose rank 0 is at {run.endpoint}, published none"
        wanted = f"step {min_step} or later" if min_step is not None else "a newer version" if newer else "a version"
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {wanted} of {model!r}: {obstacle}")

    def installed(self, run_id: str, number: int) -> None:
        self._installed = (run_id, number)

    def report(self, *, release_hold: bool) -> None:
        """Tell rank 0 where we are. It copes with silence, so failures are ignored."""
        if link := self._link:
            run, client = link
            with suppress(RpcError, ValueError):  # The latter if another thread has just closed the channel.
                if client.call(
                    "Report", LONG_POLL, run_id=run.run_id, reader=self._me(run), release_hold=release_hold
                ).ended:
                    self.ended_run = run.run_id

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link[1].close()
