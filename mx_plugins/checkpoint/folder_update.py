"""Moving a written version into its folder, so that a crash at any point loses nothing.

The folder stays the directory that it is, which keeps its mode, owner, ACLs, mounts and the user's files. Renaming the
index is the step that changes its version. Nothing is ever deleted recursively.
"""

import errno
import itertools
import logging
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path

import msgspec

from mx_plugins.checkpoint import disk
from mx_plugins.checkpoint.folder_index import CONFIG, INDEX, PENDING, Index, OwnFiles, read_index
from mx_plugins.errors import ConfigError, listing

logger = logging.getLogger(__name__)

_STAND_IN = ".mx-plugins-stand-in"
"""An empty file, by which a stand-in is told from the folder."""


class Updater:
    """Updates one folder from its staging directory. The caller holds the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.staging = folder.with_name(f".{folder.name}.partial")
        self._aside = folder.with_name(f".{folder.name}.swap")

    def begin(self) -> None:
        """Make an empty staging directory."""
        self.recover()
        if not self._folder.exists():
            self.staging.mkdir()
            return
        # Made in the folder, it hands the folder's group, default ACL, quota and striping on to new files.
        seed = self._folder / self.staging.name
        seed.mkdir(0o700)
        try:
            seed.rename(self.staging)
        except OSError as error:
            seed.rmdir()
            if error.errno == errno.EXDEV:
                raise ConfigError(f"{self._folder} is a mounted folder; name a new folder inside it") from None
            raise

    def commit(self, index: Index) -> None:
        """Make the staged files, which are synced, the folder's version."""
        if not self._folder.exists():
            self.commit_as(self._folder, index)
            return
        own = OwnFiles.of(self._folder)
        self._write(PENDING, msgspec.json.encode(own | OwnFiles.named_in(index)))
        self._write(INDEX, index.encode())
        disk.sync(self.staging)
        real = self._aside if self._show_stand_in(own) else self._folder
        (self.staging / PENDING).rename(real / PENDING)
        disk.sync(real)
        self.recover()

    def commit_as(self, new: Path, index: Index) -> None:
        """Make the staged files, which are synced, a new folder."""
        self._write(INDEX, index.encode())
        disk.sync(self.staging)
        self.staging.rename(new)
        disk.sync(new.parent)

    def recover(self) -> None:
        """Finish an update that has begun, and clear away everything else, wherever a pull was stopped."""
        if (self._folder / _STAND_IN).exists() and self._aside.is_dir():
            _finish(self._aside, self.staging)
            with suppress(PermissionError):  # A chmod of the stand-in was meant for the folder.
                disk.copy_directory_access(self._folder, self._aside)
            disk.exchange(self._aside, self._folder)
            disk.sync(self._folder.parent)
        _finish(self._folder, self.staging)
        (self._folder / _STAND_IN).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            (self._folder / self.staging.name).rmdir()
        _clear(self._aside, self._folder)
        _clear(self.staging, self._folder)

    def recover_format_1(self) -> None:
        """On NFS, those pulls moved the folder to a hidden name for an instant, and may have been killed then."""
        hidden = re.compile(rf"\.{re.escape(self._folder.name)}\.[0-9a-f]{{8}}")
        for old in self._folder.parent.glob(".*"):
            if hidden.fullmatch(old.name) and old.is_dir() and read_index(old):
                if self._folder.exists():
                    _clear(old, self._folder)
                else:
                    old.rename(self._folder)

    def _write(self, name: str, data: bytes) -> None:
        file = self.staging / f"{name}.new"
        file.write_bytes(data)
        if (self._folder / INDEX).exists():
            disk.take_over_access(file, self._folder / INDEX, self._folder)
        elif self._folder.exists():
            disk.take_over_access(file, None, self._folder)
        disk.sync(file)
        file.rename(self.staging / name)

    def _show_stand_in(self, own: OwnFiles) -> bool:
        """Try to put hard links to the old version in the folder's place, so that nobody sees the update under way.

        A folder with anything of the user's is never moved, even for an instant: they may be writing there.
        """
        names = set(os.listdir(self._folder))
        if INDEX not in names or not names <= {INDEX, *own.weights, *own.asset_names()}:
            return False
        try:
            self._aside.mkdir(0o700)
            (self._aside / _STAND_IN).touch()
            for name in (INDEX, *names - {INDEX}):
                os.link(self._folder / name, self._aside / name, follow_symlinks=False)
            disk.copy_directory_access(self._folder, self._aside)
            disk.sync(self._aside)
            disk.exchange(self._aside, self._folder)
        except OSError as error:
            logger.debug("Updating %s without a stand-in: %s", self._folder, error)
            return False
        with suppress(PermissionError):  # The folder's may have changed during the sync.
            disk.copy_directory_access(self._aside, self._folder)
        disk.sync(self._folder.parent)
        return True


