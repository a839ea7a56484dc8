"""Keeping forked children, such as data loaders and checkpoint writers, from holding our servers' sockets open.

A child that outlives its parent would keep the ports taken, and callers would get silence in place of a refusal.
"""

import os
import socket
import stat
from contextlib import suppress

_ports: set[int] = set()


def keep_port_from_children(port: int) -> None:
    _ports.add(port)


def forget_port(port: int) -> None:
    _ports.discard(port)


def _local_port(descriptor: int) -> int | None:
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return None
    wrapper = socket.socket(fileno=descriptor)
    try:
        return wrapper.getsockname()[1] if wrapper.family in (socket.AF_INET, socket.AF_INET6) else None
    finally:
        wrapper.detach()


def _drop_sockets() -> None:
    """Each is replaced and not closed, since gRPC may still use its number."""
    if not _ports:
        return
    with suppress(OSError), socket.socket() as unconnected:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if _local_port(descriptor) in _ports:
                    os.dup2(unconnected.fileno(), descriptor, inheritable=False)
    _ports.clear()


os.register_at_fork(after_in_child=_drop_sockets)
