"""Calls to the trainer ranks that serve a version: for their manifests, and for their word that they still serve it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from mx_plugins.errors import PullError
from mx_plugins.protocol import manifest, run_pb2
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import SLOT, Call, Client, Code, RpcError
from mx_plugins.subscribe.worker import Job, in_background

_MANIFESTS_AT_ONCE = 16
_QUESTIONS_AT_ONCE = 64

Timeouts = Callable[[pb.Shard], float]
"""How long each rank may take to answer."""


class SourceError(PullError):
    """One trainer rank could not be read. Another replica of its slot may still do."""

    def __init__(self, shard: pb.Shard, reason: object) -> None:
        super().__init__(f"could not read {shard.version_id} from {rank_name(shard)}: {reason}")
        self.shard = shard


def rank_name(shard: pb.Shard) -> str:
    return f"{shard.worker_id} at {shard.manifest_endpoint}"


class Ranks:
    """Connections to trainer ranks. Many are asked at once, and a failure is raised as that rank's `SourceError`."""

    def __init__(self) -> None:
        self._clients: dict[str, Client] = {}

    def manifests(
        self, job: Job[Any], shards: Sequence[pb.Shard], timeouts: Timeouts
    ) -> Iterator[tuple[pb.Shard, bytes]]:
        """Each shard's manifest."""
        for first in range(0, len(shards), _MANIFESTS_AT_ONCE):
            group = shards[first : first + _MANIFESTS_AT_ONCE]
            downloads = [in_background(partial(manifest.download, shard, timeouts(shard))) for shard in group]
            for shard, download in zip(group, downloads, strict=True):
                job.begin_wait(f"the manifest of {shard.version_id} from {rank_name(shard)}")
                job.wait_for(download)
                try:
                    yield shard, download.result()
                except RpcError as error:
                    raise SourceError(shard, error) from None

    def confirm(
        self,
        job: Job[Any],
        shards: Sequence[pb.Shard],
        timeouts: Timeouts,
        meanwhile: Callable[[], None] | None = None,
    ) -> run_pb2.ServesReply | None:
        """Have each rank say that it still serves its shard, from the memory that its manifest describes.

        An address may have passed to another process, and a control plane may have gone back in time. So only this,
        after the bytes have arrived, proves whose they are.

        Args:
            job: Through which it waits.
            shards: Those that were read.
            timeouts: For each of them.
            meanwhile: Called once every question is under way.

        Returns:
            One rank's answer, which names the run and the step. None for ModelExpress's own trainers.
        """
        answer = None
        stock = []
        unasked = deque(shards)
        asked: deque[tuple[pb.Shard, Call]] = deque()
        try:
            while unasked or asked:
                while unasked and len(asked) < _QUESTIONS_AT_ONCE:
                    shard = unasked.popleft()
                    asked.append((shard, self._ask(shard, timeouts(shard))))
                if meanwhile and not unasked:
                    meanwhile()
                    meanwhile = None
                shard, call = asked[0]
                job.begin_wait(f"{rank_name(shard)} to confirm {shard.version_id}")
                job.wait_for(call)
                asked.popleft()
                try:
                    answer = call.result()
                except RpcError as error:
                    if error.code is not Code.UNIMPLEMENTED:
                        raise SourceError(shard, f"it does not vouch for the bytes that were read: {error}") from None
                    stock.append(shard)
        finally:
            for _, call in asked:
                call.cancel()
        self._confirm_by_manifest(job, stock, timeouts)
        return answer

    def _confirm_by_manifest(self, job: Job[Any], shards: Sequence[pb.Shard], timeouts: Timeouts) -> None:
        """ModelExpress's own trainers have no other call. A manifest names its process's agent, so it will do."""
        for shard, data in self.manifests(job, shards, timeouts):
            if manifest.digest(data) != shard.manifest_digest:
                raise SourceError(shard, "its manifest changed during the read")

    def check_alive(self, shard: pb.Shard, timeout: float) -> None:
        """Raise unless the rank answers. For the transport's threads, while a read is under way."""
        try:
            self._ask(shard, timeout).result()
        except RpcError as error:
            if error.code is not Code.UNIMPLEMENTED:
                raise SourceError(shard, error) from None

    def _ask(self, shard: pb.Shard, timeout: float) -> Call:
        return self.start(shard, "Serves", timeout, manifest_digest=shard.manifest_digest)

    def start(self, shard: pb.Shard, method: str, timeout: float, **fields: object) -> Call:
        """Send a rank a request about its shard's version."""
        endpoint = shard.manifest_endpoint
        client = self._clients.get(endpoint) or self._clients.setdefault(endpoint, Client(SLOT, endpoint))
        return client.start(method, timeout, version_id=shard.version_id, **fields)

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()
