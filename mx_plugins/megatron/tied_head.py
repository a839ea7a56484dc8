"""A tied output layer is published as an alias of the embedding, so it must not have learned anything of its own."""

from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

from mx_plugins.errors import LayoutError

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
"""How the names of these Megatron parameters end."""


def head_copies(modules: Sequence[torch.nn.Module]) -> dict[str, torch.Tensor]:
    """Refuse a tied output layer that may differ from its embedding. Returns the copies that Megatron keeps equal.

    A last pipeline stage has such a copy. Each is listed under the name of its embedding.
    """
    copies: dict[str, torch.Tensor] = {}
    for module in modules:
        parameters = dict(module.named_parameters())
        for name, parameter in parameters.items():
            prefix, is_adapted, _ = name.partition("output_layer.adapter.")
            if is_adapted:
                raise LayoutError(
                    f"{prefix}output_layer has an adapter, but it is tied to the embedding, so readers would never "
                    "get what the adapter learns. Take output_layer out of target_modules, or untie the model"
                )
            if not name.endswith(HEAD):
                continue
            embedding = name.removesuffix(HEAD) + EMBEDDING
            owner = module.get_submodule(name.removesuffix(HEAD).rstrip("."))
            if getattr(owner, "pre_process", False):
                raise LayoutError(
                    f"{name} has values of its own, but the model's config ties it to the embedding, so readers "
                    "would never get them. Set share_embeddings_and_output_weights=False before building the model"
                )
            if not isinstance(parameter, DTensor):
                copies[embedding] = parameter
    return copies
