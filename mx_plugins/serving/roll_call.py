"""Counting the stock readers that could take a version right now, without giving them one.

When a control plane restarts, as one that rank 0 hosts does with its trainer, ModelExpress's reader takes many seconds
to connect and register again, and fails every update until then. It has no call that says so. So it is sent for a
version whose only shard names this process. A reader that comes here for the manifest has reached the control plane and
taken a lease. It gets none, and gives up with its weights untouched.
"""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.address import local_host
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.rpc import MANIFESTS, Code, RpcError, Server

PREFIX = "mx-plugins-roll-call/"
_SLOT = "nothing"
_NOTE = "this is only a roll call by mx-plugins sync, which expects it to fail"


class RollCall:
    """One server's, for one thread."""

    def __init__(self, address: str, model_name: str) -> None:
        self._control = Control(address, model_name, pb.TRAINER, "roll call")
        self._version_id: str | None = None
        self._callers: list[str] = []

    @property
    def present(self) -> int:
        """How many readers came for the last version."""
        return len(self._callers)

    def plane_is_the_same(self) -> bool:
        """Whether the control plane still knows the last version, and so the readers that came for it."""
        return self._version_id is not None and self._control.version(self._version_id) is not None

    @contextmanager
    def held(self) -> Iterator[str]:
        """Yields the id of the version that the readers must be sent for."""
        self._retire()
        self._callers = []
        uid = f"{PREFIX}{uuid.uuid4().hex}"
        with closing(Server(local_host(self._control.address), 0, {MANIFESTS: self})) as server:
            self._control.create_version(uid, uid, [_SLOT])
            self._version_id = uid
            shard = pb.Shard(
                version_id=uid,
                source_slot_id=_SLOT,
                worker_id=self._control.worker_id,
                tensor_count=1,
                total_bytes=1,
                manifest_digest="0" * 64,
                manifest_endpoint=server.address,
            )
            self._control.create_shard(shard)
            yield uid

    def GetWeightVersionShardManifest(self, request: pb.ManifestRequest) -> pb.ManifestReply:
        if request.version_id == self._version_id:
            self._callers.append(request.version_id)
        raise RpcError(Code.NOT_FOUND, _NOTE)

    def _retire(self) -> None:
        if self._version_id is not None:
            with suppress(RpcError):
                self._control.retire(self._version_id, timeout=1.0)
            self._version_id = None

    def close(self) -> None:
        self._retire()
        self._control.close()
