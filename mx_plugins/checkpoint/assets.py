"""The config and tokenizer that turn a folder of weights into a checkpoint."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import filter_repo_objects

from mx_plugins.errors import ConfigError
from mx_plugins.layout.box import Shape

_WANTED = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_UNWANTED = ["*.index.json", "*/*"]


class Assets:
    """From a folder, or a model id on the Hugging Face hub. No weights are fetched or copied."""

    def __init__(self, source: str) -> None:
        self._folder = Path(source.strip()).expanduser()
        if not self._folder.is_dir() and source.strip().startswith((".", "/", "~")):
            raise ConfigError(f"{source!r} is not a folder")
        try:
            if not self._folder.is_dir():
                self._folder = Path(
                    snapshot_download(source.strip(), allow_patterns=_WANTED, ignore_patterns=_UNWANTED)
                )
        except Exception as error:  # The hub's errors have no base class of their own.
            raise ConfigError(f"{source!r} is not a folder, and could not be had from the hub: {error}") from None
        try:
            self._config = dict(json.loads((self._folder / "config.json").read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise ConfigError(f"cannot read the config.json of {source!r}: {error}") from None
        self.unties_head = self._config.get("tie_word_embeddings") is False

    def check(self, shapes: Iterable[Shape]) -> None:
        """With another model's config, `from_pretrained` would make up the weights that it misses."""
        sizes = {size for shape in shapes for size in shape}
        for key in ("hidden_size", "vocab_size"):
            if isinstance(value := self._config.get(key), int) and value not in sizes:
                raise ConfigError(
                    f"the assets are another model's: their {key} is {value}, but no tensor has that size"
                )

    def copy(self, to: Path, *, quantised: bool) -> None:
        names = [file.name for file in self._folder.iterdir() if file.is_file()]
        for name in filter_repo_objects(names, allow_patterns=_WANTED, ignore_patterns=_UNWANTED):
            shutil.copyfile(self._folder / name, to / name)
        # Trainers publish plain weights, even those that started from a quantised checkpoint.
        config = {key: value for key, value in self._config.items() if quantised or key != "quantization_config"}
        (to / "config.json").write_text(json.dumps(config, indent=2))
