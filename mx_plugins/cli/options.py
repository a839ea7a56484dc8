"""Arguments that several commands take."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="The trainer's model_name.")]
ServerUrl = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT", help="The control plane.", show_default="$MODEL_EXPRESS_URL, $MX_SERVER_ADDRESS or local"
    ),
]
