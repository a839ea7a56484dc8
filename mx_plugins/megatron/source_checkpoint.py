"""What Bridge's export takes from the original Hugging Face checkpoint: shapes, and tensors that Megatron lacks."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from huggingface_hub import HfApi
from megatron.bridge.models.hf_pretrained.state import SafeTensorsStateSource, StateSource
from safetensors import safe_open
from safetensors.torch import _getdtype

from mx_plugins.layout.box import Box, Shape
from mx_plugins.layout.piece import Piece
from mx_plugins.layout.source import DERIVED
from mx_plugins.layout.trace import Traced

_PREFIX = DERIVED + "checkpoint:"
_Header = dict[str, tuple[Shape, str]]
"""The shape and safetensors dtype of each tensor in a file."""


class SourceCheckpoint:
    """Shows a traced export the checkpoint's shapes, and loads only the tensors whose values this rank publishes."""

    def __init__(self, hf_pretrained: Any) -> None:
        self._state = getattr(hf_pretrained, "state", None)
        self._loaded: dict[str, torch.Tensor] = {}

    @contextmanager
    def traced(self) -> Iterator[None]:
        """Within it, the checkpoint's tensors are `Traced` inputs."""
        state = self._state
        if state is None or type(state.source) is not SafeTensorsStateSource:  # Its subclasses rename tensors.
            yield
            return
        files = state.source
        state.source = _Headers(files)
        try:
            yield
        finally:
            state.source = files

    def tensors(self, keys: Collection[str]) -> dict[str, torch.Tensor]:
        """Those among `keys` that `traced` gave out. They never change, so each is loaded once."""
        for key in keys:
            if key not in self._loaded:
                assert self._state is not None
                self._loaded[key] = self._state[key.removeprefix(_PREFIX)]
        return {key: self._loaded[key] for key in keys}


def is_from_checkpoint(key: str) -> bool:
    return key.startswith(_PREFIX)


class _Headers(StateSource):
    """Reads only the headers of safetensors files, on disk or on the hub."""

    def __init__(self, files: SafeTensorsStateSource) -> None:
        self._files = files
        self._headers: dict[str, _Header] = {}

    def get_all_keys(self) -> list[str]:
        return self._files.get_all_keys()

    def load_tensors(self, keys: list[str]) -> dict[str, torch.Tensor]:
        return {name: self._traced(name) for name in keys}

    def _traced(self, name: str) -> Traced:
        filename = self._files.key_to_filename_map[name]
        if filename not in self._headers:
            self._headers[filename] = self._read_header(filename)
        prefix = getattr(self._files, "key_prefix", None) or ""  # Bridge 0.5 has none.
        shape, dtype = self._headers[filename][prefix + name]
        whole = Box.whole(shape)
        pieces = [Piece.of(_PREFIX + name, whole)] if whole.numel else []
        return Traced.input(_PREFIX + name, shape, _getdtype(dtype), pieces)

    def _read_header(self, filename: str) -> _Header:
        files = self._files
        if (files.path / filename).exists():
            with safe_open(files.path / filename, framework="pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                return {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
        hub = HfApi(endpoint=files.hub_kwargs.get("endpoint"), token=files.hub_kwargs.get("token"))
        remote = hub.parse_safetensors_file_metadata(str(files.model_name_or_path), filename, revision=files.revision)
        return {name: (tuple(each.shape), each.dtype) for name, each in remote.tensors.items()}
