"""Boxes, placements and replicas, against brute force and torch's own sharding."""

from collections import defaultdict
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from mx_plugins import LayoutError
from mx_plugins.layout import replicas
from mx_plugins.layout.box import Box
from mx_plugins.layout.bulk import prove_coverage
from mx_plugins.layout.replicas import Entry, Offer, divide
from mx_plugins.layout.shards import place

shapes = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)


@st.composite
def tilings(draw, box):
    dim = draw(st.integers(0, len(box.shape) - 1))
    if box.shape[dim] == 1 or not draw(st.integers(0, 2)):
        return [box]
    start, stop = box.offset[dim], box.offset[dim] + box.shape[dim]
    cut = draw(st.integers(start + 1, stop - 1))
    return draw(tilings(box.with_range(dim, start, cut))) + draw(tilings(box.with_range(dim, cut, stop)))


def counts(shape, boxes):
    held = torch.zeros(shape, dtype=torch.int)
    for box in boxes:
        held[box.within(Box.whole(shape))] += 1
    return held


@given(shapes, st.data())
def test_the_coverage_proof_agrees_with_counting(shape, data):
    boxes, others = data.draw(tilings(Box.whole(shape))), data.draw(tilings(Box.whole(shape)))
    boxes = boxes[data.draw(st.integers(0, 1)) :] + others[: data.draw(st.integers(0, 1))]
    held, tensors = counts(shape, boxes), {"scalar": (), "empty": (2, 0), "w": shape, "after": (2, 2)}
    named = [("after", Box.whole((2, 2))), *(("w", box) for box in boxes), ("scalar", Box.whole(()))]
    if (held == 1).all():
        prove_coverage(tensors, named)
    else:
        element = tuple((held != 1).nonzero()[0].tolist())
        with pytest.raises(LayoutError) as error:
            prove_coverage(tensors, named)
        fault = "no rank holds" if held[element] == 0 else "overlapping shards hold"
        assert f"w: {fault} element {element}" in str(error.value)


def test_a_box_outside_its_tensor_is_refused():
    with pytest.raises(LayoutError, match="not inside"):
        prove_coverage({"w": (4,)}, [("w", Box((2,), (4,)))])


@st.composite
def shardings(draw):
    shape = draw(shapes)
    dims = st.integers(0, len(shape) - 1)
    strided = st.builds(lambda dim, factor: _StridedShard(dim, split_factor=factor), dims, st.integers(2, 3))
    placements = draw(st.lists(st.just(Replicate()) | dims.map(Shard) | strided, min_size=1, max_size=3))
    return shape, placements, tuple(draw(st.integers(1, 4)) for _ in placements)


@given(shardings())
def test_placements_give_the_elements_that_torch_gives(sharding):
    shape, placements, mesh = sharding
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    for coordinate in product(*map(range, mesh)):
        local = whole
        for placement, count, index in zip(placements, mesh, coordinate, strict=True):
            if not placement.is_replicate() and local.numel():
                local = placement._split_tensor(local, count, with_padding=False)[0][index]
        held = place("w", shape, placements, mesh, coordinate)
        assert sum(box.numel for box, _ in held) == local.numel()
        for box, where in held:
            assert torch.equal(whole[box.within(Box.whole(shape))], local[where.within(Box.whole(local.shape))])


def test_a_partial_placement_is_refused_by_name():
    with pytest.raises(LayoutError, match=r"grad\.w has the placement Partial"):
        place("grad.w", (4,), [Partial()], (2,), [0])


def offers_for(tensors):
    mesh = (2, 3)
    return [
        Offer(
            {name: shape for name, (shape, _) in tensors.items()},
            {},
            [
                Entry(name, box, "torch.bfloat16", 2)
                for name, (shape, placements) in tensors.items()
                for box, _ in place(name, shape, placements, mesh, coordinate)
            ],
        )
        for coordinate in product(*map(range, mesh))
    ]


placement_pairs = st.tuples(*[st.sampled_from([Replicate(), Shard(0)])] * 2)
models = st.dictionaries(st.sampled_from("abcdef"), st.tuples(shapes, placement_pairs), min_size=1)


@given(models, st.booleans(), st.randoms())
def test_distinct_slots_cover_the_model_once_whichever_rank_holds_what(tensors, mirror, random):
    offers = offers_for(tensors)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replicas, "MIN_CUT_BYTES", 16)
        shares = divide("e", offers, mirror).shares
        shuffled = divide("e", random.sample(offers, len(offers)), mirror).shares
    slots = {}
    for offer, share in zip(offers, shares, strict=True):
        parts = sorted((offer.entries[index].name, box) for index, box in share.parts)
        assert all(offer.entries[index].box.intersect(box) == box for index, box in share.parts)
        assert (share.slot_id is None) == (not parts)
        assert mirror or share.slot_id is None or share.slot_id not in slots
        assert slots.setdefault(share.slot_id, parts) == parts
    boxes = defaultdict(list)
    for name, box in sum(slots.values(), []):  # noqa: RUF017
        boxes[name].append(box)
    assert all((counts(shape, boxes[name]) == 1).all() for name, (shape, _) in tensors.items())
    assert {share.slot_id for share in shuffled} == slots.keys()


def test_split_balances_replicas_and_cuts_few_tensors():
    tensors = {f"w{i}": ((1000, 1000), (Replicate(), Replicate())) for i in range(20)}
    shares = divide("e", offers_for(tensors), mirror=False).shares
    sizes = [sum(box.numel for _, box in share.parts) for share in shares]
    assert max(sizes) - min(sizes) <= 2000
    assert sum(len(share.parts) for share in shares) <= 20 + 5


def test_ranks_that_disagree_on_a_tensor_are_refused():
    offers = offers_for({"w": ((6,), (Replicate(), Shard(0)))})
    offers[4].shapes = {"w": (7,)}
    with pytest.raises(LayoutError, match=r"w has the shape \(7,\) on rank 4"):
        divide("e", offers, mirror=False)
