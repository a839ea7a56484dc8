"""Symbolic tensors, on which an engine's own export runs without data or communication.

An export re-indexes, joins, casts and offsets its inputs. Each such operation has a rule here that maps pieces to
pieces. Any other operation leaves its result untraced, remembering only the inputs that it came from.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from mx_plugins.errors import LayoutError, listing
from mx_plugins.layout.box import Box, Shape
from mx_plugins.layout.piece import ZERO, Axis, Piece, Step, join, narrow, reshape, take


class Origin(NamedTuple):
    """Where a tensor's values come from."""

    pieces: Sequence[Piece]
    """The parts that this rank holds."""
    inputs: frozenset[str]
    """The keys of the inputs that it depends on, on any rank."""
    untraced: str | None = None
    """The operation that could not be followed, if any; `pieces` is then empty."""


@dataclass
class _Memory:
    """Shared by a tensor and its views. A write through one of them leaves the others untraced."""

    writes: list[Origin] = field(default_factory=list)


@dataclass
class _State:
    """Shared by a tensor and its detached aliases."""

    origin: Origin
    memory: _Memory
    writes_seen: int


class Traced(torch.Tensor):
    """A tensor with an `Origin` in place of values. It claims the CPU, so index tensors made for it are real."""

    state: _State
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, origin: Origin, memory: _Memory | None = None) -> "Traced":
        tensor = torch.Tensor._make_wrapper_subclass(Traced, shape, dtype=dtype, device=torch.device("cpu"))
        memory = memory or _Memory()
        tensor.state = _State(origin, memory, len(memory.writes))
        return tensor

    @staticmethod
    def input(key: str, shape: Sequence[int], dtype: torch.dtype, pieces: Sequence[Piece]) -> "Traced":
        return Traced.of(shape, dtype, Origin(pieces, frozenset([key])))

    @property
    def origin(self) -> Origin:
        missed = self.state.memory.writes[self.state.writes_seen :]
        return _untraced([self.state.origin, *missed], "a write through a view") if missed else self.state.origin

    def overwrite(self, origin: Origin) -> None:
        self.state.memory.writes.append(origin)
        self.state.origin, self.state.writes_seen = origin, len(self.state.memory.writes)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({tuple(self.shape)}, {self.dtype}, from {listing(sorted(self.origin.inputs))})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


def _untraced(origins: Sequence[Origin], reason: str) -> Origin:
    inputs = frozenset[str]().union(*(origin.inputs for origin in origins))
    return Origin((), inputs, next((origin.untraced for origin in origins if origin.untraced), reason))


