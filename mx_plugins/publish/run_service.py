"""The gRPC face of the coordinator and its followers. It keeps no state, and its waits take no thread."""

import asyncio
import hmac
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from mx_plugins.errors import listing
from mx_plugins.protocol import refit_pb2
from mx_plugins.protocol import run_pb2 as pb
from mx_plugins.protocol.rpc import Code, RpcError
from mx_plugins.protocol.runs import NameTaken
from mx_plugins.protocol.timing import LONG_POLL, Deadline
from mx_plugins.publish.checkpoint_holds import MOST_NAMED, CheckpointHolds
from mx_plugins.publish.coordinator import Coordinator
from mx_plugins.publish.followers import Poll
from mx_plugins.publish.keeper import Keeper
from mx_plugins.publish.leader import Leader
from mx_plugins.publish.versions import PENDING, Fault, State, Version

T = TypeVar("T")


class Run(NamedTuple):
    """What the service speaks for."""

    secret: str
    coordinator: Coordinator
    keeper: Keeper
    leader: Leader
    holds: CheckpointHolds
    slot_ranks: Mapping[str, int]
    shards: Sequence[Sequence[refit_pb2.Shard]]
    """For each buffer, every slot's shard record without its version id. Empty if readers must list them."""


def check_secret(sent: str, secret: str) -> None:
    if not hmac.compare_digest(sent.encode(), secret.encode()):
        raise RpcError(Code.PERMISSION_DENIED, "only this run's ranks may make this call")


