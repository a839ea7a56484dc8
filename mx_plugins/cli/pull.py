"""`mx-plugins pull`."""

import math
import signal
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, SpinnerColumn, TimeElapsedColumn

from mx_plugins.cli.options import Model, ServerUrl
from mx_plugins.errors import ConfigError
from mx_plugins.protocol.timing import Deadline

if TYPE_CHECKING:
    from mx_plugins.subscribe.receiver import Received
    from mx_plugins.subscribe.sources import Sources


def pull(
    model: Model,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder, or one that pull wrote.")],
    assets: Annotated[
        str | None, typer.Option(metavar="DIR_OR_ID", help="A folder or hub model, for the config and tokenizer.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep the folder current, until interrupted.")] = False,
    min_step: Annotated[int | None, typer.Option(help="Wait for this step or a later one.")] = None,
    version_id: Annotated[str | None, typer.Option(help="This version, in place of the newest.")] = None,
    max_file_gb: Annotated[float, typer.Option(min=0, max=1e4, help="A file's size, and the memory used.")] = 2.0,
    server_url: ServerUrl = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a version, and then for each file.")] = 300.0,
) -> None:
    """Write a model's newest version as a safetensors folder, replacing the folder in one step."""
    from mx_plugins.subscribe.assets import Assets
    from mx_plugins.subscribe.folder import Folder
    from mx_plugins.subscribe.receiver import Receiver

    if follow and not (min_step is None and version_id is None):
        raise ConfigError("--follow takes every newer version, so it cannot go with --min-step or --version-id")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console(stderr=True)

    def write(sources: "Sources") -> dict[str, Any]:
        columns = SpinnerColumn(), "{task.description}", BarColumn(), DownloadColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Writing", total=None)
            return target.write(
                receiver.puller, sources, lambda done, total: bar.update(task, completed=done, total=total)
            )

    def commit(received: "Received[dict[str, Any]]") -> None:
        offer, index, seconds = received
        target.commit(index, offer)
        offer, size = receiver.watcher.installed(offer), decimal(index["metadata"]["total_size"])
        print(f"{folder} is at step {offer.step} ({offer.version_id}): {size} in {seconds:.2f} s", flush=True)

    with (
        closing(Receiver(model, server_url, timeout)) as receiver,
        Folder(folder, Assets(assets) if assets else None, int(max_file_gb * 1e9)) as target,
    ):
        if not follow:
            return commit(receiver.one(write, Deadline(receiver.timeout), min_step, version_id))
        with suppress(KeyboardInterrupt), closing(receiver.each(write, math.inf, until_end=False)) as versions:
            for received in versions:
                commit(received)
