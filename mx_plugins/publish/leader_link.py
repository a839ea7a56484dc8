"""What any rank tells and asks rank 0, outside the collectives."""

from contextlib import suppress

from mx_plugins.errors import MxError, WaitTimeout
from mx_plugins.protocol import run_pb2
from mx_plugins.protocol.control import CALL_TIMEOUT
from mx_plugins.protocol.rpc import RUN, Client, RpcError
from mx_plugins.protocol.timing import Deadline, Reminder
from mx_plugins.publish.coordinator import Coordinator
from mx_plugins.publish.versions import Fault

_POLL = 2.0
"""Short enough for a reminder to know whom the wait is for."""


class LeaderLink:
    """`coordinator` is given on rank 0, whose news then needs no call."""

    def __init__(
        self, endpoint: str, secret: str, rank: int, coordinator: Coordinator | None, reminder: Reminder
    ) -> None:
        self._client = Client(RUN, endpoint)
        self._secret = secret
        self._rank = rank
        self._coordinator = coordinator
        self._reminder = reminder
        self._closed = False

    def _settle(self, version_id: str, fault: Fault) -> None:
        """Rank 0's inspections make up for a lost call."""
        with suppress(RpcError):
            self._client.call(
                "Settle",
                CALL_TIMEOUT,
                secret=self._secret,
                version_id=version_id,
                rank=self._rank,
                error=fault.message,
                lost=fault.lost,
            )

    def copied(self, version_id: str) -> None:
        if self._coordinator:
            self._coordinator.note_copied(version_id)

    def blocked(self, version_id: str, seconds: float) -> None:
        if self._coordinator:
            self._coordinator.note_blocked(version_id, seconds)

    def ready(self, version_id: str) -> None:
        if self._coordinator:
            self._coordinator.note_ready(version_id)
        else:
            self._settle(version_id, Fault(""))

    def failed(self, version_id: str, fault: Fault) -> None:
        if self._coordinator:
            self._coordinator.note_fault(version_id, self._rank, fault)
        else:
            self._settle(version_id, fault)

    def pin(self, version_id: str, buffer: int) -> None:
        """Raises unless a stock reader may have this version's addresses."""
        self._client.call("Pin", CALL_TIMEOUT, secret=self._secret, version_id=version_id, buffer=buffer)

    def restarted(self) -> None:
        self._client.call("Restarted", CALL_TIMEOUT, secret=self._secret)

    def release(self, number: int) -> None:
        self._client.call("Release", CALL_TIMEOUT, secret=self._secret, number=number)

    def outcome(self, number: int, deadline: Deadline, *, freed: bool) -> run_pb2.OutcomeReply:
        """Wait until a snapshot is READY or has failed or, with `freed`, until no reader is left on it."""
        awaited = "rank 0"
        with self._reminder.during(lambda: f"Still waiting for {awaited}"):
            for _ in deadline.attempts():
                if self._closed:
                    raise MxError("this publisher is closed")
                wait = deadline.left(_POLL)
                reply: run_pb2.OutcomeReply = self._client.call(
                    "Outcome", wait + CALL_TIMEOUT, secret=self._secret, number=number, freed=freed, wait_seconds=wait
                )
                if reply.reached:
                    return reply
                awaited = reply.waiting_for
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {awaited}")

    def close(self) -> None:
        self._closed = True
        self._client.close()
