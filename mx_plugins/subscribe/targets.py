"""Whatever `into=` is given, as a list of Slices."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from mx_plugins.checkpoint.fillable import check_dense, open_dict, open_module
from mx_plugins.checkpoint.loading import Described, Loaded
from mx_plugins.checkpoint.matching import match
from mx_plugins.checkpoint.saving import is_transformers_model
from mx_plugins.checkpoint.unwrap import Unwrapped
from mx_plugins.errors import LayoutError, suggestion
from mx_plugins.layout.box import Box
from mx_plugins.layout.flat import FlatRange
from mx_plugins.layout.overlap import overlapping_pairs, overlaps_itself
from mx_plugins.layout.scatter import scatter, within
from mx_plugins.layout.shards import fingerprint, held_boxes, local_tensor

__all__ = ["Described", "Slice", "Target", "Targets"]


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
        if not isinstance(self.tensor, torch.Tensor) or isinstance(self.tensor, DTensor):
            raise LayoutError(
                f"the Slice of {self.name} needs a plain tensor to fill, not a {type(self.tensor).__name__}"
            )
        check_dense(self.name, self.tensor)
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


class _Destination(NamedTuple):
    """One of the caller's tensors: its name in messages, this rank's memory of it, and the Slices that tile that."""

    label: str
    memory: torch.Tensor
    slices: list[Slice]

    def views(self) -> list[object]:
        return [_view_of(part.tensor) for part in self.slices]

    def sources(self, ties: Mapping[str, str]) -> list[object]:
        return [(ties[part.name], part.offset) for part in self.slices]


class Targets:
    """What `into=` shows at this moment. One is made at every pull, so the costly work waits for `slices`."""

    def __init__(self, into: Target) -> None:
        self._into = into
        self._found = _open(into)
        self.tensors: Mapping[str, torch.Tensor]
        """The caller's tensors by name. Of several Slices of one name, the last."""
        self._labelled: Mapping[str, torch.Tensor]
        """Every tensor, under a key of its own."""
        meaning: object
        if isinstance(self._found, Unwrapped):
            self.tensors = self._found.tensors
            self._labelled = self._found.tensors
            meaning = (type(self._found.model), self._found.flat)
        else:
            self.tensors = {each.name: each.tensor for each in self._found}
            self._labelled = {str(number): each.tensor for number, each in enumerate(self._found)}
            meaning = [(each.name, each.offset) for each in self._found]
        if not self.tensors:
            raise LayoutError("into= holds no tensor to fill")
        self._fingerprint = fingerprint(self._labelled)
        self.key = (meaning, self._fingerprint)
        """Equal only for the same memory, shown in the same way."""

    def moved(self) -> bool:
        """Whether `into` shows other memory now than when this was made. It is checked and made ready again, too."""
        return Targets(self._into).key != self.key

    def slices(self, described: Described, ties: Mapping[str, str]) -> list[Slice]:
        """The plain, non-empty views that a version fills. Raises `LayoutError` if it cannot fill the whole target.

        No two overlap, with one exception. Checkpoints may store a transformers model's tied weights apart, so two
        Slices may have the very same view. The caller must then check that their values are equal.

        Args:
            described: The shape and dtype of each of the version's tensors.
            ties: For each of those names, the first name that has the same bytes.
        """
        found = self._found
        # During a prefetch the caller may give a tensor other memory at any time. An alias keeps what the key names.
        aliases = {label: tensor.detach() for label, tensor in self._labelled.items()}
        if fingerprint(aliases) != self._fingerprint:
            raise LayoutError("the target's tensors were replaced or moved during the pull; pull again")
        if isinstance(found, Unwrapped):
            weights = match(found, described)
            destinations = [
                _destination(key, alias, found.flat.get(key), weights[key], described)
                for key, alias in aliases.items()
                if key in weights
            ]
        else:
            destinations = list(map(_as_given, found, aliases.values()))
        destinations = [each for each in destinations if each.memory.numel()]
        for destination in destinations:
            if overlaps_itself(destination.memory):
                raise LayoutError(
                    f"{destination.label} is an expanded view, whose elements share memory, and cannot be filled"
                )
            for part in destination.slices:
                _check_fit(part, described)
        compare = isinstance(found, Unwrapped) and is_transformers_model(found.model)
        return [part for destination in _without_twins(destinations, ties, compare) for part in destination.slices]


def _open(into: object) -> Unwrapped | list[Slice]:
    if isinstance(into, torch.nn.Module):
        return open_module(into)
    if isinstance(into, Mapping):
        return open_dict(into)
    kind = type(into).__name__
    if isinstance(into, list | tuple):
        others = [each for each in into if not isinstance(each, Slice)]
        if not others:
            return list(into)
        kind += f" that holds a {type(others[0]).__name__}"
    raise LayoutError(f"into= takes a module, a state dict or a list of Slices, not a {kind}")


def _memory(name: str, tensor: torch.Tensor) -> torch.Tensor:
    return local_tensor(name, tensor).detach().as_subclass(torch.Tensor)


def _as_given(given: Slice, tensor: torch.Tensor) -> _Destination:
    memory = _memory(given.name, tensor)
    return _Destination(f"{given.name} at {given.offset}", memory, [Slice(given.name, given.offset, memory)])


def _destination(
    key: str, tensor: torch.Tensor, flat: FlatRange | None, loaded: Loaded, described: Described
) -> _Destination:
    memory = _memory(key, tensor)
    if flat:
        held = flat.views(memory)
    else:
        whole = Box.whole(memory.shape)
        held = [(box, memory[place.within(whole)]) for box, place in held_boxes(key, tensor)]
    return _Destination(key, memory, [part for box, view in held for part in _cut(loaded, box, view, described)])


def _cut(loaded: Loaded, box: Box, view: torch.Tensor, described: Described) -> Iterator[Slice]:
    """The Slices that fill a view, which holds one box of a weight."""
    if (name := loaded.same_as(described)) is not None:
        yield Slice(name, box.offset, view)
        return
    for piece in within(loaded.origin.pieces, box):
        for offset, part in scatter(piece, tuple(described[piece.key][0]), view):
            yield Slice(piece.key, offset, part)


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


def _can_hold(target: torch.dtype, source: torch.dtype) -> bool:
    if target.is_floating_point and target.itemsize == 1:
        return target == source  # An 8-bit float means nothing without its scale.
    return not (source.is_complex or source.is_floating_point) or torch.can_cast(source, target)


def _without_twins(destinations: list[_Destination], ties: Mapping[str, str], compare: bool) -> list[_Destination]:
    """Of tensors that show the same memory and ask for the same bytes, the first. Any other overlap is refused.

    With `compare`, tensors that show the same memory but ask for other bytes are both kept.
    """
    twins = set()
    for earlier, later in overlapping_pairs([each.memory for each in destinations]):
        first = destinations[earlier]
        second = destinations[later]
        if _view_of(first.memory) != _view_of(second.memory) or first.views() != second.views():
            raise LayoutError(
                f"{second.label} and {first.label} overlap in memory here, so filling one would spoil the other"
            )
        if first.sources(ties) == second.sources(ties):
            twins.add(later)
        elif not compare:
            raise LayoutError(f"{second.label} and {first.label} are tied here, but are separate in the version")
    return [each for number, each in enumerate(destinations) if number not in twins]


def _view_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
