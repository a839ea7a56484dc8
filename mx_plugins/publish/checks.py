"""Proofs that a job runs on itself: the replica audit, and `verify`. Both are collective."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mx_plugins.errors import MismatchError, listing
from mx_plugins.layout.binding import Binding, Replica
from mx_plugins.layout.box import Box
from mx_plugins.protocol.digest import content_digest
from mx_plugins.publish.collectives import Ranks
from mx_plugins.publish.staging import Staging

logger = logging.getLogger(__name__)

_INTEGERS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}


class Checksum(NamedTuple):
    name: str
    part: str
    group: str
    digest: str
    distinctive: bool
    """It is a matrix whose values are not all the same, so an equal one is no coincidence."""


def _checksum(replica: Replica) -> Checksum:
    values = replica.values
    data = values.detach().contiguous().view(-1).view(_INTEGERS[values.element_size()])
    distinctive = sum(size > 1 for size in values.shape) > 1 and not torch.equal(*data.aminmax())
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


@torch.no_grad()
def verify(ranks: Ranks, binding: Binding, staging: Staging, buffer: int) -> None:
    """Compare every staged box with the engine's own gathered export, which is made a tensor at a time."""

    def compare() -> list[str]:
        staging.synchronize()
        boxes, layout, wrong = defaultdict(list), binding.layout, []
        for source, values in staging.boxes(buffer):
            boxes[source.name].append((source.box, values))
        for name, tensor in binding.reference():
            own = boxes.pop(name, [])
            whole, merged = Box.whole(tensor.shape), name in binding.merged
            if not all(
                layout.shapes[name] == whole.shape and _equal(values, tensor[box.within(whole)], merged)
                for box, values in own
            ):
                wrong.append(name)
        return [*wrong, *boxes]

    def judge(by_rank: list[list[str]]) -> list[None]:
        if wrong := sorted({name for names in by_rank for name in names}):
            raise MismatchError(f"verify: these tensors differ from the engine's own export: {listing(wrong, 20)}")
        logger.info("verify: every published tensor equals the engine's own export")
        return [None] * len(by_rank)

    ranks.exchange(compare, list[str], judge, None)


def _equal(staged: torch.Tensor, expected: torch.Tensor, merged: bool) -> bool:
    expected = expected.to(staged.device, staged.dtype).contiguous().view(-1)
    if merged:  # A product summed in another order may round to the neighbouring value.
        return bool((torch.nextafter(staged, expected) == expected).all())
    return torch.equal(staged.view(torch.uint8), expected.view(torch.uint8))