def _finish(folder: Path, staging: Path) -> None:
    """Carry a pending update to its end. If its staged files are gone, take back what it had added instead."""
    if not (folder / PENDING).exists():
        return
    own = OwnFiles.of(folder)
    new = read_index(staging)
    if new and all((staging / name).exists() or (folder / name).exists() for name in set(new.weight_map.values())):
        _move_in(folder, staging, own, new)
    stale = own - OwnFiles.named_in(read_index(folder))
    for file in list(folder.iterdir()):
        _remove_if_ours(file, stale)
    staged_config = staging / CONFIG
    if staged_config.exists() and not (staging / INDEX).exists() and not os.path.lexists(folder / CONFIG):
        staged_config.rename(folder / CONFIG)
    disk.sync(folder)
    (folder / PENDING).unlink()
    disk.sync(folder)


def _move_in(folder: Path, staging: Path, own: OwnFiles, new: Index) -> None:
    """Move everything but the config, and the index last."""
    if (staging / CONFIG).exists() or CONFIG in own.asset_names() - OwnFiles.named_in(new).asset_names():
        # Without a config nothing loads, so no weights are read with another version's assets.
        _remove_if_ours(folder / CONFIG, own)
        disk.sync(folder)
    for file in list(staging.iterdir()):
        if file.name not in (INDEX, CONFIG):
            _remove_if_ours(folder / file.name, own)
            if not os.path.lexists(folder / file.name):
                file.rename(folder / file.name)
    disk.sync(folder)
    (staging / INDEX).rename(folder / INDEX)
    disk.sync(folder)


def _remove_if_ours(file: Path, own: OwnFiles) -> None:
    with disk.ignoring(errno.EBUSY):  # The user has mounted a file there.
        if own.may_delete(file):
            file.unlink()
        elif own.has_asset(file):
            names = (file.with_name(file.name + ".old" * count) for count in itertools.count(1))
            kept = file.rename(next(name for name in names if not os.path.lexists(name)))
            logger.warning("Set %s aside as %s, since it may be yours", file.name, kept.name)


def _clear(leftover: Path, folder: Path) -> None:
    """Remove a directory that a pull has left beside the folder. What may be the user's goes back, or is kept."""
    # This also stops at a mount point or a symbolic link, whose files are not ours.
    with disk.ignoring(errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
        leftover.rmdir()
    if not leftover.exists():
        return
    own = OwnFiles.of(leftover)
    never_shown = not (leftover / INDEX).exists()  # Only a directory with an index has ever had the folder's name.
    may_return = read_index(folder) is not None
    for entry in sorted(leftover.iterdir(), key=lambda entry: entry.name == INDEX):
        home = folder / entry.name
        is_ours = disk.is_plain_file(entry) and (never_shown or entry.name in (INDEX, PENDING, _STAND_IN))
        with disk.ignoring(errno.EBUSY, errno.EXDEV):  # A mount point stays where it is.
            if is_ours or _has_another_link(entry) or own.may_delete(entry):
                entry.unlink()
            elif may_return and not os.path.lexists(home):
                entry.rename(home)
    if kept := sorted(os.listdir(leftover)):
        place = leftover.rename(folder.with_name(f"{folder.name}.recovered-{uuid.uuid4().hex[:8]}"))
        logger.warning("An interrupted pull had left %s, which is now in %s", listing(kept), place)
    else:
        leftover.rmdir()


def _has_another_link(entry: Path) -> bool:
    return (entry.is_symlink() or not entry.is_dir()) and entry.lstat().st_nlink > 1
