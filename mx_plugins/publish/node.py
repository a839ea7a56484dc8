"""One rank's share of a run: the services that bind starts, and their orderly end."""

import logging
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import torch.distributed as dist
from rich.filesize import decimal

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, MxError, WaitTimeout, describe, listing
from mx_plugins.layout.binding import Binding
from mx_plugins.layout.bulk import paused_gc
from mx_plugins.layout.replicas import Offer, Share, digest_of, divide
from mx_plugins.protocol import refit_pb2, run_pb2
from mx_plugins.protocol.address import DEFAULT_ADDRESS, local_host, named_server
from mx_plugins.protocol.control import CALL_TIMEOUT, HEARTBEAT, Control
from mx_plugins.protocol.rpc import MANIFESTS, RUN, SLOT, Client, RpcError, Server, Service
from mx_plugins.protocol.server import ControlServer
from mx_plugins.protocol.timing import LONG_POLL, Deadline, Heartbeat
from mx_plugins.publish.board import Board
from mx_plugins.publish.collectives import Ranks
from mx_plugins.publish.janitor import Janitor
from mx_plugins.publish.lifecycle import Lifecycle
from mx_plugins.publish.slot import Slot
from mx_plugins.publish.staging import Staging

logger = logging.getLogger(__name__)

_STILL_LEASED: list[Staging] = []
"""Memory that a reader may still be copying from after a rank has left. Reusing it could tear that read."""
_PARTING_SECONDS = 5.0
"""How long a failing job lets readers of its live weights finish. Ours notice if it leaves first; stock ones cannot."""


class _Report(NamedTuple):
    slot_id: str | None
    worker_id: str
    staged: int
    transport: str
    collectives: tuple[str, ...]


