"""Any interleaving of publishes, leases, expiry, lost answers and restarts, against the embedded server's rules."""

from contextlib import suppress
from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mx_plugins import MxError
from mx_plugins.protocol import control, runs, server
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import CONTROL, Code, RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.board import Board
from mx_plugins.publish.lifecycle import Busy, Lifecycle
from mx_plugins.subscribe.lease import Lease

RANKS, READERS = st.integers(0, 1), st.integers(0, 2)


class Machine(RuleBasedStateMachine):
    """`self.bytes` stands for each buffer's memory. Calls go straight to the service, and time is a number."""

    def call(self, method, timeout, *, wait_for_peer=False, **fields):
        request = getattr(pb, CONTROL.descriptor.methods_by_name[method].input_type.name)(**fields)
        fault = self.faults.pop(0) if self.faults else None
        reply = None if fault == "request" else getattr(self.service, method)(request)
        if fault:
            raise RpcError(Code.DEADLINE_EXCEEDED, f"the {fault} was lost")
        return type(reply).FromString(reply.SerializeToString())

    def client(self, role):
        with patch.object(control, "Client", lambda *_: self):
            return control.Control("here", "m", role, "test")

    @initialize(buffers=st.integers(1, 3))
    def start(self, buffers):
        self.now, self.service, self.faults = 0, server.RefitService(), []
        self.patches = [
            patch.object(server, "_now", lambda plus_seconds=0: 1 + 1000 * (self.now + plus_seconds)),
            patch.object(server, "RETIRED_VERSIONS_KEPT", 3),
            patch("mx_plugins.subscribe.lease.time", monotonic=lambda: self.now),
            patch.object(runs, "_is_alive", lambda *_: False),
        ]
        for each in self.patches:
            each.start()
        self.ranks = [self.client(pb.TRAINER) for _ in range(2)]
        self.leases = [Lease(self.client(pb.GENERATOR), 30) for _ in range(3)]
        workers = {f"slot{rank}": (rank, each.worker_id) for rank, each in enumerate(self.ranks)}
        self.board = Board("run")
        self.lifecycle = Lifecycle(self.ranks[0], self.board, "here:1", workers, buffers, 1000)
        self.bytes, self.buffer_of, self.unstaged, self.reads = [None] * buffers, {}, [[], []], {}

    @rule(staged=st.booleans())
    def publish(self, staged):
        with suppress(Busy):
            version, buffer = self.lifecycle.start_now(len(self.buffer_of))
            assert version.version_id not in self.buffer_of
            if old := self.service._entries.get(self.bytes[buffer]):
                assert old.version.state == pb.RELEASING and not old.live_leases()
            self.bytes[buffer], self.buffer_of[version.version_id] = version.version_id, buffer
            for rank in range(2):
                self.unstaged[rank].append(version)
                if staged:
                    self.stage(rank, False)

    @precondition(lambda self: any(self.unstaged))
    @rule(rank=RANKS, fails=st.booleans())
    def stage(self, rank, fails):
        for version in self.unstaged[rank][:1]:
            fields = {"worker_id": self.ranks[rank].worker_id, "manifest_digest": "d", "manifest_endpoint": "e"}
            shard = pb.Shard(version_id=self.unstaged[rank].pop(0).version_id, source_slot_id=f"slot{rank}", **fields)
            try:
                if fails or self.ranks[rank].create_shard(shard):
                    self.board.settle(version, "NaN" * fails)
            except RpcError as error:
                self.board.settle(version, str(error))

    @precondition(lambda self: self.buffer_of)
    @rule(reader=READERS, age=st.integers(1, 3))
    def begin_read(self, reader, age):
        uid = list(self.buffer_of)[-age:][0]
        with suppress(RpcError):
            if reader not in self.reads and self.leases[reader].take(uid, 1):
                self.reads[reader] = uid

    @precondition(lambda self: self.reads)
    @rule(reader=READERS)
    def renew(self, reader):
        with suppress(RpcError):
            self.leases[reader].renew()

    @precondition(lambda self: self.reads)
    @rule(reader=READERS)
    def end_read(self, reader):
        with suppress(RpcError):
            if (uid := self.reads.pop(reader, None)) and self.leases[reader].release(1):
                assert self.bytes[self.buffer_of[uid]] == uid

    @rule(seconds=st.sampled_from([20, 31, 91]))
    def wait(self, seconds):
        self.now += seconds

    @rule()
    def heartbeat(self):
        with suppress(MxError):
            for rank in self.ranks:
                rank.register()
            self.lifecycle.maintain()

    @precondition(lambda self: self.lifecycle.last)
    @rule()
    def release(self):
        with suppress(MxError):
            self.lifecycle.free(self.lifecycle.last.number, Deadline(0))
            entry = self.service._entries.get(self.lifecycle.last.version_id)
            assert entry is None or not entry.live_leases()

    @rule(after=st.integers(0, 3), lost=st.sampled_from(["request", "answer"]))
    def lose_a_message(self, after, lost):
        self.faults = [None] * after + [lost]

    @rule()
    def restart_the_server(self):
        self.service = server.RefitService()

    @invariant()
    def whatever_can_be_leased_has_its_bytes(self):
        for uid, entry in self.service._entries.items():
            if uid in self.buffer_of and (entry.version.state == pb.READY or entry.live_leases()):
                assert self.bytes[self.buffer_of[uid]] == uid

    def teardown(self):
        """The next run must find and retire whatever this one leaves READY."""
        try:
            self.faults = []
            self.lifecycle.maintain()
            runs.announce(self.client(pb.TRAINER), "next", "here:2", 0, 1)
            assert all(entry.version.state != pb.READY for entry in self.service._entries.values())
        finally:
            patch.stopall()


TestLifecycle = Machine.TestCase
TestLifecycle.settings = settings(max_examples=200, stateful_step_count=50)
