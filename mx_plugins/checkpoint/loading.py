"""What `from_pretrained` would make of a checkpoint, found by running transformers' conversions without any data."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from mx_plugins.errors import describe, listing
from mx_plugins.layout.box import Box, Shape
from mx_plugins.layout.piece import ZERO, Piece
from mx_plugins.layout.trace import Origin, Traced

Described = Mapping[str, tuple[Shape, torch.dtype]]
"""The shape and dtype of each tensor in a version or a checkpoint."""


class Loaded(NamedTuple):
    """What a checkpoint gives one of a model's weights. The keys in its origin are the checkpoint's names."""

    shape: Shape
    origin: Origin

    @classmethod
    def unchanged(cls, name: str, shape: Shape) -> "Loaded":
        return cls(tuple(shape), Origin([Piece.of(name, Box.whole(shape))], frozenset([name])))

    def same_as(self, described: Described) -> str | None:
        """The name of the checkpoint's tensor that this weight simply is, if there is one."""
        name = min(self.origin.inputs)
        return name if self == Loaded.unchanged(name, described[name][0]) else None

    @property
    def only_moves_values(self) -> bool:
        """Whether each element is one of the checkpoint's, with nothing computed."""
        return not self.origin.untraced and not any(piece.steps or piece.key == ZERO for piece in self.origin.pieces)


@dataclass
class Loading:
    """How a checkpoint meets a model. Both fields go by the model's own names."""

    weights: dict[str, Loaded] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """For each weight that would be left as it is, or given another shape, a sentence that says why."""


def trace_loading(model: Any, described: Described, state: Mapping[str, Any] | None = None) -> Loading:
    """Match a checkpoint's tensors to the weights of a transformers model.

    Args:
        model: It has no wrappers and may be on the meta device. It is not changed.
        described: The checkpoint.
        state: Its state dict, in which tied weights are one object. By default the model is asked.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping

    state = model.state_dict(keep_vars=True) if state is None else state
    attempts = []
    # The second list is what this model was loaded with, which holds the user's `key_mapping`.
    for transforms in (get_model_conversion_mapping(model), getattr(model, "_weight_conversions", None) or []):
        weights, failures = _convert(model, state, described, deepcopy(transforms))
        _share_tied(model, state, weights)
        attempts.append(Loading(weights, _problems(model, state, described, weights, failures)))
        if not attempts[-1].problems:
            return attempts[-1]
    return attempts[0]


def unfilled(model: Any, described: Described) -> dict[str, str]:
    """The weights of a transformers model that a checkpoint would not fill, each with a sentence that says why."""
    return trace_loading(model, described).problems


def loaded_shapes(model: Any, described: Described) -> dict[str, Shape]:
    """The shape that a checkpoint gives each weight of a transformers model, whether or not it is the model's."""
    return {key: loaded.shape for key, loaded in trace_loading(model, described).weights.items()}


def _convert(
    model: Any, state: Mapping[str, Any], described: Described, transforms: Sequence[Any]
) -> tuple[dict[str, Loaded], dict[str, str]]:
    """The weights that these transforms make of a checkpoint, and the error for each that they fail on."""
    weights: dict[str, Loaded] = {}
    failures: dict[str, str] = {}
    groups: dict[str, Any] = {}
    for name, key, converter, pattern in _destinations(model, state, described, transforms):
        shape = described[name][0]
        whole = Loaded.unchanged(name, shape)
        if converter is None:
            weights.setdefault(key, whole)
            continue
        if key not in groups:
            groups[key] = deepcopy(converter)
        # One dtype for all, since the cast to the model's dtype is left to whoever copies.
        groups[key].add_tensor(key, name, pattern, Traced.input(name, shape, torch.float32, whole.origin.pieces))
    for key, group in groups.items():
        try:
            converted = group.convert(key, model=model, config=model.config)
        except Exception as error:  # A conversion may raise anything on tensors that it does not expect.
            failures[key] = f"{listing(sorted(group.layer_targets[key]), 2)} cannot become {key}: {describe(error)}"
            continue
        for target, value in converted.items():
            tensor = value[0] if isinstance(value, list) else value
            if target in state and isinstance(tensor, Traced):
                weights[target] = Loaded(tuple(tensor.shape), tensor.origin)
    return weights, failures


def _destinations(
    model: Any, state: Mapping[str, Any], described: Described, transforms: Sequence[Any]
) -> Iterator[tuple[str, str, Any, str | None]]:
    """Each name that the model has a use for, with the weight that it goes to, and its converter and pattern."""
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name in sorted(described, key=dot_natural_key):  # This order is the order of the experts.
        key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if key in state:
            yield name, key, by_pattern.get(pattern), pattern
        elif name in state:
            yield name, name, None, None


def _share_tied(model: Any, state: Mapping[str, Any], weights: dict[str, Loaded]) -> None:
    """Fill the weights that the config ties, but that have come apart here, from whichever the checkpoint has."""
    groups = defaultdict(list)
    for key, source in getattr(model, "all_tied_weights_keys", {}).items():
        groups[source].append(key)
    for source, keys in groups.items():
        tied = [key for key in (source, *keys) if key in state]
        given = [key for key in tied if key in weights]
        filled = {id(state[key]) for key in given}
        for key in tied:
            if given and id(state[key]) not in filled:
                weights[key] = weights[given[0]]


def _problems(
    model: Any,
    state: Mapping[str, Any],
    described: Described,
    weights: Mapping[str, Loaded],
    failures: Mapping[str, str],
) -> dict[str, str]:
    filled = {id(state[key]) for key in weights}  # Tied weights are one object, so one of their names is enough.
    problems = {}
    for key, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        shape = tuple(tensor.shape)
        if key in weights and weights[key].shape != shape:
            problems[key] = f"{key} has the shape {weights[key].shape} in the version but {shape} here"
        elif id(tensor) not in filled and tensor.numel() and not _may_be_absent(model, key, tensor):
            problems[key] = failures.get(key, f"the version has no tensor {key}")
    for key, name in _absent_parts(model, {key: state[key] for key in problems}, described):
        problems[key] = f"the version has no tensor {name}, which is part of {key}"
    return problems


def _may_be_absent(model: Any, key: str, tensor: torch.Tensor) -> bool:
    """Whether the model makes this tensor itself, and expects checkpoints without it."""
    if key in (model._keys_to_ignore_on_save or ()):
        return True
    optional = any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_missing or ())
    return optional and not isinstance(tensor, torch.nn.Parameter)


def _absent_parts(model: Any, tensors: Mapping[str, torch.Tensor], described: Described) -> Iterator[tuple[str, str]]:
    """For each weight that the checkpoint has only some parts of, such as experts, a part that it lacks."""
    from transformers.core_model_loading import revert_weight_conversion

    if not tensors:
        return
    fresh = copy(model)
    fresh._weight_conversions = None  # So that it is saved in the hub's layout, whichever it was loaded from.
    inputs = {key: Traced.input(key, each.shape, torch.float32, ()) for key, each in tensors.items()}
    try:
        saved = revert_weight_conversion(fresh, inputs)
    except Exception:  # Some weights are only saved together. This is for a better message, and there is one already.
        return
    parts = defaultdict(list)
    for name, tensor in saved.items():
        for key in tensor.origin.inputs:
            parts[key].append(name)
    for key, names in parts.items():
        absent = [name for name in names if name not in described]
        if 0 < len(absent) < len(names):
            yield key, absent[0]
