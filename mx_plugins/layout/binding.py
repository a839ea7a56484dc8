"""What an engine hands to the publication core."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mx_plugins.layout.source import Layout


class Replica(NamedTuple):
    """A local tensor, for the replica audit. Ranks with the same `name` and `part` hold copies of one partition."""

    name: str
    part: str
    group: str
    """Copies within one group are data-parallel replicas, and must be equal. Others only should be."""
    values: torch.Tensor


@dataclass(kw_only=True)
class Binding:
    """All that the publication core needs to know of a model on one rank."""

    engine: str
    layout: Layout
    live: Callable[[], Mapping[str, torch.Tensor]]
    """The tensors that pieces read in place, by key. Called at every publish, and never communicates."""
    derive: Callable[[Collection[str]], Iterable[tuple[str, torch.Tensor]]]
    """Makes the other tensors that pieces read, one at a time, and may skip those not among the given keys.

    Every rank runs it to its end at every publish, before `live` tensors are read, so it may communicate.
    """
    collectives: tuple[str, ...]
    """What `derive` communicates for, in words."""
    replicas: Callable[[], Iterable[Replica]]
    """Collective: this rank's tensors, once synced."""
    reference: Callable[[], Iterable[tuple[str, torch.Tensor]]]
    """Collective: every name of the engine's own gathered export, a tensor at a time."""
    merged: Collection[str]
    """The names that have a LoRA adapter merged in."""
    wire_dtype: Callable[[str, torch.dtype], torch.dtype] | None = None
    """The dtype in which a name must be published, given its dtype in `reference`. Without it, any float will do."""


def is_row_parallel(module: torch.nn.Module) -> bool:
    """Both engines, and Transformer Engine, say so in the name of the layer's class, whatever the parallelism."""
    return any("RowParallel" in kind.__name__ for kind in type(module).__mro__)
