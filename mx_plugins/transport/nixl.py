"""NIXL agents: one that serves a rank's memory, and a team of them that reads from many ranks at once.

This is the only module that touches NIXL. It uses the bindings under NIXL's Python class, because that class
hard-codes a progress thread that spins a whole core.
"""

import contextlib
import ctypes
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from nixl import _bindings as nixl

from mx_plugins.errors import MxError, describe
from mx_plugins.protocol.address import is_loopback
from mx_plugins.protocol.sockets import OpenSocket, occupy_descriptor, open_sockets
from mx_plugins.transport.base import Batch, ReadError, Transport
from mx_plugins.transport.memory import LANE_BYTES, host_lanes, memory_kind

_SEGMENTS = {"DRAM": nixl.DRAM_SEG, "VRAM": nixl.VRAM_SEG}
_ENVIRONMENT = threading.Lock()
_SPOILT_DESCRIPTORS: set[int] = set()
"""UCX keeps its handler for a listener that it has closed, and fails whenever it is given that number again."""


def _occupy_spoilt_descriptors() -> None:
    """Take each number for good, as soon as it is free."""
    for number in list(_SPOILT_DESCRIPTORS):
        with contextlib.suppress(OSError):
            if occupy_descriptor(number):
                _SPOILT_DESCRIPTORS.discard(number)


def network_devices(host: str) -> str:
    """The interface that has this address and, off loopback, every RDMA port. `UCX_NET_DEVICES` overrides it."""
    if chosen := os.environ.get("UCX_NET_DEVICES"):
        return chosen
    faces = [name for name, own in psutil.net_if_addrs().items() if any(each.address == host for each in own)]
    return ",".join([face.partition(":")[0] for face in faces[:1]] + ([] if is_loopback(host) else rdma_ports()))


def rdma_ports() -> list[str]:
    return [f"{port.parts[-3]}:{port.name}" for port in sorted(Path("/sys/class/infiniband").glob("*/ports/*"))]


class Agent:
    """One NIXL agent with a fresh name. A serving one answers peers from a thread that sleeps while idle."""

    def __init__(self, host: str, backend: str, *, serving: bool) -> None:
        self.name = f"mx-{uuid.uuid4().hex[:16]}"
        _occupy_spoilt_descriptors()
        config = nixl.nixlAgentConfig()
        config.useProgThread = serving
        config.pthrDelay = 100_000
        self.native = nixl.nixlAgent(self.name, config)
        # UCX listens on every device that it is allowed to use. Its own syntax for several cannot pass through
        # NIXL's comma-separated options, so the choice goes by way of its environment variable.
        with _ENVIRONMENT:
            devices, before = network_devices(host), os.environ.get("UCX_NET_DEVICES")
            os.environ["UCX_NET_DEVICES"] = devices
            try:
                self.native.createBackend(backend, {})
            except Exception as error:  # NIXL's errors have no base class of their own.
                raise MxError(f"NIXL could not start {backend} on the network devices {devices!r}: {error}") from None
            finally:
                if before is None:
                    del os.environ["UCX_NET_DEVICES"]

    def register(self, tensors: Iterable[torch.Tensor]) -> list[Any]:
        """Register the storage of these tensors. Returns what `deregister` takes."""
        regions: dict[str, set[tuple[int, int, int, str]]] = {}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            region = (storage.data_ptr(), storage.nbytes(), tensor.device.index or 0, "")
            regions.setdefault(memory_kind(tensor.device), set()).add(region)
        lists = [nixl.nixlRegDList(_SEGMENTS[kind], sorted(each)) for kind, each in regions.items()]
        for each in lists:
            self.native.registerMem(each, [])
        return lists

    def deregister(self, lists: list[Any]) -> None:
        for each in lists:
            self.native.deregisterMem(each, [])

    def close(self) -> None:
        self.native = None


Transfer = list[list[tuple[str, int]]]
"""For each lane, its prepared requests and their peers."""


