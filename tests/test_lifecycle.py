"""Any interleaving of publishes, checkpoints, leases, expiry, lost answers and restarts, on the embedded server."""

import random
import time
from collections import deque
from contextlib import ExitStack, nullcontext, suppress
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from delta_runs import Run, blank, raw, same_bits
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import leased, publisher

from mx_plugins import PublishError, Subscriber
from mx_plugins.protocol import control, run_pb2, runs, server
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import CONTROL, Code, RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish import delta_encoder, delta_layout
from mx_plugins.publish.checkpoint_holds import CheckpointHolds
from mx_plugins.publish.coordinator import Coordinator
from mx_plugins.publish.keeper import Keeper
from mx_plugins.publish.leader import Busy, Leader
from mx_plugins.publish.rank_calls import Answers, SlotHolder
from mx_plugins.publish.run_record import RunRecord
from mx_plugins.publish.versions import Fault, Reason, Request, State
from mx_plugins.subscribe.lease import Lease

RANKS, READERS = st.integers(0, 1), st.integers(0, 2)


class Machine(RuleBasedStateMachine):
    """The real coordinator, keeper and leader, on one thread.

    `self.bytes` stands for each buffer's memory, and holds a snapshot's number. Calls go straight to the service, the
    keeper does a round whenever the leader waits for it, and time is a number.
    """

    def call(self, method, timeout, *, wait_for_peer=False, **fields):
        request = getattr(pb, CONTROL.descriptor.methods_by_name[method].input_type.name)(**fields)
        fault = self.faults.pop(0) if self.faults else None
        self.disturbed |= bool(fault)
        reply = None if fault == "request" else getattr(self.service, method)(request)
        if fault:
            raise RpcError(Code.DEADLINE_EXCEEDED, f"the {fault} was lost")
        return type(reply).FromString(reply.SerializeToString())

    def client(self, role):
        with patch.object(control, "Client", lambda *_: self):
            return control.Control("here", "m", role, "test")

    @initialize(buffers=st.integers(1, 3))
    def start(self, buffers):
        self.now, self.service, self.faults, self.disturbed = 0, server.RefitService(), [], False
        self.patches = [
            patch.object(server, "_now", lambda plus_seconds=0: 1 + 1000 * (self.now + plus_seconds)),
            patch.object(server, "RETIRED_VERSIONS_KEPT", 3),
            patch("mx_plugins.subscribe.lease.time", monotonic=lambda: self.now),
            patch("mx_plugins.publish.followers.time", monotonic=lambda: self.now),
            patch.object(runs, "_is_alive", lambda *_: False),
        ]
        for each in self.patches:
            each.start()
        self.ranks = [self.client(pb.TRAINER) for _ in range(2)]
        self.leases = [Lease(self.client(pb.GENERATOR), 30) for _ in range(3)]
        holders = [SlotHolder(rank, f"slot{rank}", each.worker_id, "e") for rank, each in enumerate(self.ranks)]
        self.coordinator = Coordinator(buffers)
        record = RunRecord(self.ranks[0], "run", "here:1", holders, 1000)
        self.keeper = Keeper(self.coordinator, record, self, 5, 1000)
        self.keeper.request_round = lambda: self.keeper.do_round(inspect=False) or SimpleNamespace(is_set=lambda: True)
        reminder = SimpleNamespace(during=lambda _: nullcontext())
        self.holds = CheckpointHolds(self.coordinator, reminder, publishes_steps=True)
        self.leader = Leader(self.coordinator, self.keeper, record, reminder, self.holds)
        self.evaluator = run_pb2.Reader(id="evaluator", following=True, checkpoints=True)
        self.evaluator_lives = False
        self.saved = []
        """The steps of the checkpoints that the evaluator has neither had nor been told of."""
        self.promised = {}
        """By step: the snapshots of those among them that must reach it."""
        self.bytes = [None] * buffers
        self.offered = {}
        """By version id: its buffer, and the number of its snapshot."""
        self.unstaged, self.results, self.reads = [deque(), deque()], {}, {}
        self.steps, self.good, self.overwritten_for = 0, None, None
        self.keeper.do_round(inspect=False)

    def write(self, buffer, number):
        """Nothing that can be leased, or is, may be overwritten."""
        for uid, (used, _) in self.offered.items():
            if used == buffer and (old := self.service._entries.get(uid)):
                assert old.version.state == pb.RELEASING and not old.live_leases()
        assert self.bytes[buffer] not in self.promised.values() or self.bytes.count(self.bytes[buffer]) > 1
        if self.good is not None and self.bytes[buffer] == self.good:
            self.overwritten_for = number
        self.bytes[buffer] = number

    def record_shard(self, rank, uid, buffer, number):
        assert self.offered.setdefault(uid, (buffer, number)) == (buffer, number)
        fields = {"worker_id": self.ranks[rank].worker_id, "manifest_digest": "d", "manifest_endpoint": "e"}
        return self.ranks[rank].create_shard(pb.Shard(version_id=uid, source_slot_id=f"slot{rank}", **fields))

    def staged(self, number, seconds):
        """As `RankCalls`."""
        known = {rank: self.results[rank, number] for rank in range(2) if (rank, number) in self.results}
        faults = {rank: Fault(error) for rank, error in known.items() if error}
        return Answers(faults, [rank for rank in range(2) if rank not in known])

    def offer(self, number, version_id, buffer):
        """As `RankCalls`."""
        assert number in self.bytes and [self.results[rank, number] for rank in range(2)] == ["", ""]
        if self.bytes[buffer] != number:
            self.write(buffer, number)
        faults = {}
        for rank in range(2):
            try:
                self.record_shard(rank, version_id, buffer, number)
            except RpcError as error:
                faults[rank] = Fault(str(error), lost=True)
        return faults

    def reserve(self, request, rehearsed, patience):
        waits = iter(range(patience))
        with (
            patch.object(self.leader, "_may_take_over", lambda _: False),  # These readers have only their leases.
            patch.object(self.leader, "_patience", lambda *_: lambda: next(waits, None) is not None),
            patch.object(self.coordinator.changed, "wait", lambda _: self.keeper.do_round(inspect=False)),
        ):
            return self.leader.reserve(request, Deadline(0), rehearsed=rehearsed)

    @rule(staged=st.booleans(), bad_rank=st.sampled_from([None, None, 0, 1]), patience=st.integers(0, 6))
    def publish(self, staged, bad_rank, patience):
        self.steps += 1
        request = Request(self.steps, Reason.STEP)
        idle = self.coordinator.free_buffer()
        with suppress(Busy):
            version = self.reserve(request, False, patience)
            if version is None and bad_rank is not None:
                self.leader.refuse(request, {bad_rank: Fault("NaN")}, Deadline(0))
                return
            version = version or self.reserve(request, True, patience)
            assert version.version_id not in self.offered
            assert idle is None or self.bytes[version.buffer] != self.good or self.good is None or self.released
            self.write(version.buffer, version.number)
            self.last_published = (self.steps, version.number, bad_rank is None)
            for rank in range(2):
                self.unstaged[rank].append((version, "NaN" * (rank == bad_rank)))
                while staged and self.unstaged[rank]:
                    self.stage(rank)

    released = False
    last_published = (None, None, False)

    @precondition(lambda self: self.last_published[0] == self.steps and self.last_step_saved != self.steps)
    @rule()
    def save_a_checkpoint(self):
        """Of the step that was just published. The evaluator does not come while the trainer waits for it."""
        step, number, good = self.last_published
        request = Request(step, Reason.CHECKPOINT)
        coming = self.coordinator.versions(State.READY) + self.coordinator.expected()
        self.holds.begin(request)
        if not self.holds.wait_for_room(request, Deadline(0)):
            assert len(self.saved) >= max(len(self.bytes) - 1, 1)
            self.holds.make_room(request, 0)
            stay = self.saved[-1:] if len(self.bytes) == 3 else []  # One buffer is for the steps, one for this.
            self.promised = {each: self.promised[each] for each in stay if each in self.promised}
        self.holds.end("")
        self.saved.append(step)
        self.last_step_saved = step
        if self.evaluator_lives and good and any(each.number == number for each in coming) and not self.released:
            self.promised[step] = number

    last_step_saved = None

    @rule()
    def evaluator_reports(self):
        self.evaluator_lives = True
        self.coordinator.followers.report(self.evaluator, release_hold=True)

    @precondition(lambda self: self.saved)
    @rule()
    def evaluator_takes_its_turn(self):
        """Each checkpoint is given or named, once and in order. One that was promised is given."""
        self.evaluator_reports()
        missed, version = self.holds.next_turn(run_pb2.NextRequest(reader=self.evaluator, hold_seconds=5))
        steps = [each.step for each in missed] + ([version.step] if version else [])
        assert steps == self.saved[: len(steps)]
        assert not self.promised.keys() & {each.step for each in missed}
        if version:
            assert self.bytes[version.buffer] == version.number == self.promised.pop(version.step, version.number)
        del self.saved[: len(steps)]
        self.evaluator.checkpoints_done += len(steps)
        self.evaluator_reports()

    @precondition(lambda self: any(self.unstaged))
    @rule(rank=RANKS)
    def stage(self, rank):
        if not self.unstaged[rank]:
            return
        version, error = self.unstaged[rank].popleft()
        uid = version.version_id
        self.results[rank, version.number] = error
        if error:
            self.coordinator.note_fault(uid, rank, Fault(error))
            return
        if rank == 0:
            self.coordinator.note_copied(uid)
        try:
            if version.move_to is None and self.record_shard(rank, uid, version.buffer, version.number):
                self.coordinator.note_ready(uid)
        except RpcError as lost:
            self.coordinator.note_fault(uid, rank, Fault(str(lost), lost=True))

    @precondition(lambda self: self.offered)
    @rule(reader=READERS, age=st.integers(1, 3), stock=st.booleans())
    def begin_read(self, reader, age, stock):
        uid = list(self.offered)[-age:][0]
        with suppress(RpcError):
            if reader not in self.reads and self.leases[reader].take(uid, 1):
                self.reads[reader] = uid
                if stock:
                    assert self.coordinator.pin(uid, self.offered[uid][0]) or self.disturbed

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
                buffer, number = self.offered[uid]
                assert self.bytes[buffer] == number

    @rule(seconds=st.sampled_from([20, 31, 91]), evaluator_dies=st.booleans())
    def wait(self, seconds, evaluator_dies):
        self.now += seconds
        if evaluator_dies:
            self.evaluator_lives = False
            self.promised = {}
        elif self.evaluator_lives:
            self.evaluator_reports()

    @rule(inspect=st.booleans())
    def keep(self, inspect):
        with suppress(RpcError):
            for rank in self.ranks:
                rank.register()
        self.keeper.do_round(inspect=inspect)

    @precondition(lambda self: self.good)
    @rule()
    def release(self):
        self.coordinator.release(self.good)
        self.promised = {step: number for step, number in self.promised.items() if number != self.good}
        self.released = True
        self.keeper.do_round(inspect=False)
        if all(version.number != self.good for version in self.coordinator.versions()):
            for uid in (uid for uid, (_, number) in self.offered.items() if number == self.good):
                entry = self.service._entries.get(uid)
                assert entry is None or not entry.live_leases()

    @rule(after=st.integers(0, 5), lost=st.sampled_from(["request", "answer"]))
    def lose_a_message(self, after, lost):
        self.faults = [None] * after + [lost]

    @rule()
    def restart_the_server(self):
        self.service = server.RefitService()
        self.disturbed = True

    def ready_numbers(self):
        entries = self.service._entries
        return [number for uid, (_, number) in self.offered.items() if uid in entries and is_ready(entries[uid])]

    @invariant()
    def whatever_can_be_leased_has_its_bytes(self):
        for uid, (buffer, number) in self.offered.items():
            if (entry := self.service._entries.get(uid)) and (is_ready(entry) or entry.live_leases()):
                assert self.bytes[buffer] == number
                assert [self.results[rank, number] for rank in range(2)] == ["", ""]

    @invariant()
    def the_last_good_weights_are_kept_until_certain_ones_replace_them(self):
        good = self.coordinator.history.last_good
        if good and good.number != self.good:
            self.good, self.released, self.overwritten_for = good.number, False, None
        if self.good is None or self.released:
            return
        if self.overwritten_for is not None:
            pending = [error for queue in self.unstaged for each, error in queue if each.number == self.overwritten_for]
            done = [self.results.get((rank, self.overwritten_for)) for rank in range(2)]
            assert self.disturbed or not any(pending + done)
        elif not self.disturbed and not self.coordinator.expected():
            assert max(self.ready_numbers()) >= self.good

    def teardown(self):
        """Once all is quiet every checkpoint is dealt with and the last good weights are READY, until the next run."""
        try:
            self.faults = []
            for _ in range(4):
                for rank in range(2):
                    while self.unstaged[rank]:
                        self.stage(rank)
                self.keep(True)
            for _ in list(self.saved):
                self.evaluator_takes_its_turn()
            assert not self.saved
            self.keep(True)
            self.the_last_good_weights_are_kept_until_certain_ones_replace_them()
            if self.good is not None and not self.released:
                assert self.ready_numbers() == [self.good]
                assert [each.number for each in self.coordinator.versions(State.READY)] == [self.good]
            runs.announce(self.client(pb.TRAINER), "next", "here:2", 0, 1)
            assert not any(map(is_ready, self.service._entries.values()))
        finally:
            patch.stopall()


