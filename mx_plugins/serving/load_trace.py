"""A trial run of an engine's loader on tensors without values, which shows what it would do and changes nothing."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from mx_plugins.errors import LayoutError, describe
from mx_plugins.layout.box import Box, Shape, row_major_strides
from mx_plugins.serving.model import Specs, Write
from mx_plugins.serving.module_state import ModuleState

Loader = Callable[[Iterator[tuple[str, torch.Tensor]]], object]

aten = torch.ops.aten
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_)
_META = torch.device("meta")


class _Origin(NamedTuple):
    """What a temporary tensor's values depend on."""

    names: frozenset[str] = frozenset()
    weights: frozenset[int] = frozenset()
    """By `address`."""


class Store(NamedTuple):
    """A write to the model's memory that is not a plain copy from a version."""

    view: torch.Tensor
    names: frozenset[str]
    """The version's tensors that its values depend on."""
    fills: bool
    """It gives the view new values, where others change what is there or pad it."""
    pads: bool
    """Its values are constants."""


@dataclass
class LoadTrace:
    """All that a loader would do."""

    copies: list[Write] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    padding: list[torch.Tensor] = field(default_factory=list)
    """What it would set to zero, and is zero already: the server's own load has padded the weights in the same way."""
    computed: set[str] = field(default_factory=set)
    """The names that it does more with than copy."""
    revisited: set[int] = field(default_factory=set)
    """By `address`, the model's memory that it reads, or moves."""
    assigned: set[object] = field(default_factory=set)
    """The attributes that it changes."""


def address(tensor: torch.Tensor) -> int:
    """The same for all views of one piece of memory."""
    return tensor.untyped_storage().data_ptr()


def trace_load(model: torch.nn.Module, load: Loader, specs: Specs) -> LoadTrace:
    """Run `load` on tensors with these names, shapes and dtypes. The model must not run meanwhile.

    Raises:
        LayoutError: The loader failed. The message names the tensor that it had last been given.
    """
    recorder = _Recorder(specs)
    trace = recorder.trace
    state = ModuleState(model)
    try:
        with torch.no_grad(), recorder:
            load(recorder.sources())
        trace.revisited.update(map(address, state.moved()))
        assigned = state.assigned()
        trace.assigned.update(assigned)
        trace.computed.update(recorder.origin(_tensors(list(assigned.values()))).names)
    except Exception as error:
        name = recorder.current
        culprit = "it" if name is None else f"{name}, of shape {specs[name].shape}"
        reason = describe(error)[:300]
        raise LayoutError(f"the version does not fit the model: the server cannot load {culprit} ({reason})") from error
    finally:
        state.restore()
    return trace


