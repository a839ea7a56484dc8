"""The tracer, against torch running the same operations on real values."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Shard

from mx_plugins import LayoutError
from mx_plugins.layout.box import Box
from mx_plugins.layout.piece import ZERO
from mx_plugins.layout.shards import place, range_pieces, shard_pieces
from mx_plugins.layout.source import lay_out
from mx_plugins.layout.trace import Traced


def fill(source, local):
    values = torch.full((source.box.numel,), torch.nan, dtype=source.dtype)
    for copy in source.copies():
        value = (torch.zeros(1) if copy.key == ZERO else local.contiguous()).as_strided(
            copy.sizes, copy.from_strides, copy.from_offset
        )
        for step in copy.steps:
            value = value.to(step) if isinstance(step, torch.dtype) else value + step
        values.as_strided(copy.sizes, copy.to_strides, copy.to_offset).copy_(value)
    return values.view(source.box.shape)


def trace(export, shape, pieces):
    traced = Traced.input("x", shape, torch.float32, pieces)
    return lay_out([("y", export(traced))], lambda dtype, _: dtype)


@st.composite
def factorisations(draw, number):
    sizes = []
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([n for n in range(1, number + 1) if number % n == 0])))
        number //= sizes[-1]
    return (*sizes, number)


@st.composite
def operations(draw, x):
    dim = draw(st.integers(-x.ndim, x.ndim - 1))
    size = x.shape[dim]
    index, step = draw(st.integers(-size, size - 1)), draw(st.integers(1, 3))
    shape, order = draw(factorisations(x.numel())), draw(st.permutations(range(x.ndim)))
    picks = draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=6))
    before = (slice(None),) * (dim % x.ndim)

    def offset_in_place(t):
        t = t.clone()
        t.data += 1
        return t

    return draw(
        st.sampled_from(
            [
                *[lambda t: t.reshape(shape)] * 4,
                *[lambda t: t.permute(order)] * 2,
                lambda t: t.transpose(0, dim).contiguous(),
                lambda t: t[(*before, slice(index, None, step))],
                lambda t: t[(*before, torch.tensor(picks))],
                lambda t: t.select(dim, index).unsqueeze(0),
                lambda t: t.unbind(dim)[index][None],
                lambda t: torch.cat(t.chunk(step, dim)[::-1], dim),
                lambda t: torch.stack([t, t.detach()], dim),
                lambda t: t.unsqueeze(dim).expand(*[step if n == 1 else n for n in t.unsqueeze(dim).shape]),
                lambda t: t.to(torch.bfloat16).float(),
                lambda t: t - 0.3,
                offset_in_place,
            ]
        )
    )


@settings(max_examples=600)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6, 8]), min_size=1, max_size=3).map(tuple), st.data())
def test_the_ranks_sources_add_up_to_the_real_export(shape, data):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected, chain = whole, []
    for _ in range(data.draw(st.integers(1, 5))):
        chain.append(data.draw(operations(expected)))
        expected = chain[-1](expected)

    def export(x):
        for operation in chain:
            x = operation(x)
        return x

    if data.draw(st.booleans()):
        placement, count = Shard(data.draw(st.integers(0, len(shape) - 1))), data.draw(st.integers(1, 4))
        held = [place("x", shape, [placement], (count,), [rank]) for rank in range(count)]
        ranks = [(shard_pieces("x", own), whole[own[0][0].within(Box.whole(shape))].clone()) for own in held if own]
    else:  # Flat ranges, as Megatron's distributed optimizer owns them.
        cut = data.draw(st.integers(0, whole.numel()))
        ranks = [(range_pieces("x", shape, *span), whole) for span in ((0, cut), (cut, whole.numel()))]
    result, times = torch.zeros_like(expected), torch.zeros(expected.shape)
    for pieces, local in ranks:
        layout = trace(export, shape, pieces)
        assert layout.shapes == {"y": tuple(expected.shape)} and not layout.untraced
        for source in layout.sources:
            last = source.box.offset[-1] + source.box.shape[-1]
            cut = data.draw(st.integers(source.box.offset[-1], last - 1))
            for start, stop in {(source.box.offset[-1], cut), (cut, last)} - {(cut, cut)}:
                part = source.clip(source.box.with_range(expected.ndim - 1, start, stop))
                index = part.box.within(Box.whole(expected.shape))
                result[index] = fill(part, local)
                times[index] += 1
    assert (times == 1).all()
    assert torch.equal(result, expected)


def test_a_huge_permuted_tensor_is_one_box_and_one_copy():
    shape = (1 << 20, 1 << 20)
    pieces = shard_pieces("x", place("x", shape, [Shard(0)], (8,), [3]))
    layout = trace(lambda x: x.view(-1, 64, 2, shape[1]).transpose(1, 2).reshape(shape), shape, pieces)
    (source,) = layout.sources
    assert source.box == Box((3 << 17, 0), (1 << 17, 1 << 20))
    assert len(list(source.copies())) == 1


def test_constants_are_boxes_of_their_own():
    layout = trace(
        lambda x: torch.cat([x, torch.ones_like(x[:1]), x.new_zeros(1, 4)]), (4, 4), range_pieces("x", (4, 4), 8, 16)
    )
    assert [source.box for source in layout.sources] == [Box((2, 0), (2, 4)), Box((4, 0), (2, 4))]
    assert fill(layout.sources[1], None).tolist() == [[1] * 4, [0] * 4]


def write_through_view(x):
    y = x.clone()
    y[0].add_(1)
    return y


@pytest.mark.parametrize(
    "export",
    [
        lambda x: x.exp().t(),
        lambda x: x + x,
        lambda x: torch.cat([x, torch.zeros(1, 4)]),
        write_through_view,
        lambda x: x.view(torch.float16),
    ],
)
def test_what_is_not_a_reindexing_is_left_to_the_export(export):
    layout = trace(export, (4, 4), range_pieces("x", (4, 4), 0, 16))
    assert layout.untraced["y"].inputs == {"x"}
    assert [piece.key for source in layout.sources for piece in source.pieces] == ["export:y"]


@pytest.mark.parametrize("export", [lambda x: x * x.max().item(), lambda x: x.view(2, 2).clone().t_()])
def test_an_export_that_cannot_be_followed_at_all_is_refused_by_name(export):
    with pytest.raises(LayoutError, match="export of x cannot be followed"):
        trace(export, (4,), range_pieces("x", (4,), 0, 4))
