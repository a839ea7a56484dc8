"""The ranks that serve a leased version, and the choice among the replicas of each slot."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from mx_plugins.errors import PullError, listing
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.timing import Deadline

T = TypeVar("T")


class SourceError(PullError):
    """One trainer rank could not be read. Another replica of its slot may still do."""

    def __init__(self, shard: pb.Shard, reason: object) -> None:
        super().__init__(
            f"could not read {shard.version_id} from {shard.worker_id} at {shard.manifest_endpoint}: {reason}"
        )
        self.shard = shard


class Sources:
    def __init__(self, version: pb.Version, shards: Sequence[pb.Shard], reader_id: str, timeout: float) -> None:
        self._slots, self._timeout = version.expected_source_slots, timeout
        self.patience = min(timeout / 4, 10.0)
        """Seconds of silence after which a rank that has a mirror is given up."""
        self._replicas = defaultdict(list)
        # Each reader favours its own replica of a slot, which spreads the load.
        for shard in sorted(shards, key=lambda shard: hash((reader_id, shard.worker_id))):
            self._replicas[shard.source_slot_id].append(shard)
        if missing := [slot for slot in self._slots if slot not in self._replicas]:
            raise PullError(f"{version.uid} has no shard for {listing(missing, 2)}")
        self.must_confirm: dict[str, pb.Shard] = {}
        """By worker id: the ranks whose live weights have been read."""

    def has_mirror(self, shard: pb.Shard) -> bool:
        return len(self._replicas[shard.source_slot_id]) > 1

    def attempt(self, action: Callable[[list[pb.Shard], Deadline], T]) -> T:
        """Call `action` with one replica of each slot, and again without each one that it blames."""
        deadline = Deadline(self._timeout)
        while True:
            try:
                return action([self._replicas[slot][0] for slot in self._slots], deadline)
            except SourceError as error:
                if not (self.has_mirror(error.shard) and deadline.left()):
                    raise
                self._replicas[error.shard.source_slot_id].remove(error.shard)
