"""A rank's slot as others see it: registered memory, manifests, shard records, and its word for a version's bytes."""

import logging
import resource
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field

from mx_plugins.errors import PublishError, describe
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import run_pb2
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.digest import digests_wanted
from mx_plugins.protocol.rpc import MANIFESTS, SLOT, Code, RpcError, Server
from mx_plugins.protocol.timing import LONG_POLL
from mx_plugins.publish.delta_server import DeltaServer
from mx_plugins.publish.manifests import Agent, Described, ManifestWriter
from mx_plugins.publish.run_service import check_secret
from mx_plugins.publish.staging import Staging
from mx_plugins.publish.versions import Fault
from mx_plugins.transport.base import Transport

logger = logging.getLogger(__name__)

RESULTS_KEPT = 64


@dataclass
class _Content:
    """The snapshot in a buffer."""

    number: int
    step: int
    manifests: dict[str, Described] = field(default_factory=dict)
    """By the id of each version that this rank vouches for there."""


def fault_of(error: Exception) -> Fault:
    return Fault(describe(error), lost=isinstance(error, RpcError))


class ShardServer:
    """Serves one slot. It stops vouching for a version before the first byte of its buffer is overwritten.

    `on_stock_read` is told the version and buffer whose manifest a stock reader asks for, and raises to refuse it.
    """

    def __init__(
        self,
        slot_id: str,
        staging: Staging,
        writer: ManifestWriter,
        make_transport: Callable[[], Transport],
        control: Control,
        run_id: str,
        secret: str,
        deltas: str,
    ) -> None:
        self.slot_id = slot_id
        self.nbytes = sum(source.nbytes for source in staging.sources)
        self.on_stock_read: Callable[[str, int], None] = lambda version_id, buffer: None
        self._staging = staging
        self._writer = writer
        self._control = control
        self._run_id = run_id
        self._secret = secret
        self._digests = digests_wanted()
        self._make_transport = make_transport
        self._transport, self._agent = self._start_transport()
        self._restarting = False
        self.description = self._transport.description
        self._changed = threading.Condition()
        self._moving = threading.Lock()
        self._contents: dict[int, _Content] = {}
        self._results: dict[int, str] = {}
        """By number: why this rank could not stage a snapshot, or nothing."""
        self._stale: list[str] = []
        """Versions that this rank no longer serves, and whose shard records it has yet to delete."""
        self._withdrawn = False
        self._looking = threading.Lock()
        self.deltas = DeltaServer(deltas, staging, self, writer.listed_sources, run_id)
        self._server = Server(self._transport.host, 0, {MANIFESTS: self, SLOT: self})
        self.endpoint = self._server.address
        self._manifests = self._describe_buffers()

    def _start_transport(self) -> tuple[Transport, Agent]:
        with ExitStack() as stack:
            transport = stack.enter_context(closing(self._make_transport()))
            agent = Agent(*transport.serve(self._staging.served))
            stack.pop_all()
        return transport, agent

    def _describe_buffers(self) -> list[Described]:
        buffers = range(len(self._staging.arenas))
        return [self._writer.describe(buffer, self._agent, self.endpoint) for buffer in buffers]

    def maintain(self, tell_restarted: Callable[[], None]) -> None:
        """From a heartbeat, which calls it again soon if it raises."""
        self._keep_serving(tell_restarted)
        self._tidy()

    def _keep_serving(self, tell_leader: Callable[[], None]) -> None:
        """Replace a transport that has stopped taking readers."""
        if not self._restarting:
            if self._transport.is_serving():
                return
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            logger.warning(
                "Restarting the transport, which no longer takes new readers. They have probably used up this "
                "process's %d file descriptors; raise its hard limit (ulimit -Hn)",
                limit,
            )
            self._restarting = True
        self._transport.close()
        with self._staging.side_stream():
            self._transport, self._agent = self._start_transport()
        self._manifests = self._describe_buffers()
        tell_leader()
        self._restarting = False

    def steady_records(self) -> list[pb.Shard]:
        """Each buffer's shard record without a version id, if they are the same for every version."""
        return [] if self._digests else [self._record("", described) for described in self._manifests]

    def _record(self, version_id: str, described: Described) -> pb.Shard:
        return pb.Shard(
            version_id=version_id,
            source_slot_id=self.slot_id,
            worker_id=self._control.worker_id,
            tensor_count=described.tensor_count,
            total_bytes=self.nbytes,
            manifest_digest=described.digest,
            manifest_endpoint=self.endpoint,
        )

    # This rank's own part.

    def begin(self, buffer: int, number: int, step: int) -> None:
        """A snapshot is about to be copied into a buffer."""
        with self._moving, self._changed:
            self._replace(buffer, _Content(number, step))

    def forget(self) -> None:
        """Under `in_place`: the live weights are about to change."""
        with self._changed:
            self._replace(0, None)
        with self._looking:  # The encoder may be within one chunk of them, and their memory may be about to go.
            pass

    def _replace(self, buffer: int, content: _Content | None) -> None:
        if old := self._contents.pop(buffer, None):
            self._stale += old.manifests
        if content:
            self._contents[buffer] = content

    def finish(self, number: int, error: str) -> None:
        """The copy has completed and was checked, or has failed."""
        with self._changed:
            self._results[number] = error
            if len(self._results) > RESULTS_KEPT:
                del self._results[next(iter(self._results))]
            self._changed.notify_all()
        self.deltas.on_staged()

    def offer(self, version_id: str, number: int, buffer: int) -> bool:
        """Record that a buffer holds this slot of a version. Returns whether that made the version READY."""
        described = self._manifests[buffer]
        if self._digests:
            with self._staging.side_stream():
                described = self._writer.describe(buffer, self._agent, self.endpoint, digests=True)
        with self._changed:
            self._content(buffer, number).manifests[version_id] = described
        return self._control.create_shard(self._record(version_id, described))

    def _content(self, buffer: int, number: int) -> _Content:
        if self._withdrawn:
            raise PublishError("this rank has stopped publishing")
        content = self._contents.get(buffer)
        if content is None or content.number != number or self._results.get(number):
            raise PublishError("this rank no longer holds those weights")
        return content

    def _move(self, number: int, buffer: int) -> None:
        """Copy a snapshot into another buffer, unless it is there, or that has since been given to a later one."""
        with self._moving:
            with self._changed:
                present = self._contents.get(buffer)
                sources = [index for index, content in self._contents.items() if content.number == number]
                if not sources or (present and present.number >= number):
                    return
                step = self._content(sources[0], number).step
                self._replace(buffer, None)
            self._staging.move(sources[0], buffer)
            with self._changed:
                self._replace(buffer, _Content(number, step))

    def _tidy(self) -> None:
        """Delete the shard records of overwritten versions, which the real control plane would keep for ever."""
        with self._changed:
            stale = list(self._stale)
        for version_id in stale:
            self._control.delete_shard(version_id, self.slot_id, self._control.worker_id)
            with self._changed:
                self._stale.remove(version_id)

    def withdraw(self) -> list[str]:
        """Offer nothing more. Returns the versions that readers may still be reading, the first time."""
        with self._changed:
            if self._withdrawn:
                return []
            self._withdrawn = True
            self._changed.notify_all()
            return self._stale + [uid for content in self._contents.values() for uid in content.manifests]

    def close(self) -> None:
        self.withdraw()
        self._server.close()
        self.deltas.close()
        self._transport.close()

    # The delta encoder's `Snapshots`.

    def staged(self) -> list[tuple[int, int]]:
        with self._changed:
            held = [] if self._withdrawn else [(content.number, buffer) for buffer, content in self._contents.items()]
            return [(number, buffer) for number, buffer in held if self._results.get(number) == ""]

    def holds(self, buffer: int, number: int) -> bool:
        with self._changed:
            content = self._contents.get(buffer)
            return content is not None and content.number == number and not self._withdrawn

    def looking(self) -> AbstractContextManager[object]:
        return self._looking if self._staging.serves_live_memory else nullcontext()

    # Calls from readers.

    def _served(self, version_id: str) -> tuple[int, _Content, Described]:
        with self._changed:
            for buffer, content in self._contents.items():
                if described := content.manifests.get(version_id):
                    return buffer, content, described
        raise RpcError(Code.NOT_FOUND, f"this rank does not serve {version_id!r}")

    def _manifest(self, version_id: str, slot_id: str) -> tuple[int, Described]:
        if slot_id != self.slot_id:
            raise RpcError(Code.NOT_FOUND, f"this rank does not serve that slot of {version_id!r}")
        buffer, _, described = self._served(version_id)
        return buffer, described

    def GetWeightVersionShardManifest(self, request: pb.ManifestRequest) -> pb.ManifestReply:
        buffer, described = self._manifest(request.version_id, request.source_slot_id)
        self.on_stock_read(request.version_id, buffer)
        return pb.ManifestReply(manifest=described.data, manifest_digest=described.digest)

    def Manifest(self, request: run_pb2.SlotManifestRequest) -> run_pb2.SlotManifestReply:
        _, described = self._manifest(request.version_id, request.source_slot_id)
        return run_pb2.SlotManifestReply(manifest=described.data)

    def Serves(self, request: run_pb2.ServesRequest) -> run_pb2.ServesReply:
        _, content, described = self._served(request.version_id)
        if request.manifest_digest not in ("", described.digest):
            raise RpcError(Code.NOT_FOUND, f"this rank serves {request.version_id!r} from other memory")
        return run_pb2.ServesReply(run_id=self._run_id, step=content.step, number=content.number)

    def Delta(self, request: run_pb2.DeltaRequest) -> run_pb2.DeltaReply:
        buffer, content, _ = self._served(request.version_id)
        return self.deltas.answer(request, content.number, buffer)

    # Calls from rank 0.

    def Staged(self, request: run_pb2.StagedRequest) -> run_pb2.RankReply:
        check_secret(request.secret, self._secret)

        def done() -> bool:
            """A snapshot's result is forgotten only long after it was known."""
            return any(number >= request.number for number in self._results)

        with self._changed:
            self._changed.wait_for(lambda: done() or self._withdrawn, min(request.wait_seconds, LONG_POLL))
            return run_pb2.RankReply(done=done(), error=self._results.get(request.number, ""))

    def Offer(self, request: run_pb2.OfferRequest) -> run_pb2.RankReply:
        check_secret(request.secret, self._secret)
        try:
            self._move(request.number, request.buffer)
            self.offer(request.version_id, request.number, request.buffer)
        except Exception as error:
            fault = fault_of(error)
            return run_pb2.RankReply(error=fault.message, lost=fault.lost)
        return run_pb2.RankReply(done=True)
