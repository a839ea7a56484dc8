"""A timed read from a running job, and which kind of link really carried it."""

import os
import socket
import struct
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import psutil
import torch

from mx_plugins.subscribe.catalog import TensorSpec
from mx_plugins.subscribe.receiver import Receiver
from mx_plugins.subscribe.session import Session
from mx_plugins.subscribe.targets import Targets

MOST_BYTES = 1 << 30
_BYTES_RECEIVED = struct.Struct("128xQ")
"""Linux's `tcp_info`, up to `tcpi_bytes_received`."""

Link = Literal["TCP", "RDMA", "shared memory"]


class Probe(NamedTuple):
    """What was read, and how."""

    tensors: dict[str, torch.Tensor]
    nbytes: int
    seconds: float
    transport: str
    link: Link
    """No transport says which it chose. So: TCP if this process's sockets got the bytes, or else by where they were."""
    same_host: bool


def probe(model_name: str, server_url: str | None, timeout: float) -> Probe:
    """Reads the first gigabyte of the newest version, into a GPU if there is one. The trainer counts no install."""
    with closing(Receiver(model_name, server_url, timeout)) as receiver:
        return receiver.peek(receiver.request(), _timed_read)


def _timed_read(session: Session) -> Probe:
    tensors = _first_tensors(session.catalog().specs)
    targets = Targets(tensors)
    session.read(targets, direct=True)  # Plans, connects and touches the memory.
    tcp_before = _tcp_bytes()
    started = time.perf_counter()
    landing = session.read(targets, direct=True).landing
    seconds = time.perf_counter() - started
    over_tcp = _tcp_bytes() - tcp_before
    landing.install()

    transport = session.peers.transport
    assert transport is not None
    hosts = [urlsplit("//" + shard.manifest_endpoint).hostname for shard in session.shards]
    same_host = set(hosts) == {transport.host}
    link: Link = "shared memory" if same_host else "RDMA"
    if over_tcp > landing.bytes_read / (2 * len(hosts)):  # One rank that has fallen back is enough to slow every pull.
        link = "TCP"
    return Probe(tensors, landing.bytes_read, seconds, transport.description, link, same_host)


def _first_tensors(specs: Mapping[str, TensorSpec]) -> dict[str, torch.Tensor]:
    """Room for as many as fit in `MOST_BYTES`, and for at least one that is not empty."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors = {}
    total = 0
    for name, spec in specs.items():
        if total and total + spec.nbytes > MOST_BYTES:
            break
        tensors[name] = torch.empty(spec.shape, dtype=spec.dtype, device=device)
        total += spec.nbytes
    return tensors


def _tcp_bytes() -> int:
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as copy:
            total += _BYTES_RECEIVED.unpack(copy.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size))[0]
    return total
