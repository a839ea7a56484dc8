"""The config and tokenizer that turn a folder of weights into a checkpoint."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import filter_repo_objects

from mx_plugins.checkpoint.disk import digest
from mx_plugins.checkpoint.folder_index import CONFIG
from mx_plugins.errors import ConfigError

_WANTED = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.py"]
_UNWANTED = ["*.index.json", "*/*", "adapter_config.json"]
"""With an adapter's config, `from_pretrained` would look for the adapter instead of the weights."""
_QUANTISATION = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]


class Assets:
    """The assets of a folder, or of a model id on the Hugging Face hub. No weights are fetched or copied."""

    def __init__(self, source: str) -> None:
        self.folder = Path(source.strip()).expanduser()
        if not self.folder.is_dir() and source.strip().startswith((".", "/", "~")):
            raise ConfigError(f"{source!r} is not a folder")
        try:
            if not self.folder.is_dir():
                self.folder = Path(snapshot_download(source.strip(), allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
        except Exception as error:  # The hub's errors have no base class of their own.
            raise ConfigError(f"{source!r} is not a folder, and could not be had from the hub: {error}") from None
        try:
            self.config = read_config(self.folder)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read the config.json of {source!r}: {error}") from None
        try:
            names = [file.name for file in self.folder.iterdir() if file.is_file()]
            wanted = filter_repo_objects(names, allow_patterns=_WANTED, ignore_patterns=[*_UNWANTED, CONFIG])
            self._digests = {name: digest(self.folder / name) for name in wanted}
        except OSError as error:
            raise ConfigError(f"cannot read the assets in {source!r}: {error}") from None

    def digests(self, *, quantised: bool) -> dict[str, str]:
        """The digest of each file to copy, except the config."""
        return {name: value for name, value in self._digests.items() if quantised or name not in _QUANTISATION}


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's `config.json`. Raises `OSError` or `ValueError`."""
    config = json.loads((folder / CONFIG).read_bytes())
    if not isinstance(config, dict):
        raise ValueError("it is not a JSON object")
    return config
