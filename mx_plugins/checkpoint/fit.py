"""Whether a version's weights fill the model of a `config.json`, and the changes that the config needs for them."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from math import prod
from typing import Any, NamedTuple

import torch

from mx_plugins.checkpoint.contents import Contents
from mx_plugins.checkpoint.skeleton import Skeleton, UnknownModelError
from mx_plugins.errors import MxError, listing

logger = logging.getLogger(__name__)

Config = dict[str, Any]
_TIE = "tie_word_embeddings"
_DTYPE_KEYS = ("dtype", "torch_dtype")


class MisfitError(MxError):
    """Loading these weights with this config would make some up, or leave some out."""


class Fit(NamedTuple):
    """How a version is stored for a config."""

    config: Config
    tied: dict[str, str]
    """The names to leave out, since the config's model ties them, each with the name to keep."""


def fit(config: Config, contents: Contents, *, may_change: bool = True) -> Fit:
    """Match a config to a version's dtype, vocabulary and tying, and check that the version fills its model.

    Args:
        config: It is not changed, and none of the code that it names is run.
        contents: The version.
        may_change: If false, the config must do as it is. Its dtype is then its author's choice.

    Raises:
        MisfitError: The weights are another model's.
    """
    plain = deepcopy(config)
    plain.pop("transformers_weights", None)  # It names a file to load in place of the index.
    if not contents.is_quantised():  # Trainers publish plain weights, even those that started from quantised ones.
        for section in _sections(plain):
            section.pop("quantization_config", None)
    try:
        result = _fit_model(Skeleton(plain, contents), contents)
    except UnknownModelError as error:
        result = _fit_sizes(plain, contents)
        if "model_type" in config:
            logger.warning("Only the config's main sizes were checked against the weights, since %s", error)
    if not may_change and result.config != config:
        keys = sorted(key for key in config | result.config if config.get(key) != result.config.get(key))
        raise MisfitError(f"they need another {listing(keys)}")
    if _vocabulary(result.config) != _vocabulary(plain):
        logger.warning(
            "Set vocab_size to %s, as the weights have it; the tokenizer is unchanged", _vocabulary(result.config)
        )
    _set_dtype(result.config, contents)
    return result


def _fit_model(model: Skeleton, contents: Contents) -> Fit:
    if resized := model.resized_vocabulary():
        try:
            model = Skeleton(_with_vocabulary(model.config, *resized), contents)
        except UnknownModelError as error:
            raise MisfitError(f"with the weights' vocabulary of {resized[1]}, {error}") from None
    if model.ties_distinct_tensors():
        untied = Skeleton(_untied(model.config), contents)
        # T5 also reads the key as whether to scale its outputs. There, from_pretrained unties what differs.
        if not untied.problems() and untied.differs_only_in(model, _TIE):
            model = untied
    if problems := model.problems():
        _check_size(model.config, "hidden_size", contents)
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise MisfitError(f"for a {model.name}, {'; '.join(problems[:3])}{more}")
    return Fit(model.config, model.aliases())


def _fit_sizes(config: Config, contents: Contents) -> Fit:
    """As much of `_fit_model` as the usual names and keys allow."""
    text = _text_section(config)
    _check_size(text, "hidden_size", contents)
    _check_layers(text, contents)
    rows = {size for name in contents.embeddings() + contents.heads() for size in contents.tensors[name][0][:1]}
    old = _vocabulary(config)
    if old is not None and len(rows) == 1 and not _has_size(contents, old):
        config = _with_vocabulary(config, old, rows.pop())
    else:
        _check_size(text, "vocab_size", contents)
    aliases = contents.usual_aliases()
    tie = config.get(_TIE, text.get(_TIE))
    if tie is True and any(name not in aliases for name in contents.heads()) and contents.embeddings():
        return Fit(_untied(config), {})
    return Fit(config, {} if tie is False else aliases)


def _has_size(contents: Contents, size: int) -> bool:
    return any(size in shape for shape, _ in contents.tensors.values())


def _check_size(config: Config, key: str, contents: Contents) -> None:
    size = config.get(key)
    if isinstance(size, str | float):
        raise MisfitError(f"their {key} is {size!r}, which is not an integer")
    if isinstance(size, int) and not _has_size(contents, size):
        raise MisfitError(f"their {key} is {size}, but no tensor has that size")


def _check_layers(config: Config, contents: Contents) -> None:
    count = config.get("num_hidden_layers")
    numbers = {int(number) for name in contents.tensors for number in re.findall(r"layers?\.(\d+)\.", name)}
    if isinstance(count, int) and numbers and (absent := set(range(min(count, len(numbers) + 1))) - numbers):
        raise MisfitError(f"their num_hidden_layers is {count}, but the version has no layer {min(absent)}")


def _sections(config: Config) -> Iterator[Config]:
    """The config, and those of its parts."""
    yield config
    for key, value in list(config.items()):
        if isinstance(value, dict) and key != "quantization_config":
            yield from _sections(value)


def _text_section(config: Config) -> Config:
    """The part that describes the language model."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def _vocabulary(config: Config) -> int | None:
    sizes = (section.get("vocab_size") for section in (_text_section(config), *_sections(config)))
    return next((size for size in sizes if isinstance(size, int)), None)


def _set(config: Config, key: str, old: object, new: object) -> None:
    """Change a key wherever it has the old value, and for the language model even if it had been left to default."""
    for section in _sections(config):
        if section.get(key) == old:
            section[key] = new
    _text_section(config)[key] = new


def _with_vocabulary(config: Config, old: int, new: int) -> Config:
    for section in _sections(config):
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            ids = section.get(key) if isinstance(section.get(key), list) else [section.get(key)]
            if lost := [each for each in ids or () if isinstance(each, int) and new <= each < old]:
                raise MisfitError(f"their {key} is {lost[0]}, but the weights have only {new} of their {old} tokens")
    config = deepcopy(config)
    _set(config, "vocab_size", old, new)
    return config


def _untied(config: Config) -> Config:
    config = deepcopy(config)
    _set(config, _TIE, True, False)
    config[_TIE] = False
    return config


def _set_dtype(config: Config, contents: Contents) -> None:
    """Loaders cast to the config's dtype, so it becomes the one that most values have."""
    counts = Counter[torch.dtype]()
    for shape, dtype in contents.tensors.values():
        if dtype.is_floating_point and dtype.itemsize > 1:
            counts[dtype] += prod(shape)
    if not counts:
        return
    name = str(counts.most_common(1)[0][0]).removeprefix("torch.")
    for section in _sections(config):
        section.update({key: name for key in _DTYPE_KEYS if isinstance(section.get(key), str)})
    if len(counts) > 1 and not any(config.get(key) for key in _DTYPE_KEYS):  # Or the first tensor would decide.
        config["dtype"] = name