class _Recorder(TorchDispatchMode):
    """Lets a loader read the model and make temporaries, but only notes its writes to memory that was there before."""

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        self.trace = LoadTrace()
        self.current: str | None = None
        self._sources = {name: torch.empty(spec.shape, dtype=spec.dtype, device=_META) for name, spec in specs.items()}
        self._names = {tensor.untyped_storage(): name for name, tensor in self._sources.items()}
        self._temporaries: WeakKeyDictionary[torch.UntypedStorage, _Origin] = WeakKeyDictionary()
        self._rearranged: set[int] = set()
        """By `address`, the weights that it would have rewritten from their own values."""
        self._taken_as_numbers: frozenset[str] = frozenset()
        """The names whose values the loader has asked for since it was given the current one."""

    def sources(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in self._sources.items():
            self.current = name
            self._taken_as_numbers = frozenset()
            yield name, tensor
        self.current = None
        self._taken_as_numbers = frozenset()

    def origin(self, tensors: Iterable[torch.Tensor]) -> _Origin:
        names: set[str] = set()
        weights: set[int] = set()
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage in self._names:
                names.add(self._names[storage])
            elif storage in self._temporaries:
                names |= self._temporaries[storage].names
                weights |= self._temporaries[storage].weights
            elif not tensor.is_meta:
                weights.add(storage.data_ptr())
        return _Origin(frozenset(names), frozenset(weights))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket is aten.lift_fresh:  # How `torch.tensor` announces its result.
            self._temporaries[args[0].untyped_storage()] = _Origin()
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            # In inference mode, operations such as `contiguous` arrive whole, which hides whether they copy.
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if func.overloadpacket is aten.copy_ and (copy := self._as_copy(args[0], args[1])):
            self.trace.copies.append(copy)
            return args[0]
        if func.overloadpacket in (aten.clone, aten._to_copy) and self._is_same_again(args[0], kwargs):
            return args[0].view(args[0].shape)
        if func._schema.is_mutable:
            return self._mutate(func, args, kwargs)
        return self._compute(func, args, kwargs)

    def _is_the_models(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and tensor.untyped_storage() not in self._temporaries

    def _as_copy(self, target: torch.Tensor, source: object) -> Write | None:
        if not isinstance(source, torch.Tensor) or not source.is_meta or not self._is_the_models(target):
            return None
        name = self._names.get(source.untyped_storage())
        if name is None or source.dtype != self._sources[name].dtype or source.shape != target.shape:
            return None
        return as_write(name, tuple(self._sources[name].shape), source, target)

    def _is_same_again(self, tensor: torch.Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether a copy of this tensor can be told from it only by writing to it, which makes its name `computed`."""
        is_source = tensor.untyped_storage() in self._names
        return is_source and tensor.is_contiguous() and kwargs.get("dtype") in (None, tensor.dtype)

    def _read(self, tensors: Iterable[torch.Tensor]) -> _Origin:
        origin = self.origin(tensor for tensor in tensors if tensor.numel())
        self.trace.computed |= origin.names
        self.trace.revisited |= origin.weights
        return origin

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = _tensors((args, kwargs))
        needs_only_shapes = func._opname.endswith("_like") or func._opname.startswith("new_")
        origin = _Origin() if needs_only_shapes else self._read(operands)
        if origin.names and torch.Tag.data_dependent_output in func.tags:
            self._taken_as_numbers |= origin.names
            return 1
        if origin.names or any(operand.is_meta for operand in operands):
            args, kwargs = tree_map(_as_meta, (args, kwargs))
        result = func(*args, **kwargs)
        given = {operand.untyped_storage() for operand in operands}
        for tensor in _tensors(result):
            if tensor.untyped_storage() not in given:
                self._temporaries[tensor.untyped_storage()] = origin
        return result

    def _mutate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        parameters = func._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
        targets = _tensors([given.get(name) for name in written])
        overwrites = func.overloadpacket in _OVERWRITES or "out" in written
        origin = self._read(_tensors([value for name, value in given.items() if name not in written or not overwrites]))
        names = origin.names | self._taken_as_numbers
        if func.overloadpacket is aten.copy_:
            args[1].expand_as(args[0])  # It raises, as the copy would.
        for target in targets:
            storage = target.untyped_storage()
            if storage in self._names:
                self.trace.computed.add(self._names[storage])
            elif not self._is_the_models(target):
                before = self._temporaries.get(storage, _Origin())
                self._temporaries[storage] = _Origin(before.names | names, before.weights | origin.weights)
            elif target.numel():
                zeroes = func.overloadpacket in _OVERWRITES and _are_zero(args[1:2])
                self._store(target.data, _Origin(names, origin.weights), zeroes=zeroes)
        if names or any(map(self._is_the_models, targets)) or any(each.is_meta for each in _tensors(given)):
            return given[written[0]] if len(func._schema.returns) == 1 else None
        return func(*args, **kwargs)

    def _store(self, view: torch.Tensor, origin: _Origin, *, zeroes: bool) -> None:
        pads = not (origin.names or origin.weights)
        if address(view) in origin.weights:
            self._rearranged.add(address(view))
        # In a weight that the loader has first unpacked, the padding is no longer where it can be seen.
        hidden = address(view) in self._rearranged
        if pads and zeroes and not hidden and not view.any():
            self.trace.padding.append(view)
        else:
            fills = (zeroes and hidden) if pads else address(view) not in origin.weights
            self.trace.stores.append(Store(view, origin.names, fills, pads))


def as_write(name: str, shape: Shape, source: torch.Tensor, target: torch.Tensor) -> Write | None:
    """A copy from a view of a version's tensor, as a box of that tensor. None if the view is no box.

    Args:
        name: The tensor's.
        shape: The whole tensor's.
        source: The view. It may be transposed, and may have gained or lost dimensions of length 1.
        target: Where it is copied to, with the same shape.
    """
    if not source.numel():
        return None
    strides = row_major_strides(shape)
    if source.is_contiguous() and target.is_contiguous() and source.numel() == torch.Size(shape).numel():
        return Write(name, Box.whole(shape), target.data.view(shape))
    start = int(source.storage_offset())
    offset = tuple(start // stride % length for stride, length in zip(strides, shape, strict=True))
    dims = {stride: dim for dim, stride in enumerate(strides) if shape[dim] > 1}
    lengths = [1] * len(shape)
    target_strides = [1] * len(shape)
    for length, stride, target_stride in zip(source.shape, source.stride(), target.stride(), strict=True):
        if length > 1:
            dim = dims.pop(stride, None)
            if dim is None or offset[dim] + length > shape[dim]:
                return None
            lengths[dim] = length
            target_strides[dim] = target_stride
    return Write(name, Box(offset, tuple(lengths)), target.data.as_strided(lengths, target_strides))


def _are_zero(values: Iterable[torch.Tensor | float]) -> bool:
    tensors = [torch.as_tensor(each) for each in values]
    return not any(each.is_meta or each.any() for each in tensors)


def _tensors(values: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _as_meta(value: object) -> object:
    if isinstance(value, torch.device):
        return _META
    if isinstance(value, torch.Tensor) and not value.is_meta:
        return torch.empty_like(value, device=_META)
    return value
