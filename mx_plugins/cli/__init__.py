"""The `mx-plugins` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from mx_plugins.cli.demo import demo
from mx_plugins.cli.doctor import doctor
from mx_plugins.cli.pull import pull
from mx_plugins.cli.serve import serve
from mx_plugins.cli.status import status
from mx_plugins.cli.sync import sync
from mx_plugins.errors import MxError

app = typer.Typer(
    help="Live weights from a running trainer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, serve, status, pull, sync, doctor):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _options(show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if show_version:
        print(version("mx-plugins"))
        raise typer.Exit


def main() -> None:
    try:
        app()
    except MxError as error:
        sys.exit(f"mx-plugins: {error}")
