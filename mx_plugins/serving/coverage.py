"""The proof that a version fills every weight. Engines skip what they do not know, and still report success.

The first version is proved against the model itself: each element of each weight is written, and no tensor is larger
than the model. Its names and shapes are then a contract, and checking a later version against that touches no weight.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import add
from typing import NamedTuple

import torch

from mx_plugins.errors import LayoutError, listing
from mx_plugins.layout.box import Shape
from mx_plugins.serving.fp8 import is_narrow
from mx_plugins.serving.model import Placement, Specs

_HEAD_WORDS = {"head", "heads", "value", "score", "critic", "reward", "classifier"}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MARK = -1
"""With every bit set, a float of any width is a NaN, which no version holds."""
_CHUNK_ELEMENTS = 1 << 20


class Weight(NamedTuple):
    """One of a model's own tensors that a version must fill."""

    label: str
    tensor: torch.Tensor
    needed: int
    """How many of its elements. The others are padding, which must be zero."""


def fused_label(model: torch.nn.Module, name: str) -> str:
    """A weight's name, with the checkpoint's names for its parts if it joins several."""
    parts = (getattr(model, "packed_modules_mapping", None) or {}).get(name.rpartition(".")[0].rpartition(".")[2])
    return f"{name}, which joins {' and '.join(parts)}" if parts else name


def mark_unfilled(weights: Iterable[Weight]) -> None:
    """Overwrite float weights, so that `prove_filled` can see what a loader that does more than copy has written."""
    for weight in weights:
        for chunk in _float_bits(weight.tensor):
            chunk.fill_(_MARK)


def prove_filled(weights: Iterable[tuple[Weight, int]]) -> None:
    """After the first load, raise `LayoutError` if any weight has elements that nothing wrote.

    Args:
        weights: Each with the number of its elements that the placement's boxes write, which must not overlap.
    """
    check_counts((weight, _filled(weight.tensor, planned)) for weight, planned in weights)


def check_counts(weights: Iterable[tuple[Weight, int]]) -> None:
    """Raise `LayoutError` if fewer elements of any weight are filled than it needs. No weight is touched."""
    short = [f"{each.label} ({filled} of {each.needed} values)" for each, filled in weights if filled < each.needed]
    if short:
        raise LayoutError(f"the version does not fill {listing(short, 4)}")


def _filled(tensor: torch.Tensor, planned: int) -> int:
    """Count what is no longer marked, and zero the rest."""
    if planned == tensor.numel() or not tensor.is_floating_point():
        return planned
    filled = tensor.numel()
    for chunk in _float_bits(tensor):
        marked = chunk == _MARK
        filled -= int(marked.sum())
        chunk.masked_fill_(marked, 0)
    return filled


