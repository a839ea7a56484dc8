"""Dividing the boxes that several ranks hold among them, so that the slots cover the model exactly once."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from mx_plugins.errors import LayoutError, listing
from mx_plugins.layout.box import Box, Shape
from mx_plugins.layout.bulk import prove_coverage
from mx_plugins.layout.source import Layout

MIN_CUT_BYTES = 1 << 20
"""Smaller boxes go to one replica whole."""


class Entry(NamedTuple):
    """A box that a rank can serve."""

    name: str
    box: Box
    dtype: str
    itemsize: int


class Offer(msgspec.Struct, array_like=True):
    """A layout without its pieces, as ranks exchange it."""

    shapes: dict[str, Shape]
    aliases: dict[str, str]
    entries: list[Entry]
    empties: dict[str, tuple[Shape, str]] = {}
    rank_local: set[str] = set()

    @classmethod
    def of(cls, layout: Layout, *, shapes: bool = True) -> "Offer":
        entries = [
            Entry(source.name, source.box, str(source.dtype), source.dtype.itemsize) for source in layout.sources
        ]
        empties = {name: (shape, str(dtype)) for name, (shape, dtype) in layout.empties.items()}
        return cls(layout.shapes if shapes else {}, layout.aliases, entries, empties, layout.rank_local)


class Share(msgspec.Struct, array_like=True):
    """What one rank publishes: parts of its entries, by index. No parts, no slot."""

    slot_id: str | None
    parts: list[tuple[int, Box]]
    aliases: dict[str, str]
    empties: dict[str, tuple[Shape, str]] = {}
    """The shape and dtype of each tensor that has no elements. One slot lists them all."""


class Division(NamedTuple):
    shares: list[Share]
    tensors: int
    nbytes: int


def divide(engine: str, offers: Sequence[Offer], mirror: bool) -> Division:
    """Give each rank its share, and prove that the distinct slots hold every element of every name once.

    With `mirror`, ranks that offer the same boxes act as one party and get the same share.
    """
    alike: dict[object, list[int]] = defaultdict(list)
    for rank, offer in enumerate(offers):
        alike[tuple(sorted(offer.entries)) if mirror else rank].append(rank)
    # Sorting by content keeps slot ids independent of which rank holds which partition.
    parties = sorted(alike.values(), key=lambda ranks: digest_of(sorted(offers[ranks[0]].entries)))
    holders: dict[Entry, list[int]] = defaultdict(list)
    for party, ranks in enumerate(parties):
        for entry in offers[ranks[0]].entries:
            holders[entry].append(party)
    shapes, aliases = _prove(offers, list(holders))

    shared: dict[tuple[int, ...], list[Entry]] = defaultdict(list)
    rank_local = set[str]().union(*(offer.rank_local for offer in offers))
    for entry, group in holders.items():
        if entry.name in rank_local:
            group = [min(group, key=lambda party: parties[party][0])]
        shared[tuple(group)].append(entry)
    given: list[list[tuple[Entry, Box]]] = [[] for _ in parties]
    for members, entries in shared.items():
        for member, entry, box in _deal(sorted(entries), len(members)):
            given[members[member]].append((entry, box))

    shares = [Share(None, [], {})] * len(offers)
    empties = _empties(offers, shapes)
    first_slot = next(parts for parts in given if parts)
    for ranks, parts in zip(parties, given, strict=True):
        names = {entry.name for entry, _ in parts}
        tied = {name: owner for name, owner in sorted(aliases.items()) if owner in names}
        described = sorted((entry.name, shapes[entry.name], entry.dtype, box) for entry, box in parts)
        listed = empties if parts is first_slot else {}
        content = [described, tied, listed] if listed else [described, tied]
        slot_id = f"{engine}:partition:{digest_of(content)}" if parts else None
        for rank in ranks:
            index = {entry: i for i, entry in enumerate(offers[rank].entries)}
            shares[rank] = Share(slot_id, [(index[entry], box) for entry, box in parts], tied, listed)
    return Division(shares, len(shapes) + len(empties), sum(entry.box.numel * entry.itemsize for entry in holders))


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def _empties(offers: Sequence[Offer], shapes: dict[str, Shape]) -> dict[str, tuple[Shape, str]]:
    """The tensors that are empty on every rank that has them."""
    empties = {name: kind for offer in offers for name, kind in offer.empties.items()}
    if partly := sorted(empties.keys() & shapes.keys()):
        raise LayoutError(f"these tensors are empty on some ranks only: {listing(partly)}")
    return dict(sorted(empties.items()))


def _prove(offers: Sequence[Offer], entries: list[Entry]) -> tuple[dict[str, Shape], dict[str, str]]:
    shapes: dict[str, Shape] = {}
    aliases: dict[str, str] = {}
    for rank, offer in enumerate(offers):
        for name, shape in offer.shapes.items():
            if shapes.setdefault(name, shape) != shape:
                raise LayoutError(f"{name} has the shape {shape} on rank {rank} but {shapes[name]} on an earlier rank")
        for name, owner in offer.aliases.items():
            if aliases.setdefault(name, owner) != owner:
                raise LayoutError(f"{name} is tied to {owner} on rank {rank} but to {aliases[name]} on an earlier rank")
    if not shapes:
        raise LayoutError("there is nothing to publish: no rank has a tensor with any values")
    by_name: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_name[entry.name].append(entry)
    for name in shapes:
        if len(dtypes := {entry.dtype for entry in by_name[name]}) > 1:
            raise LayoutError(f"{name} has different dtypes on different ranks: {', '.join(sorted(dtypes))}")
        if name in aliases and by_name[name]:
            raise LayoutError(f"{name} is tied to {aliases[name]} on some ranks only")
    prove_coverage(
        {name: shape for name, shape in shapes.items() if name not in aliases}, [entry[:2] for entry in entries]
    )
    return shapes, aliases


def _deal(entries: list[Entry], count: int) -> Iterator[tuple[int, Entry, Box]]:
    """Lay the boxes end to end and give each of `count` replicas an equal stretch, which cuts at most `count - 1`."""
    total, at = sum(entry.box.numel * entry.itemsize for entry in entries), 0
    for entry in entries:
        box, size = entry.box, entry.box.numel * entry.itemsize
        first, last = at * count // total, (at + size - 1) * count // total
        if first == last or size < MIN_CUT_BYTES:
            yield (at + size // 2) * count // total, entry, box
        else:
            dim = next(dim for dim, extent in enumerate(box.shape) if extent > 1)
            rows, start = box.shape[dim], 0
            for member in range(first, last + 1):
                stop = min(rows, ((member + 1) * total // count - at) * rows // size) if member < last else rows
                if start < stop:
                    yield member, entry, box.with_range(dim, box.offset[dim] + start, box.offset[dim] + stop)
                    start = stop
        at += size
