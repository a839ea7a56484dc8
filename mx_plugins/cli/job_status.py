"""A running job's state, as its rank 0 and the control plane know it."""

from contextlib import closing

from msgspec import Struct

from mx_plugins.errors import MxError
from mx_plugins.protocol import run_pb2, runs
from mx_plugins.protocol.address import unreachable_hint
from mx_plugins.protocol.control import CALL_TIMEOUT, Control
from mx_plugins.protocol.rpc import RUN, Client, RpcError


class Version(Struct):
    """A version that has a buffer, or the newest one."""

    id: str
    step: int
    age_seconds: float
    state: str
    error: str
    held_by: list[str]
    missing_slots: dict[str, int]
    """Each with a rank that should serve it."""


class Reader(Struct):
    """A follower, or a reader that was heard from lately."""

    id: str
    following: bool
    step: int | None
    silent_seconds: float
    error: str
    pause_seconds: float | None
    """How long its last swap stopped it, if it is a server."""
    bytes_read: int
    """For its last version, as are the next two."""
    bytes_saved: int
    changed_share: float | None
    """None if it was read in full."""
    checkpoints: bool
    """It follows checkpoints, and not steps."""


class Status(Struct):
    """What `mx-plugins status --json` prints."""

    model_name: str
    run_id: str
    endpoint: str
    slots: int
    newest: Version | None
    versions: list[Version]
    readers: list[Reader]
    skips: int
    last_skip: str
    failures: int
    last_failure: str
    waiting_for: str
    """Whom the trainer is waiting for under `max_lag_steps` or to read a checkpoint, if anyone."""


def read_status(control: Control) -> Status:
    run = runs.newest_run(control)
    if run is None or run.closed:
        raise MxError(runs.absence(control, run))
    with closing(Client(RUN, run.endpoint)) as client:
        try:
            reply = client.call("Status", CALL_TIMEOUT, run_id=run.run_id)
        except RpcError as error:
            hint = unreachable_hint(run.endpoint, control.address)
            raise MxError(f"the run {run.run_id} has died, hangs or cannot be reached: {error}{hint}") from None

    def version(each: run_pb2.VersionStatus) -> Version:
        missing = control.missing_slots(each.id, reply.slots) if each.state in ("staging", "failed") else {}
        return Version(each.id, each.step, each.age_seconds, each.state, each.error, list(each.held_by), missing)

    def reader(each: run_pb2.ReaderStatus) -> Reader:
        step = each.step if each.HasField("step") else None
        last = each.last_read
        share = last.changed_share if last.HasField("changed_share") else None
        pause = each.pause_seconds or None
        return Reader(
            each.id,
            each.following,
            step,
            each.silent_seconds,
            each.error,
            pause,
            last.bytes_read,
            last.bytes_saved,
            share,
            each.checkpoints,
        )

    return Status(
        control.model_name,
        run.run_id,
        run.endpoint,
        len(reply.slots),
        version(reply.newest) if reply.HasField("newest") else None,
        [version(each) for each in reply.versions],
        [reader(each) for each in reply.readers],
        reply.skips,
        reply.last_skip,
        reply.failures,
        reply.last_failure,
        reply.waiting_for,
    )
