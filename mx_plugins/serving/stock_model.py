"""The tensors that a stock server's model takes: from its checkpoint, or else from the outline that vLLM prints."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from mx_plugins.checkpoint.folder_index import INDEX
from mx_plugins.layout.box import Shape
from mx_plugins.serving.coverage import Contract, head_of, reach, refuse
from mx_plugins.serving.model import Placement, Specs
from mx_plugins.subscribe.catalog import TensorSpec

_HEAD = "lm_head.weight"
_NEVER_LOADED = re.compile(r"(^|\.)mtp[._]|\.(inv_freq|cos_cached|sin_cached|masked_bias|attn\.bias|[qkv]v?_scale)$")
"""What checkpoints may hold and vLLM's models do without: draft layers, derived buffers and the KV cache's scales."""
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_OUTLINE_LINE = re.compile(r"( +)\(([^)]+)\): (.*)")


@dataclass(frozen=True)
class Checkpoint:
    """What a checkpoint's config and headers say."""

    config: Mapping[str, Any]
    specs: Specs
    """Empty if it has no safetensors files here. Only the shapes are read."""

    @property
    def quantisation(self) -> str | None:
        stored = self.config.get("quantization_config") or _text_config(self.config).get("quantization_config")
        return str(stored.get("quant_method", "an unnamed method")) if stored else None


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("text_config") or config


def find_checkpoint(source: str) -> Checkpoint | None:
    """The one in a folder or in the local Hugging Face cache, if this host can read it. Nothing is downloaded."""
    with suppress(OSError, ValueError, KeyError, SafetensorError):
        folder = Path(source)
        if not folder.is_dir():
            cached = try_to_load_from_cache(source, "config.json")
            if not isinstance(cached, str):
                return None
            folder = Path(cached).parent
        return Checkpoint(json.loads((folder / "config.json").read_text()), _stored_specs(folder))
    return None


def _stored_specs(folder: Path) -> Specs:
    files = list(folder.glob("model.safetensors"))
    if (folder / INDEX).exists():
        files = [folder / name for name in set(json.loads((folder / INDEX).read_text())["weight_map"].values())]
    if not all(file.exists() for file in files):
        return {}
    specs = {}
    for file in files:
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118  It cannot be iterated.
                specs[name] = TensorSpec(tuple(stored.get_slice(name).get_shape()), torch.float32)
    return specs


class ExpectedTensors:
    """Names and shapes that a server is known to load.

    Args:
        specs: Of its checkpoint, or of a version that it has taken.
        config: That checkpoint's `config.json`.
    """

    def __init__(self, specs: Specs, config: Mapping[str, Any]) -> None:
        self._specs = specs
        text = _text_config(config)
        self._layers = text.get("num_hidden_layers")
        self._is_tied = _HEAD not in specs or bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings")))

    def check(self, specs: Specs) -> None:
        """Raise `LayoutError` unless the server can load these in their place."""
        known = dict(self._specs)
        if _count_experts(known) == _count_experts(specs) and _expert_names(known).isdisjoint(specs):
            # One stacks its experts and the other lists them, and vLLM takes either.
            known = {name: spec for name, spec in known.items() if ".experts." not in name}
            known |= {name: specs[name] for name in _expert_names(specs)}
        # The reader casts, so only names and shapes count.
        known = {name: specs.get(name, spec)._replace(shape=spec.shape) for name, spec in known.items()}
        if self._is_tied and _HEAD in specs:
            known.setdefault(_HEAD, specs[_HEAD])
        needed = [name for name in known if not self._is_optional(name)]
        placement = Placement(torch.device("cpu"), whole=needed)
        skipped = Contract(known, placement, [reach(placement, known)]).check(specs)
        refuse(extra=[name for name in skipped if name not in known])  # vLLM's loaders raise for a value head.

    def _is_optional(self, name: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        is_draft_layer = layer is not None and self._layers is not None and int(layer[1]) >= self._layers
        return is_draft_layer or (name == _HEAD and self._is_tied) or _NEVER_LOADED.search(name) is not None


def _expert_names(specs: Specs) -> set[str]:
    return {name for name in specs if ".experts." in name}


def _count_experts(specs: Specs) -> int:
    """Their values."""
    return sum(prod(specs[name].shape) for name in _expert_names(specs))


def check_against_outline(specs: Specs, outline: str) -> None:
    """Raise `LayoutError` if a version contradicts the result of vLLM's `get_model_inspection`.

    That shows the sizes of embeddings and linear layers, under vLLM's own names, which for some models are not the
    checkpoint's. So a tensor is demanded only if the version has its like in another layer, or those it is fused with.
    """
    kinds = {_kind(name) for name in specs}
    modules = dict(_modules(outline))
    missing = []
    misshapen = []
    for path, sizes in modules.items():
        name = f"{path}.weight"
        parent, _, leaf = path.rpartition(".")
        parts = [f"{parent}.{part}.weight" for part in _FUSED.get(leaf, ())]
        wanted = _whole_shape(sizes)
        if wanted is None:
            continue
        if name in specs:
            may_repeat_heads = "gather_output" in sizes and sizes.get("tp_size", 1) > 1
            found = specs[name].shape  # Some checkpoints store it transposed, or as a convolution.
            if not may_repeat_heads and len(found) == len(wanted) and sorted(found) != sorted(wanted):
                misshapen.append(f"{name} is {found}, not {wanted}")
        elif any(_kind(part) in kinds for part in parts):
            missing += [part for part in parts if part not in specs]
        elif _kind(name) in kinds and name not in specs:
            missing.append(name)
    heads = {name: head_of(name) for name in specs}
    extra = [name for name, head in heads.items() if head and modules and head not in modules]
    refuse(missing, misshapen, extra)


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", name)


def _whole_shape(sizes: Mapping[str, int]) -> Shape | None:
    if "org_vocab_size" in sizes and "embedding_dim" in sizes:
        return sizes["org_vocab_size"], sizes["embedding_dim"]
    if "in_features" not in sizes or "output_features" not in sizes:
        return None
    workers = sizes.get("tp_size", 1)
    if "reduce_results" in sizes:
        return sizes["output_features"], sizes["in_features"] * workers
    return sizes["output_features"] * workers, sizes["in_features"]


def _modules(outline: str) -> Iterator[tuple[str, dict[str, int]]]:
    """Each module's path, and its printed numbers and flags. A line like `(0-2, 5): 4 x Layer(` stands for several."""
    paths_at = {0: [""]}
    for line in outline.splitlines():
        match = _OUTLINE_LINE.fullmatch(line)
        if match is None:
            continue
        depth = len(match[1]) // 2
        paths_at[depth] = [f"{parent}.{name}" for parent in paths_at.get(depth - 1, []) for name in _names(match[2])]
        printed = re.findall(r"(\w+)=(\d+|True|False)[,)]", match[3])
        sizes = {key: int(value) if value.isdecimal() else int(value == "True") for key, value in printed}
        for path in paths_at[depth]:
            yield path.removeprefix("."), sizes


def _names(label: str) -> Iterator[str]:
    for part in label.split(", "):
        if span := re.fullmatch(r"(\d+)-(\d+)", part):
            yield from map(str, range(int(span[1]), int(span[2]) + 1))
        else:
            yield part
