"""What `bind` does: the phases that take every rank from a model to a run that readers can find."""

import logging
import resource
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from rich.filesize import decimal

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, WaitTimeout, listing
from mx_plugins.layout.binding import Binding
from mx_plugins.layout.bulk import paused_gc
from mx_plugins.layout.replicas import Division, Offer, Share, digest_of, divide
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.address import DEFAULT_ADDRESS, local_host, named_server
from mx_plugins.protocol.control import HEARTBEAT, Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.server import ControlServer
from mx_plugins.protocol.timing import Heartbeat, Reminder
from mx_plugins.publish.checkpoints import why_no_checkpoints
from mx_plugins.publish.collectives import Ranks
from mx_plugins.publish.leader_link import LeaderLink
from mx_plugins.publish.leadership import Leadership
from mx_plugins.publish.manifests import ManifestWriter
from mx_plugins.publish.rank_calls import SlotHolder
from mx_plugins.publish.shard_server import ShardServer
from mx_plugins.publish.staging import Staging
from mx_plugins.transport.registry import find_transport

logger = logging.getLogger(__name__)

MOST_SLOTS_SENT = 64
"""Rank 0 gives readers the shard records of a job with no more slots. Those of larger ones ask the control plane."""


@dataclass(frozen=True)
class Parts:
    """One rank's share of a run."""

    ranks: Ranks
    binding: Binding
    staging: Staging
    control: Control
    link: LeaderLink
    shards: ShardServer | None
    """None on a rank that has nothing to serve."""
    leadership: Leadership | None
    """On rank 0 only."""


class _Identity(NamedTuple):
    """What rank 0 names the run."""

    run_id: str
    secret: str


class _Introduction(NamedTuple):
    """What a rank tells rank 0 first."""

    settings: dict[str, Any]
    shapes_digest: str


class _Readiness(NamedTuple):
    """What a rank tells rank 0 once it serves."""

    holder: SlotHolder | None
    records: list[bytes]
    staged: int
    transport: str
    collectives: tuple[str, ...]


def start(
    config: PublishConfig,
    group: dist.ProcessGroup | None,
    binding: Callable[[], Binding],
    resources: ExitStack,
    *,
    saves: bool,
) -> Parts:
    """Collective, and fails on all ranks or none. Whatever must be closed is put on `resources`."""
    return _Startup(config, group, resources, saves).run(binding)


