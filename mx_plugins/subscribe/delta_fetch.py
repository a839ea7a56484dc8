"""Bringing memory that holds one version up to another, with deltas from the ranks that serve it."""

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mx_plugins.delta.codec import Codec, DeltaError
from mx_plugins.delta.patch import patch
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import run_pb2
from mx_plugins.protocol.rpc import Call, RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.subscribe.delta_plan import HeldFrame
from mx_plugins.subscribe.ranks import Ranks, Timeouts, rank_name
from mx_plugins.subscribe.traffic import Traffic
from mx_plugins.subscribe.worker import Job
from mx_plugins.transport.memory import reader_stream

logger = logging.getLogger(__name__)

_CALLS_AT_ONCE = 16
_FRAMES_AT_ONCE = 512
_LONGEST_RETRY = 1.0
_WISH_SECONDS = 1.0


class Base(NamedTuple):
    """The snapshot that some memory is thought to hold. If that is wrong, the hashes show it."""

    run_id: str
    number: int


@dataclass
class _Slot:
    """How far one slot has come."""

    index: int
    shard: pb.Shard
    frames: Sequence[HeldFrame]
    received: int = 0
    """How many of the frames."""
    not_before: float = 0.0
    call: Call | None = None
    traffic: Traffic = Traffic()  # noqa: RUF009

    def cancel(self) -> None:
        if self.call:
            self.call.cancel()


class DeltaFetch:
    """One attempt. Whatever goes wrong with a slot only leaves it to be read in full.

    Args:
        job: Through which it waits.
        ranks: The reader's connections.
        timeouts: For each call.
        most_changed: The largest share of changed words that the reader gains by.
    """

    def __init__(self, job: Job[Any], ranks: Ranks, timeouts: Timeouts, most_changed: float) -> None:
        self.traffic = Traffic()
        self._job = job
        self._ranks = ranks
        self._timeouts = timeouts
        self._most_changed = most_changed
        self._codec = Codec()

    def wish(self, shards: Sequence[pb.Shard]) -> None:
        """Tell the ranks that this reader would gain by deltas from their version on."""
        calls = [self._ranks.start(shard, "Delta", _WISH_SECONDS, most_changed=self._most_changed) for shard in shards]
        for call in calls:
            self._job.wait_for(call)

    def run(
        self,
        base: Base,
        frames: Mapping[int, Sequence[HeldFrame]],
        shards: Sequence[pb.Shard],
        gpus: Sequence[torch.device],
        deadline: Deadline,
    ) -> set[int]:
        """Patch each slot's frames. Returns the slots that still have to be read, whose memory may hold anything."""
        slots = [_Slot(index, shards[index], own) for index, own in frames.items()]
        with ExitStack() as stack:
            for gpu in gpus:
                stack.enter_context(reader_stream(gpu))
            for slot in slots:
                stack.callback(slot.cancel)
            return self._take_turns(deque(slots), base, deadline)

    def _take_turns(self, waiting: deque[_Slot], base: Base, deadline: Deadline) -> set[int]:
        failed = set()
        asked: deque[_Slot] = deque()
        while waiting or asked:
            while waiting and len(asked) < _CALLS_AT_ONCE:
                pause = deadline.left(max(waiting[0].not_before - time.monotonic(), 0.0))
                if pause and asked:
                    break
                if pause:
                    self._job.sleep(pause)
                asked.append(waiting.popleft())
                self._ask(asked[-1], base, deadline)
            slot = asked.popleft()
            try:
                self._receive(slot, base, deadline)
            except (DeltaError, RpcError) as error:
                logger.debug("Reading %s in full from %s: %s", slot.shard.version_id, rank_name(slot.shard), error)
                slot.cancel()
                self.traffic = self.traffic.plus(Traffic(bytes_read=slot.traffic.bytes_read))
                failed.add(slot.index)
                continue
            if slot.received == len(slot.frames):
                self.traffic = self.traffic.plus(slot.traffic)
            elif slot.call:
                asked.append(slot)
            else:
                waiting.append(slot)
        return failed

    def _ask(self, slot: _Slot, base: Base, deadline: Deadline) -> None:
        frames = slot.frames[slot.received : slot.received + _FRAMES_AT_ONCE]
        slot.call = self._ranks.start(
            slot.shard,
            "Delta",
            max(deadline.left(self._timeouts(slot.shard)), 0.01),
            most_changed=self._most_changed,
            base_run_id=base.run_id,
            base=base.number,
            boxes=[frame.box for frame in frames],
            parts=[frame.part for frame in frames],
            ranges=[frame.ranges for frame in frames],
        )

    def _receive(self, slot: _Slot, base: Base, deadline: Deadline) -> None:
        call = slot.call
        assert call is not None
        self._job.begin_wait(f"a delta to {slot.shard.version_id} from {rank_name(slot.shard)}")
        self._job.wait_for(call)
        slot.call = None
        reply: run_pb2.DeltaReply = call.result()
        if reply.refusal:
            raise DeltaError(reply.refusal)
        count = len(reply.digests)
        frames = slot.frames[slot.received : slot.received + count]
        if len(frames) != count or len(reply.frames) != count * reply.links:
            raise DeltaError("it sent other frames than were asked for")
        slot.received += count
        if slot.received < len(slot.frames):
            if not deadline.left():
                raise DeltaError(f"it did not send the delta within {deadline.seconds:g} s")
            if reply.retry_seconds > 0:
                slot.not_before = time.monotonic() + min(reply.retry_seconds, _LONGEST_RETRY)
            else:
                self._ask(slot, base, deadline)  # The next frames travel while these are applied.
        self._apply(slot, frames, reply)

    def _apply(self, slot: _Slot, frames: Sequence[HeldFrame], reply: run_pb2.DeltaReply) -> None:
        slot.traffic = slot.traffic.plus(Traffic(bytes_read=reply.ByteSize()))
        links = reply.links
        changed = 0
        for index, (frame, expected) in enumerate(zip(frames, reply.digests, strict=True)):
            chain = reply.frames[index * links : (index + 1) * links]
            count = patch(self._codec, frame.holdings, frame.words, chain, expected)
            changed += count * frame.holdings[0].words.itemsize
        patched = sum(frame.nbytes for frame in frames)
        slot.traffic = slot.traffic.plus(Traffic(0, patched - reply.ByteSize(), patched, changed))
