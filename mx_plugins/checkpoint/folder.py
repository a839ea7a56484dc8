"""Keeping a version on disk as a Hugging Face checkpoint folder.

A version is written beside the folder, and moved in once it is whole. The index says that the folder is ours.
"""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from mx_plugins.checkpoint import disk
from mx_plugins.checkpoint.assets import Assets
from mx_plugins.checkpoint.contents import Contents
from mx_plugins.checkpoint.folder_assets import AssetStager
from mx_plugins.checkpoint.folder_index import FORMAT, PENDING, Index, Mark, Metadata, OwnFiles, Series, weights_name
from mx_plugins.checkpoint.folder_update import Updater
from mx_plugins.errors import ConfigError, MxError, PullError, listing

Read = Callable[[tuple[str, ...]], Mapping[str, torch.Tensor]]
"""Returns these tensors of a version, in host memory. They are dropped before the next call."""


class Written(NamedTuple):
    """A version that is written, and is not in the folder yet."""

    weight_map: dict[str, str]
    nbytes: int
    mark: Mark
    syncs: Sequence[Future[None]]

    def wait_until_synced(self) -> None:
        for sync in self.syncs:
            sync.result()

    def to_index(self, version_id: str, step: int | None, series: Series | msgspec.UnsetType = msgspec.UNSET) -> Index:
        mark = msgspec.structs.replace(self.mark, version_id=version_id, step=step, format=FORMAT, series=series)
        return Index(Metadata(self.nbytes, mark), self.weight_map)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the file system's errors into ours."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, MxError):
            raise
        raise MxError(f"cannot write {path}: {error}") from None


