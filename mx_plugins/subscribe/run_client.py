"""Finding a model's newest run, asking its rank 0 for versions, and reporting to it."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from mx_plugins.errors import ConfigError, WaitTimeout
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import run_pb2, runs
from mx_plugins.protocol.address import unreachable_hint
from mx_plugins.protocol.control import CALL_TIMEOUT, HEARTBEAT, Control
from mx_plugins.protocol.rpc import RUN, Call, Client, Code, RpcError
from mx_plugins.protocol.timing import LONG_POLL, Deadline
from mx_plugins.subscribe.checkpoints import CheckpointProgress
from mx_plugins.subscribe.traffic import Traffic
from mx_plugins.subscribe.worker import Cancelled, Job

HOLD = 5.0
"""Seconds for which rank 0 keeps a version READY for us. After that our lease protects it."""
ANSWER_SECONDS = 2.0
"""How long rank 0 may take over a call, apart from the wait that it was asked for."""
SEARCH_INTERVAL = 60.0
"""Seconds between searches for a newer run while this one answers. It may have lost its name while it was frozen."""


@dataclass(frozen=True)
class Offer:
    """A version to read, and what is known of it so far."""

    version_id: str
    run_id: str | None = None
    step: int | None = None
    trainer_seconds: float | None = None
    slots: Sequence[str] = ()
    shards: Sequence[pb.Shard] = ()
    """With `slots`: the control plane's records, if rank 0 sent them along."""
    held_until: float = -math.inf
    """The monotonic time until which rank 0 keeps it READY."""
    checkpoint: int = 0
    """Its place among the run's checkpoints, from 1. It is 0 if the trainer is not known to have saved this step."""
    missed: tuple[int, ...] | None = None
    """Set if it was asked for as the next checkpoint: the steps of those that were missed before it."""


class _NoRun(Exception):
    """No running trainer publishes the model."""


class _Link(NamedTuple):
    """A connection to a run's rank 0."""

    run: runs.Run
    client: Client