def _float_bits(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.is_floating_point():
        bits = torch.atleast_1d(tensor.detach()).view(_INTEGERS[tensor.itemsize])
        yield from bits.split(max(_CHUNK_ELEMENTS * len(bits) // bits.numel(), 1))


def reach(placement: Placement, specs: Specs) -> dict[str, Shape]:
    """For each name that a worker reads, how far it reads along each dimension."""
    ends = {name: placement.whole_reach.get(name, specs[name].shape) for name in placement.whole}
    for each in placement.boxes:
        _extend(ends, each.name, tuple(map(add, *each.box)))
    return ends


def _extend(ends: dict[str, Shape], name: str, end: Shape) -> None:
    ends[name] = tuple(map(max, ends.get(name, end), end))


def head_of(name: str) -> str | None:
    """The module that a tensor is in, if that is named like an extra head and lies outside the model's layers."""
    parts = name.split(".")
    for depth, part in enumerate(parts, 1):
        if part.isdigit():
            break
        if part != "lm_head" and _HEAD_WORDS.intersection(re.split(r"[^a-z]+", part.lower())):
            return ".".join(parts[:depth])
    return None


def refuse_unread(specs: Specs, placement: Placement, reaches: Sequence[Mapping[str, Shape]]) -> None:
    """For an engine that skips any name it does not know: raise `LayoutError` if the version is another model's.

    An extra head may go unread, and so may a whole sub-model with layers of its own, such as a vision tower.
    """
    read = {name for each in reaches for name in each} | set(placement.aliases)
    known = {module for name in read for module in _modules_of(name)}
    unread = [name for name, spec in specs.items() if spec.nbytes and name not in read and not head_of(name)]
    outermost = {name: next((each for each in _modules_of(name) if each not in known), name) for name in unread}
    sub_models = {module for name, module in outermost.items() if _is_in_a_layer(name) and not _is_in_a_layer(module)}
    refuse(extra=sorted(name for name in unread if outermost[name] not in sub_models))


def _modules_of(name: str) -> list[str]:
    """From the outermost in."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]


def _is_in_a_layer(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


class Contract:
    """What each version must hold for one worker, learnt from the first.

    Args:
        specs: Of the first version.
        placement: This worker's, for that version.
        reaches: What `reach` gives on each of the workers that hold the model together.

    Raises:
        LayoutError: The engine would drop or spoil some of that version's values.
    """

    def __init__(self, specs: Specs, placement: Placement, reaches: Sequence[Mapping[str, Shape]]) -> None:
        ends: dict[str, Shape] = {}
        for each in reaches:
            for name, end in each.items():
                _extend(ends, name, tuple(end))
        self._needed = {name: specs[name] for name in sorted(placement.names)}
        self._aliases = placement.aliases
        self._used = set(ends)
        self._ignored = {name for name, spec in specs.items() if name not in ends and spec.nbytes}
        self._heads = {head_of(name) for name in ends}
        self._accepted: Specs | None = None
        self._skipped: list[str] = []

        larger = [f"{name} is {specs[name].shape}, not {end}" for name, end in ends.items() if end != specs[name].shape]
        # Loaders drop a bias that the model lacks without a word.
        biases = [name for name in self._ignored if name.endswith(".bias") and f"{name[:-4]}weight" in ends]
        refuse(misshapen=larger, extra=sorted(biases))
        _check_dtypes(specs, placement)

    def check(self, specs: Specs) -> list[str]:
        """Raise `LayoutError` unless a version fits. Returns its tensors that the model has no place for."""
        if specs is self._accepted:
            return self._skipped
        missing = []
        misshapen = []
        tied = {alias: self._needed[name] for alias, name in self._aliases.items() if alias in specs}
        for name, wanted in (self._needed | tied).items():
            found = specs.get(name)
            if found is None:
                missing.append(name)
            elif found.shape != wanted.shape:
                misshapen.append(f"{name} is {found.shape}, not {wanted.shape}")
            elif found.dtype != wanted.dtype and not (_is_wide_float(found.dtype) and _is_wide_float(wanted.dtype)):
                misshapen.append(f"{name} is {found.dtype}, not {wanted.dtype}")
        unused = [name for name, spec in specs.items() if name not in self._used and name not in tied and spec.nbytes]
        skipped = [name for name in unused if name in self._ignored or self._is_extra_head(name)]
        refuse(missing, misshapen, extra=sorted(set(unused) - set(skipped)))
        self._accepted = specs
        self._skipped = skipped
        return skipped

    def _is_extra_head(self, name: str) -> bool:
        head = head_of(name)
        return head is not None and head not in self._heads


def refuse(missing: Sequence[str] = (), misshapen: Sequence[str] = (), extra: Sequence[str] = ()) -> None:
    """Raise `LayoutError` if there is any of these."""
    problems = []
    if missing:
        problems.append(f"it lacks {listing(missing, 4)}")
    if misshapen:
        problems.append(listing(misshapen, 4))
    if extra:
        problems.append(f"the model has no place for {listing(extra, 4)}")
    if problems:
        raise LayoutError(f"the version does not fit the model: {'; '.join(problems)}")


def _is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and not is_narrow(dtype)


def _check_dtypes(specs: Specs, placement: Placement) -> None:
    """Engines cast whatever they are given, which parts quantised values from their scales."""
    for name, _, view in placement.writes:
        source = specs[name].dtype
        castable = not source.is_floating_point or (_is_wide_float(source) and _is_wide_float(view.dtype))
        if source != view.dtype and not castable:
            raise LayoutError(f"{name} is {source} in the version, and the server's {view.dtype} cannot take that")
    for name in placement.whole:
        scaled = any(f"{name}{suffix}" in specs for suffix in ("_scale", "_scale_inv"))
        if scaled and _is_wide_float(specs[name].dtype):
            raise LayoutError(f"{name} has scales in the version, but is {specs[name].dtype}, which is not quantised")
