"""What verl's workers tell each other, through its driver, before each sync."""

import logging
import os
import socket
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from mx_plugins.errors import ConfigError
from mx_plugins.protocol.address import is_local_only
from mx_plugins.protocol.server import ControlServer

logger = logging.getLogger(__name__)


class Sync(NamedTuple):
    """The trainer's rank 0 decides it for all."""

    server_url: str | None
    last_snapshot: int
    """The number of the one published before. A step does not tell them apart: verl may repeat it, or give none."""


class Report(NamedTuple):
    """One worker's answer to `prepare`."""

    loopback: tuple[str, int]
    """Equal for the workers that share a loopback interface."""
    sync: Sync | None

    @classmethod
    def here(cls, sync: Sync | None) -> "Report":
        return cls((socket.gethostname(), os.stat("/proc/self/ns/net").st_ino), sync)


def agree(reports: Sequence[Report]) -> Sync:
    """On the driver: rank 0's decision, unless some worker could not reach its control plane."""
    sync = next(report.sync for report in reports if report.sync)
    hosts = len({report.loopback for report in reports})
    if hosts > 1 and is_local_only(str(urlsplit(f"//{sync.server_url}").hostname)):
        raise ConfigError(
            f"this job's workers are on {hosts} hosts, but the control plane at {sync.server_url} is on loopback. Run "
            "`mx-plugins serve --host 0.0.0.0 --token-file FILE`, and set "
            "+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.mx_plugins.server_url=HOST:8001"
        )
    return sync


def host_control_plane() -> ControlServer:
    """Where readers look by default, or on any port if that one is taken, as by another job on this host."""
    try:
        return ControlServer()
    except ConfigError as error:
        server = ControlServer(port=0)
        logger.warning("This job's control plane is at %s, because %s", server.address, error)
        return server
