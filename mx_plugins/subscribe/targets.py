"""Whatever `into=` is given, as a list of Slices."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mx_plugins.errors import LayoutError, suggestion
from mx_plugins.layout.box import Box, Shape
from mx_plugins.layout.overlap import overlapping_pairs, overlaps_itself
from mx_plugins.layout.shards import fingerprint, held_boxes, is_plain, local_tensor
from mx_plugins.layout.state_dict import read_state, tied_keys

Described = Mapping[str, tuple[Shape, torch.dtype]]
"""The shape and dtype of each of a version's tensors."""


@dataclass(frozen=True, eq=False)
class Slice:
    """A box of one of a version's tensors, and the memory that it is read into.

    Args:
        name: The tensor's name in the version.
        offset: Where the box starts in that tensor, with one index for each dimension.
        tensor: What to fill. It has the box's shape, and may be any strided view, on the CPU or a GPU.
    """

    name: str
    offset: tuple[int, ...]
    tensor: torch.Tensor = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise LayoutError(f"a Slice's name must be a string, not a {type(self.name).__name__}")
        if not is_plain(self.tensor):
            raise LayoutError(
                f"the Slice of {self.name} needs a plain tensor to fill, not a {type(self.tensor).__name__}"
            )
        try:
            offset = tuple(map(operator.index, self.offset))
        except TypeError:
            raise LayoutError(
                f"the offset of the Slice of {self.name} must be one integer for each dimension, not {self.offset!r}"
            ) from None
        if len(offset) != self.tensor.ndim or min(offset, default=0) < 0:
            raise LayoutError(
                f"the Slice of {self.name} has the offset {offset}, but its tensor of shape "
                f"{tuple(self.tensor.shape)} needs {self.tensor.ndim} indices, none of them negative"
            )
        object.__setattr__(self, "offset", offset)


Target = torch.nn.Module | Mapping[str, torch.Tensor] | Sequence[Slice]


class Targets:
    """What `into=` shows at this moment. One is made at every pull, so the costly work waits for `slices`."""

    def __init__(self, into: Target) -> None:
        self._into = into
        self._given: list[Slice] | None = None
        self.tensors: Mapping[str, torch.Tensor]
        """The caller's tensors by name. Of several Slices of one name, the last."""
        self.key: list[object]
        """Equal only for the same memory, shown in the same way."""
        if isinstance(into, Sequence) and all(isinstance(each, Slice) for each in into):
            self._given = list(into)
            self.tensors = {each.name: each.tensor for each in into}
            self.key = [(each.name, each.offset) for each in into]
            self.key += fingerprint({str(number): each.tensor for number, each in enumerate(into)})
        elif isinstance(into, torch.nn.Module | Mapping):
            self.tensors = {name: each for name, each in read_state(into).items() if isinstance(each, torch.Tensor)}
            self.key = fingerprint(self.tensors)
        else:
            raise LayoutError(f"into= takes a module, a state dict or a list of Slices, not a {type(into).__name__}")
        if not self.tensors:
            raise LayoutError("into= holds no tensor to fill")

    def moved(self) -> bool:
        """Whether `into` shows other memory now than when this was made."""
        return Targets(self._into).key != self.key

    def slices(self, described: Described, ties: Mapping[str, str]) -> list[Slice]:
        """The plain, non-empty views that a version fills. Raises `LayoutError` if it cannot fill the whole target.

        Args:
            described: The shape and dtype of each of the version's tensors.
            ties: For each of those names, the first name that has the same bytes.
        """
        wanted = self._given
        if wanted is None:
            wanted = [
                part for name, tensor in self._named(described).items() for part in _held(name, tensor, described)
            ]
        slices = [Slice(each.name, each.offset, local_tensor(each.name, each.tensor).detach()) for each in wanted]
        slices = [each for each in slices if each.tensor.numel()]
        for each in slices:
            _check_fit(each, described)
        return _without_twins(slices, ties)

    def named_as_in(self, catalog: Any) -> Mapping[str, torch.Tensor]:
        return self._named(catalog.kinds)

    def _named(self, described: Described) -> Mapping[str, torch.Tensor]:
        tensors, model = self.tensors, self._into
        if isinstance(model, torch.nn.Module):
            _check_shared(tensors, [*model.parameters(), *model.buffers()], "the module's state dict")
        # torch.compile puts its wrapper's attribute into the names.
        tensors = {
            name if name in described else name.replace("_orig_mod.", ""): each for name, each in tensors.items()
        }
        if not (absent := tensors.keys() - described.keys()):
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


def _held(name: str, tensor: torch.Tensor, described: Described) -> list[Slice]:
    """The parts of a whole tensor that this rank holds."""
    if name in described and described[name][0] != tensor.shape:
        raise LayoutError(f"{name} has the shape {described[name][0]} in the version but {tuple(tensor.shape)} here")
    local = local_tensor(name, tensor).detach()
    whole = Box.whole(local.shape)
    return [Slice(name, box.offset, local[place.within(whole)]) for box, place in held_boxes(name, tensor)]


def _check_fit(part: Slice, described: Described) -> None:
    name = part.name
    if name not in described:
        raise LayoutError(f"the version has no tensor {name}{suggestion(name, described)}")
    shape, dtype = described[name]
    box = Box(part.offset, tuple(part.tensor.shape))
    if len(shape) != len(box.shape) or box.intersect(Box.whole(shape)) != box:
        raise LayoutError(
            f"a Slice of shape {box.shape} at {box.offset} is not inside {name}, which has the shape {shape}"
        )
    if not _can_hold(part.tensor.dtype, dtype):
        raise LayoutError(f"{name} is {dtype} in the version, which a {part.tensor.dtype} tensor cannot hold")
    if overlaps_itself(part.tensor):
        raise LayoutError(f"{name} is an expanded view, whose elements share memory, and cannot be filled")


def _can_hold(target: torch.dtype, source: torch.dtype) -> bool:
    if target.is_floating_point and target.itemsize == 1:
        return target == source  # An 8-bit float means nothing without its scale.
    return not (source.is_complex or source.is_floating_point) or torch.can_cast(source, target)


def _without_twins(slices: list[Slice], ties: Mapping[str, str]) -> list[Slice]:
    """Of Slices that show the same memory and ask for the same bytes, the first. Any other overlap is refused."""
    twins = set()
    for earlier, later in overlapping_pairs([each.tensor for each in slices]):
        first = slices[earlier]
        second = slices[later]
        if _view_of(first.tensor) != _view_of(second.tensor) or first.offset != second.offset:
            raise LayoutError(
                f"{second.name} at {second.offset} and {first.name} at {first.offset} overlap in memory here, "
                "so filling one would spoil the other"
            )
        if ties[first.name] != ties[second.name]:
            raise LayoutError(f"{second.name} and {first.name} are tied here, but are separate tensors in the version")
        twins.add(later)
    return [each for number, each in enumerate(slices) if number not in twins]


def _view_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
