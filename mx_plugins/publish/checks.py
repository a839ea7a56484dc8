"""Proofs that a job runs on itself: the replica audit, and `verify`. Both are collective."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from mx_plugins.errors import MismatchError, listing
from mx_plugins.layout.binding import Binding, Replica
from mx_plugins.layout.box import Box
from mx_plugins.layout.source import Source
from mx_plugins.protocol.digest import content_digest
from mx_plugins.publish.collectives import Ranks
from mx_plugins.publish.staging import Staging

logger = logging.getLogger(__name__)

_INTEGERS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}


class Checksum(NamedTuple):
    """What the audit compares of one `Replica`."""

    name: str
    part: str
    group: str
    digest: str
    distinctive: bool
    """It is a matrix of floats whose values are not all the same, so an equal one is no coincidence."""


def _checksum(replica: Replica) -> Checksum:
    values = replica.values
    data = _bits(values)
    is_matrix = values.is_floating_point() and sum(size > 1 for size in values.shape) > 1
    distinctive = is_matrix and not torch.equal(*data.aminmax())
    return Checksum(replica.name, replica.part, replica.group, content_digest(data), distinctive)


@torch.no_grad()
def audit(ranks: Ranks, binding: Binding, *, strict: bool) -> None:
    """Compare checksums across ranks. Data-parallel replicas that differ stop the job if `strict`; the rest warns."""

    def judge(checksums: list[list[Checksum]]) -> list[None]:
        faults, warnings = find_faults(checksums)
        for warning in warnings if strict else faults + warnings:
            logger.warning("Replica audit: %s", warning)
        if strict and faults:
            raise MismatchError(f"{faults[0]}. Readers would get a mix of them; set audit=false to publish anyway")
        return [None] * len(checksums)

    if ranks.size > 1:
        ranks.exchange(
            lambda: [_checksum(each) for each in binding.replicas() if each.values.numel()], list[Checksum], judge, None
        )


def find_faults(by_rank: Sequence[Sequence[Checksum]]) -> tuple[list[str], list[str]]:
    """What should stop the job, and what deserves a warning."""
    copies: dict[tuple[str, str], dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    twins: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)
    for rank, checksums in enumerate(by_rank):
        for each in checksums:
            copies[each.name, each.part][each.group].setdefault(each.digest, rank)
            if each.distinctive:
                twins[each.digest].setdefault((each.name, each.part), rank)
    diverged, drifted = [], []
    for (name, _), groups in copies.items():
        holders = {digest: rank for group in groups.values() for digest, rank in group.items()}
        if split := next((group for group in groups.values() if len(group) > 1), None):
            diverged.append(f"{name} (ranks {listing(split.values(), 4)})")
        elif len(holders) > 1:
            drifted.append(f"{name} (ranks {listing(holders.values(), 4)})")
    identical = [
        " and ".join(f"{name} on rank {rank}" for rank, name in list(holders_of.items())[:2])
        for parts in twins.values()
        if len(holders_of := {rank: name for (name, _), rank in parts.items()}) > 1
    ]

    def report(finding: str, cases: list[str]) -> list[str]:
        return [f"{finding}: {listing(cases, 4)}"] if cases else []

    return report("data-parallel replicas hold different bytes", diverged), [
        *report("tensors that are replicated across tensor-parallel ranks, or are buffers, differ", drifted),
        *report("distinct partitions hold identical bytes, which suggests that ranks share a seed", identical),
    ]


class Comparison(NamedTuple):
    """What one rank found in `verify`. Only all ranks together can tell that a name is missing or extra."""

    exported: set[str]
    published: set[str]
    wrong_values: set[str]
    wrong_dtypes: set[str]
    wrong_ties: set[str]


@torch.no_grad()
def verify(ranks: Ranks, binding: Binding, staging: Staging, buffer: int) -> None:
    """Compare the names, ties, dtypes and staged boxes with the engine's own export, made a tensor at a time."""

    def compare() -> Comparison:
        staging.synchronize()
        return _compare(binding, staging.boxes(buffer))

    def judge(by_rank: list[Comparison]) -> list[None]:
        found = Comparison(*(set[str]().union(*column) for column in zip(*by_rank, strict=True)))
        faults = {
            "these names of the engine's own export are not published": found.exported - found.published,
            "these names are published, but are not in the engine's own export": found.published - found.exported,
            "these names are tied to a tensor that they differ from in the engine's own export": found.wrong_ties,
            "these tensors have the wrong dtype": found.wrong_dtypes,
            "these tensors differ from the engine's own export": found.wrong_values,
        }
        if messages := [f"{fault}: {listing(sorted(names), 20)}" for fault, names in faults.items() if names]:
            raise MismatchError("verify: " + "; ".join(messages))
        logger.info("verify: every published tensor equals the engine's own export")
        return [None] * len(by_rank)

    ranks.exchange(compare, Comparison, judge, None)


def _compare(binding: Binding, staged: Iterable[tuple[Source, torch.Tensor]]) -> Comparison:
    layout = binding.layout
    boxes: dict[str, list[tuple[Box, torch.Tensor]]] = defaultdict(list)
    for source, values in staged:
        boxes[source.name].append((source.box, values))
    for name, (shape, dtype) in layout.empties.items():
        boxes[name].append((Box.whole(shape), torch.empty(0, dtype=dtype)))
    shapes = layout.shapes | {name: shape for name, (shape, _) in layout.empties.items()}
    found = Comparison(set(layout.added_aliases), {*boxes, *layout.aliases}, set(), set(), set())
    for name, tensor in binding.reference():
        found.exported.add(name)
        owner = layout.aliases.get(name, name)
        whole = Box.whole(tensor.shape)
        for box, values in boxes.get(owner, ()):
            if not _has_right_dtype(binding, name, tensor.dtype, values.dtype):
                found.wrong_dtypes.add(f"{name} ({values.dtype}, exported as {tensor.dtype})")
            elif shapes[name] != whole.shape or not _equal(values, tensor[box.within(whole)], name in binding.merged):
                (found.wrong_values if owner == name else found.wrong_ties).add(name)
    return found


def _has_right_dtype(binding: Binding, name: str, exported: torch.dtype, published: torch.dtype) -> bool:
    if binding.wire_dtype is not None:
        return published == binding.wire_dtype(name, exported)
    return published == exported or (published.is_floating_point and exported.is_floating_point)


def _equal(staged: torch.Tensor, expected: torch.Tensor, merged: bool) -> bool:
    expected = expected.to(staged.device, staged.dtype).contiguous().view(-1)
    if merged and staged.numel():
        # A product summed in another order may round to the neighbouring value, or further where the sum cancels.
        noise = 4 * torch.finfo(torch.float32).eps * expected.abs().max().float()
        is_near = (staged.float() - expected.float()).abs() <= noise
        return bool((is_near | (torch.nextafter(staged, expected) == expected)).all())
    return torch.equal(_bits(staged), _bits(expected))


def _bits(values: torch.Tensor) -> torch.Tensor:
    """The values as a flat tensor of integers, which can be compared whatever their dtype."""
    return values.detach().contiguous().view(-1).view(_INTEGERS[min(values.element_size(), 8)])
