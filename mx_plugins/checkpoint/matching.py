"""Which of a version's tensors fill each tensor of a module or a state dict."""

from collections.abc import Mapping
from typing import Any

import torch

from mx_plugins.checkpoint.loading import Described, Loaded, trace_loading
from mx_plugins.checkpoint.saving import is_transformers_model
from mx_plugins.checkpoint.unwrap import Unwrapped, clean_names
from mx_plugins.errors import LayoutError, listing, suggestion
from mx_plugins.layout.shards import local_tensor
from mx_plugins.layout.state_dict import tied_keys


def match(found: Unwrapped, described: Described) -> dict[str, Loaded]:
    """What the version gives each tensor of a target. Raises `LayoutError` if a weight would be left as it is.

    Of tied tensors, only those that the version has are listed.
    """
    state = _stand_ins(found)
    if is_transformers_model(found.model):
        weights = _by_conversion(found.skeleton(), state, described)
        _check_absent_are_zero(found, state, weights)
    else:
        weights = _by_name(state, described, is_dict=found.model is None)
    if found.model is not None:
        _check_none_hidden(found.model, state, described)
        _check_not_quantised(state, weights, described)
    return weights


def _stand_ins(found: Unwrapped) -> dict[str, torch.Tensor]:
    """A meta tensor of the whole shape for each name. Tied names share one, and parameters stay parameters."""
    owners = tied_keys({name: tensor for name, tensor in found.tensors.items() if name not in found.flat})
    made: dict[object, torch.Tensor] = {}
    state = {}
    for name, tensor in found.tensors.items():
        owner = owners.get(name, id(tensor))  # FSDP1's shards may be empty, but tied ones are one object.
        if owner not in made:
            made[owner] = torch.empty(found.shape(name), dtype=tensor.dtype, device="meta")
            if name in found.flat or isinstance(tensor, torch.nn.Parameter):
                made[owner] = torch.nn.Parameter(made[owner], requires_grad=False)
        state[name] = made[owner]
    return state


def _by_name(state: Mapping[str, torch.Tensor], described: Described, is_dict: bool) -> dict[str, Loaded]:
    unknown = [key for key in state if key not in described]
    cleaned = clean_names(state.keys()) if is_dict and unknown else {}
    names = {key: key if key in described else cleaned.get(key, key) for key in state}
    weights = {key: Loaded.unchanged(name, described[name][0]) for key, name in names.items() if name in described}
    filled = {id(state[key]) for key in weights}
    for key, tensor in state.items():
        shape = tuple(tensor.shape)
        if key in weights and weights[key].shape != shape:
            raise LayoutError(f"{key} has the shape {weights[key].shape} in the version but {shape} here")
        if id(tensor) not in filled and tensor.numel():
            message = f"the version has no tensor {names[key]}{suggestion(names[key], described)}"
            if is_dict:
                message += " (a dict is matched by name alone; a transformers model is matched in any layout)"
            raise LayoutError(message)
    return weights


def _by_conversion(model: Any, state: Mapping[str, torch.Tensor], described: Described) -> dict[str, Loaded]:
    loading = trace_loading(model, described, state)
    problems = dict(loading.problems)
    for key, loaded in loading.weights.items():
        if not loaded.only_moves_values:
            problems[key] = (
                f"transformers computes {key} from {listing(sorted(loaded.origin.inputs), 2)} with "
                f"{loaded.origin.untraced or 'a constant'}, so it cannot be read into place"
            )
    if getattr(model, "hf_quantizer", None) is not None:
        # Such a model may keep weights where its state dict does not show them.
        used = {name for loaded in loading.weights.values() for name in loaded.origin.inputs}
        reasons = [*problems.values(), *(f"it has no place for {name}" for name in described if name not in used)]
        if reasons:
            raise LayoutError(f"the target is quantised, and the version is not stored in the same way: {reasons[0]}")
    if problems:
        first, *others = problems
        raise LayoutError(problems[first] + (f"; nor can it fill {listing(others, 3)}" if others else ""))
    return loading.weights


def _check_absent_are_zero(found: Unwrapped, state: Mapping[str, torch.Tensor], weights: Mapping[str, Loaded]) -> None:
    """A checkpoint may lack an optional buffer, such as a bias. It then stands for a model in which that is zero."""
    filled = {id(state[key]) for key in weights}
    computed = getattr(found.model, "_keys_to_ignore_on_save", None) or ()
    for key, tensor in found.tensors.items():
        absent = id(state[key]) not in filled and key not in computed
        if absent and tensor.is_floating_point() and local_tensor(key, tensor).any():
            raise LayoutError(f"the version has no tensor {key}, and it is not zero here")


def _check_none_hidden(model: torch.nn.Module, state: Mapping[str, torch.Tensor], described: Described) -> None:
    for name in described.keys() - state.keys():
        try:
            model.get_parameter(name)
        except AttributeError:
            continue
        raise LayoutError(f"the module's state dict leaves out its parameter {name}, which the version has")


def _check_not_quantised(
    state: Mapping[str, torch.Tensor], weights: Mapping[str, Loaded], described: Described
) -> None:
    """Weights of 8 bits come with scales, which a cast to a wider dtype would leave out."""
    for key, loaded in weights.items():
        if isinstance(state[key], torch.nn.Parameter) and state[key].is_floating_point():
            for name in loaded.origin.inputs:
                dtype = described[name][1]
                if dtype.itemsize == 1 and dtype != state[key].dtype:
                    raise LayoutError(f"{name} is quantised to {dtype} in the version, but {state[key].dtype} here")
