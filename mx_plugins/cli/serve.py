"""`mx-plugins serve`."""

from pathlib import Path
from typing import Annotated

import typer

from mx_plugins.cli.signals import stop_event
from mx_plugins.protocol.address import DEFAULT_PORT
from mx_plugins.protocol.server import ControlServer


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on. Off loopback it needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = DEFAULT_PORT,
    token_file: Annotated[
        Path | None, typer.Option(help="Holds the token that callers must send.", show_default="$MX_AUTH_TOKEN_PATH")
    ] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Let in anyone who can reach the address.")] = False,
) -> None:
    """Run a control plane, in memory, until interrupted."""
    stop = stop_event()
    with ControlServer(host.strip().strip("[]"), port, token_file=token_file, no_auth=no_auth) as server:
        print(
            f"Control plane, {'with' if server.has_token else 'without'} a token, listening on {server.address}",
            flush=True,
        )
        stop.wait()
