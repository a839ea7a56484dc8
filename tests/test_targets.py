"""What `into=` takes, as Slices, and what it refuses."""

import itertools
import random

import numpy as np
import pytest
import torch

from mx_plugins import LayoutError
from mx_plugins.layout.overlap import overlapping_pairs, overlaps_itself
from mx_plugins.subscribe.targets import Slice, Targets

DESCRIBED = {"a": ((4, 6), torch.float32), "b": ((4, 6), torch.float32), "n": ((), torch.int64)}
DESCRIBED["tied"] = DESCRIBED["a"]
TIES = {"a": "a", "b": "b", "n": "n", "tied": "a"}
MEMORY = torch.zeros(4, 12)


def test_overlap_agrees_with_listing_every_address():
    rng, memory = random.Random(0), torch.arange(200)
    for _ in range(300):
        views = []
        for _ in range(4):
            shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 3))]
            views.append(memory.as_strided(shape, [rng.randint(0, 9) for _ in shape], rng.randint(0, 30)))
        elements = [set(view.flatten().tolist()) for view in views]
        assert list(map(overlaps_itself, views)) == [len(a) < b.numel() for a, b in zip(elements, views, strict=True)]
        shared = [(a, b) for a, b in itertools.combinations(range(4), 2) if elements[a] & elements[b]]
        assert sorted(overlapping_pairs(views)) == shared


def test_interleaved_views_are_kept_and_tied_ones_are_read_once():
    state = {"a": MEMORY[:, ::2], "b": MEMORY[:, 1::2], "tied": MEMORY[:, ::2], "n": torch.tensor(0), "other": "text"}
    assert [each.name for each in Targets(state).slices(DESCRIBED, TIES)] == ["a", "b", "n"]


def test_an_offset_may_be_any_sequence_of_integers():
    assert Slice("a", np.array([1, 2]), torch.zeros(1, 1)).offset == (1, 2)


@pytest.mark.parametrize(
    ("into", "message"),
    [
        (lambda: torch.zeros(3), "takes a module, a state dict or a list of Slices, not a Tensor"),
        (list, "holds no tensor"),
        (lambda: [Slice("a", 0, MEMORY)], "one integer for each dimension, not 0"),
        (lambda: [Slice("a", (0.5, 0), MEMORY)], "one integer for each dimension"),
        (lambda: [Slice("a", (0,), MEMORY)], "needs 2 indices"),
        (lambda: [Slice("a", (-1, 0), MEMORY)], "none of them negative"),
        (lambda: [Slice("a", (0, 0), np.zeros((1, 1)))], "needs a plain tensor to fill, not a ndarray"),
        (lambda: [Slice("tide", (0, 0), MEMORY)], "no tensor tide; did you mean 'tied'"),
        (lambda: [Slice("a", (1, 0), MEMORY[:, :6])], r"shape \(4, 6\) at \(1, 0\) is not inside a"),
        (lambda: [Slice("a", (0,), MEMORY[0, :2])], "is not inside a"),
        (lambda: [Slice("a", (0, 0), MEMORY[0].unfold(0, 6, 2))], r"a at \(0, 0\) is an expanded view"),
        (lambda: {"a": MEMORY[:, :6], "b": MEMORY[:, 5:11]}, "b and a overlap in memory"),
        (lambda: [Slice("a", (row, 0), MEMORY[:1, :6]) for row in (0, 1)], "are separate in the version"),
        (lambda: dict.fromkeys("ab", MEMORY[:, :6]), "b and a are tied here"),
        (lambda: {"a": torch.zeros(0)}, r"a has the shape \(4, 6\) in the version but \(0,\) here"),
        (lambda: {"a": torch.zeros(4, 6, dtype=torch.int8)}, "a is torch.float32 .* torch.int8 tensor cannot hold"),
        (lambda: {"a": torch.zeros(4, 6, dtype=torch.bool)}, "cannot hold"),
        (lambda: {"a": torch.zeros(4, 6, dtype=torch.float8_e4m3fn)}, "cannot hold"),
        (lambda: {"count": torch.tensor(0)}, "no tensor count"),
    ],
)
def test_a_target_that_cannot_be_filled_is_named(into, message):
    with pytest.raises(LayoutError, match=message):
        Targets(into()).slices(DESCRIBED, TIES)


def test_the_key_tells_apart_what_a_plan_depends_on():
    def key(name="a", offset=(0, 0), view=MEMORY[:2, :2]):
        return Targets([Slice(name, offset, view)]).key

    assert key() == key(view=MEMORY[:2, :2])
    assert key() not in (key(name="b"), key(offset=(1, 0)), key(view=MEMORY[:2, :2].t()), key(view=MEMORY[2:, :2]))
    array = np.zeros((2, 2), np.float32)
    assert key(view=torch.from_numpy(array)) != key(view=torch.from_numpy(array))  # One address, two storages.


def test_memory_that_the_key_does_not_name_is_never_planned_for():
    weight = torch.nn.Parameter(torch.zeros(4, 6))
    targets = Targets({"a": weight})
    weight.data = torch.zeros(4, 6)
    with pytest.raises(LayoutError, match="replaced or moved"):
        targets.slices(DESCRIBED, TIES)
