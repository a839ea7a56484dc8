"""What `save_pretrained` makes of a transformers model's tensors, and which of them `from_pretrained` keeps in fp32.

Every model here is a skeleton (`Unwrapped.skeleton`), so that no wrapper stands between a name and its module.
"""

import copy
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch

from mx_plugins.errors import LayoutError, describe
from mx_plugins.layout.state_dict import Export

logger = logging.getLogger(__name__)


def is_transformers_model(module: object) -> bool:
    """Before version 5, transformers saves its models' own names, so they count as any other module."""
    return hasattr(type(module), "get_expanded_tied_weights_keys")


def transformers_models(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost transformers models in a module, each after the prefix of its tensors' names."""
    if is_transformers_model(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from transformers_models(child, f"{prefix}{name}.")


def declared_ties(module: torch.nn.Module) -> dict[str, str]:
    """The names that a config ties to another, each with that other, which is the one that is saved.

    `from_pretrained` undoes a tie if the checkpoint holds two different tensors, as T5 v1.1's does. It stays undone.
    """
    return {
        prefix + name: prefix + owner
        for prefix, model in transformers_models(module)
        for name, owner in model.get_expanded_tied_weights_keys(all_submodels=True).items()
        if name in model.all_tied_weights_keys
    }


def checkpoint_export(model: Any, tied: Collection[str]) -> Export:
    """The export that `save_pretrained` runs. The `tied` keys, which it drops, come last, and so become aliases."""
    from transformers.core_model_loading import revert_weight_conversion

    _refuse_repacking(model)
    ignored = set(model._keys_to_ignore_on_save or ())

    def export(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        saved = {key: tensor for key, tensor in state.items() if key not in ignored and key not in tied}
        dropped = {key: tensor for key, tensor in state.items() if key not in ignored and key in tied}
        tensors = dict(revert_weight_conversion(model, saved))
        aliases = revert_weight_conversion(model, dropped) if dropped else {}
        return tensors | {name: tensor for name, tensor in aliases.items() if name not in tensors}

    return export


def layer_of(key: str) -> str:
    """The numbered layer that holds a tensor, or else its own name. Conversions may need a whole layer at once."""
    match = re.match(r".*?\.\d+\.", key)
    return match[0] if match else key


def _refuse_repacking(model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None:
        return
    from transformers.quantizers import HfQuantizer

    if type(quantizer).get_state_dict_and_metadata is not HfQuantizer.get_state_dict_and_metadata:
        raise LayoutError(
            f"{type(quantizer).__name__} repacks the quantised weights when it saves them, which bind cannot follow; "
            "bind the model before it is quantised"
        )


def uncast_keys(model: Any, dtypes: dict[str, torch.dtype], dtype: torch.dtype) -> set[str]:
    """The keys among `dtypes` that `from_pretrained(dtype=dtype)` would not round to that dtype."""
    from transformers.core_model_loading import build_glob_alternation

    rounded = {key for key, own in dtypes.items() if own.is_floating_point and own != dtype}
    if getattr(model, "hf_quantizer", None) is not None:
        return rounded  # Quantised values and their scales.
    kept = set()
    if plan := model._get_dtype_plan(dtype):
        pattern = build_glob_alternation(list(plan))[0]
        kept = {key for key in rounded if pattern.search(key)}
    if dtype.itemsize < 4 and rounded - kept:
        kept |= rounded & _built_in_fp32(model, dtype)
    return kept


def _built_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors that the model's constructor makes in fp32 whatever the dtype. Only building it again can tell.

    A subclass may need more than a config, which `from_pretrained` cannot build either. Then its stock base decides.
    """
    stock = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers"))
    kinds: list[Any] = list(dict.fromkeys([type(model), stock]))
    for kind in kinds:
        try:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                state = kind._from_config(copy.deepcopy(model.config), dtype=dtype).state_dict()
        except Exception as error:  # A model's constructor may raise anything.
            failure = describe(error)
        else:
            return {key for key, tensor in state.items() if getattr(tensor, "dtype", None) == torch.float32}
    logger.warning(
        "Cannot build %s from its config (%s), so name any tensors that it makes in fp32 in keep_fp32=",
        type(model).__name__,
        failure,
    )
    return set()


def row_parallel_patterns(model: Any) -> list[str]:
    """Name patterns for the weights that the model's tensor-parallel plan splits by input column."""
    config = getattr(model, "config", None)
    plan = getattr(config, "base_model_tp_plan", None)
    if not plan and hasattr(config, "get_text_config"):
        plan = config.get_text_config().base_model_tp_plan  # type: ignore[union-attr]
    layers = [layer for layer, style in (plan or {}).items() if "rowwise" in style and "embedding" not in style]
    return [f"*{layer}{ending}" for layer in layers for ending in (".weight", "")]