class _Signal:
    """Wakes a coroutine from any thread."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()

    def send(self) -> None:
        self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
        self._event.clear()


def _bounded(seconds: float) -> float:
    return min(seconds, LONG_POLL) if seconds > 0 else 0.0


async def _look_until(
    coordinator: Coordinator, look: Callable[[], T], is_news: Callable[[T], object], seconds: float
) -> T:
    """Call `look` now and at each change, until it returns news or the time is up."""
    signal = _Signal()
    deadline = Deadline(_bounded(seconds))
    coordinator.watch(signal.send)
    try:
        while not is_news(found := look()) and deadline.left():
            await signal.wait(deadline.left())
        return found
    finally:
        coordinator.unwatch(signal.send)


class RunService:
    """`current` gives the run once it is announced, and None before that and after it has closed."""

    def __init__(self, run_id: str, current: Callable[[], Run | None]) -> None:
        self._run_id = run_id
        self._current = current

    def _for_reader(self, run_id: str) -> Run:
        run = self._current()
        if run is None or run_id != self._run_id:
            raise RpcError(Code.NOT_FOUND, f"the run {run_id} is over")
        if isinstance(run.keeper.outage, NameTaken):
            raise RpcError(Code.NOT_FOUND, f"the run {run_id} has stopped publishing: {run.keeper.outage}")
        return run

    def _for_rank(self, secret: str) -> Run:
        run = self._current()
        if run is None:
            raise RpcError(Code.NOT_FOUND, "the run is over")
        check_secret(secret, run.secret)
        return run

    async def Next(self, request: pb.NextRequest) -> pb.NextReply:
        run = self._for_reader(request.run_id)
        followers = run.coordinator.followers
        signal = _Signal()
        poll = Poll(request, signal.send)
        try:
            if not followers.begin_poll(poll):
                await signal.wait(_bounded(request.wait_seconds))
        finally:
            version = followers.end_poll(poll)
        if version is None:
            return pb.NextReply(ended=followers.tell_end(request.reader.id))
        return _offer(run, version)

    async def NextCheckpoint(self, request: pb.NextRequest) -> pb.NextReply:
        coordinator = self._for_reader(request.run_id).coordinator
        if refusal := coordinator.checkpoints.refusal:
            return pb.NextReply(refusal=refusal)
        coordinator.followers.report(request.reader, release_hold=True)
        return await _look_until(
            coordinator,
            lambda: _next_checkpoint(self._for_reader(request.run_id), request),
            lambda reply: reply.version_id or reply.missed or reply.ended,
            request.wait_seconds,
        )

    async def Saved(self, request: pb.SavedRequest) -> pb.SavedReply:
        return await _look_until(
            self._for_reader(request.run_id).coordinator,
            lambda: _saved(self._for_reader(request.run_id).coordinator, request.known),
            lambda reply: reply.steps or reply.closing != request.knows_closing,
            request.wait_seconds,
        )

    async def Report(self, request: pb.ReportRequest) -> pb.ReportReply:
        if not request.reader.id and request.run_id == self._run_id:
            return pb.ReportReply()  # A rival job may ask as soon as the run is announced.
        followers = self._for_reader(request.run_id).coordinator.followers
        installed = followers.report(request.reader, release_hold=request.release_hold)
        return pb.ReportReply(ended=followers.tell_end(request.reader.id), step=installed.step if installed else None)

    async def Status(self, request: pb.StatusRequest) -> pb.StatusReply:
        run = self._for_reader(request.run_id)
        coordinator = run.coordinator
        history = coordinator.history
        with coordinator.changed:
            versions = {version.version_id: _status(version, run.leader) for version in coordinator.versions()}
            newest = history.last_good and history.find(history.last_good.number)
            return pb.StatusReply(
                newest=_status(newest, run.leader) if newest else None,
                versions=versions.values(),
                readers=coordinator.followers.statuses(),
                slots=run.slot_ranks,
                skips=history.skips,
                last_skip=history.last_skip,
                failures=history.failures,
                last_failure=history.last_failure,
                waiting_for=listing(run.leader.lagging()),
            )

    async def Settle(self, request: pb.SettleRequest) -> pb.Empty:
        coordinator = self._for_rank(request.secret).coordinator
        if request.error:
            coordinator.note_fault(request.version_id, request.rank, Fault(request.error, request.lost))
        else:
            coordinator.note_ready(request.version_id)
        return pb.Empty()

    async def Outcome(self, request: pb.OutcomeRequest) -> pb.OutcomeReply:
        run = self._for_rank(request.secret)
        return await _look_until(
            run.coordinator, lambda: _outcome(run, request), lambda reply: reply.reached, request.wait_seconds
        )

    async def Release(self, request: pb.ReleaseRequest) -> pb.Empty:
        self._for_rank(request.secret).coordinator.release(request.number)
        return pb.Empty()

    async def Pin(self, request: pb.PinRequest) -> pb.Empty:
        if not self._for_rank(request.secret).coordinator.pin(request.version_id, request.buffer):
            raise RpcError(Code.NOT_FOUND, f"{request.version_id} has been retired")
        return pb.Empty()

    async def Restarted(self, request: pb.RestartedRequest) -> pb.Empty:
        self._for_rank(request.secret).coordinator.note_new_manifests()
        return pb.Empty()


def _offer(run: Run, version: Version) -> pb.NextReply:
    reply = pb.NextReply(version_id=version.version_id, step=version.step, trainer_seconds=version.trainer_seconds)
    with run.coordinator.changed:
        if checkpoint := run.coordinator.checkpoints.of_snapshot(version.number):
            reply.checkpoint = checkpoint.index
    if run.shards and run.coordinator.manifests_as_bound and version.buffer is not None:
        listed = refit_pb2.ListShardsReply(shards=run.shards[version.buffer])
        for shard in listed.shards:
            shard.version_id = version.version_id
        reply.shards = listed.SerializeToString()
        reply.slots.extend(sorted(run.slot_ranks))
    return reply


def _next_checkpoint(run: Run, request: pb.NextRequest) -> pb.NextReply:
    missed, version = run.holds.next_turn(request)
    reply = _offer(run, version) if version else pb.NextReply()
    reply.missed.extend(missed)
    if not version and not missed:
        reply.ended = run.coordinator.followers.tell_end(request.reader.id)
    return reply


def _saved(coordinator: Coordinator, known: int) -> pb.SavedReply:
    with coordinator.changed:
        steps = [checkpoint.step for checkpoint in coordinator.checkpoints.after(known, MOST_NAMED)]
        closing = coordinator.followers.ended
        last = coordinator.history.last_good
        return pb.SavedReply(steps=steps, closing=closing, last_step=last.step if closing and last else None)


def _outcome(run: Run, request: pb.OutcomeRequest) -> pb.OutcomeReply:
    coordinator = run.coordinator
    with coordinator.changed:
        latest = coordinator.history.find(request.number)
        if latest is None:
            raise RpcError(Code.NOT_FOUND, f"snapshot {request.number} is older than those that are remembered")
        candidates = coordinator.expected() + (coordinator.versions() if request.freed else [])
        awaited = [version for version in candidates if version.number == request.number]
        waiting_for = str(run.keeper.outage or run.leader.describe_holders(awaited)) if awaited else ""
    return pb.OutcomeReply(
        reached=not awaited, error=latest.error, version_id=latest.version_id, waiting_for=waiting_for
    )


def _status(version: Version, leader: Leader) -> pb.VersionStatus:
    if version.error:
        state = "failed"
    elif version.state in PENDING:
        state = "staging"
    else:
        state = "ready" if version.state is State.READY else "retired"
    return pb.VersionStatus(
        id=version.version_id,
        step=version.step,
        age_seconds=time.monotonic() - version.snapshot.taken,
        state=state,
        error=version.error,
        held_by=[] if version.state in (*PENDING, State.FREED) else leader.holders(version),
    )
