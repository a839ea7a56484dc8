"""Keeping each checkpoint of a job in a folder of its own, `step-<step>`. `docs/checkpoints.md` has the rules."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec
import torch

from mx_plugins.checkpoint import disk
from mx_plugins.checkpoint.assets import Assets
from mx_plugins.checkpoint.contents import Contents
from mx_plugins.checkpoint.folder import Folder, Read, Written, writing
from mx_plugins.checkpoint.folder_index import INDEX, Index, OwnFiles, Series, read_index
from mx_plugins.errors import ConfigError, listing

logger = logging.getLogger(__name__)

_INCOMING = "incoming-checkpoint"
"""The folder that is never made. The lock and the staging directory are named after it."""
_REMOVED_INDEX = ".removed-index.json"
"""The index of a folder that is being removed. It lists the files that have yet to go."""
_REMOVING = ".removing-"
_NAME = re.compile(r"(?:replaced-|pulled-)?step-(-?\d+)(?:\.\d+)?")


class StepFolders:
    """A directory of checkpoints that this process alone adds to, until the `with` block ends.

    Args:
        path: It may hold anything else, which is left alone.
        model_name: Only this model's folders are ever removed.
        assets: Where each folder's config and tokenizer come from, if it is to get any.
        file_bytes: The size at which a file of weights is full.
    """

    def __init__(self, path: Path, model_name: str, assets: Assets | None, file_bytes: int) -> None:
        self.path = path.expanduser().resolve()
        self._model_name = model_name
        with writing(self.path), ExitStack() as stack:
            if read_index(self.path):
                raise ConfigError(f"{self.path} holds a single version from an earlier pull; name another folder")
            self._incoming = stack.enter_context(Folder(self.path / _INCOMING, assets, file_bytes))
            for folder in self._directories():
                if folder.name.startswith(_REMOVING) or (folder / _REMOVED_INDEX).exists():
                    _finish_removal(folder)
            self._open = stack.pop_all()

    def find(self, version_id: str, run_id: str | None) -> Path | None:
        """The folder that has this version already, as after a restart of `pull`."""
        with writing(self.path):
            for folder, (index, series) in self._own().items():
                is_same = (index.mark.version_id, series.run_id) == (version_id, run_id)
                if is_same and all((folder / name).exists() for name in set(index.weight_map.values())):
                    return folder
        return None

    def write(self, contents: Contents, read: Read, progress: Callable[[int, int], None]) -> Written:
        """As `Folder.write`."""
        return self._incoming.write(contents, read, progress)

    def commit(self, written: Written, version_id: str, run_id: str | None, step: int, *, checkpoint: bool) -> Path:
        """Give what was written its step's name, in one rename. Returns that folder."""
        with writing(self.path):
            written.wait_until_synced()
            number = max((series.number for _, series in self._own().values()), default=0) + 1
            folder = self._clear_place(step)
        series = Series(self._model_name, run_id, number, checkpoint)
        self._incoming.commit_as(folder, written, version_id, step, series)
        return folder

    def load(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        """As `Folder.load`."""
        return self._incoming.load(tensors)

    def keep_newest(self, count: int) -> list[str]:
        """Remove all but the folders that were written last. Returns what it did, in words."""
        done = []
        with writing(self.path):
            own = self._own()
            for folder in sorted(own, key=lambda folder: own[folder][1].number)[:-count]:
                left = _remove(folder)
                done.append(f"Removed {folder}, except for your {listing(left)}" if left else f"Removed {folder}")
        return done

    def _directories(self) -> list[Path]:
        """Those whose names this class could have given."""
        named = [each for each in self.path.iterdir() if _NAME.fullmatch(each.name.removeprefix(_REMOVING))]
        return [
            each for each in named if each.is_dir() and not each.is_symlink() and os.access(each, os.R_OK | os.X_OK)
        ]

    def _own(self) -> dict[Path, tuple[Index, Series]]:
        """The folders that were written here for this model, and still have their step's name."""
        own = {}
        for folder in self._directories():
            name = _NAME.fullmatch(folder.name)
            with suppress(ConfigError):  # It is of a newer format.
                index = read_index(folder)
                if name and index and index.mark.step == int(name[1]):
                    series = index.mark.series
                    if isinstance(series, Series) and series.model_name == self._model_name:
                        own[folder] = (index, series)
        return own

    def _clear_place(self, step: int) -> Path:
        """Where a step goes. An earlier folder of ours moves out of its way, and anyone else's stays."""
        folder = self.path / f"step-{step}"
        if not os.path.lexists(folder):
            return folder
        if own := self._own().get(folder):
            aside = folder.rename(self._unused(f"replaced-{folder.name}"))
            logger.warning("Step %d has come again, so the run %s's %s is now %s", step, own[1].run_id, folder, aside)
            return folder
        if folder in self._directories() and not os.listdir(folder):
            return folder
        beside = self._unused(f"pulled-{folder.name}")
        logger.warning("%s is not a checkpoint that this command wrote, so step %d goes to %s", folder, step, beside)
        return beside

    def _unused(self, name: str) -> Path:
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        return next(self.path / each for each in names if not os.path.lexists(self.path / each))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()


def _remove(folder: Path) -> list[str]:
    """Remove a checkpoint so that nobody sees a part of it. Returns the user's files, which stay where they are."""
    own = OwnFiles.of(folder)
    hidden = folder.with_name(_REMOVING + folder.name)
    if all(file.name == INDEX or own.may_delete(file) for file in folder.iterdir()) and not os.path.lexists(hidden):
        folder = folder.rename(hidden)
    return _finish_removal(folder)


def _finish_removal(folder: Path) -> list[str]:
    """It may be called again after a crash at any point."""
    listed = folder / _REMOVED_INDEX
    if not listed.exists() and read_index(folder):
        (folder / INDEX).rename(listed)
        disk.sync(folder)
    if listed.exists():
        own = OwnFiles.named_in(msgspec.json.decode(listed.read_bytes(), type=Index))
        for file in list(folder.iterdir()):
            if own.may_delete(file):
                file.unlink()
        listed.unlink()
    left = sorted(os.listdir(folder))
    visible = folder.with_name(folder.name.removeprefix(_REMOVING))
    if not left:
        folder.rmdir()
    elif not os.path.lexists(visible):  # The user put a file there just as it was hidden.
        folder.rename(visible)
    return left
