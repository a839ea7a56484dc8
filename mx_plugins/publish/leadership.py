"""What rank 0 runs beyond the other ranks, started and stopped in order."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from mx_plugins.errors import MxError
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.polling import PollingServer
from mx_plugins.protocol.rpc import RUN
from mx_plugins.protocol.timing import Reminder
from mx_plugins.publish.checkpoint_holds import CheckpointHolds
from mx_plugins.publish.coordinator import Coordinator
from mx_plugins.publish.crash_cleanup import CrashCleanup
from mx_plugins.publish.keeper import Keeper
from mx_plugins.publish.leader import Leader
from mx_plugins.publish.rank_calls import RankCalls, SlotHolder
from mx_plugins.publish.run_record import PARTING_TIMEOUT, RunRecord
from mx_plugins.publish.run_service import Run, RunService


class Leadership:
    """Constructing it announces the run. `outlived` tells that the control plane does not end with this process."""

    def __init__(
        self,
        *,
        control: Control,
        host: str,
        run_id: str,
        secret: str,
        holders: Sequence[SlotHolder],
        shards: Sequence[Sequence[pb.Shard]],
        buffers: int,
        interval: float,
        timeout: float,
        reminder: Reminder,
        outlived: bool,
        publishes_steps: bool,
        no_checkpoints: str,
    ) -> None:
        self.coordinator = Coordinator(buffers, no_checkpoints)
        self.holds = CheckpointHolds(self.coordinator, reminder, publishes_steps=publishes_steps)
        self._run: Run | None = None
        self._cleanup: CrashCleanup | None = None
        with ExitStack() as resources:
            server = resources.enter_context(closing(PollingServer(host, RUN, RunService(run_id, lambda: self._run))))
            self.endpoint = server.address
            with reminder.during(lambda: f"Still waiting for the last run of {control.model_name!r} to answer"):
                self._record = RunRecord(control, run_id, self.endpoint, holders, timeout)
            ranks = resources.enter_context(closing(RankCalls(holders, secret)))
            self._keeper = Keeper(self.coordinator, self._record, ranks, interval, timeout)
            self.leader = Leader(self.coordinator, self._keeper, self._record, reminder, self.holds)
            self._run = Run(
                secret, self.coordinator, self._keeper, self.leader, self.holds, self._record.slot_ranks, shards
            )
            if outlived:
                self._cleanup = CrashCleanup(control.address, control.model_name, run_id)
                resources.callback(self._cleanup.dismiss)
            self._keeper.do_round(inspect=False)
            self._keeper.start()
            self._resources = resources.pop_all()

    def note_driver_version(self) -> None:
        """An orchestrator's ids follow no pattern, so whoever cleans up after a crash must be told them."""
        if self._cleanup:
            self._cleanup.watch(self._keeper.unretired_ids())

    def retire(self) -> None:
        """Leave nothing READY, and mark the run as over."""
        if self._keeper.stopped:
            return
        self._keeper.stop()
        self._keeper.join(PARTING_TIMEOUT)
        with suppress(MxError):
            self._record.close(self._keeper.unretired_ids())

    def close(self) -> None:
        self._run = None
        self._keeper.stop()
        self.coordinator.followers.hang_up()
        self.coordinator.notify()
        self._resources.close()
        self._keeper.join(PARTING_TIMEOUT)
