"""A rank's deltas as readers see them: whether any is wanted, and the frames that each reader asks for."""

import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mx_plugins.delta.costs import MOST_CHANGED
from mx_plugins.delta.frames import digest
from mx_plugins.protocol import run_pb2 as pb
from mx_plugins.protocol.rpc import Code, RpcError
from mx_plugins.publish.delta_encoder import Encoder, Snapshots
from mx_plugins.publish.delta_layout import DeltaLayout
from mx_plugins.publish.delta_ring import Link
from mx_plugins.publish.staging import Staging
from mx_plugins.publish.threads import Worker

WISH_SNAPSHOTS = 8
WISH_SECONDS = 30.0
"""A reader counts as gone once it has asked for nothing during this long, and during that many snapshots."""
REPLY_BYTES = 1 << 20
"""A reply ends with the frame that takes it past this,"""
_HASHED_BYTES = 64 << 20
"""or once this much was looked at for it."""
_DIGESTS_KEPT = 1 << 16
_SHORTEST_RETRY = 0.004
_LONGEST_RETRY = 0.25


class _Wish(NamedTuple):
    """When a reader last asked."""

    time: float
    snapshots: int


class DeltaServer:
    """Until deltas are wanted it has no thread and no memory, and a snapshot costs it one comparison.

    Args:
        mode: The `deltas` setting.
        staging: The rank's buffers.
        snapshots: What they hold.
        listed: Returns the index of the source of each box in the manifest.
        run_id: Snapshots are numbered within a run.

    Attributes:
        bytes_saved: What full reads would have taken from this rank, less the deltas that it sent in their place.
    """

    def __init__(
        self, mode: str, staging: Staging, snapshots: Snapshots, listed: Callable[[], list[int]], run_id: str
    ) -> None:
        self.bytes_saved = 0
        self._mode = mode if staging.sources else "off"
        self._staging = staging
        self._snapshots = snapshots
        self._listed = listed
        self._run_id = run_id
        self._lock = threading.Lock()
        self._wishes: dict[float, _Wish] = {}
        """By the largest share of changes that the reader gains by."""
        self._snapshot_count = 0
        self._worker: Worker | None = None
        self._encoder: Encoder | None = None
        self._digests: dict[tuple[int, int, bytes], bytes] = {}
        """Of parts of frames, by snapshot, frame and ranges. A fleet's readers all ask for the same."""

    @property
    def changed_share(self) -> float:
        """Of this rank's words, in the last snapshot that was looked at."""
        encoder = self._encoder
        return encoder.share if encoder else 0.0

    def on_staged(self) -> None:
        """A snapshot has been copied and checked."""
        with self._lock:
            self._snapshot_count += 1
            if self._mode == "on" or self._wishes:
                self._wake()

    def _wake(self) -> None:
        self._worker = self._worker or Worker("mx-publish-deltas")
        self._worker.submit(self._catch_up)

    def _most_changed(self) -> float:
        """The most that any reader gains by. 0 if there is none."""
        with self._lock:
            for share, wish in list(self._wishes.items()):
                missed = self._snapshot_count - wish.snapshots
                if missed > WISH_SNAPSHOTS and time.monotonic() - wish.time > WISH_SECONDS:
                    del self._wishes[share]
            return MOST_CHANGED if self._mode == "on" else max(self._wishes, default=0.0)

    def _catch_up(self) -> None:
        """Encode the oldest snapshot first, so that none which a reader holds is left out of the chain."""
        if self._mode == "off":
            return
        if self._encoder is None:
            try:
                self._encoder = Encoder(DeltaLayout(self._staging, self._listed()), self._snapshots)
            except Exception:
                self._turn_off()  # Or readers would wait for it.
                raise
        encoder = self._encoder
        with self._staging.side_stream():
            while most_changed := self._most_changed():
                waiting = [each for each in self._snapshots.staged() if each[0] > encoder.passed]
                if not waiting:
                    return
                encoder.encode(*min(waiting), most_changed)
        encoder.rest()

    def _turn_off(self) -> None:
        with self._lock:
            self._mode = "off"
            self._wishes.clear()

    def close(self) -> None:
        """Call it once the buffers hold nothing, which stops the encoder at its next chunk."""
        self._turn_off()
        if self._worker:
            self._worker.close()
        self._encoder = None

    # Calls from readers.

    def answer(self, request: pb.DeltaRequest, number: int, buffer: int) -> pb.DeltaReply:
        """It never waits for the encoder, since calls share a few threads. It says when to ask again."""
        if not self._note_wish(request.most_changed):
            return pb.DeltaReply(refusal="it makes no deltas")
        if request.base_run_id != self._run_id or not request.boxes:
            return pb.DeltaReply(refusal="the reader has no version of this run")
        encoder = self._encoder
        if encoder is None:
            return pb.DeltaReply(retry_seconds=5 * _SHORTEST_RETRY)
        with encoder.lock:
            chain = encoder.ring.chain(request.base, number)
            if chain is None:
                base_may_come = request.base in encoder.ring or request.base > encoder.passed
                if base_may_come and number > encoder.passed and request.base <= number:
                    return pb.DeltaReply(retry_seconds=5 * _SHORTEST_RETRY)
                return pb.DeltaReply(refusal="it has no chain from the reader's version")
            if sum(link.share for link in chain) > request.most_changed:
                return pb.DeltaReply(refusal="too much has changed")
            total = len(encoder.layout.frame_bytes)
            ready = len(chain[-1].digests) if chain else total
        reply = self._frames(request, encoder, chain, ready, number, buffer)
        if ready < total and reply.ByteSize() < REPLY_BYTES:
            reply.retry_seconds = _retry_seconds(chain[-1], ready / total)
        return reply

    def _note_wish(self, most_changed: float) -> bool:
        with self._lock:
            if self._mode == "off" or not 0 < most_changed <= 1:
                return False
            if not self._wishes:
                self._wake()
            share = min(max(round(most_changed, 3), 0.001), MOST_CHANGED)
            self._wishes[share] = _Wish(time.monotonic(), self._snapshot_count)
            return True

    def _frames(
        self, request: pb.DeltaRequest, encoder: Encoder, chain: Sequence[Link], ready: int, number: int, buffer: int
    ) -> pb.DeltaReply:
        """As many of the frames as are ready and fit in a reply, from the first on."""
        layout = encoder.layout
        frames = layout.find(np.array(request.boxes, np.int64), np.array(request.parts, np.int64))
        if frames is None or len(request.ranges) != len(frames):
            raise RpcError(Code.INVALID_ARGUMENT, "this slot has no such frames")
        changes: list[bytes] = []
        digests: list[bytes] = []
        sent = 0
        hashed = 0
        covered = 0
        for frame, ranges in zip(frames, request.ranges, strict=True):
            if frame >= ready or sent >= REPLY_BYTES or hashed >= _HASHED_BYTES:
                break
            size = int(layout.frame_bytes[frame])
            edges = _checked(ranges, size) if ranges else [(0, size)]
            if chain and not ranges:
                digests.append(chain[-1].digests[frame])
            else:
                digests.append(self._digest(encoder, number, buffer, frame, ranges, edges))
                hashed += size
            own = [link.frames[frame] for link in chain]
            changes += own
            sent += sum(map(len, own))
            covered += sum(stop - start for start, stop in edges)
        reply = pb.DeltaReply(links=len(chain), frames=changes, digests=digests)
        with self._lock:
            self.bytes_saved += covered - reply.ByteSize()
        return reply

    def _digest(
        self, encoder: Encoder, number: int, buffer: int, frame: int, ranges: bytes, edges: Sequence[tuple[int, int]]
    ) -> bytes:
        """The hash of just the bytes that a reader holds of a frame, from the buffer that serves the version."""

        def compute() -> bytes:
            with self._staging.side_stream():
                data = encoder.layout.frame(buffer, frame).cpu().numpy().view(np.uint8)
            return digest(data[start:stop] for start, stop in edges)

        key = (number, frame, digest([np.frombuffer(ranges, np.uint8)]))
        if known := self._digests.get(key):
            return known
        result, intact = encoder.look(number, buffer, compute)
        if result is None or not intact:
            raise RpcError(Code.NOT_FOUND, "this rank no longer holds those weights")
        if len(self._digests) >= _DIGESTS_KEPT:
            self._digests = {}
        self._digests[key] = result
        return result


def _checked(ranges: bytes, size: int) -> list[tuple[int, int]]:
    """A request's ranges within a frame. They overlap if the reader's slices do."""
    numbers = np.frombuffer(ranges, "<u4", len(ranges) // 4).tolist()
    edges = list(pairwise(numbers))[::2]
    inside = all(start < stop <= size for start, stop in edges)
    if len(ranges) % 8 or not inside or sum(stop - start for start, stop in edges) > _HASHED_BYTES:
        raise RpcError(Code.INVALID_ARGUMENT, "those ranges do not lie within their frame")
    return edges


def _retry_seconds(link: Link, progress: float) -> float:
    """Until about another quarter of a link is encoded, or all of it."""
    elapsed = time.monotonic() - link.started
    seconds = elapsed / progress * min(1 - progress, 0.25) if progress else elapsed
    return min(max(seconds, _SHORTEST_RETRY), _LONGEST_RETRY)
