"""The stored format of a pulled folder: its index, and which of its files are `pull`'s. `docs/folders.md` has it."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from mx_plugins.checkpoint.disk import digest, is_plain_file
from mx_plugins.errors import ConfigError

FORMAT = 2
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
PENDING = "update-in-progress.safetensors"
"""Holds an `OwnFiles` while the folder has files of two versions.

It is named as weights are, and is none, so a loader that takes every `*.safetensors` fails instead of mixing them.
"""

_WEIGHTS = re.compile(r"model-[0-9a-f]{8}-\d{5,}-of-\d{5,}\.safetensors")
_USUAL_ASSETS = re.compile(
    r"((generation|tokenizer|(video_)?(pre)?processor)_)?config\.json|chat_template\.(jinja|json)|merges\.txt"
    r"|(tokenizer|special_tokens_map|added_tokens|normalizer)\.json|vocab\.(json|txt)|.*\.(model|tiktoken)"
    r"|(configuration|modeling|tokenization)_\w+\.py"
)


class Series(msgspec.Struct):
    """What `pull --checkpoints` records of each folder that it writes."""

    model_name: str
    run_id: str | None
    number: int
    """Rises with each folder of the directory, which steps need not."""
    checkpoint: bool
    """False for final weights that the trainer did not save."""


class Mark(msgspec.Struct):
    """What `pull` records in the index. Format 1 has only the first two fields."""

    version_id: str
    step: int | None
    format: int = 1
    assets: dict[str, str] = {}
    """The SHA-256 of each asset as it was copied. A file that has another is the user's."""
    presumed_assets: dict[str, str] = {}
    """The same for files that a pull of format 1 has probably copied. They are set aside, and never deleted."""
    tied: dict[str, str] = {}
    """For each name that was left out, the name under which its tensor is stored."""
    checked: str = ""
    """A digest of the configs and the layout that were found to fit each other."""
    series: Series | msgspec.UnsetType = msgspec.UNSET


class Metadata(msgspec.Struct):
    """The index's `metadata`."""

    total_size: int
    mx_plugins: Mark


class Index(msgspec.Struct):
    """Hugging Face's index of a sharded checkpoint, with our mark in it."""

    metadata: Metadata
    weight_map: dict[str, str]

    @property
    def mark(self) -> Mark:
        return self.metadata.mx_plugins

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2)


class OwnFiles(msgspec.Struct):
    """The files of a folder that `pull` may replace or remove. Assets are pairs of a name and a digest."""

    weights: set[str] = set()
    assets: set[tuple[str, str]] = set()
    presumed_assets: set[tuple[str, str]] = set()

    @classmethod
    def named_in(cls, index: Index | None) -> "OwnFiles":
        if index is None:
            return cls()
        weights = set(filter(is_weights_name, set(index.weight_map.values())))
        return cls(weights, set(index.mark.assets.items()), set(index.mark.presumed_assets.items()))

    @classmethod
    def of(cls, folder: Path) -> "OwnFiles":
        """Those of the folder's version, and of an update that has not ended."""
        own = cls.named_in(read_index(folder))
        if is_plain_file(folder / INDEX) and (folder / INDEX).stat().st_size == 0:  # Format 1, after a power cut.
            own.weights = {file.name for file in folder.iterdir() if is_weights_name(file.name)}
        with suppress(FileNotFoundError, msgspec.DecodeError):
            own |= msgspec.json.decode((folder / PENDING).read_bytes(), type=cls)
        return own

    def __or__(self, other: "OwnFiles") -> "OwnFiles":
        return OwnFiles(
            self.weights | other.weights, self.assets | other.assets, self.presumed_assets | other.presumed_assets
        )

    def __sub__(self, other: "OwnFiles") -> "OwnFiles":
        assets = other.assets | other.presumed_assets
        return OwnFiles(self.weights - other.weights, self.assets - assets, self.presumed_assets - assets)

    def asset_names(self) -> set[str]:
        return {name for name, _ in self.assets | self.presumed_assets}

    def has_asset(self, file: Path) -> bool:
        """Whether this file is an asset, or is presumed to be one, and nobody has edited it since."""
        if file.name not in self.asset_names() or not is_plain_file(file):
            return False
        return (file.name, digest(file)) in self.assets | self.presumed_assets

    def may_delete(self, file: Path) -> bool:
        """Whether `pull` certainly wrote this very file."""
        if not is_plain_file(file):
            return False
        if file.name in self.weights:
            return True
        return file.name in self.asset_names() and (file.name, digest(file)) in self.assets


def weights_name(tag: str, number: int, count: int) -> str:
    return f"model-{tag}-{number:05}-of-{count:05}.safetensors"


def is_weights_name(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def read_index(folder: Path) -> Index | None:
    """The folder's index, if `pull` wrote it."""
    try:
        index = msgspec.json.decode((folder / INDEX).read_bytes(), type=Index)
    except (FileNotFoundError, IsADirectoryError, msgspec.DecodeError):
        return None
    if index.mark.format > FORMAT:
        raise ConfigError(f"{folder} was written by a newer mx-plugins; upgrade this one, or name a new folder")
    if index.mark.format == 1:
        index.mark.presumed_assets = _presumed_assets(folder)
    return index


def _presumed_assets(folder: Path) -> dict[str, str]:
    """Format 1 did not list its assets, but it wrote the index after them."""
    written = (folder / INDEX).stat().st_mtime_ns
    usual = [file for file in folder.iterdir() if _USUAL_ASSETS.fullmatch(file.name) and is_plain_file(file)]
    return {file.name: digest(file) for file in usual if file.stat().st_mtime_ns <= written}
