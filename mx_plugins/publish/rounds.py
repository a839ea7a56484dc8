"""One publish, as one rank goes through it. Every rank sends and receives the same messages, whatever fails."""

import time
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, MismatchError, MxError, PublishError, WaitTimeout, describe
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.collectives import CollectiveError
from mx_plugins.publish.first_checks import FirstChecks
from mx_plugins.publish.leader import Busy, Leader
from mx_plugins.publish.shard_server import fault_of
from mx_plugins.publish.startup import Parts
from mx_plugins.publish.threads import Caller, Worker
from mx_plugins.publish.versions import Fault, Request, Version

T = TypeVar("T")

MAX_ID_BYTES = 4000


class Action(Enum):
    """What rank 0 has the ranks do."""

    NOTHING = auto()
    """The step is skipped, or is published already."""
    REHEARSE = auto()
    """Check the live weights, since copying them would overwrite the newest version."""
    STAGE = auto()
    """Copy the weights, and offer them."""
    STAGE_ONLY = auto()
    """Copy them. Rank 0 will say where to offer them from."""
    REFUSED = auto()
    """The version has failed already, in the rehearsal."""


class Decision(NamedTuple):
    """What rank 0 tells the others at each publish."""

    action: Action
    number: int = 0
    version_id: str = ""
    buffer: int = 0
    step: int = 0
    skipped: str = ""
    failures: int = 0
    """Of earlier versions, since the last decision."""
    last_failure: str = ""


class Round(NamedTuple):
    """What came of a publish on this rank."""

    decision: Decision | None
    """None if rank 0 could make none."""
    error: Exception | None
    blocked_seconds: float


