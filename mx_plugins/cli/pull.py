"""`mx-plugins pull`."""

import signal
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, SpinnerColumn, TimeElapsedColumn

from mx_plugins.arguments import MinStep, clean
from mx_plugins.cli.options import Model, ServerUrl
from mx_plugins.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from mx_plugins.checkpoint.folder import Written
    from mx_plugins.subscribe.receiver import Received
    from mx_plugins.subscribe.session import Session

_FileGb = Annotated[float, msgspec.Meta(ge=0, le=1e4)]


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
    """Write a model's newest version as a safetensors folder, replacing the old one in one step."""
    from mx_plugins.checkpoint.assets import Assets
    from mx_plugins.checkpoint.contents import Contents
    from mx_plugins.checkpoint.folder import Folder
    from mx_plugins.subscribe.deltas import Earlier
    from mx_plugins.subscribe.receiver import Receiver

    if follow and not (min_step is None and version_id is None):
        raise ConfigError("--follow takes every newer version, so it cannot go with --min-step or --version-id")
    min_step = clean("--min-step", min_step, MinStep | None)
    file_bytes = int(clean("--max-file-gb", max_file_gb, _FileGb) * 1e9)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console(stderr=True)
    on_disk: Earlier | None = None

    def write(session: "Session") -> "Written":
        def read(names: tuple[str, ...]) -> Mapping[str, "torch.Tensor"]:
            arrived = session.read(names, earlier=on_disk)
            arrived.landing.install()
            session.job.begin_wait(f"a file to be written beside {folder}")
            return arrived.tensors

        catalog = session.catalog()
        contents = Contents(catalog.specs, catalog.ties)
        session.job.commit()  # After a Ctrl-C, nothing may tidy the folder while a file is still being written.
        columns = SpinnerColumn(), "{task.description}", BarColumn(), DownloadColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Writing", total=None)
            return target.write(contents, read, lambda done, total: bar.update(task, completed=done, total=total))

    def commit(received: "Received[Written]") -> str:
        nonlocal on_disk
        offer = received.offer
        target.commit(received.value, offer.version_id, offer.step)
        on_disk = Earlier(received.snapshot, target.load) if received.snapshot else None
        size = decimal(received.value.nbytes)
        if received.traffic.bytes_patched:
            size += f", from {decimal(received.traffic.bytes_read)} with deltas,"
        return f"{folder} is at step {offer.step} ({offer.version_id}): {size} in {received.seconds:.2f} s"

    with (
        closing(Receiver(model, server_url, timeout)) as receiver,
        Folder(folder, Assets(assets) if assets else None, file_bytes) as target,
    ):
        if not follow:
            print(receiver.pull(receiver.request(min_step, version_id), write, commit), flush=True)
            return
        with suppress(KeyboardInterrupt):
            for line in receiver.follow(lambda request: receiver.pull(request, write, commit)):
                print(line, flush=True)
