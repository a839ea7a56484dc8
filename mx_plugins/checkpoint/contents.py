"""What a checkpoint holds, without its values."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import prod

import torch

from mx_plugins.layout.box import Shape

_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|(tok_|word_)?embeddings?|wte|shared)\.weight")
"""What transformers' models call the table that their other embeddings and their head may be tied to."""
_HEAD = re.compile(r"(.*\.)?lm_head\.weight")
_PACKED = re.compile(r"(.*\.)?[^.]*(weight|_blocks)[^.]*")


@dataclass(frozen=True)
class Contents:
    """The tensors of one version."""

    tensors: Mapping[str, tuple[Shape, torch.dtype]]
    """Each name's shape and dtype."""
    identities: Mapping[str, Hashable]
    """For each name, a value that is equal only among names of the same tensor."""

    def nbytes(self, name: str) -> int:
        shape, dtype = self.tensors[name]
        return prod(shape) * dtype.itemsize

    def ties(self) -> list[list[str]]:
        """The groups of names that share a tensor. Empty tensors have nothing to share."""
        groups: dict[Hashable, list[str]] = {}
        for name in self.tensors:
            if self.nbytes(name):
                groups.setdefault(self.identities[name], []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def embeddings(self) -> list[str]:
        """The names that look like those of token embeddings."""
        return [name for name, (shape, _) in self.tensors.items() if len(shape) == 2 and _EMBEDDING.fullmatch(name)]

    def heads(self) -> list[str]:
        """The names that look like those of a language model's head."""
        return list(filter(_HEAD.fullmatch, self.tensors))

    def usual_aliases(self) -> dict[str, str]:
        """The tied names that a hub checkpoint leaves out, as far as names alone tell, each with the one it keeps.

        These are the other names of a token embedding, and the bias that such a head shares with its parent. Any
        other tied name stays, since nothing says that its loader would tie it again.
        """
        aliases: dict[str, str] = {}
        for names in self.ties():
            bodies = [name for name in names if not _HEAD.fullmatch(name)]
            if embeddings := list(filter(_EMBEDDING.fullmatch, names)):
                kept = min(embeddings, key=lambda name: name.count("."))  # A model shares its own with its parts.
                aliases |= {name: kept for name in names if name != kept}
            elif bodies:
                aliases |= {name: bodies[0] for name in names if name not in bodies}
        for head in list(aliases):
            module = head.removesuffix(".weight")
            bias = f"{module}.bias"
            parents = f"{module.rpartition('.')[0]}.bias"
            if {bias, parents} <= self.tensors.keys() and self.identities[bias] == self.identities[parents]:
                aliases[bias] = parents
        return aliases

    def is_quantised(self) -> bool:
        """Whether there are 8-bit floats, or weights packed into integers. A mask or a table of ids is neither."""
        for name, (_, dtype) in self.tensors.items():
            if dtype.is_floating_point and dtype.itemsize == 1:
                return True
            if dtype in (torch.int8, torch.uint8, torch.int32) and _PACKED.fullmatch(name):
                return True
        return False