class Rounds:
    """Runs on the courier's thread, and has the caller's do whatever touches the model.

    1. Rank 0 waits if kept checkpoints leave no buffer, and picks one. If only the newest version's is left, all ranks
       first rehearse.
    2. Each rank enqueues its copy on the training stream. At a job's start they also run the checks.
    3. In the background each waits for its copy, checks it, and records its shard.
    """

    def __init__(self, config: PublishConfig, parts: Parts) -> None:
        self._parts = parts
        self._checks = FirstChecks(config, parts.ranks, parts.binding, parts.staging)
        # Two threads, so that a control plane which hangs does not hide that a copy has completed.
        self._checker = Worker("mx-publish-check")
        self._offerer = Worker("mx-publish-offer")

    @property
    def _leader(self) -> Leader:
        assert self._parts.leadership
        return self._parts.leadership.leader

    def needs_caller(self, request: Request) -> bool:
        """Whether the model's part may run the engine's collectives, which no rank may leave out."""
        return self._parts.ranks.size > 1 and (bool(self._parts.binding.collectives) or self._checks.are_due(request))

    def run(self, request: Request, caller: Caller) -> Round:
        """Raises only what stops the job: `CollectiveError` and `MismatchError`."""
        started = time.perf_counter()
        leadership = self._parts.leadership
        if leadership is None or request.problem:
            return self._run(request, caller, started)
        holds = leadership.holds
        holds.begin(request)
        error = "the job has failed"
        try:
            patience = caller.deadline()
            if not holds.wait_for_room(request, patience) and not caller.interrupted:
                holds.make_room(request, patience.seconds)
            outcome = self._run(request, caller, started)
            error = describe(outcome.error) if outcome.error else ""
            return outcome
        finally:
            holds.end(error)

    def _run(self, request: Request, caller: Caller, started: float) -> Round:
        deadline = caller.deadline()
        failure = None
        try:
            decision = self._parts.ranks.lead(_unless_interrupted(caller, self._decide, request, deadline), Decision)
            if decision.action is Action.REHEARSE:
                decision, failure = self._rehearse(request, caller, deadline)
        except CollectiveError:
            raise
        except MxError as error:
            return Round(None, error, time.perf_counter() - started)
        if decision.action in (Action.STAGE, Action.STAGE_ONLY):
            failure = self._stage(request._replace(step=decision.step), decision, caller, started)
        return Round(decision, request.problem or failure, time.perf_counter() - started)

    def pace(self, oldest_step: int, caller: Caller) -> None:
        """Wait until readers have installed this step or a later one."""

        def wait() -> None:
            self._leader.wait_for_readers(oldest_step, caller.deadline())

        self._parts.ranks.lead(_unless_interrupted(caller, wait), None)

    # Rank 0's part.

    def _decide(self, request: Request, deadline: Deadline) -> Decision:
        if request.problem:
            raise request.problem
        uid = request.driver_version
        if uid is not None and not (isinstance(uid, str) and 0 < len(uid.encode(errors="replace")) <= MAX_ID_BYTES):
            raise ConfigError(f"version_id must be text of up to {MAX_ID_BYTES} bytes, not {uid!r:.80}")
        if self._leader.is_needless(request, deadline):
            return self._with_failures(Decision(Action.NOTHING))

        def reserve() -> Version | None:
            self._leader.check_driver_version(request, deadline)
            return self._leader.reserve(request, deadline, rehearsed=False)

        return self._decision(request, reserve)

    def _decision(self, request: Request, reserve: Callable[[], Version | None]) -> Decision:
        assert self._parts.leadership
        try:
            version = reserve()
        except Busy as reason:
            return self._with_failures(Decision(Action.NOTHING, skipped=str(reason)))
        if version is None:
            return Decision(Action.REHEARSE)
        if request.driver_version:
            self._parts.leadership.note_driver_version()
        if version.buffer is None:
            return self._with_failures(Decision(Action.REFUSED, version.number, version.version_id))
        action = Action.STAGE if version.move_to is None else Action.STAGE_ONLY
        return self._with_failures(Decision(action, version.number, version.version_id, version.buffer, version.step))

    def _with_failures(self, decision: Decision) -> Decision:
        failures = self._leader.take_failures(but_not=decision.number)
        return decision._replace(failures=len(failures), last_failure=failures[-1]) if failures else decision

    # Every rank's part.

    def _rehearse(self, request: Request, caller: Caller, deadline: Deadline) -> tuple[Decision, Exception | None]:
        def reserve() -> Version | None:
            return self._leader.reserve(request, deadline, rehearsed=True)

        ranks = self._parts.ranks
        failure = _failure_of(lambda: caller.call(self._parts.staging.rehearse)) or request.problem
        if ranks.all_true(failure is None):
            return ranks.lead(_unless_interrupted(caller, self._decision, request, reserve), Decision), None

        def refuse(messages: list[str]) -> list[Decision]:
            faults = {rank: Fault(message) for rank, message in enumerate(messages) if message}
            return [self._decision(request, lambda: self._leader.refuse(request, faults, deadline))] * ranks.size

        decision = ranks.exchange(lambda: describe(failure) if failure else "", str, refuse, Decision)
        # NaN is the version's failure, as it is when the background check finds it.
        return decision, None if isinstance(failure, PublishError) else failure

    def _stage(self, request: Request, decision: Decision, caller: Caller, started: float) -> Exception | None:
        parts = self._parts
        if parts.shards:
            parts.shards.begin(decision.buffer, decision.number, request.step)
        finish = None
        failure: Exception | None = None
        try:
            finish = caller.call(lambda: parts.staging.snapshot(decision.buffer))
            if request.problem:
                raise request.problem
            if request.driver_version not in (None, decision.version_id):
                given = f"rank {parts.ranks.rank} was given {request.driver_version!r:.200}"
                raise ConfigError(f"{given}, but rank 0 {decision.version_id}")
        except Exception as error:
            failure = error
        # A rank that could not read its tensors must not enter the engine's collectives, so then none does.
        if self._checks.are_due(request) and not isinstance(failure, CollectiveError):
            try:
                if parts.ranks.all_true(failure is None):
                    self._checks.run(request, decision.buffer, caller.call)
            except MxError as error:
                failure = error
        parts.link.blocked(decision.version_id, time.perf_counter() - started)
        self._checker.submit(self._complete, decision, finish, failure)
        if isinstance(failure, CollectiveError | MismatchError):
            raise failure
        return failure

    def _complete(self, decision: Decision, finish: Callable[[], None] | None, failure: Exception | None) -> None:
        parts = self._parts
        if finish is not None and failure is None:
            try:
                with parts.staging.side_stream():
                    finish()
            except Exception as error:
                failure = error
        if parts.shards:
            parts.shards.finish(decision.number, describe(failure) if failure else "")
        if failure is not None:
            parts.link.failed(decision.version_id, Fault(describe(failure)))
            return
        parts.link.copied(decision.version_id)
        self._offerer.submit(self._offer, decision)

    def _offer(self, decision: Decision) -> None:
        shards = self._parts.shards
        if shards is None:
            return
        try:
            if decision.action is Action.STAGE and shards.offer(decision.version_id, decision.number, decision.buffer):
                self._parts.link.ready(decision.version_id)
        except Exception as error:
            self._parts.link.failed(decision.version_id, fault_of(error))

    def close(self) -> None:
        self._checker.close()
        self._offerer.close()


def _unless_interrupted(caller: Caller, action: Callable[..., T], *args: object) -> Callable[[], T]:
    """An interrupt ends rank 0's waits, which the other ranks must not take for a timeout."""

    def run() -> T:
        try:
            return action(*args)
        except WaitTimeout:
            if caller.interrupted:
                raise PublishError("rank 0 was interrupted") from None
            raise

    return run


def _failure_of(action: Callable[[], None]) -> Exception | None:
    try:
        action()
    except CollectiveError:
        raise
    except Exception as error:
        return error
    return None
