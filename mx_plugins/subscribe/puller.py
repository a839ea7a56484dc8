"""Reading the shards of a leased version, reusing manifests, plans, memory and connections from earlier ones."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod

import torch

from mx_plugins.errors import PullError, listing
from mx_plugins.layout.bulk import paused_gc
from mx_plugins.layout.shards import fingerprint
from mx_plugins.protocol import manifest
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.subscribe.catalog import Catalog, Table
from mx_plugins.subscribe.plan import Plan
from mx_plugins.transport.memory import CPU, aligned, allocate, typed
from mx_plugins.transport.nixl import Reader, ReadError, Transfer

Tensors = Mapping[str, torch.Tensor]
_KEPT = 2
"""Of plans, and of each plan's prepared transfers: enough for a reader or a trainer that alternates two buffers."""


class SourceError(PullError):
    """One trainer rank could not be read. Another replica of its slot may still do."""

    def __init__(self, shard: pb.Shard, reason: object) -> None:
        super().__init__(
            f"could not read {shard.version_id} from {shard.worker_id} at {shard.manifest_endpoint}: {reason}"
        )
        self.shard = shard


class _Route:
    """A plan whose memory is registered, with the transfers prepared for it."""

    def __init__(self, key: object, plan: Plan, reader: Reader) -> None:
        self.key, self.plan, self._reader = key, plan, reader
        self.fresh: _Fresh | None = None
        self._registration = reader.register(plan.memory)
        self._transfers: dict[object, Transfer] = {}

    def read(self, tables: Sequence[Table], deadline: Deadline) -> None:
        key = tuple(table.address_key for table in tables)
        if key not in self._transfers:
            if len(self._transfers) == _KEPT:
                self._reader.release(self._transfers.pop(next(iter(self._transfers))))
            self._transfers[key] = self._reader.prepare(list(self.plan.batches(tables)))
        self.plan.synchronize()
        self._reader.read(self._transfers[key], deadline)

    def close(self) -> None:
        for transfer in self._transfers.values():
            self._reader.release(transfer)
        self._reader.deregister(self._registration)