class _Startup:
    """The phases, in order. In each, every rank does its part and rank 0 then answers them all.

    1. Rank 0 hosts a control plane if none is named, and names the run.
    2. Every rank traces its model. Rank 0 checks that their settings agree.
    3. Every rank offers its boxes. Rank 0 proves that they cover the model, and divides them.
    4. Every rank allocates its buffers and serves them. Rank 0 announces the run.
    """

    def __init__(
        self, config: PublishConfig, group: dist.ProcessGroup | None, resources: ExitStack, saves: bool
    ) -> None:
        self._config = config
        self._saves = saves
        self._resources = resources
        self._named = named_server(config.server_url)
        self._address = self._named or DEFAULT_ADDRESS
        self._host = local_host(self._address)
        self._reminder = resources.enter_context(closing(Reminder()))
        self._ranks = resources.enter_context(closing(Ranks(group, self._host, config.timeout, self._reminder)))
        self._shards: ShardServer | None = None
        self._leadership: Leadership | None = None

    def run(self, binding: Callable[[], Binding]) -> Parts:
        ranks = self._ranks
        self._identity = ranks.lead(self._found_run, _Identity)
        sends_shapes = ranks.exchange(lambda: self._trace(binding), _Introduction, self._compare, bool)
        share = ranks.exchange(lambda: Offer.of(self._binding.layout, shapes=sends_shapes), Offer, self._divide, Share)
        endpoint = ranks.exchange(lambda: self._serve(share), _Readiness, self._announce, str)

        coordinator = self._leadership.coordinator if self._leadership else None
        link = LeaderLink(endpoint, self._identity.secret, ranks.rank, coordinator, self._reminder)
        if self._shards:
            self._shards.on_stock_read = link.pin
            self._resources.callback(Heartbeat(partial(self._shards.maintain, link.restarted), self._interval).stop)
        self._resources.callback(Heartbeat(self._control.register, self._interval).stop)
        # These are closed first, which ends any call that a thread of ours is stuck in.
        self._resources.callback(link.close)
        self._resources.callback(self._control.close)
        return Parts(ranks, self._binding, self._staging, self._control, link, self._shards, self._leadership)

    @property
    def _interval(self) -> float:
        return min(HEARTBEAT, self._config.timeout / 4)

    def _found_run(self) -> _Identity:
        if self._named is None:
            try:
                self._resources.enter_context(ControlServer())
            except ConfigError as error:
                raise ConfigError(
                    f"{error}. If a control plane runs there, share it with server_url={DEFAULT_ADDRESS}; "
                    "otherwise start one with `mx-plugins serve --port PORT` and set server_url to it"
                ) from None
        return _Identity(run_id=uuid.uuid4().hex[:12], secret=uuid.uuid4().hex)

    @paused_gc()
    def _trace(self, binding: Callable[[], Binding]) -> _Introduction:
        self._binding = binding()
        settings = asdict(self._config) | {"server_url": self._named is None}
        return _Introduction(settings, digest_of(self._binding.layout.shapes))

    def _compare(self, introductions: list[_Introduction]) -> list[bool]:
        """The ranks of a pipeline stage all know the same names and shapes, so only the first need send them."""
        first_with: dict[str, int] = {}
        for rank, (settings, shapes) in enumerate(introductions):
            if differing := [name for name, value in settings.items() if value != introductions[0].settings[name]]:
                raise ConfigError(f"rank {rank} and rank 0 have different settings for {listing(differing)}")
            first_with.setdefault(shapes, rank)
        return [first_with[each.shapes_digest] == rank for rank, each in enumerate(introductions)]

    @paused_gc()
    def _divide(self, offers: list[Offer]) -> list[Share]:
        self._division: Division = divide(self._binding.engine, offers, self._config.replicas == "mirror")
        return self._division.shares

    def _serve(self, share: Share) -> _Readiness:
        _allow_many_connections()
        layout = self._binding.layout
        with paused_gc():
            sources = [layout.sources[index].clip(box) for index, box in share.parts]
            self._staging = Staging(self._binding, sources, self._config)
        self._connect()
        if share.slot_id is None:
            return _Readiness(None, [], self._staging.nbytes, "", self._binding.collectives)
        transport = partial(find_transport(self._config.transport), self._host)
        writer = ManifestWriter(share, layout.shapes, self._staging, self._config)
        deltas = self._config.deltas
        shards = ShardServer(share.slot_id, self._staging, writer, transport, self._control, *self._identity, deltas)
        self._shards = self._resources.enter_context(closing(shards))
        holder = SlotHolder(self._ranks.rank, share.slot_id, self._control.worker_id, shards.endpoint)
        records = [record.SerializeToString() for record in shards.steady_records()]
        return _Readiness(holder, records, self._staging.nbytes, shards.description, self._binding.collectives)

    def _connect(self) -> None:
        control = Control(self._address, str(self._config.model_name), pb.TRAINER, f"rank{self._ranks.rank}")
        self._control = self._resources.enter_context(closing(control))
        awaited = f"a control plane at {self._address}"
        try:
            with self._reminder.during(lambda: f"Still waiting for {awaited}"):
                control.register(self._config.timeout, wait_for_peer=True)
        except RpcError as error:
            raise WaitTimeout(f"waited {self._config.timeout:g} s for {awaited}: {error}") from None

    def _announce(self, reports: list[_Readiness]) -> list[str]:
        holders = [report.holder for report in reports if report.holder]
        records = [[pb.Shard.FromString(data) for data in report.records] for report in reports if report.holder]
        # A mirror's record exists only once it has staged, which readers must learn from the control plane.
        known = len(holders) <= MOST_SLOTS_SENT and self._config.replicas == "split" and all(records)
        leadership = Leadership(
            control=self._control,
            host=self._host,
            run_id=self._identity.run_id,
            secret=self._identity.secret,
            holders=holders,
            shards=list(zip(*records, strict=True)) if known else [],
            buffers=len(self._staging.arenas),
            interval=self._interval,
            timeout=self._config.timeout,
            reminder=self._reminder,
            outlived=self._named is not None,
            publishes_steps=self._config.every_n_steps > 0,
            no_checkpoints=why_no_checkpoints(self._config, saves=self._saves),
        )
        self._leadership = self._resources.enter_context(closing(leadership))
        self._log_summary(reports, len({holder.slot_id for holder in holders}))
        return [leadership.endpoint] * len(reports)

    def _log_summary(self, reports: list[_Readiness], slots: int) -> None:
        config = self._config
        size = decimal(self._division.nbytes)
        largest = decimal(max(report.staged for report in reports))
        hosted = " (hosted by rank 0)" if self._named is None else ""
        lines = [
            f"Publishing {config.model_name!r}: {self._division.tensors} tensors, {size}, {slots} slots",
            f"staging: {config.staging}, up to {len(self._staging.arenas)} x {largest} a rank",
            f"transport: {listing(sorted({report.transport for report in reports if report.transport}))}",
            f"readers connect to: {self._address}{hosted}",
        ]
        if collectives := dict.fromkeys(name for report in reports for name in report.collectives):
            lines.append(f"each publish communicates for: {'; '.join(collectives)}")
        logger.info("\n  ".join(lines))


def _allow_many_connections() -> None:
    """Each reader takes several file descriptors, and the usual soft limit of 1,024 is shared with training."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