def is_ready(entry):
    return entry.version.state == pb.READY


TestLifecycle = Machine.TestCase
TestLifecycle.settings = settings(max_examples=300, stateful_step_count=50)


@pytest.mark.parametrize("buffers", [1, 2])
def test_deltas_give_the_trainers_weights_after_any_history(url, monkeypatch, buffers):
    """A seeded walk with the real threads, beside an encoder that dawdles, so that snapshots change under it."""
    chance = random.Random(buffers)
    pauses = random.Random(0)
    catch_up = delta_encoder.catch_up
    monkeypatch.setattr(delta_layout, "HOST_CHUNK_BYTES", 1)
    monkeypatch.setattr(delta_encoder, "catch_up", lambda *args: time.sleep(pauses.random() / 200) or catch_up(*args))
    with ExitStack() as stack, ExitStack() as lease:

        def start():
            state = {"a": torch.randn(300, 70), "b": torch.randn(9999).bfloat16(), "c": torch.zeros(777).byte()}
            return Run(stack.enter_context(publisher(url, deltas="on", buffers=buffers)), state)

        run = start()
        readers = [(stack.enter_context(Subscriber("m", url)), blank(run.state), direct) for direct in (False, True)]
        events = {"step": 40, "pull": 40, "dense": 2, "nan": 3, "tamper": 4, "lease": 4 * (buffers > 1), "restart": 1}
        deltas = 0
        for event in chance.choices(list(events), list(events.values()), k=150):
            reader, target, direct = chance.choice(readers)
            if event in ("step", "dense"):
                run.train(0.01 if event == "step" else 1.0)
            elif event == "pull":
                deltas += reader.pull(into=target, direct=direct).bytes_saved > 0
                assert same_bits(target, run.state)
            elif event == "nan":
                good = run.state["a"].clone()
                run.state["a"][0, 0] = torch.nan
                with pytest.raises(PublishError, match="NaN"):
                    run.trainer.publish(run.step + 1).wait()
                run.state["a"].copy_(good)
            elif event == "tamper":
                raw(target[chance.choice("abc")])[chance.randrange(777)] ^= 1
            else:
                lease.close()
                if event == "lease":
                    lease.enter_context(leased(url, run.last.version_id))
                else:
                    run.trainer.close()
                    run = start()
    assert deltas > 20
