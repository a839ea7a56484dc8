"""The `mx-plugins` command."""

import sys

import typer

from mx_plugins.cli.demo import demo
from mx_plugins.cli.serve import serve
from mx_plugins.cli.sync import sync
from mx_plugins.errors import MxError

app = typer.Typer(
    help="Live weights from a running trainer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(serve)
app.command()(sync)


def main() -> None:
    try:
        app()
    except MxError as error:
        sys.exit(f"mx-plugins: {error}")
