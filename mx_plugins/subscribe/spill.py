"""A streamed version, kept in a file so that the next can be read as a delta."""

import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import IO

import torch
from rich.filesize import decimal

from mx_plugins.subscribe.delta_fetch import Base

logger = logging.getLogger(__name__)


class Spill:
    """The file has no name, so it goes with the process. Trouble with the disk only costs the deltas.

    Args:
        folder: Where the file is made, at the first `save`.
        sizes: Of each bucket, in bytes.
    """

    def __init__(self, folder: str, sizes: Sequence[int]) -> None:
        self._folder = folder
        self._starts = [0, *accumulate(sizes)]
        self._file: IO[bytes] | None = None
        self._bases: dict[int, Base] = {}
        """By bucket: the snapshot whose bytes the file has."""
        self._given_up = False

    def save(self, bucket: int, memory: torch.Tensor, snapshot: Base) -> None:
        if self._given_up:
            return
        try:
            file = self._file or self._create()
            file.seek(self._starts[bucket])
            file.write(memory.numpy().data)
            file.flush()
            self._bases[bucket] = snapshot
        except OSError as error:
            self._give_up(error)

    def load(self, bucket: int, memory: torch.Tensor) -> Base | None:
        """Fill `memory` with what was last saved of a bucket, if anything, and say which snapshot that is."""
        if self._file is None or bucket not in self._bases:
            return None
        try:
            self._file.seek(self._starts[bucket])
            self._file.readinto(memory.numpy().data)  # type: ignore[attr-defined]
        except OSError as error:
            self._give_up(error)
        return self._bases.get(bucket)

    def _create(self) -> IO[bytes]:
        """Room is taken at once, so that the other readers on this host see that it is gone."""
        nbytes = self._starts[-1]
        if shutil.disk_usage(self._folder).free < 2 * nbytes:
            raise OSError(f"it has less than twice {decimal(nbytes)} free")
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  `clear` closes it.
        os.posix_fallocate(self._file.fileno(), 0, nbytes)
        return self._file

    def _give_up(self, error: OSError) -> None:
        logger.warning(
            "Reading every version in full, since the last cannot be kept in %s: %s. Name another folder as delta_dir",
            self._folder,
            error,
        )
        self._given_up = True
        self.clear()

    def clear(self) -> None:
        """Give the disk space back."""
        file = self._file
        self._file = None
        self._bases = {}
        if file:
            with suppress(OSError):  # Closing tries a write that has failed once more.
                file.close()