class Node:
    """Constructing it is collective, and fails on all ranks or none. Only rank 0 has a board and a lifecycle."""

    def __init__(self, config: PublishConfig, group: dist.ProcessGroup | None, binding: Callable[[], Binding]) -> None:
        self.config, self.model_name = config, str(config.model_name)
        self._named = named_server(config.server_url)
        self.address = self._named or DEFAULT_ADDRESS
        self.host = local_host(self.address)
        self.slot: Slot | None = None
        self.board: Board | None = None
        self.lifecycle: Lifecycle | None = None
        self.janitor: Janitor | None = None
        self._released, self._left = 0, False
        with ExitStack() as self._open:
            self.ranks = Ranks(group, self.host, config.timeout)
            self._open.callback(self.ranks.close)
            self.ranks.lead(self._host_control_plane, None)
            first = self.ranks.exchange(lambda: self._bind(binding), tuple[dict[str, Any], str], self._compare, bool)
            share = self.ranks.exchange(lambda: Offer.of(self.binding.layout, shapes=first), Offer, self._divide, Share)
            self.run_id, endpoint = self.ranks.exchange(
                lambda: self._serve(share), _Report, self._announce, tuple[str, str]
            )
            self._leader = Client(RUN, endpoint)
            self.background = self._open.enter_context(ThreadPoolExecutor(1, "mx-publish"))
            self.heartbeat = Heartbeat(self._beat, min(HEARTBEAT, config.timeout / 4))
            self._open.callback(self.heartbeat.stop)
            # Closed first, which ends any call that those two threads are stuck in.
            self._open.callback(self._leader.close)
            self._open.callback(self._control.close)
            self._open = self._open.pop_all()

    def _host_control_plane(self) -> None:
        if self._named is None:
            try:
                self._open.enter_context(ControlServer())
            except ConfigError as error:
                raise ConfigError(
                    f"{error}. If a control plane runs there, share it with server_url={DEFAULT_ADDRESS}; "
                    "otherwise start one with `mx-plugins serve --port PORT` and set server_url to it"
                ) from None

    @paused_gc()
    def _bind(self, binding: Callable[[], Binding]) -> tuple[dict[str, Any], str]:
        self.binding = binding()
        return asdict(self.config) | {"server_url": self._named is None}, digest_of(self.binding.layout.shapes)

    def _compare(self, ranks: list[tuple[dict[str, Any], str]]) -> list[bool]:
        """The ranks of a pipeline stage all know the same names and shapes, so only the first need send them."""
        first: dict[str, int] = {}
        for rank, (settings, shapes) in enumerate(ranks):
            if differing := [name for name, value in settings.items() if value != ranks[0][0][name]]:
                raise ConfigError(f"rank {rank} and rank 0 have different settings for {listing(differing)}")
            first.setdefault(shapes, rank)
        return [first[shapes] == rank for rank, (_, shapes) in enumerate(ranks)]

    @paused_gc()
    def _divide(self, offers: list[Offer]) -> list[Share]:
        shares, self._tensors, self._nbytes = divide(self.binding.engine, offers, self.config.replicas == "mirror")
        return shares

    def _serve(self, share: Share) -> _Report:
        layout = self.binding.layout
        with paused_gc():
            sources = [layout.sources[index].clip(box) for index, box in share.parts]
            self.staging = Staging(self.binding, sources, self.config)
        self._control = Control(self.address, self.model_name, refit_pb2.TRAINER, f"rank{self.ranks.rank}")
        self._open.callback(self._control.close)
        try:
            self._control.register(self.config.timeout, wait_for_peer=True)
        except RpcError as error:
            raise WaitTimeout(
                f"waited {self.config.timeout:g} s for a control plane at {self.address}: {error}"
            ) from None
        services: dict[Service, object] = {}
        if share.slot_id is not None:
            self.slot = Slot(share, layout.shapes, self.staging, self._control, self.host, self.config)
            services[MANIFESTS] = services[SLOT] = self.slot
            self._open.callback(self.slot.close)
        if self.ranks.rank == 0:
            services[RUN] = self.board = Board(uuid.uuid4().hex[:12])
        if services:
            self._server = Server(self.host, 0, services)
            self._open.callback(self._server.close)
        if self.board:
            self._open.callback(self.board.close)
        if self.slot:
            self.slot.open(self._server.address)
        transport = self.slot.transport.description if self.slot else ""
        return _Report(share.slot_id, self._control.worker_id, self.staging.nbytes, transport, self.binding.collectives)

    def _announce(self, reports: list[_Report]) -> list[tuple[str, str]]:
        assert self.board
        by_slot = {each.slot_id: (rank, each.worker_id) for rank, each in enumerate(reports) if each.slot_id}
        buffers = len(self.staging.arenas)
        self.lifecycle = Lifecycle(
            self._control, self.board, self._server.address, by_slot, buffers, self.config.timeout
        )
        if self._named:  # Otherwise the control plane ends with this process.
            self.janitor = Janitor(self.address, self.model_name, self.board.run_id, self.lifecycle.close)
            self._open.callback(self.janitor.dismiss)
        lines = [
            f"Publishing {self.model_name!r}: {self._tensors} tensors, {decimal(self._nbytes)}, {len(by_slot)} slots",
            f"staging: {self.config.staging}, up to {buffers} x {decimal(max(each.staged for each in reports))} a rank",
            f"transport: {listing(sorted({each.transport for each in reports} - {''}))}",
            f"readers connect to: {self.address}" + " (hosted by rank 0)" * (self._named is None),
        ]
        if collectives := dict.fromkeys(name for each in reports for name in each.collectives):
            lines.append(f"each publish communicates for: {'; '.join(collectives)}")
        logger.info("\n  ".join(lines))
        return [(self.board.run_id, self._server.address)] * len(reports)

    def _beat(self) -> None:
        self._control.register()
        if lifecycle := self.lifecycle:
            lifecycle.maintain()

    def settle(self, number: int, error: Exception | None = None) -> None:
        """Tell rank 0 that a version is READY, or why it never will be. Its heartbeat makes up for a lost call."""
        fields: dict[str, Any] = {"run_id": self.run_id, "number": number, "lost": isinstance(error, RpcError)}
        fields["error"] = f"rank {self.ranks.rank}: {describe(error)}" if error else ""
        with suppress(RpcError):
            if self.board:
                self.board.Settle(run_pb2.SettleRequest(**fields))
            else:
                self._leader.call("Settle", CALL_TIMEOUT, **fields)

    def outcome(self, number: int, version_id: str, deadline: Deadline, *, freed: bool) -> str:
        """Wait until a version is settled, or freed. Returns why it failed, if it did."""
        if self._left:
            raise MxError("this publisher is closed")
        for _ in deadline.attempts():
            wait = deadline.left(LONG_POLL)
            reply = self._leader.call(
                "Outcome", wait + CALL_TIMEOUT, run_id=self.run_id, number=number, freed=freed, wait_seconds=wait
            )
            if reply.reached:
                return str(reply.error)
        who = "rank 0 and the readers to release" if freed else "the other ranks to stage"
        if self.board and not freed and (missing := self._control.missing_slots(version_id, self.board.slots)):
            who = f"ranks {listing(missing.values())} to stage"
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {who} {version_id}")

    def release(self, number: int, version_id: str) -> None:
        if self.lifecycle:
            self.lifecycle.free(number, Deadline(self.config.timeout))
        elif self.config.staging == "in_place" and not self._left:
            self.outcome(number, version_id, Deadline(self.config.timeout + LONG_POLL), freed=True)
        self._released = max(self._released, number)

    def released(self, number: int) -> bool:
        return self._released >= number

    def leave(self, *, orderly: bool) -> None:
        """Retire what this rank serves and stop its services. If `orderly`, all ranks do so before rank 0 stops."""
        if self._left:
            return
        self._left = True
        self.background.shutdown(wait=False, cancel_futures=True)
        # The caller may overwrite live weights as soon as this returns.
        patience = min(self.config.timeout, _PARTING_SECONDS) * (self.config.staging == "in_place" and not orderly)
        _STILL_LEASED.append(self.staging)
        try:
            with self._open:
                if self.lifecycle:
                    with suppress(MxError):
                        self.lifecycle.close()
                if not self.slot or self.slot.withdraw(Deadline(patience)):
                    _STILL_LEASED.remove(self.staging)
                if orderly:
                    self.ranks.together(lambda: None)
        finally:
            self.lifecycle = self.slot = None
            del self.staging, self.binding  # A publication that the caller keeps must not keep the arenas.