class _Fresh:
    """Host memory for a whole version. It is used again only once the caller has dropped every tensor in it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog.kinds
        self._starts: dict[str, int] = {}
        by_parts: dict[object, int] = {}
        size = 0
        for name, entry in catalog.kinds.items():
            self._starts[name] = by_parts.setdefault(catalog.identity(name), size)
            size += aligned(entry.nbytes) if self._starts[name] == size else 0
        self._arena = allocate(size, CPU)
        self._lent: Callable[[], object] = lambda: None

    @property
    def in_use(self) -> bool:
        return self._lent() is not None

    def targets(self) -> Tensors:
        return {
            name: typed(self._arena, self._starts[name], prod(entry.shape), entry.dtype).view(entry.shape)
            for name, entry in self._catalog.items()
        }

    def lend(self) -> Tensors:
        """Tensors with a storage each, so that saving or moving one does not take the whole arena along."""
        array = self._arena.numpy()
        self._lent = weakref.ref(array)
        tensors: dict[int, torch.Tensor] = {}
        for name, entry in self._catalog.items():
            if (start := self._starts[name]) not in tensors:
                flat = torch.frombuffer(array, dtype=entry.dtype, count=prod(entry.shape), offset=start)
                tensors[start] = flat.view(entry.shape)
        return {name: tensors[start] for name, start in self._starts.items()}


class Puller:
    def __init__(self, host: str, reader_id: str) -> None:
        self._host, self._reader_id = host, reader_id
        self._tables: dict[str, Table] = {}
        """By manifest digest, least recently used first."""
        self._layouts: list[object] = []
        self._catalog: Catalog
        self._reader: Reader | None = None
        self._routes: list[_Route] = []
        self._peers: set[str] = set()
        self.plans_made = 0
        self.wrote_targets = False
        """Whether the last `fetch` let the transport write to the caller's own tensors."""

    def fetch(
        self, version: pb.Version, shards: Sequence[pb.Shard], into: Tensors | None, direct: bool, deadline: Deadline
    ) -> tuple[Plan, Tensors]:
        """Read one replica of each slot. Returns the plan to install, and the tensors that it fills."""
        self.wrote_targets = False
        replicas = defaultdict(list)
        for shard in shards:
            replicas[shard.source_slot_id].append(shard)
        if missing := [slot for slot in version.expected_source_slots if slot not in replicas]:
            raise PullError(f"{version.uid} has no shard for {listing(missing, 2)}")
        while True:
            # Each reader favours its own replica of a slot, which spreads the load.
            chosen = [
                min(replicas[slot], key=lambda shard: hash((self._reader_id, shard.worker_id)))
                for slot in version.expected_source_slots
            ]
            try:
                return self._fetch(chosen, into, direct, deadline)
            except SourceError as error:
                replicas[error.shard.source_slot_id].remove(error.shard)
                if not replicas[error.shard.source_slot_id] or not deadline.left():
                    raise

    def _fetch(
        self, shards: list[pb.Shard], into: Tensors | None, direct: bool, deadline: Deadline
    ) -> tuple[Plan, Tensors]:
        with paused_gc():
            tables = self._load_tables(shards, deadline)
            peers = {table.header.agent_name for table in tables}
            layouts: list[object] = [table.layout_key for table in tables]
            if self._peers.isdisjoint(peers) or layouts != self._layouts:
                self.close()  # Another run: let go of the old one's connections.
                self._catalog, self._layouts = Catalog(tables), layouts
            self._peers |= peers
            route = self._route(into, direct)
        self.wrote_targets |= direct and into is not None
        try:
            route.read(tables, deadline)
        except BaseException as error:
            self.close()
            if isinstance(error, ReadError):
                culprit = next(i for i, table in enumerate(tables) if table.header.agent_name == error.peer)
                raise SourceError(shards[culprit], error) from None
            raise
        return route.plan, route.fresh.lend() if route.fresh else into or {}

    def _load_tables(self, shards: list[pb.Shard], deadline: Deadline) -> list[Table]:
        def load(shard: pb.Shard) -> Table:
            try:
                return Table(manifest.fetch(shard, max(deadline.left(3600), 1.0)))
            except RpcError as error:
                raise SourceError(shard, error) from None

        if unknown := [shard for shard in shards if shard.manifest_digest not in self._tables]:
            with ThreadPoolExecutor(16, "mx-manifest") as pool:
                self._tables |= zip((shard.manifest_digest for shard in unknown), pool.map(load, unknown), strict=True)
        for shard in shards:
            self._tables[shard.manifest_digest] = self._tables.pop(shard.manifest_digest)
        self._tables = dict(list(self._tables.items())[-2 * _KEPT * len(shards) :])
        return [self._tables[shard.manifest_digest] for shard in shards]

    def _route(self, into: Tensors | None, direct: bool) -> _Route:
        # A plan keeps its targets' storage alive, so an equal address means the same memory.
        key = None if into is None else (direct, fingerprint(into))
        route = next((old for old in self._routes if old.key == key and not (old.fresh and old.fresh.in_use)), None)
        if route is None:
            if len(self._routes) == _KEPT:
                self._routes.pop(0).close()
            fresh = _Fresh(self._catalog) if into is None else None
            plan = Plan(self._catalog, fresh.targets() if fresh else into or {}, direct or fresh is not None)
            self.plans_made += 1
            self._reader = self._reader or Reader(self._host, cuda=bool(plan.gpus))
            route = _Route(key, plan, self._reader)
            route.fresh = fresh
        else:
            self._routes.remove(route)
        self._routes.append(route)
        return route

    def close(self) -> None:
        """Drop the connections, then the memory that they may still be writing to."""
        if self._reader is not None:
            self._reader.close()
        self._reader, self._routes, self._peers = None, [], set()