def _as_meta(value: object) -> object:
    if isinstance(value, torch.device):
        return torch.device("meta")
    if isinstance(value, Traced) or (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value


def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, first = func.overloadpacket.__name__, args[0]
    if name in ("detach", "alias"):
        alias = Traced.of(first.shape, first.dtype, first.origin)
        alias.state = first.state
        return alias
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    origins = [operand.origin for operand in operands if isinstance(operand, Traced)]
    unknown = _untraced(origins, name)
    writes = func._schema.is_mutable
    try:
        if writes and (not isinstance(first, Traced) or "out" in kwargs):
            raise NotImplementedError("it writes into a tensor that the export made")
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError("it changes a shape in place")
        result = func(*tree_map(_as_meta, args), **tree_map(_as_meta, kwargs))
    except (NotImplementedError, RuntimeError) as error:
        raise LayoutError(
            f"the export of {listing(sorted(unknown.inputs))} cannot be followed at {name}: {error}"
        ) from error
    metas = list(result) if isinstance(result, list | tuple) else [result]
    # A real float operand may derive from live weights, so treating it as a constant could publish stale values.
    followable = not any(origin.untraced for origin in origins) and not any(
        operand.is_floating_point() and not isinstance(operand, Traced) for operand in operands
    )
    rule = _RULES.get(name.removesuffix("_")) if followable else None
    followed = rule(metas, *args, **kwargs) if rule else None
    results = [unknown] * len(metas) if followed is None else [Origin(pieces, unknown.inputs) for pieces in followed]
    if writes:
        first.overwrite(results[0])
        return first
    memory = first.state.memory if func.is_view else None
    outputs = [Traced.of(meta.shape, meta.dtype, origin, memory) for meta, origin in zip(metas, results, strict=True)]
    return outputs if isinstance(result, list | tuple) else outputs[0]


Metas = list[torch.Tensor]
Followed = Iterable[Sequence[Piece]] | None
_RULES: dict[str, Callable[..., Followed]] = {}
"""By ATen name. A rule takes the outputs as meta tensors, then the arguments, and gives each output's pieces."""


def _rule(*names: str) -> Callable[[Callable[..., Followed]], None]:
    return lambda rule: _RULES.update(dict.fromkeys(names, rule))


def _with_step(pieces: Iterable[Piece], step: Step) -> list[Piece]:
    return [piece._replace(steps=(*piece.steps, step)) for piece in pieces]


def _cast(x: Traced, dtype: torch.dtype) -> Sequence[Piece]:
    return x.origin.pieces if x.dtype == dtype else _with_step(x.origin.pieces, dtype)


def _drop(pieces: Iterable[Piece], dim: int) -> list[Piece]:
    return [piece._replace(axes=piece.axes[:dim] + piece.axes[dim + 1 :]) for piece in pieces]


def _shape(x: torch.Tensor) -> Shape:
    return tuple(x.shape)


@_rule("clone", "_to_copy")
def _copy(out: Metas, x: Traced, **_: object) -> Followed:
    return [_cast(x, out[0].dtype)]


def _offset_rule(sign: int) -> Callable[..., Followed]:
    def rule(out: Metas, x: Traced, other: object, alpha: float = 1) -> Followed:
        plain = isinstance(other, int | float) and alpha == 1 and x.dtype == out[0].dtype
        return [_with_step(x.origin.pieces, float(sign * other))] if plain else None  # type: ignore[operator]

    return rule


_RULES.update(add=_offset_rule(1), sub=_offset_rule(-1))


def _constant_rule(value: float) -> Callable[..., Followed]:
    def rule(out: Metas, *_: object, **__: object) -> Followed:
        piece = Piece.of(ZERO, Box.whole(out[0].shape), strides=(0,) * out[0].ndim)
        return [[piece._replace(steps=(value, out[0].dtype))] if out[0].numel() else []]

    return rule


_RULES.update(zeros_like=_constant_rule(0), new_zeros=_constant_rule(0), ones_like=_constant_rule(1))


@_rule("view", "_unsafe_view", "squeeze", "unsqueeze")
def _view(out: Metas, x: Traced, *_: object) -> Followed:
    return [reshape(x.origin.pieces, _shape(x), _shape(out[0]))] if out[0].dtype == x.dtype else None


@_rule("permute")
def _permute(out: Metas, x: Traced, dims: Sequence[int]) -> Followed:
    return [[piece._replace(axes=tuple(piece.axes[dim] for dim in dims)) for piece in x.origin.pieces]]


@_rule("t", "transpose")
def _transpose(out: Metas, x: Traced, a: int = 0, b: int = -1) -> Followed:
    dims = list(range(x.ndim))
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return _RULES["permute"](out, x, dims)


@_rule("expand")
def _expand(out: Metas, x: Traced, *_: object, **__: object) -> Followed:
    padded = (1,) * (out[0].ndim - x.ndim) + _shape(x)
    pieces = reshape(x.origin.pieces, _shape(x), padded) if out[0].numel() else []
    for dim, (old, new) in enumerate(zip(padded, out[0].shape, strict=True)):
        if old != new:
            pieces = [piece.with_axis(dim, Axis.of(0, (new, 0))) for piece in pieces]
    return [pieces]


@_rule("slice")
def _slice(
    out: Metas, x: Traced, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Followed:
    span, dim = range(x.shape[dim])[start:end:step], dim % x.ndim
    return [narrow(x.origin.pieces, dim, span.start, span.stop, 0) if step == 1 else take(x.origin.pieces, dim, span)]


@_rule("select")
def _select(out: Metas, x: Traced, dim: int, index: int) -> Followed:
    dim, index = dim % x.ndim, index % x.shape[dim]
    return [_drop(narrow(x.origin.pieces, dim, index, index + 1, 0), dim)]


@_rule("unbind")
def _unbind(out: Metas, x: Traced, dim: int = 0) -> Followed:
    pieces, dim = x.origin.pieces, dim % x.ndim
    return [_drop(narrow(pieces, dim, index, index + 1, 0), dim) for index in range(len(out))]


def _spans(parts: Sequence[torch.Tensor], dim: int) -> Iterator[tuple[int, int]]:
    """The start and length of each part along one dimension, when they are laid end to end."""
    sizes = [part.shape[dim] for part in parts]
    return zip(accumulate(sizes, initial=0), sizes, strict=False)


@_rule("split", "split_with_sizes")
def _split(out: Metas, x: Traced, _: object, dim: int = 0) -> Followed:
    return [narrow(x.origin.pieces, dim % x.ndim, at, at + size, 0) for at, size in _spans(out, dim)]


@_rule("cat", "stack")
def _cat(out: Metas, parts: Sequence[Traced], dim: int = 0) -> Followed:
    pieces, at, dim = list[Piece](), 0, dim % out[0].ndim
    for part in (part for part in parts if part.numel()):
        if not isinstance(part, Traced):
            return None
        shape = _shape(part) if part.ndim == out[0].ndim else (*part.shape[:dim], 1, *part.shape[dim:])
        pieces += narrow(reshape(_cast(part, out[0].dtype), _shape(part), shape), dim, 0, shape[dim], at)
        at += shape[dim]
    return [join(pieces)]


@_rule("index_select")
def _index_select(out: Metas, x: Traced, dim: int, index: torch.Tensor) -> Followed:
    if isinstance(index, Traced) or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        return None
    return [take(x.origin.pieces, dim % x.ndim, (index % x.shape[dim]).tolist())]


@_rule("index")
def _index(out: Metas, x: Traced, indices: Sequence[torch.Tensor | None]) -> Followed:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return _RULES["index_select"](out, x, *given[0]) if len(given) == 1 else None


class LocalGather(TorchFunctionMode):
    """Answers `all_gather` without communication: this rank's entry is its input, and it holds none of the others."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) != dist.all_gather.__module__ or Traced not in map(
            type, tree_leaves(args)
        ):
            return func(*args, **kwargs)
        if func.__name__ != "all_gather":
            raise LayoutError(f"the export cannot be followed through the collective {func.__name__}")
        outputs, origin = args[0], args[1].origin
        for rank, output in enumerate(outputs):
            output.overwrite(origin if rank == dist.get_rank(kwargs["group"]) else origin._replace(pieces=()))
        return None
