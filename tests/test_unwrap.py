"""Seeing through wrappers: the names and tensors are those of the bare model's own state dict."""

import copy
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mx_plugins import LayoutError
from mx_plugins.checkpoint.unwrap import unwrap
from mx_plugins.layout.box import Box
from mx_plugins.layout.flat import FlatRange


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 2, bias=False)))


def test_wrappers_at_any_depth_leave_the_bare_names():
    bare = network()
    model = copy.deepcopy(bare)
    model[1][1] = checkpoint_wrapper(torch.compile(model[1][1]))
    model[1] = nn.DataParallel(model[1])
    found = unwrap(nn.DataParallel(torch.compile(model)))
    assert found.model is model and found.tensors["0.weight"] is model[0].weight
    assert_same(found.tensors, bare.state_dict())
    skeleton = found.skeleton()
    assert repr(skeleton) == repr(bare) and skeleton.get_parameter("1.1.weight").shape == (2, 5)


def test_a_dict_loses_its_wrappers_prefixes():
    bare = network()
    assert_same(unwrap(torch.compile(nn.DataParallel(bare)).state_dict()).tensors, bare.state_dict())
    mixed = {"module.weight": torch.ones(1), "bias": torch.ones(1)}
    assert_same(unwrap(mixed).tensors, mixed)
    with pytest.raises(LayoutError, match=r"w and _orig_mod\.w are both w"):
        unwrap({"w": torch.ones(1), "_orig_mod.w": torch.ones(1)})


def test_a_modules_own_hooks_and_methods_are_heard():
    class Doubling(nn.Linear):
        def state_dict(self, *, destination=None, prefix="", keep_vars=False):
            destination = {} if destination is None else destination
            destination[prefix + "twice"] = 2 * self.weight
            return destination

    class Noting(nn.Module):
        def get_extra_state(self):
            return "note"

    model = nn.Sequential(network(), Doubling(2, 2), Noting())
    model[0].register_state_dict_pre_hook(lambda module, *_: module[0].bias.data.fill_(7))
    model[0].register_state_dict_post_hook(lambda _, state, prefix, __: state.update(new=state.pop(prefix + "0.bias")))
    model._register_state_dict_hook(lambda _, state, *__: {name.upper(): value for name, value in state.items()})
    found = unwrap(model)
    expected = model.state_dict()
    assert found.not_tensors == ["2._EXTRA_STATE"] and expected.pop("2._EXTRA_STATE") == "note"
    assert_same(found.tensors, expected)
    assert found.tensors["NEW"].eq(7).all()


@settings(max_examples=100)
@given(st.data(), st.lists(st.integers(1, 4), max_size=4))
def test_the_views_of_a_flat_range_are_those_parts_of_the_parameter(data, shape):
    order = tuple(data.draw(st.permutations(range(len(shape)))))
    start, stop = sorted(data.draw(st.lists(st.integers(0, prod(shape)), min_size=2, max_size=2)))
    memory = torch.arange(prod(shape))
    whole = torch.empty_permuted(shape, order, dtype=torch.int64)
    whole.as_strided((prod(shape),), (1,)).copy_(memory)
    views = FlatRange(tuple(shape), order, start, stop).views(memory[start:stop])
    assert all(torch.equal(view, whole[box.within(Box.whole(shape))]) for box, view in views)
    assert sorted(value for _, view in views for value in view.flatten().tolist()) == list(range(start, stop))