class RunClient:
    """One reader, as the runs of its model see it. Only `keep_alive` may be called from a second thread."""

    def __init__(self, control: Control, *, following: bool = False) -> None:
        self._control = control
        self._link: _Link | None = None
        self._next_search = -math.inf
        self._last_contact = -math.inf
        self._polling = False
        self._installed = ""
        self.following = following
        """Whether the trainer counts this reader for `max_lag_steps`, and waits for it before it closes."""
        self.follows_checkpoints = False
        """Whether, while it follows, the trainer keeps each checkpoint for it, and leaves it out of `max_lag_steps`."""
        self.checkpoints = CheckpointProgress(control.model_name)
        self.error = ""
        """Why the last attempt failed, for `mx-plugins status`."""
        self.pause_seconds = 0.0
        """How long a server's last swap stopped it, for `mx-plugins status`."""
        self.traffic = Traffic()
        """What the last version took, for `mx-plugins status`."""
        self.obstacle = ""
        """Why the last wait could not reach a running trainer. Empty if it did."""
        self.ended = False
        """A run has told us that it is closing, and that we have its last version."""

    @property
    def run_id(self) -> str | None:
        return self._link.run.run_id if self._link else None

    def next(
        self,
        job: Job[Any],
        deadline: Deadline,
        *,
        min_step: int | None = None,
        newer: bool = False,
        until_end: bool = False,
        hold: float = HOLD,
        checkpoint: bool = False,
    ) -> Offer | None:
        """Wait for a READY version, and have rank 0 hold it.

        Args:
            job: Through which it waits.
            deadline: After which it raises `WaitTimeout`.
            min_step: The oldest step that will do.
            newer: Not the version that was last reported as installed.
            until_end: Return None once the run has ended.
            hold: For how many seconds.
            checkpoint: Not the newest version, but the next checkpoint, or after the last one the final weights.
        """
        model = repr(self._control.model_name)
        obstacle = f"the control plane at {self._control.address} has not answered"
        job.begin_wait(f"{model}: {obstacle}")
        for _ in job.attempts(deadline, longest_pause=0.2):
            if checkpoint and self.checkpoints.look_for_losses():
                self.ended = True
            if until_end and self.ended:
                break
            link = None
            try:
                link = self._link_to_newest_run(max(deadline.left(CALL_TIMEOUT), 0.5))
                obstacle = f"its trainer, whose rank 0 is at {link.run.endpoint}, published none"
                job.waiting_for = f"{model}: its trainer, whose rank 0 is at {link.run.endpoint}, has nothing new"
                if offer := self._poll(job, link, deadline.left(LONG_POLL), min_step, newer, hold, checkpoint):
                    return offer
                self.obstacle = ""
            except (RpcError, _NoRun) as error:
                self.doubt()
                obstacle = str(error)
                if link:
                    obstacle += unreachable_hint(link.run.endpoint, self._control.address)
                job.waiting_for = f"{model}: {obstacle}"
                self.obstacle = obstacle
        if until_end and self.ended:
            return None
        wanted = "a newer version" if newer else "a version"
        if min_step is not None:
            wanted = f"step {min_step} or later"
        if checkpoint:
            wanted = "the next checkpoint"
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {wanted} of {model}: {obstacle}")

    def _link_to_newest_run(self, timeout: float) -> _Link:
        if self._link and time.monotonic() < self._next_search:
            return self._link
        run = runs.newest_run(self._control, timeout)
        self._next_search = time.monotonic() + SEARCH_INTERVAL
        if self._link and self._link.run == run:
            return self._link
        self._disconnect()
        if run is None or run.closed:
            raise _NoRun(runs.absence(self._control, run))
        self._link = _Link(run, Client(RUN, run.endpoint))
        return self._link

    def _poll(
        self, job: Job[Any], link: _Link, wait: float, min_step: int | None, newer: bool, hold: float, checkpoint: bool
    ) -> Offer | None:
        """One long poll. While it waits, rank 0 takes it as a sign of life."""
        if checkpoint:
            self.checkpoints.follow(link.run)
        call = link.client.start(
            "NextCheckpoint" if checkpoint else "Next",
            wait + ANSWER_SECONDS,
            run_id=link.run.run_id,
            reader=self._as_message(link),
            newer=newer,
            min_step=min_step,
            wait_seconds=wait,
            hold_seconds=hold,
        )
        self._polling = True
        try:
            job.wait_for(call)
        except Cancelled:
            call.cancel()
            self.release_hold()  # It may have been granted at that very moment.
            raise
        finally:
            self._last_contact = time.monotonic()
            self._polling = False
        reply = self._checkpoint_reply(call) if checkpoint else call.result()
        if reply.ended:
            self._note_end(link)
            self.doubt()
        if not reply.version_id:
            return None
        return Offer(
            reply.version_id,
            link.run.run_id,
            reply.step,
            reply.trainer_seconds,
            slots=reply.slots,
            shards=pb.ListShardsReply.FromString(reply.shards).shards,
            held_until=time.monotonic() + hold,
            checkpoint=reply.checkpoint,
            missed=self.checkpoints.missed if checkpoint else None,
        )

    def _checkpoint_reply(self, call: Call) -> run_pb2.NextReply:
        try:
            reply: run_pb2.NextReply = call.result()
        except RpcError as error:
            if error.code is not Code.UNIMPLEMENTED:
                raise
            reply = run_pb2.NextReply(refusal="upgrade the trainer's mx_plugins, and set on_checkpoint=True there")
        if reply.refusal:
            raise ConfigError(f"the job of {self._control.model_name!r} publishes no checkpoints: {reply.refusal}")
        self.checkpoints.note_answer(reply.missed)
        return reply

    def _note_end(self, link: _Link) -> None:
        self.ended = True
        if self.follows_checkpoints:
            self.checkpoints.note_end(link.run.run_id)

    def doubt(self) -> None:
        """Look for a newer run before asking this one again."""
        self._next_search = -math.inf

    def installed(self, offer: Offer) -> None:
        """Tell rank 0, and let go of the hold."""
        self._installed = offer.version_id
        if offer.missed is not None:
            self.checkpoints.note_installed(offer.checkpoint, offer.step)
        self.error = ""
        if offer.run_id is not None and offer.run_id != self.run_id:  # It was pulled by id.
            self.doubt()
            with suppress(RpcError, _NoRun):
                self._link_to_newest_run(ANSWER_SECONDS)
        self.release_hold()

    def failed(self, reason: str) -> None:
        """Tell rank 0 why an attempt failed, and let go of the hold."""
        self.error = reason
        self.doubt()
        self.release_hold()

    def release_hold(self) -> None:
        self._report(release_hold=True)

    def keep_alive(self) -> None:
        """For a heartbeat: show that a follower lives, unless another call has just done so or is doing so."""
        if self.following and not self._polling and time.monotonic() - self._last_contact > HEARTBEAT / 2:
            self._report(release_hold=False)

    def stop_following(self) -> None:
        self.checkpoints.stop()
        if self.following:
            self.following = False
            self.release_hold()
        self.follows_checkpoints = False

    def _report(self, *, release_hold: bool) -> None:
        """Rank 0 copes with silence, so failures are ignored."""
        link = self._link
        if link is None:
            return
        self._last_contact = time.monotonic()
        with suppress(RpcError):
            reader = self._as_message(link)
            reply = link.client.call(
                "Report", ANSWER_SECONDS, run_id=link.run.run_id, reader=reader, release_hold=release_hold
            )
            if reply.ended:
                self._note_end(link)

    def _as_message(self, link: _Link) -> run_pb2.Reader:
        return run_pb2.Reader(
            id=self._control.worker_id,
            following=self.following,
            checkpoints=self.follows_checkpoints,
            checkpoints_done=self.checkpoints.done(link.run.run_id),
            installed=self._installed,
            error=self.error[:500],
            pause_seconds=self.pause_seconds,
            last_read=run_pb2.LastRead(
                bytes_read=self.traffic.bytes_read,
                bytes_saved=self.traffic.bytes_saved,
                changed_share=self.traffic.changed_share,
            ),
        )

    def _disconnect(self) -> None:
        link = self._link
        self._link = None
        if link:
            link.client.close()

    def close(self) -> None:
        self.stop_following()
        self._disconnect()
