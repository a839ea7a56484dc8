"""The publisher: every rank's way to turn its live weights into versions."""

import atexit
import logging
import os
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from types import TracebackType
from typing import NamedTuple, Self

import torch
import torch.distributed as dist

from mx_plugins.arguments import Step, Texts, clean
from mx_plugins.checkpoint.binding import bind_plain
from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, MxError, PublishError, WaitTimeout
from mx_plugins.layout.binding import Binding
from mx_plugins.protocol import run_pb2
from mx_plugins.protocol.timing import LONG_POLL, WARNING_INTERVAL, Deadline
from mx_plugins.publish import parting, startup
from mx_plugins.publish.checkpoints import why_no_checkpoints
from mx_plugins.publish.collectives import CollectiveError
from mx_plugins.publish.publication import Pending, Publication
from mx_plugins.publish.rounds import Action, Round, Rounds
from mx_plugins.publish.startup import Parts
from mx_plugins.publish.threads import Caller, Courier
from mx_plugins.publish.versions import Reason, Request

logger = logging.getLogger(__name__)

_PARTING_SECONDS = 5.0
"""How long a failing job lets readers of its live weights finish. Ours notice if it leaves first; stock ones cannot."""


@dataclass
class Stats:
    """This rank's counts so far."""

    version: int = 0
    """The number of the last version started."""
    skips: int = 0
    failures: int = 0
    """Versions that were started and never turned READY, and publishes that could not start one."""
    bytes: int = 0
    """What this rank serves of each version."""
    blocked_seconds: float = 0.0
    """How long the last publish kept the calling thread, not counting waits for `max_lag_steps`."""
    changed_share: float = 0.0
    """Of this rank's values, in the last version that was looked at for a delta before the last publish."""
    bytes_saved: int = 0
    """What deltas had kept off this rank's link by the last publish."""

    def metrics(self) -> dict[str, float]:
        """Under the names that an engine's loggers show."""
        return {f"mx/{name}": value for name, value in asdict(self).items()}


class Attempt(NamedTuple):
    """What came of a publish, for a caller that decides for itself which errors stop it."""

    publication: Publication | None = None
    skipped: str = ""
    """Why the step was skipped."""
    error: Exception | None = None
    """Why this rank, or every rank, could not publish it."""
    earlier_failure: str = ""
    """Of the last version that has failed in the background since the publish before."""
    lag_error: MxError | None = None
    """Why readers did not come within `max_lag_steps`."""


class _Running(NamedTuple):
    """What a bound publisher owns."""

    parts: Parts
    rounds: Rounds
    courier: Courier
    resources: ExitStack


