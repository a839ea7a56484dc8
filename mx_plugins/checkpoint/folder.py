"""Keeping a version on disk as a Hugging Face checkpoint folder.

A version is written beside the folder, and the two then change places. The index says that the folder is ours.
"""

import ctypes
import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file

from mx_plugins.checkpoint.assets import Assets
from mx_plugins.checkpoint.contents import Contents
from mx_plugins.errors import ConfigError, MxError, PullError, listing

INDEX = "model.safetensors.index.json"
MARK = "mx_plugins"
"""The key in the index's metadata that holds the version's id and step."""

Read = Callable[[tuple[str, ...]], Mapping[str, torch.Tensor]]


class Written(NamedTuple):
    """A version that is written, and is not in the folder yet."""

    weight_map: dict[str, str]
    nbytes: int


class Folder:
    def __init__(self, path: Path, assets: Assets | None, file_bytes: int) -> None:
        self.path, self._assets, self._file_bytes = path.expanduser().resolve(), assets, file_bytes
        if Path.cwd().is_relative_to(self.path) or self.path.is_mount():
            raise ConfigError(f"{self.path} is in use as a working or mounted folder; name a new folder inside it")
        self._partial = self.path.with_name(f".{self.path.name}.partial")
        with self._writing(), ExitStack() as stack:
            self._own_files()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(self.path.with_name(f".{self.path.name}.lock"), blocking=False))
            except Timeout:
                raise ConfigError(f"another pull is writing {self.path}") from None
            stack.callback(self._discard)
            self._open = stack.pop_all()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            if isinstance(error, MxError):
                raise
            raise MxError(f"cannot write {self.path}: {error}") from None

    def _own_files(self) -> set[str]:
        """The files that a pull replaces. Raises if the folder, or any weights in it, are someone else's."""
        if not self.path.exists() or not any(self.path.iterdir()):
            return set()
        own: set[str] = set()
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            index = json.loads((self.path / INDEX).read_bytes())
            own = {INDEX, *index["weight_map"].values()} if index["metadata"][MARK] else own
        if not own:
            raise ConfigError(f"{self.path} was not written by mx-plugins pull; name a new or empty folder")
        if others := {file.name for file in self.path.glob("*.safetensors")} - own:
            raise ConfigError(f"{self.path} has weights that mx-plugins pull did not write: {listing(sorted(others))}")
        return own

    def write(self, contents: Contents, read: Read, progress: Callable[[int, int], None]) -> Written:
        """Write a version beside the folder, a file at a time. Returns what `commit` takes."""
        if self._assets:
            self._assets.check(shape for shape, _ in contents.tensors.values())
        files = list(self._divide(contents))
        total, done = sum(contents.nbytes(name) for names in files for name in names), 0
        # With new names each time, a loader that is overtaken by a swap misses a file, and cannot mix two versions.
        tag, weight_map = uuid.uuid4().hex[:8], dict[str, str]()
        with self._writing():
            self._discard()
            self._partial.mkdir()
            for number, names in enumerate(files, 1):
                progress(done, total)
                tensors = read(names)
                file = self._partial / f"model-{tag}-{number:05}-of-{len(files):05}.safetensors"
                save_file(dict(tensors), file, {"format": "pt"})
                file.chmod(self._partial.stat().st_mode & 0o666)  # As the umask says, where safetensors ignores it.
                weight_map |= dict.fromkeys(names, file.name)
                done += sum(tensor.nbytes for tensor in tensors.values())
                del tensors
            if self._assets:
                quantised = any(dtype.itemsize == 1 for _, dtype in contents.tensors.values())
                self._assets.copy(self._partial, quantised=quantised)
        progress(done, total)
        return Written(weight_map, total)

    def _divide(self, contents: Contents) -> Iterator[tuple[str, ...]]:
        """Each file's names. Tied names go to different files, since one file cannot hold a tensor twice."""
        if "__metadata__" in contents.tensors:
            raise PullError("safetensors cannot hold a tensor named __metadata__")
        identities = dict(contents.identities)
        head = identities.get("lm_head.weight", b"")
        if list(identities.values()).count(head) > 1 and not (self._assets and self._assets.unties_head):
            del identities["lm_head.weight"]
        names, size = dict[Hashable, str](), 0
        for name, identity in identities.items():
            if names and (size + contents.nbytes(name) > self._file_bytes or identity in names):
                yield tuple(names.values())
                names, size = {}, 0
            names[identity], size = name, size + contents.nbytes(name)
        yield tuple(names.values())

    def commit(self, written: Written, version_id: str, step: int | None) -> None:
        """Put what was written in the folder's place. Other files that the folder had are kept."""
        metadata = {"total_size": written.nbytes, MARK: {"version_id": version_id, "step": step}}
        index: dict[str, Any] = {"metadata": metadata, "weight_map": written.weight_map}
        with self._writing():
            replaced = self._own_files()  # Before the index exists, or `_discard` would add to a stranger's folder.
            (self._partial / INDEX).write_text(json.dumps(index, indent=2))
            if replaced:
                # Files are linked, so that no loader finds them missing. The rest is moved just after the swap.
                for file in self.path.iterdir():
                    if file.name not in replaced:
                        with suppress(OSError):
                            os.link(file, self._partial / file.name, follow_symlinks=False)
                _exchange(self._partial, self.path)
                self._discard()
            else:
                self._partial.rename(self.path)

    def _discard(self) -> None:
        """After a swap, even one that a crash cut short, the old folder may still have entries that are not ours."""
        if (self._partial / INDEX).exists() and self.path.exists():
            for entry in self._partial.iterdir():
                home = self.path / entry.name
                if entry.is_dir() and not entry.is_symlink() and home.is_dir():
                    shutil.copytree(entry, home, symlinks=True, dirs_exist_ok=True)
                elif not (os.path.lexists(home) or entry.suffix == ".safetensors" or entry.name == INDEX):
                    entry.rename(home)
        shutil.rmtree(self._partial, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()


def _exchange(new: Path, old: Path) -> None:
    """In one step, except on file systems that cannot, such as NFS and Lustre: there `old` is absent for an instant."""
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    if ctypes.CDLL(None, use_errno=True).renameat2(here, bytes(new), here, bytes(old), exchange) == 0:
        return
    if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS):
        raise OSError(code, os.strerror(code))
    aside = old.rename(old.with_name(f".{old.name}.{uuid.uuid4().hex[:8]}"))
    try:
        new.rename(old)
    finally:
        aside.rename(new if old.exists() else old)
