"""Arguments that several commands take."""

from typing import Annotated

import typer

from mx_plugins.protocol.address import DEFAULT_ADDRESS

Model = Annotated[str, typer.Argument(help="The trainer's model_name.")]
ServerUrl = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT", help="The control plane.", show_default=f"$MX_SERVER_ADDRESS, or {DEFAULT_ADDRESS}"
    ),
]
