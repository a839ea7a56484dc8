"""`mx-plugins serve`."""

from typing import Annotated

import typer

from mx_plugins.cli.signals import stop_event
from mx_plugins.protocol.address import DEFAULT_PORT
from mx_plugins.protocol.server import ControlServer


def serve(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Anyone who can reach it can use it.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = DEFAULT_PORT,
) -> None:
    """Run a control plane, in memory, until interrupted."""
    stop = stop_event()
    with ControlServer(host.strip().strip("[]"), port) as server:
        print(f"Control plane listening on {server.address}", flush=True)
        stop.wait()
