"""This process's own sockets, which gRPC and UCX open without telling.

Forked children, such as data loaders and checkpoint writers, must not hold our servers' sockets open. A child that
outlives its parent would keep the ports taken, and callers would get silence in place of a refusal.
"""

import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_ports: set[int] = set()


class OpenSocket(NamedTuple):
    """An internet socket."""

    descriptor: int
    inode: int
    port: int
    listening: bool

    def is_still_open(self) -> bool:
        try:
            return os.fstat(self.descriptor).st_ino == self.inode
        except OSError:
            return False


def open_sockets() -> Iterator[OpenSocket]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # Another thread has closed it.
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode) and (found := _describe(descriptor, status.st_ino)):
                yield found


def _describe(descriptor: int, inode: int) -> OpenSocket | None:
    # Named as non-blocking, or a default timeout that the program has set would change the socket's mode.
    wrapper = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        if wrapper.family not in (socket.AF_INET, socket.AF_INET6):
            return None
        listening = bool(wrapper.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
        return OpenSocket(descriptor, inode, wrapper.getsockname()[1], listening)
    finally:
        wrapper.detach()


def occupy_descriptor(number: int) -> bool:
    """Open the null device under this number, unless it is in use. Returns whether it did."""
    lowest = os.open(os.devnull, os.O_RDONLY)
    if lowest == number:
        return True
    try:
        taken = fcntl.fcntl(lowest, fcntl.F_DUPFD_CLOEXEC, number)
    finally:
        os.close(lowest)
    if taken != number:
        os.close(taken)
    return taken == number


def keep_port_from_children(port: int) -> None:
    _ports.add(port)


def forget_port(port: int) -> None:
    _ports.discard(port)


def _drop_servers() -> None:
    """Each socket is replaced and not closed, since gRPC may still use its number."""
    if not _ports:
        return
    with suppress(OSError), socket.socket() as unconnected:
        for each in open_sockets():
            if each.port in _ports:
                os.dup2(unconnected.fileno(), each.descriptor, inheritable=False)
    _ports.clear()


os.register_at_fork(after_in_child=_drop_servers)
