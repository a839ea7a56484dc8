"""A model's Python state, remembered so that a trial run of its loader can be undone."""

from typing import Any

import torch

_SCALARS = (bool, int, float, str)
_ABSENT = object()


class ModuleState:
    """The attributes of every module and weight, one level into lists, dicts and sets, and where each weight is."""

    def __init__(self, model: torch.nn.Module) -> None:
        weights = [*model.parameters(), *model.buffers()]
        self._homes = [(weight, weight.data) for weight in weights]
        attributes = [vars(owner) for owner in (*model.modules(), *weights)]
        held = [value for each in attributes for value in each.values() if isinstance(value, dict | list | set)]
        self._contents: list[tuple[Any, Any]] = [(each, each.copy()) for each in (*attributes, *held)]

    def moved(self) -> list[torch.Tensor]:
        """The former memory of each weight that now has other memory, or another shape."""
        return [home for weight, home in self._homes if geometry(weight) != geometry(home)]

    def assigned(self) -> dict[tuple[int, object], object]:
        """The new value of each attribute or entry that holds another tensor or scalar than it did."""
        changes: dict[tuple[int, object], object] = {}
        for now, before in self._contents:
            if isinstance(now, dict):
                for key in now.keys() | before.keys():
                    if _differ(before.get(key, _ABSENT), now.get(key, _ABSENT)):
                        changes[id(now), key] = now.get(key)
        return changes

    def restore(self) -> None:
        for weight, home in self._homes:
            if geometry(weight) != geometry(home):
                weight.data = home
        for now, before in self._contents:
            now.clear()
            if isinstance(now, list):
                now.extend(before)
            else:
                now.update(before)


def geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors that are the same view of the same memory."""
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def _differ(old: object, new: object) -> bool:
    if isinstance(old, torch.Tensor) or isinstance(new, torch.Tensor):
        return old is not new
    if isinstance(old, _SCALARS) and isinstance(new, _SCALARS):
        return old != new
    return isinstance(old, _SCALARS) or isinstance(new, _SCALARS)
