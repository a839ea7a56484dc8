"""Read plans, carried out with memmove and compared with torch's own indexing."""

import ctypes

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_geometry import shapes, tilings

from mx_plugins import LayoutError
from mx_plugins.layout import read_plan
from mx_plugins.layout.box import Box
from mx_plugins.protocol import manifest
from mx_plugins.subscribe.catalog import Catalog, SlotTable
from mx_plugins.subscribe.host_tensors import HostTensors
from mx_plugins.subscribe.landing import Landing
from mx_plugins.subscribe.targets import Slice
from mx_plugins.transport import memory as memory_module


def tables_of(data, wholes, memory):
    """Deals each tensor's tiles to three slots, some of them twice. The name "tied" shares the boxes of "a"."""
    slots = [{name: [] for name in wholes} for _ in range(3)]
    for name in [name for name in wholes if name != "tied"]:
        whole = Box.whole(wholes[name].shape)
        for box in data.draw(tilings(whole)) if whole.shape else [whole]:
            for slot in data.draw(st.sets(st.integers(0, 2), min_size=1, max_size=2)):
                memory.append(wholes[name][box.within(whole)].contiguous().clone())
                slots[slot][name].append(manifest.Shard("peer", 0, memory[-1].data_ptr(), *box))
    for slot in slots:
        tensors = [
            manifest.Tensor(name, str(each.dtype), each.itemsize, tuple(each.shape), slot[name.replace("tied", "a")])
            for name, each in wholes.items()
        ]
        yield SlotTable(manifest.Manifest("mx.reshard.shard_table.v1", "peer", "", b"", tensors, "DRAM"))


@given(st.data(), shapes, shapes | st.just(()), st.booleans(), st.sampled_from([0, 16, 1 << 14]), st.booleans())
def test_a_plan_fills_any_slices_of_any_tiling(data, first, second, direct, descriptor_bytes, economise):
    wholes = {"a": torch.randn(first), "b": torch.randn(second).bfloat16()}
    wholes["tied"], memory, targets, held = wholes["a"], [], {}, {}
    tables = list(tables_of(data, wholes, memory))
    for name, tensor in wholes.items():
        whole = Box.whole(tensor.shape)
        held[name] = [box for box in data.draw(tilings(whole)) if data.draw(st.booleans())] if whole.shape else [whole]
        order = data.draw(st.permutations(range(tensor.ndim)))
        dtype = data.draw(st.sampled_from([tensor.dtype, torch.float64]))
        targets[name] = torch.empty_permuted(tensor.shape, order, dtype=dtype).zero_()
    slices = [
        Slice(name, box.offset, target[box.within(Box.whole(target.shape))])
        for name, target in targets.items()
        for box in held[name]
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(read_plan, "DESCRIPTOR_BYTES", descriptor_bytes)
        patch.setattr(read_plan, "FREE_DESCRIPTORS", 0 if economise else 1 << 20)
        made = Landing(Catalog(tables), slices, direct)
    batches = made.batches(tables, direct=False) + made.batches(tables, direct=True)
    spans = [span for batch in batches for span in batch.spans.tolist()]
    for remote, local, length in spans:
        assert any(each.data_ptr() <= remote <= each.data_ptr() + each.nbytes - length for each in memory)
        ctypes.memmove(local, remote, length)
    assert direct or not any(target.any() for target in targets.values())
    made.install()
    for name, tensor in wholes.items():
        expected = torch.zeros_like(targets[name])
        for box in held[name]:
            expected[box.within(Box.whole(tensor.shape))] = tensor[box.within(Box.whole(tensor.shape))]
        assert torch.equal(targets[name], expected)
    needed = sum(box.numel * wholes[name].itemsize for name in wholes for box in held[name])
    assert made.bytes_read == sum(length for *_, length in spans) and (economise or made.bytes_read <= needed)


@given(st.lists(st.integers(1, 40), max_size=9), st.integers(1, 4))
def test_spread_copies_leave_out_none(sizes, lanes):
    pairs = [(torch.zeros(size), torch.rand(size) + 1) for size in sizes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_module, "LANE_BYTES", 8)
        patch.setattr(memory_module, "host_lanes", lambda: lanes)
        patch.setattr(torch, "get_num_threads", lambda: 1)
        memory_module.SpreadCopies(pairs).run()
    assert all(torch.equal(*pair) for pair in pairs)


def test_many_slices_of_a_tensor_in_many_boxes_are_not_paired_all_with_all():
    """That would take 2.5 billion pairs."""
    count = 50_000
    rows = np.column_stack([np.arange(count), np.zeros(count, int)])
    zeros = np.zeros(count, int)
    shape = np.tile([1, 8], (count, 1))
    stored = read_plan.StoredBoxes(np.array([[count, 8]]), zeros, rows, shape, np.arange(count))
    wanted = read_plan.WantedBoxes(zeros, rows[::-1], shape, shape[:, ::-1], zeros + 2, zeros, zeros > 0)
    plan = read_plan.plan_reads(stored, wanted, 16)
    assert plan.scratch_bytes == (plan.nbytes,) == (16 * count,)
    assert plan.copies.wanted.tolist() == list(reversed(range(count)))


@given(st.data(), shapes, st.booleans(), st.booleans())
def test_two_names_may_fill_one_view_only_if_they_are_equal(data, shape, equal, direct):
    wholes = {"a": torch.randn(shape)}
    wholes["b"] = wholes["a"].clone()
    if not equal:
        wholes["b"].view(-1)[data.draw(st.integers(0, wholes["b"].numel() - 1))] += 1
    memory = []
    tables = list(tables_of(data, wholes, memory))
    target = torch.zeros(shape)
    landing = Landing(Catalog(tables), [Slice(name, (0,) * len(shape), target) for name in wholes], direct)
    for batch in landing.batches(tables, direct=False):
        for remote, local, length in batch.spans.tolist():
            ctypes.memmove(local, remote, length)
    assert not landing.written_directly
    if equal:
        landing.check()
        landing.install()
        assert torch.equal(target, wholes["a"])
    else:
        with pytest.raises(LayoutError, match="b and a are tied here, but differ"):
            landing.check()


def test_tensors_with_no_boxes_are_empty_and_tied_to_nothing():
    tensors = [
        manifest.Tensor("a", "torch.float32", 4, (0, 4), []),
        manifest.Tensor("b", "torch.int32", 4, (0,), []),
    ]
    table = SlotTable(manifest.Manifest("mx.reshard.shard_table.v1", "peer", "", b"", tensors, "DRAM"))
    catalog = Catalog([table])
    host = HostTensors(catalog, catalog.specs)
    landing = Landing(catalog, host.slices(), direct=True)
    landing.install()
    assert landing.bytes_read == 0 and landing.batches([table], direct=True) == []
    lent = {name: (tensor.shape, tensor.dtype) for name, tensor in host.lend().items()}
    assert lent == {"a": ((0, 4), torch.float32), "b": ((0,), torch.int32)}