class Publisher:
    """Publishes a model's weights as versions that readers can pull.

    `bind`, `publish` and `close` are collective: every rank calls them, in the same order.

    Args:
        config: The settings. `model_name` must be set.
        process_group: The ranks that hold the model. By default all ranks, or this process alone.
    """

    def __init__(self, config: PublishConfig, process_group: dist.ProcessGroup | None = None) -> None:
        if not isinstance(config, PublishConfig):
            example = f"model_name={config!r:.80}" if isinstance(config, str) else 'model_name="policy"'
            raise ConfigError(
                f"Publisher takes a PublishConfig, not a {type(config).__name__}: Publisher(PublishConfig({example}))"
            )
        if not (process_group is None or isinstance(process_group, dist.ProcessGroup)):
            raise ConfigError(
                f"process_group must be a torch ProcessGroup that this rank is in, not {process_group!r:.80}; "
                "give the model to bind"
            )
        self.config = replace(config)  # Checks fields that were assigned after construction.
        if self.config.enabled and self.config.model_name is None:
            raise ConfigError("model_name must be set: it is the name that readers ask for")
        self.stats = Stats()
        self._group = process_group
        self._running: _Running | None = None
        self._bound = False
        self._pid = os.getpid()
        self._leaving = threading.Lock()
        self._quiet = Deadline(0)
        self._unreleased: int | None = None
        """Under `in_place`: the snapshot that readers may be reading from the live weights."""

    def bind(
        self,
        tensors: Mapping[str, torch.Tensor] | torch.nn.Module,
        *,
        keep_fp32: Collection[str] = (),
        row_parallel: Collection[str] = (),
    ) -> str | None:
        """Say what to publish, once.

        Args:
            tensors: A module, which is read again at every publish, or a state dict of tensors and DTensors.
            keep_fp32: Name patterns, such as `"*.expert_bias"`, of fp32 tensors that `dtype` must not round.
            row_parallel: Those of the weights that `rollout_tp` tiles. A `transformers` model knows them itself.

        Returns:
            This rank's slot id, or None if it has nothing to serve.
        """
        keep_fp32 = clean("keep_fp32", keep_fp32, Texts)
        row_parallel = clean("row_parallel", row_parallel, Texts)
        return self.attach(lambda: bind_plain(tensors, self.config, keep_fp32, row_parallel))

    def publish(
        self, step: int, *, version_id: str | None = None, wait: bool = True, checkpoint: bool = False
    ) -> Publication:
        """Publish the weights as they are now. On return they may change, except under `staging="in_place"`.

        Args:
            step: What readers will see as the version's step.
            version_id: An orchestrator's version to fill, in place of one of the run's own.
            wait: Whether to wait while readers hold every buffer or the control plane is down. Otherwise the step is
                skipped then. It always waits if `max_lag_steps` is set, and then also for the readers.
            checkpoint: You have saved this step, so keep it for each `follow(checkpoints=True)` until that has read it.
                It needs the setting `on_checkpoint`, and always waits.
        """
        try:
            saved = clean("checkpoint", checkpoint, bool)
            if saved and self.config.enabled and (fix := why_no_checkpoints(self.config)):
                raise ConfigError(f"to publish with checkpoint=True, {fix}")
            wait = clean("wait", wait, bool) or saved or self.config.max_lag_steps is not None
            reason = Reason.REQUIRED_STEP if wait else Reason.STEP
            request = Request(clean("step", step, Step), reason, version_id, saved=saved)
        except ConfigError as error:
            request = Request(0, Reason.STEP, problem=error)
        attempt = self.attempt(request)
        if attempt.earlier_failure:
            logger.warning("%s", attempt.earlier_failure)
        if failure := attempt.error or attempt.lag_error:
            raise failure
        return attempt.publication or Publication(request.step)

    def close(self) -> None:
        """Let followers install the last version and readers finish, then retire everything and stop serving."""
        try:
            if running := self._own_run():
                running.courier.run(partial(_wind_down, running.parts))
        finally:
            self._leave(patience=0.0)

    def abort(self) -> None:
        """Stop serving at once, without the other ranks. Readers get an error or a whole version, never a mix."""
        serves_live_weights = self.config.staging == "in_place"  # The caller may overwrite them once this returns.
        self._leave(patience=min(self.config.timeout, _PARTING_SECONDS) if serves_live_weights else 0.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self.abort()

    # For the engines' hooks.

    def attach(self, binding: Callable[[], Binding], *, saves: bool = True) -> str | None:
        """`bind`, given a function that traces the model. An error in it on any rank is raised on all.

        `saves` is false if the engine will save no checkpoint, which a reader that asks for them is then told.
        """
        if self._bound:
            raise MxError("this publisher is already bound; make a new one to publish other tensors")
        if not self.config.enabled:
            self._bound = True
            return None
        with ExitStack() as resources:
            parts = startup.start(self.config, self._group, binding, resources, saves=saves)
            self._running = _Running(
                parts, Rounds(self.config, parts), Courier(self.config.timeout), resources.pop_all()
            )
        self._bound = True
        self._pid = os.getpid()
        atexit.register(self.abort)  # A container may not outlive its main process, so this cannot be left to a shell.
        self.stats.bytes = parts.shards.nbytes if parts.shards else 0
        return parts.shards.slot_id if parts.shards else None

    def attempt(self, request: Request) -> Attempt:
        """`publish`, raising only what must stop a job. A step also waits for readers if `max_lag_steps` is set."""
        if not self.config.enabled:
            return Attempt(error=request.problem)
        running = self._open_run()
        try:
            job = partial(self._attempt, running.rounds, request)
            attempt = running.courier.run(job, needed=running.rounds.needs_caller(request))
        except BaseException:
            self._release_orphan()
            running.courier.afterwards(self._release_orphan)  # The job may not have got as far yet.
            raise
        if shards := running.parts.shards:
            self.stats.changed_share = shards.deltas.changed_share
            self.stats.bytes_saved = shards.deltas.bytes_saved
        if attempt.skipped and running.parts.ranks.rank == 0:
            self.warn(f"Skipped publishing step {request.step}: {attempt.skipped}")
        return attempt

    def pace(self, step: int) -> None:
        """Wait until readers are within `max_lag_steps` of a step that is not published, if that is set."""
        if self.config.enabled and self.config.max_lag_steps is not None:
            running = self._open_run()
            running.courier.run(partial(running.rounds.pace, step - self.config.max_lag_steps))

    def warn(self, message: str) -> None:
        """For what may go wrong at every step."""
        if not self._quiet.left():
            self._quiet = Deadline(WARNING_INTERVAL)
            logger.warning("%s (%d skipped and %d failed so far)", message, self.stats.skips, self.stats.failures)

    # The rest is private.

    def _attempt(self, rounds: Rounds, request: Request, caller: Caller) -> Attempt:
        if self._unreleased is not None:
            problem = "staging=in_place serves the live weights: call release() on the last publication first"
            request = request._replace(problem=MxError(problem))
        outcome = rounds.run(request, caller)
        attempt = self._account(request, outcome)
        caller.excuse()
        lag = self.config.max_lag_steps
        refused_on_all_ranks = outcome.decision is None and not isinstance(outcome.error, PublishError | WaitTimeout)
        if lag is None or request.reason.repeats_a_step or refused_on_all_ranks:
            return attempt
        try:
            rounds.pace(request.step - lag, caller)  # Also after a failure, which the other ranks may not know of.
        except CollectiveError:
            raise
        except MxError as error:
            self._release_orphan()
            return attempt._replace(lag_error=error)
        return attempt

    def _account(self, request: Request, outcome: Round) -> Attempt:
        decision = outcome.decision
        if decision is None:
            self.stats.failures += 1
            return Attempt(error=outcome.error)
        self.stats.failures += decision.failures
        self.stats.skips += bool(decision.skipped)
        attempt = Attempt(None, decision.skipped, outcome.error, decision.last_failure)
        if decision.action is Action.NOTHING:
            return attempt
        self.stats.version = decision.number
        self.stats.blocked_seconds = outcome.blocked_seconds
        if outcome.error:
            return attempt
        if self.config.staging == "in_place":
            self._unreleased = decision.number
        pending = Pending(partial(self._wait, decision.number), partial(self._release, decision.number))
        return attempt._replace(publication=Publication(request.step, decision.version_id, pending))

    def _wait(self, number: int, timeout: float | None) -> run_pb2.OutcomeReply:
        deadline = Deadline(self.config.timeout if timeout is None else timeout)
        return self._open_run().parts.link.outcome(number, deadline, freed=False)

    def _release(self, number: int) -> None:
        if (running := self._own_run()) is None:
            return
        parts = running.parts
        if parts.ranks.rank == 0:
            parts.link.release(number)
            parts.link.outcome(number, Deadline(self.config.timeout), freed=True)
        elif self.config.staging == "in_place":
            parts.link.outcome(number, Deadline(self.config.timeout + LONG_POLL), freed=True)
        if self._unreleased == number:
            self._stop_vouching(parts)

    def _release_orphan(self) -> None:
        """A caller that gets an error has no publication to release, and may change the live weights at once."""
        if self.config.staging != "in_place" or (running := self._running) is None:
            return
        number = self._unreleased
        self._stop_vouching(running.parts)
        if number is not None:
            with suppress(MxError):
                running.parts.link.release(number)

    def _stop_vouching(self, parts: Parts) -> None:
        if parts.shards:
            parts.shards.forget()
        self._unreleased = None

    def _own_run(self) -> _Running | None:
        """A forked child has this object, but none of its threads, and must not speak for its parent."""
        return self._running if os.getpid() == self._pid else None

    def _open_run(self) -> _Running:
        if running := self._own_run():
            return running
        if self._running:
            raise MxError("this publisher was bound in the parent process, and cannot be used after a fork")
        raise MxError("this publisher is closed" if self._bound else "call bind before publish")

    def _leave(self, patience: float) -> None:
        self._bound = True
        if self._own_run() is None:
            return
        with self._leaving:
            running = self._running
            self._running = None
        if running is None:
            return
        atexit.unregister(self.abort)
        with ExitStack() as last:
            last.callback(running.parts.staging.close)
            last.callback(running.rounds.close)
            last.callback(running.courier.close)
            last.enter_context(running.resources)
            _retire(running.parts, Deadline(patience))


def _wind_down(parts: Parts, caller: Caller) -> None:
    """Rank 0 keeps its services until the others have left, since it may host the control plane."""

    def drain() -> bool:
        assert parts.leadership
        return parts.leadership.leader.drain(caller.deadline())

    parts.ranks.together(lambda: None)
    drained = False
    while not drained:
        drained = parts.ranks.lead(drain, bool)
    parts.ranks.together(lambda: _retire(parts, Deadline(0)))


def _retire(parts: Parts, patience: Deadline) -> None:
    """Leave nothing READY. It does nothing the second time."""
    if parts.leadership:
        parts.leadership.retire()
    if parts.shards and (version_ids := parts.shards.withdraw()):
        slot_id = parts.shards.slot_id
        if leased := parting.retire_shards(parts.control, slot_id, version_ids, patience):
            parting.keep_while_leased(parts.staging.served, parts.control, slot_id, leased)
