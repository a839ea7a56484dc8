"""A timed read from a running job, and which kind of link really carried it."""

import os
import socket
import struct
import time
from contextlib import closing, suppress
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import psutil
import torch

from mx_plugins.protocol.timing import Deadline
from mx_plugins.subscribe.receiver import Receiver
from mx_plugins.subscribe.sources import Sources
from mx_plugins.subscribe.targets import Targets

MOST_BYTES = 1 << 30
_BYTES_RECEIVED = struct.Struct("128xQ")
"""Linux's `tcp_info`, up to `tcpi_bytes_received`."""


class Probe(NamedTuple):
    tensors: dict[str, torch.Tensor]
    nbytes: int
    seconds: float
    transport: str
    link: Literal["TCP", "RDMA", "shared memory"]
    """No transport says which it chose. So: TCP if this process's sockets got the bytes, or else by where they were."""
    same_host: bool


def _tcp_bytes() -> int:
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as copy:
            total += _BYTES_RECEIVED.unpack(copy.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size))[0]
    return total


def probe(model_name: str, server_url: str | None, timeout: float) -> Probe:
    """Reads the first gigabyte of the newest version, into a GPU if there is one. The trainer counts no install."""

    def read(sources: Sources) -> Probe:
        kinds, device = puller.catalog(sources).kinds, "cuda" if torch.cuda.is_available() else "cpu"
        count = len(list(takewhile(MOST_BYTES.__ge__, accumulate(kind.nbytes for kind in kinds.values()))))
        tensors = {
            name: torch.empty(shape, dtype=dtype, device=device)
            for name, (shape, dtype) in [*kinds.items()][: count or 1]
        }
        puller.fetch(sources, Targets(tensors), direct=True)  # Plans, connects and touches the memory.
        before, start = _tcp_bytes(), time.perf_counter()
        plan, _ = puller.fetch(sources, Targets(tensors), direct=True)
        seconds, over_tcp = time.perf_counter() - start, _tcp_bytes() - before
        plan.install()
        assert puller.transport
        hosts = sources.attempt(lambda shards, _: [urlsplit("//" + each.manifest_endpoint).hostname for each in shards])
        local = set(hosts) == {puller.transport.host}
        # One rank that has fallen back is enough to slow every pull.
        slow = over_tcp > plan.bytes_read / (2 * len(hosts))
        link: Literal["TCP", "RDMA", "shared memory"] = "TCP" if slow else "shared memory" if local else "RDMA"
        return Probe(tensors, plan.bytes_read, seconds, puller.transport.description, link, local)

    with closing(Receiver(model_name, server_url, timeout)) as receiver:
        puller = receiver.puller
        received = receiver.one(read, Deadline(receiver.timeout))
        receiver.watcher.report(release_hold=True)
        return received.value
