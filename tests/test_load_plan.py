"""Placements from a trial run of a loader. The judge is that loader's real run."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mx_plugins import LayoutError
from mx_plugins.layout.box import Box
from mx_plugins.serving.coverage import Weight, reach, refuse_unread
from mx_plugins.serving.load_plan import plan_load
from mx_plugins.serving.load_trace import as_write
from mx_plugins.serving.model import Placement, TensorSpec


class Toy(torch.nn.Module):
    """`other` is always loaded by a plain copy."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 6), requires_grad=False)
        self.other = torch.nn.Parameter(torch.randn(3), requires_grad=False)
        self.derived = torch.randn(4, 6)
        self.held = {}
        self.packed = True

    def tensors(self):
        return [self.weight, self.other, self.derived]


def loader(model, rule, finish):
    @torch.no_grad()
    def load(tensors):
        seen = []
        for name, tensor in tensors:
            seen.append(name)
            if name == "other":
                model.other.data.copy_(tensor)
            else:
                rule(model, name, tensor)
        finish(model, seen)

    return load


def specs_of(tensors):
    return {name: TensorSpec(tuple(each.shape), each.dtype) for name, each in tensors.items()}


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def mode(request):
    with request.param():
        yield


def update(shapes, rule, finish=lambda model, seen: None):
    """Checks the plan against the loader, and returns the names that go to it whole."""
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) for name, shape in sorted((shapes | {"other": (3,)}).items())}
    model = Toy()
    judge = copy.deepcopy(model)
    weights = [Weight(name, each, each.numel()) for name, each in model.named_parameters()]
    placement = plan_load(model, loader(model, rule, finish), specs_of(tensors), weights)
    assert all(map(torch.equal, model.tensors(), judge.tensors())) and model.packed and not model.held

    for name, box, view in placement.writes:
        view.copy_(tensors[name][box.within(Box.whole(tensors[name].shape))])
    if placement.whole:
        loader(model, rule, finish)((name, tensors[name].clone()) for name in placement.whole)
    loader(judge, rule, finish)(tensors.items())
    assert all(map(torch.equal, model.tensors(), judge.tensors())) and model.packed == judge.packed
    return placement.whole


def plain(model, name, tensor):
    model.weight.data.copy_(tensor)


def halves(model, name, tensor):
    model.weight.data.narrow(1, 3 * "ab".index(name), 3).copy_(tensor)


def joined(model, name, tensor):
    model.held[name] = tensor.clone()
    if len(model.held) == 2:
        model.weight.copy_(torch.cat([model.held.pop("a"), model.held.pop("b")], 1))


def through_a_buffer(model, name, tensor):
    buffer = torch.zeros(4, 6)
    buffer[:2].copy_(tensor)
    model.weight.copy_(buffer)


def reading_its_destination(model, name, tensor):
    model.weight.copy_(tensor)
    model.weight.copy_(-model.weight.exp())


def deriving(model, name, tensor):
    model.weight.copy_(tensor)
    torch.add(model.weight, 1, out=model.derived)


def rebinding(model, name, tensor):
    model.weight.copy_(tensor)
    model.derived = tensor


def unpacking(model, name, tensor):
    model.packed = False
    model.weight.copy_(tensor)


@pytest.mark.parametrize(
    ("shapes", "rule", "whole"),
    [
        ({"a": (4, 6)}, plain, []),
        ({"a": (4, 3), "b": (4, 3)}, halves, []),
        ({"a": (8, 12)}, lambda model, _, tensor: model.weight.copy_(tensor[4:, 6:]), []),
        ({"a": (2, 6, 4)}, lambda model, _, tensor: model.weight.copy_(tensor[1].T), []),
        ({"a": (8, 6)}, lambda model, _, tensor: model.weight.copy_(tensor[:4].to("cpu").clone()), []),
        ({"a": (4, 1, 6)}, lambda model, _, tensor: model.weight.copy_(tensor.squeeze(1)), []),
        ({"a": (24,)}, lambda model, _, tensor: model.weight.copy_(tensor.view(4, 6)), []),
        ({"a": (4, 12)}, lambda model, _, tensor: model.weight.copy_(tensor[:, ::2]), ["a"]),
        ({"a": (6,)}, plain, ["a"]),
        ({"a": (4, 6)}, lambda model, _, tensor: model.weight.copy_(tensor.half()), ["a"]),
        ({"a": (4, 6)}, lambda model, _, tensor: model.weight.copy_(tensor.clone().mul_(2)), ["a"]),
        ({"a": ()}, lambda model, _, tensor: model.weight.fill_(tensor.item()), ["a"]),
        ({"a": (4, 3), "b": (4, 3)}, joined, ["a", "b"]),
        ({"a": (2, 6)}, through_a_buffer, ["a"]),
        ({"a": (4, 6)}, reading_its_destination, ["a"]),
        ({"a": (4, 6)}, deriving, ["a"]),
        ({"a": (4, 6)}, rebinding, ["a"]),
        ({"a": (4, 6), "b": (2, 6)}, lambda model, _, tensor: model.weight[: len(tensor)].copy_(tensor), ["a", "b"]),
        ({"a": (4, 6)}, unpacking, ["a", "other"]),
    ],
)
def test_only_plain_copies_bypass_the_loader(mode, shapes, rule, whole):
    assert update(shapes, rule) == whole


def test_what_a_loader_does_at_its_end_happens_once():
    assert update({"a": (4, 6)}, plain, lambda model, seen: model.weight.mul_(3)) == ["a"]


