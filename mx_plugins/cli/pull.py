"""`mx-plugins pull`."""

import signal
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from mx_plugins.arguments import MinStep, clean
from mx_plugins.cli.options import Model, ServerUrl
from mx_plugins.errors import ConfigError

_FileGb = Annotated[float, msgspec.Meta(ge=0, le=1e4)]


def pull(
    model: Model,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder, or one that pull wrote.")],
    assets: Annotated[
        str | None, typer.Option(metavar="DIR_OR_ID", help="A folder or hub model, for the config and tokenizer.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep the folder current, until interrupted.")] = False,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="With --follow: write every checkpoint, each to DIR/step-STEP.")
    ] = False,
    keep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --checkpoints: keep only the last N that it wrote.")
    ] = None,
    min_step: Annotated[int | None, typer.Option(help="Wait for this step or a later one.")] = None,
    version_id: Annotated[str | None, typer.Option(help="This version, in place of the newest.")] = None,
    max_file_gb: Annotated[float, typer.Option(min=0, max=1e4, help="A file's size, and the memory used.")] = 2.0,
    server_url: ServerUrl = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a version, and then for each file.")] = 300.0,
) -> None:
    """Write a model's newest version as a safetensors folder, or each of its checkpoints as one."""
    from mx_plugins.checkpoint.assets import Assets
    from mx_plugins.checkpoint.folder import Folder
    from mx_plugins.checkpoint.folder_steps import StepFolders
    from mx_plugins.cli.writers import CheckpointWriter, NewestWriter
    from mx_plugins.subscribe.receiver import Receiver

    if follow and not (min_step is None and version_id is None):
        raise ConfigError("--follow takes every newer version, so it cannot go with --min-step or --version-id")
    if checkpoints and not follow:
        raise ConfigError("--checkpoints writes each checkpoint as it is saved, so it needs --follow")
    if keep is not None and not checkpoints:
        raise ConfigError("--keep limits the folders that --checkpoints writes, so it needs --follow --checkpoints")
    min_step = clean("--min-step", min_step, MinStep | None)
    file_bytes = int(clean("--max-file-gb", max_file_gb, _FileGb) * 1e9)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with ExitStack() as stack:
        receiver = stack.enter_context(closing(Receiver(model, server_url, timeout)))
        source = Assets(assets) if assets else None
        writer: CheckpointWriter | NewestWriter
        if checkpoints:
            folders = stack.enter_context(StepFolders(folder, receiver.model_name, source, file_bytes))
            writer = CheckpointWriter(receiver, folders, keep)
        else:
            writer = NewestWriter(receiver, stack.enter_context(Folder(folder, source, file_bytes)), folder)
        if not follow:
            print(writer.pull(receiver.request(min_step, version_id)), flush=True)
            return
        with suppress(KeyboardInterrupt):
            for line in receiver.follow(writer.pull, checkpoints=checkpoints):
                print(line, flush=True)
