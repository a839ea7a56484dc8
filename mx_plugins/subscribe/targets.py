"""What a pull fills: the caller's tensors, under the names that the version has for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mx_plugins.errors import LayoutError
from mx_plugins.layout.shards import fingerprint, local_tensor
from mx_plugins.layout.state_dict import float_tensors, read_state, tied_keys
from mx_plugins.subscribe.catalog import Catalog

Target = Mapping[str, torch.Tensor] | torch.nn.Module


class Targets:
    def __init__(self, into: Target) -> None:
        self._into = into
        self.tensors = {name: tensor for name, tensor in float_tensors(read_state(into)).items() if tensor.numel()}
        if not self.tensors:
            raise LayoutError("into= holds no floating-point tensor to fill")
        self.key = fingerprint(self.tensors)
        """A plan keeps its targets' storage alive, so an equal key means the same memory."""

    def moved(self) -> bool:
        return Targets(self._into).key != self.key

    def named_as_in(self, catalog: Catalog) -> Mapping[str, torch.Tensor]:
        tensors, model = self.tensors, self._into
        if isinstance(model, torch.nn.Module):
            _check_shared(tensors, [*model.parameters(), *model.buffers()], "the module's state dict")
        # torch.compile puts its wrapper's attribute into the names.
        tensors = {
            name if name in catalog.kinds else name.replace("_orig_mod.", ""): each for name, each in tensors.items()
        }
        if not (absent := tensors.keys() - catalog.kinds.keys()):
            return tensors
        # A checkpoint may list only one of a set of tied names.
        owners = tied_keys(dict(sorted(tensors.items(), key=lambda item: item[0] in absent)))
        named = {name: tensor for name, tensor in tensors.items() if name not in absent}
        others = {name: tensors[name] for name in absent if owners[name] == name}
        if others and hasattr(model, "save_pretrained"):
            views = _checkpoint_views(model, others)
            _check_shared(views, list(others.values()), "transformers' conversion to checkpoint names")
            return named | views
        return named | others


def _check_shared(views: Mapping[str, torch.Tensor], own: Sequence[torch.Tensor], maker: str) -> None:
    identities = set(map(id, own))
    if others := {name: tensor for name, tensor in views.items() if id(tensor) not in identities}:
        storages = {local_tensor("the target", tensor).untyped_storage() for tensor in own}
        for name, tensor in others.items():
            if local_tensor(name, tensor).untyped_storage() not in storages:
                raise LayoutError(f"{maker} gives a copy of {name}, so filling it would change nothing")


class _KeepViews(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is torch.Tensor.contiguous else function(*args, **kwargs or {})


def _checkpoint_views(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """What `save_pretrained` would make of a `transformers` model's tensors, such as fused experts, but as views."""
    from transformers.core_model_loading import revert_weight_conversion

    with _KeepViews():
        return dict(revert_weight_conversion(model, {name: tensor.detach() for name, tensor in tensors.items()}))