class Folder:
    """A folder that this process alone updates, until the `with` block ends.

    Args:
        path: It is new, empty, or was written by this class.
        assets: Where the config and tokenizer come from, if the folder is to get any.
        file_bytes: The size at which a file of weights is full.
    """

    def __init__(self, path: Path, assets: Assets | None, file_bytes: int) -> None:
        self.path = path.expanduser().resolve()
        self._assets = assets
        self._file_bytes = file_bytes
        self._files: dict[str, Path] = {}
        """Where each tensor that was last committed is."""
        if Path.cwd().is_relative_to(self.path) or self.path.is_mount():
            raise ConfigError(f"{self.path} is in use as a working or mounted folder; name a new folder inside it")
        self._updater = Updater(self.path)
        with writing(self.path), ExitStack() as stack:
            lock = self.path.with_name(f".{self.path.name}.lock")
            if not lock.exists():  # No lock file is left beside a stranger's folder.
                self._check_is_ours()
            disk.make_directories(self.path.parent)
            try:
                stack.enter_context(FileLock(lock, blocking=False))
            except Timeout:
                raise ConfigError(f"another pull is writing {self.path}") from None
            self._updater.recover_format_1()
            self._updater.recover()
            self._check_is_ours()
            stack.callback(self._tidy_up)
            self._syncer = stack.enter_context(ThreadPoolExecutor(1, "mx-sync"))
            self._open = stack.pop_all()

    def write(self, contents: Contents, read: Read, progress: Callable[[int, int], None]) -> Written:
        """Write a version beside the folder, a file at a time.

        Args:
            contents: What the version holds.
            read: Called once for each file.
            progress: Told the bytes written so far, and the total.

        Raises:
            ConfigError: The weights do not fit the config. None have been read.
        """
        if "__metadata__" in contents.tensors:
            raise PullError("safetensors cannot hold a tensor named __metadata__")
        staging = self._updater.staging
        with writing(self.path):
            self._syncer.submit(lambda: None).result()  # An abandoned version's files must be closed before they go.
            self._updater.begin()
            old_weights = [self.path / name for name in sorted(OwnFiles.of(self.path).weights)]
            mark = AssetStager(self.path, staging, self._assets, contents).stage()
            syncs = [self._seal(file, [self.path / file.name, *old_weights]) for file in list(staging.iterdir())]

            names = [name for name in contents.tensors if name not in mark.tied]
            files = list(self._divide(contents, names))
            total = sum(map(contents.nbytes, names))
            done = 0
            # With new names each time, a loader that is overtaken by an update misses a file, and cannot mix versions.
            tag = uuid.uuid4().hex[:8]
            weight_map: dict[str, str] = {}
            for number, part in enumerate(files, 1):
                progress(done, total)
                file = staging / weights_name(tag, number, len(files))
                _save(file, contents, part, read)
                syncs.append(self._seal(file, old_weights))
                weight_map |= dict.fromkeys(part, file.name)
                done += sum(map(contents.nbytes, part))
        progress(done, total)
        return Written(weight_map, total, mark, syncs)

    def commit(self, written: Written, version_id: str, step: int | None) -> None:
        """Make what was written the folder's version. When this returns, it would survive a power cut."""
        with writing(self.path):
            written.wait_until_synced()
            self._check_is_ours()
            self._updater.commit(written.to_index(version_id, step))
        self._files = {name: self.path / file for name, file in written.weight_map.items()}

    def commit_as(self, new: Path, written: Written, version_id: str, step: int, series: Series) -> None:
        """As `commit`, but what was written becomes a new folder beside this one."""
        with writing(new):
            written.wait_until_synced()
            self._updater.commit_as(new, written.to_index(version_id, step, series))
        self._files = {name: new / file for name, file in written.weight_map.items()}

    def load(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        """Fill tensors with what this object last committed. Returns false if the files no longer have them all."""
        try:
            for path, names in groupby(tensors, self._files.__getitem__):
                with safe_open(path, "pt") as file:
                    for name in names:
                        stored = file.get_tensor(name)
                        if (stored.shape, stored.dtype) != (tensors[name].shape, tensors[name].dtype):
                            return False
                        tensors[name].copy_(stored)
        except (KeyError, OSError, SafetensorError):
            return False
        return True

    def _divide(self, contents: Contents, names: Sequence[str]) -> Iterator[list[str]]:
        """Each file's names."""
        part: list[str] = []
        size = 0
        for name in names:
            if part and size + contents.nbytes(name) > self._file_bytes:
                yield part
                part = []
                size = 0
            part.append(name)
            size += contents.nbytes(name)
        yield part

    def _seal(self, file: Path, predecessors: Sequence[Path]) -> Future[None]:
        """Settle who may read a staged file, and start to sync it while the next is read."""
        if self.path.exists():
            disk.take_over_access(file, next(filter(disk.is_plain_file, predecessors), None), self.path)
        return self._syncer.submit(disk.sync, file)

    def _check_is_ours(self) -> None:
        """Raise if the folder, or any weights in it, are someone else's."""
        if not self.path.exists() or not (names := os.listdir(self.path)):
            return
        own = OwnFiles.of(self.path).weights
        if not own:
            raise ConfigError(f"{self.path} was not written by mx-plugins pull; name a new or empty folder")
        if others := {name for name in names if name.endswith(".safetensors")} - own - {PENDING}:
            raise ConfigError(f"{self.path} has weights that mx-plugins pull did not write: {listing(sorted(others))}")

    def _tidy_up(self) -> None:
        with suppress(OSError):  # It would hide the error that ended this pull, and the next pull tries again.
            self._updater.recover()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()


def _save(file: Path, contents: Contents, names: Sequence[str], read: Read) -> None:
    filled = tuple(name for name in names if contents.nbytes(name))
    values = read(filled) if filled else {}
    tensors = {}
    seen = set()
    for name in names:
        shape, dtype = contents.tensors[name]
        if not contents.nbytes(name):
            tensors[name] = torch.empty(shape, dtype=dtype)
        elif contents.identities[name] in seen:
            tensors[name] = values[name].clone()  # safetensors refuses two names for the same memory.
        else:
            tensors[name] = values[name]
            seen.add(contents.identities[name])
    file.touch()
    usual_mode = file.stat().st_mode  # As the umask or the default ACL says, where safetensors ignores them.
    save_file(tensors, file, {"format": "pt"})
    disk.set_mode(file, usual_mode)
