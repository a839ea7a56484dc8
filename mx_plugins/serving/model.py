"""What an inference engine's hooks tell the shared code about one worker's model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mx_plugins.layout.box import Box, Shape
from mx_plugins.subscribe.catalog import TensorSpec

Specs = Mapping[str, TensorSpec]
"""The shape and dtype of each of a version's tensors."""


class Write(NamedTuple):
    """A box of one of a version's tensors, and the memory of a weight that it is copied to."""

    name: str
    box: Box
    view: torch.Tensor
    """It has the box's shape, or that shape with some dimensions split. Its dtype may be another."""


class Quantised(NamedTuple):
    """A box of whole blocks that is quantised on its way into an FP8 weight."""

    name: str
    box: Box
    values: torch.Tensor
    """It has the box's shape."""
    scales: torch.Tensor
    """One for each block."""


class BlockFormat(NamedTuple):
    """How an engine wants FP8 weights."""

    rows: int
    columns: int
    source_dtype: torch.dtype
    """The model's own. Values are rounded to it first, as if they had been loaded and then quantised."""
    power_of_two: bool = False
    """Whether scales are rounded up to powers of two."""


@dataclass
class Placement:
    """Where a version's tensors go on one worker."""

    device: torch.device
    writes: list[Write] = field(default_factory=list)
    quantised: list[Quantised] = field(default_factory=list)
    blocks: BlockFormat | None = None
    """Set if anything is quantised."""
    whole: list[str] = field(default_factory=list)
    """Names whose loader does more than copy. They go to `Model.load`, whole."""
    whole_reach: dict[str, Shape] = field(default_factory=dict)
    """How far the loader reads some of those, along each dimension, where that is known."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Names that share another's weight here, such as a tied head. A version may have them, if the two are equal."""

    @property
    def boxes(self) -> list[Write | Quantised]:
        return [*self.writes, *self.quantised]

    @property
    def names(self) -> set[str]:
        """Those that this worker reads."""
        return {each.name for each in self.boxes} | set(self.whole)


class Model(ABC):
    """One worker's part of a served model. Its methods are called on the thread that runs the model."""

    @abstractmethod
    def place(self, specs: Specs) -> Placement:
        """Plan for a version with these tensors, once. Raises `LayoutError` if they are not this model's."""

    @abstractmethod
    def reloading(self) -> AbstractContextManager[None]:
        """The weights may be written inside this. On the way out, whatever derives from them is redone."""

    @abstractmethod
    def load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        """Give whole tensors, in host memory, to the engine's own loader. It may keep them."""

    def keeps(self, view: torch.Tensor) -> bool:
        """Whether a write's memory is left alone by serving and on the way into `reloading`. Any thread may ask."""
        return False
