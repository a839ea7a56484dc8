"""What `mx-plugins pull` does with each version: read it a file at a time, commit it, and say so."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, SpinnerColumn, TimeElapsedColumn

from mx_plugins.checkpoint.contents import Contents
from mx_plugins.checkpoint.folder import Folder, Written
from mx_plugins.checkpoint.folder_steps import StepFolders
from mx_plugins.subscribe.deltas import Earlier
from mx_plugins.subscribe.receiver import Received, Receiver, Request
from mx_plugins.subscribe.session import Session


class _Stager:
    """Writes each version beside its target, from deltas to the last one where they pay."""

    def __init__(self, target: Folder | StepFolders) -> None:
        self._target = target
        self._console = Console(stderr=True)
        self._on_disk: Earlier | None = None

    def write(self, session: Session) -> Written:
        def read(names: tuple[str, ...]) -> Mapping[str, torch.Tensor]:
            arrived = session.read(names, earlier=self._on_disk)
            arrived.landing.install()
            session.job.begin_wait(f"a file to be written for {self._target.path}")
            return arrived.tensors

        catalog = session.catalog()
        contents = Contents(catalog.specs, catalog.ties)
        session.job.commit()  # After a Ctrl-C, nothing may tidy the folder while a file is still being written.
        columns = SpinnerColumn(), "{task.description}", BarColumn(), DownloadColumn(), TimeElapsedColumn()
        with Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal) as bar:
            task = bar.add_task("Writing", total=None)
            return self._target.write(contents, read, lambda done, total: bar.update(task, completed=done, total=total))

    def note_committed(self, received: Received[Any], written: Written, folder: Path) -> str:
        """Returns the line to print."""
        self._on_disk = Earlier(received.snapshot, self._target.load) if received.snapshot else None
        offer = received.offer
        size = decimal(written.nbytes)
        if received.traffic.bytes_patched:
            size += f", from {decimal(received.traffic.bytes_read)} with deltas,"
        return f"{folder} is at step {offer.step} ({offer.version_id}): {size} in {received.seconds:.2f} s"


class NewestWriter:
    """Replaces one folder's version. `shown` is the folder as the user named it."""

    def __init__(self, receiver: Receiver, folder: Folder, shown: Path) -> None:
        self._receiver = receiver
        self._folder = folder
        self._shown = shown
        self._stager = _Stager(folder)

    def pull(self, request: Request) -> str:
        return self._receiver.pull(request, self._stager.write, self._commit)

    def _commit(self, received: Received[Written]) -> str:
        self._folder.commit(received.value, received.offer.version_id, received.offer.step)
        return self._stager.note_committed(received, received.value, self._shown)


class CheckpointWriter:
    """Adds a folder for each checkpoint, and then removes all but the last `keep`, if that is given."""

    def __init__(self, receiver: Receiver, folders: StepFolders, keep: int | None) -> None:
        self._receiver = receiver
        self._folders = folders
        self._keep = keep
        self._stager = _Stager(folders)

    def pull(self, request: Request) -> str:
        line = self._receiver.pull(request, self._write, self._commit)
        removed = self._folders.keep_newest(self._keep) if self._keep else []
        return "\n".join([line, *removed])

    def _write(self, session: Session) -> Written | Path:
        """Returns the folder instead, if the version has one already."""
        return self._folders.find(session.offer.version_id, session.offer.run_id) or self._stager.write(session)

    def _commit(self, received: Received[Written | Path]) -> str:
        offer = received.offer
        written = received.value
        if isinstance(written, Path):
            return f"{written} is at step {offer.step} ({offer.version_id}) already"
        assert offer.step is not None
        folder = self._folders.commit(
            written, offer.version_id, offer.run_id, offer.step, checkpoint=offer.checkpoint > 0
        )
        return self._stager.note_committed(received, written, folder)
