"""The run as the control plane knows it: its record, its own versions, and the proof that one has no lease."""

from collections.abc import Iterable, Sequence

from mx_plugins.errors import ConfigError, listing
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import runs
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.rpc import Code, RpcError
from mx_plugins.publish.rank_calls import SlotHolder

PARTING_TIMEOUT = 1.0
"""For each call of a run that is ending."""


class RunRecord:
    """Constructing it announces the run, or raises `ConfigError` if a live job has the model's name."""

    def __init__(
        self, control: Control, run_id: str, endpoint: str, holders: Sequence[SlotHolder], timeout: float
    ) -> None:
        self.control = control
        self.run_id = run_id
        self.slot_ranks = {holder.slot_id: holder.rank for holder in holders}
        """A rank that serves each slot."""
        self._endpoint = endpoint
        self._timeout = timeout
        self._witness = holders[0]
        self._created = 0
        self._run = runs.announce(control, run_id, endpoint, 0, timeout)

    @property
    def _record_id(self) -> str:
        return runs.record_id(self.control.model_name, self._run.number)

    def is_intact(self) -> bool:
        """False after the control plane has restarted, or another job has taken the name."""
        record = self.control.version(self._record_id)
        return record is not None and record.state != pb.RELEASING and record.idempotency_key.startswith(self.run_id)

    def take_back(self, unused_ids: Sequence[str]) -> None:
        """The last ids that were created were never used, and may be gone, so they will be created again."""
        self._created -= len(unused_ids)

    def announce_again(self) -> None:
        self._run = runs.announce(self.control, self.run_id, self._endpoint, self._created, self._timeout)

    def create_version(self, unretired_ids: Iterable[str]) -> str:
        """Ids are numbered without gaps, and each key lists the unretired ones, so that anyone can find them later."""
        prefix = runs.version_id(self.control.model_name, self.run_id, 0).removesuffix("0")
        beside = sorted(int(uid.removeprefix(prefix)) for uid in unretired_ids if uid.startswith(prefix))
        while True:
            key = runs.Key(self.run_id, self._created + 1, beside)
            uid = runs.version_id(self.control.model_name, self.run_id, key.number)
            try:
                unused = self.control.create_version(uid, str(key), sorted(self.slot_ranks)).state == pb.STAGING
            except RpcError as error:
                if error.code is not Code.ALREADY_EXISTS:
                    raise
                self.control.retire(uid)  # An earlier call made it under another key, and its answer was lost.
                unused = False
            self._created = key.number
            if unused:
                return uid

    def check_driver_version(self, uid: str, timeout: float) -> None:
        """Raise `ConfigError` unless the ranks can fill this version."""
        version = self.control.version(uid, timeout)
        if version is None:
            raise ConfigError(f"the control plane at {self.control.address} has no version {uid!r}")
        if problem := self.control.unusable(version):
            raise ConfigError(problem)
        if version.state != pb.STAGING:
            raise already_used(uid)
        if differing := sorted(set(version.expected_source_slots) ^ set(self.slot_ranks)):
            raise ConfigError(
                f"{uid} must expect exactly the slots that bind returned, but differs in {listing(differing, 3)}"
            )

    def is_leased(self, uid: str) -> bool:
        """Of a retired version. The control plane's only sign of a lease is that it refuses to delete a shard."""
        deleted = self.control.delete_shard(uid, self._witness.slot_id, self._witness.worker_id)
        if deleted is not None:
            return not deleted
        shards = self.control.shards(uid)  # That rank has no shard here. With none at all, nobody can be reading.
        return bool(shards) and not self.control.delete_shard(uid, shards[0].source_slot_id, shards[0].worker_id)

    def missing_ranks(self, uid: str) -> list[int]:
        return list(self.control.missing_slots(uid, self.slot_ranks).values())

    def close(self, version_ids: Iterable[str]) -> None:
        """Retire these versions, and mark the run as over."""
        for uid in (*version_ids, self._record_id):
            self.control.retire(uid, PARTING_TIMEOUT)


def already_used(uid: str) -> ConfigError:
    return ConfigError(f"{uid} has already been published or released; create a version for each publish")