class Nixl(Transport):
    """Between processes of one host a read is a copy made by the reading thread, so it is spread over lanes."""

    backend = "UCX"

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self.description = f"NIXL with {self.backend}" + f" on {network_devices(host)}" * (self.backend == "UCX")
        self._lanes: list[Agent] = []
        self._listeners: list[OpenSocket] = []
        self._pool = ThreadPoolExecutor(host_lanes(), "mx-read")
        self._connected: set[tuple[int, str]] = set()
        self._prepared: dict[int, Transfer] = {}

    def serve(self, tensors: Sequence[torch.Tensor]) -> tuple[str, bytes]:
        before = set(open_sockets())
        agent = Agent(self.host, self.backend, serving=True)
        self._lanes = [agent]
        self._listeners = [each for each in open_sockets() if each.listening and each not in before]
        agent.register(tensors)
        return agent.name, bytes(agent.native.getLocalMD())

    def is_serving(self) -> bool:
        """UCX closes its listener for good when one `accept` fails, as it does when file descriptors run out."""
        closed = [listener for listener in self._listeners if not listener.is_still_open()]
        _SPOILT_DESCRIPTORS.update(listener.descriptor for listener in closed)
        _occupy_spoilt_descriptors()
        return not closed

    def register(self, tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
        count = 1 if any(tensor.is_cuda for tensor in tensors) else host_lanes()
        self._lanes = self._lanes or [Agent(self.host, self.backend, serving=False) for _ in range(count)]
        return [lane.register(tensors) for lane in self._lanes]

    def deregister(self, registration: list[list[Any]]) -> None:
        for lane, lists in zip(self._lanes, registration, strict=True):
            lane.deregister(lists)

    def prepare(self, batches: Sequence[Batch]) -> Transfer:
        """Give each lane an equal stretch of all the bytes."""
        total, at = sum(int(batch.spans[:, 2].sum()) for batch in batches), 0
        share = max(-(-total // len(self._lanes)), LANE_BYTES)
        transfer: Transfer = [[] for _ in self._lanes]
        self._prepared[id(transfer)] = transfer
        for batch in batches:
            ends = at + batch.spans[:, 2].cumsum()
            starts, at = ends - batch.spans[:, 2], int(ends[-1])
            for lane, requests in enumerate(transfer):
                low, high = np.maximum(starts, lane * share), np.minimum(ends, (lane + 1) * share)
                spans = np.column_stack([batch.spans[:, :2] + (low - starts)[:, None], high - low])[low < high]
                if len(spans):
                    requests.append((batch.peer, self._request(lane, batch, spans)))
        return transfer

    def _request(self, lane: int, batch: Batch, spans: np.ndarray) -> int:
        def descriptors(memory: str, column: int, device: int) -> object:
            rows = np.column_stack([spans[:, column], spans[:, 2], np.full(len(spans), device)])
            return nixl.nixlXferDList(_SEGMENTS[memory], np.ascontiguousarray(rows, np.uint64))

        native = self._lanes[lane].native
        try:
            if (lane, batch.peer) not in self._connected:
                native.loadRemoteMD(batch.peer_metadata)
                self._connected.add((lane, batch.peer))
            local = descriptors(memory_kind(batch.device), 1, batch.device.index or 0)
            remote = descriptors(batch.peer_memory, 0, batch.peer_device)
            return int(native.createXferReq(nixl.NIXL_READ, local, remote, batch.peer, "", []))
        except Exception as error:
            raise ReadError(batch.peer, describe(error)) from None

    def read(self, transfer: Transfer, waiting: Callable[[str], None]) -> None:
        errors: list[BaseException] = []

        def run(lane: Agent, requests: list[tuple[str, int]]) -> None:
            try:
                requests = _unfinished(lane.native.postXferReq, requests)
                while not errors and (requests := _unfinished(lane.native.getXferStatus, requests)):
                    waiting(requests[0][0])
                    time.sleep(0)
            except BaseException as error:  # Ctrl-C too must stop the other lanes.
                errors.append(error)

        jobs = [(lane, requests) for lane, requests in zip(self._lanes, transfer, strict=True) if requests]
        others = [self._pool.submit(run, *job) for job in jobs[1:]]
        for job in jobs[:1]:
            run(*job)
        try:
            wait(others)
        except BaseException as error:
            errors.append(error)
        if errors:
            raise errors[0]

    def release(self, transfer: Transfer) -> None:
        del self._prepared[id(transfer)]
        for lane, requests in zip(self._lanes, transfer, strict=True):
            for _, request in requests:
                with contextlib.suppress(Exception):  # A request to a dead peer may refuse; the agent goes next.
                    lane.native.releaseXferReq(request)

    def close(self) -> None:
        self._pool.shutdown()
        for transfer in list(self._prepared.values()):
            self.release(transfer)
        for lane in self._lanes:
            lane.close()


class NixlLibfabric(Nixl):
    """For AWS EFA, where UCX is slow."""

    backend = "LIBFABRIC"

    @classmethod
    def unavailable(cls) -> str | None:
        try:
            ctypes.CDLL("libfabric.so.1")  # First, as NIXL would only log this.
            nixl.nixlAgent("mx-probe", nixl.nixlAgentConfig()).getPluginParams(cls.backend)
        except Exception as error:
            return f"NIXL's libfabric plugin does not load ({error})"
        return None


def _unfinished(action: Callable[[int], object], requests: list[tuple[str, int]]) -> list[tuple[str, int]]:
    left = []
    for peer, request in requests:
        try:
            if action(request) != nixl.NIXL_SUCCESS:
                left.append((peer, request))
        except Exception as error:
            raise ReadError(peer, describe(error)) from None
    return left
