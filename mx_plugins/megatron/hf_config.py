"""Comparing what would be published with the Hugging Face config, from which readers build their model."""

import copy
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from mx_plugins.errors import LayoutError, describe, listing
from mx_plugins.layout.box import Shape

logger = logging.getLogger(__name__)

_REMEDY = (
    "give the plugin a config that describes this model: set model.hf_model_id to a folder with its config.json, "
    "or pass bridge=AutoBridge.from_hf_config(config)"
)
_LAYER = re.compile(r"(.*?\.)\d+\.")
"""The start of a name, up to its first number. The group is what all layers of that stack share."""


def check_vocabulary(config: Any, name: str, rows: int, trained: int | None) -> None:
    """Refuse an embedding that lacks rows, and warn of trained rows that Bridge's export cuts off.

    Args:
        config: The Hugging Face config.
        name: The embedding's exported name.
        rows: How many rows the export gives it.
        trained: The Megatron model's vocabulary size before padding, if that is known.
    """
    expected = getattr(config.get_text_config(), "vocab_size", None)
    if expected is not None and rows < expected:
        raise LayoutError(
            f"{name} has {rows} rows, but the Hugging Face config has vocab_size={expected}, so readers could not "
            f"load it. Set model.vocab_size={expected} and tokenizer.use_tokenizer_vocab_size=false, or {_REMEDY}"
        )
    if trained is not None and trained > rows:
        logger.warning(
            "The model has a vocabulary of %d, but the Hugging Face config has vocab_size=%d, and Bridge's export "
            "leaves the other rows of %s out. To publish them, %s",
            *(trained, rows, name, _REMEDY),
        )


def check_untied_head(config: Any, name: str) -> None:
    """Refuse the output head `name`, which has weights of its own, if readers would use the embedding instead."""
    said = [getattr(each, "tie_word_embeddings", None) for each in (config, config.get_text_config())]
    if True in said and False not in said:
        raise LayoutError(
            f"the model trains its own {name}, but the Hugging Face config has tie_word_embeddings=true, so readers "
            f"would ignore it. Set model.share_embeddings_and_output_weights=true, or {_REMEDY}"
        )


def warn_of_other_shapes(config: Any, shapes: Mapping[str, Shape], all_names: Collection[str]) -> None:
    """Warn if transformers would build other shapes, or more layers, from the config.

    Args:
        config: The Hugging Face config.
        shapes: The exported shapes of this pipeline stage.
        all_names: Exported names from every layer of every stage.
    """
    expected = _expected_shapes(config)
    # Checkpoints of one family store fused experts with their last dimensions in either order.
    findings = [
        f"{name} is {shape}, not {expected[name]}"
        for name, shape in shapes.items()
        if name in expected and _lengths(shape) != _lengths(expected[name])
    ]
    layers = _layers(all_names)
    stacks = set(layers.values())
    findings += [
        f"{layer}* is missing" for layer, stack in _layers(expected).items() if stack in stacks and layer not in layers
    ]
    if findings:
        logger.warning(
            "The model differs from its Hugging Face config, so a reader built from that config cannot load it: "
            "%s. If that is meant, %s",
            listing(findings, 4),
            _REMEDY,
        )


def _lengths(shape: Shape) -> list[int]:
    lengths = [length for length in shape if length != 1]
    return sorted(lengths) if len(shape) > 2 else lengths


def _layers(names: Collection[str]) -> dict[str, str]:
    return {match[0]: match[1] for match in map(_LAYER.match, names) if match}


def _expected_shapes(config: Any) -> dict[str, Shape]:
    """Under both the in-memory names and the checkpoint's. Empty for a model that is remote code."""
    kind = getattr(transformers, config.architectures[0], None)
    if kind is None:
        return {}
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):  # Training must see the same random numbers.
            model = kind(copy.deepcopy(config))
            tensors = model.state_dict() | revert_weight_conversion(model, model.state_dict())
    except Exception as error:  # Bridge takes configs that transformers does not, and this only serves a warning.
        logger.info("Shapes are not compared with the Hugging Face config: %s", describe(error))
        return {}
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