def test_a_loader_that_derives_only_from_a_whole_checkpoint_gets_one():
    def insist(model, seen):
        assert len(seen) == 2

    def derive_if_complete(model, seen):
        if len(seen) == 2:
            model.derived.copy_(model.weight)

    assert update({"a": (4, 6)}, deriving, insist) == ["a", "other"]
    assert update({"a": (4, 6)}, plain, derive_if_complete) == ["a", "other"]


def padding(model, name, tensor):
    model.weight.zero_()
    model.weight[: len(tensor)].copy_(tensor)


@pytest.mark.parametrize(
    ("shapes", "rule", "message"),
    [
        ({}, plain, r"does not fill weight \(0 of 24"),
        ({"a": (4, 3)}, halves, r"does not fill weight \(12 of 24"),
        ({"a": (4, 3)}, joined, r"does not fill weight \(0 of 24"),
        ({"a": (3, 6)}, padding, r"does not fill weight \(18 of 24"),
        ({"a": (2, 6), "b": (3, 6)}, lambda model, _, tensor: model.weight[:2].copy_(tensor[:2]), r"\(12 of 24"),
        ({"a": (4, 6)}, lambda model, _, tensor: model.weight.mul_(2), r"does not fill weight \(0 of 24"),
        ({"a": (4, 5)}, plain, r"cannot load a, of shape \(4, 5\)"),
    ],
)
def test_a_version_that_leaves_part_of_a_weight_is_refused(mode, shapes, rule, message):
    with pytest.raises(LayoutError, match=message):
        update(shapes, rule)


def test_padding_counts_only_where_the_model_already_has_it():
    def pad(model, name, tensor):
        model.weight[: len(tensor)].copy_(tensor)
        model.weight[len(tensor) :].fill_(0)

    model = Toy()
    model.weight[3:] = 0
    load = loader(model, pad, lambda *_: None)
    weights = [Weight("weight", model.weight, 24)]
    assert plan_load(model, load, specs_of({"a": torch.ones(3, 6)}), weights).whole == []
    with pytest.raises(LayoutError, match="12 of 24"):
        plan_load(model, load, specs_of({"a": torch.ones(2, 6)}), weights)


def test_padding_counts_in_a_weight_that_the_loader_first_unpacks():
    def unpack_and_pad(model, name, tensor):
        model.weight.copy_(model.weight.flip(0))
        model.weight[3:].zero_()
        model.weight[:3].copy_(tensor)

    assert update({"a": (3, 6)}, unpack_and_pad) == ["a"]


def test_weights_that_share_memory_are_counted_apart():
    model = Toy()
    load = loader(model, lambda model, name, tensor: model.weight[:3].copy_(tensor), lambda *_: None)
    weights = [Weight("first", model.weight[:3], 18), Weight("second", model.weight[3:], 6)]
    with pytest.raises(LayoutError, match=r"does not fill second \(0 of 6"):
        plan_load(model, load, specs_of({"a": torch.ones(3, 6)}), weights)


def test_a_tensor_that_is_too_large_shows_in_the_reach_even_if_it_goes_whole():
    model = Toy()
    specs = specs_of({"a": torch.ones(5, 6), "other": torch.ones(3)})
    load = loader(model, lambda model, name, tensor: deriving(model, name, tensor[:4]), lambda *_: None)
    placement = plan_load(model, load, specs, [Weight("weight", model.weight, 24)])
    assert placement.whole == ["a"] and reach(placement, specs)["a"] == (4, 6)


@given(st.data())
def test_any_view_is_either_no_box_or_the_right_one(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 4), max_size=4)))
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    view = whole
    is_box = True
    for _ in range(data.draw(st.integers(0, 4))):
        step = data.draw(st.sampled_from(["narrow", "select", "unsqueeze", "permute", "stride", "flatten"]))
        if step == "unsqueeze" or not view.ndim:
            view = view.unsqueeze(data.draw(st.integers(0, view.ndim)))
            continue
        dim = data.draw(st.integers(0, view.ndim - 1))
        start = data.draw(st.integers(0, view.shape[dim] - 1))
        if step == "narrow":
            view = view.narrow(dim, start, data.draw(st.integers(1, view.shape[dim] - start)))
        elif step == "select":
            view = view.select(dim, start)
        elif step == "permute":
            view = view.permute(data.draw(st.permutations(range(view.ndim))))
        elif step == "stride" or view.is_contiguous():
            view = view[::2] if step == "stride" else view.view(-1)
            is_box = False
    target = torch.full(view.shape, -1)
    write = as_write("a", shape, view, target)
    assert write or not is_box
    if write:
        write.view.copy_(whole[write.box.within(Box.whole(shape))])
        assert torch.equal(target, view)


@pytest.mark.parametrize(
    ("name", "fits"),
    [
        ("v_head.summary.weight", True),
        ("mtp.layers.0.mlp.weight", True),
        ("model.visual.blocks.0.weight", True),
        ("model.layers.1.mlp.weight", False),
        ("model.layers.0.q_norm.weight", False),
        ("model.layers.0.mlp.experts.0.weight", False),
        ("model.embed_norm.weight", False),
        ("lm_head.weight", False),
    ],
)
def test_only_extra_heads_and_whole_sub_models_may_go_unread(name, fits):
    read = {"model.layers.0.mlp.weight": (1,), "model.norm.weight": (1,)}
    specs = {each: TensorSpec((1,), torch.float32) for each in [*read, name]}
    if fits:
        refuse_unread(specs, Placement(torch.device("cpu")), [read])
    else:
        with pytest.raises(LayoutError, match=f"no place for {name}"):
            refuse_unread(specs, Placement(torch.device("cpu")), [read])
