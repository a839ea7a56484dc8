"""The codec and the patcher, on seeded random bytes."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch
import zstandard

from mx_plugins.delta import codec as codec_module
from mx_plugins.delta.codec import Codec, DeltaError, catch_up, find_on_device, find_on_host
from mx_plugins.delta.frames import FRAME_BYTES, digest, split_spans
from mx_plugins.delta.patch import Holding, patch
from mx_plugins.publish.delta_ring import MOST_LINKS, Link, Ring

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_words(rng, count, dtype):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype).copy()


def changed(rng, old):
    """From no change to all, by one unit, by the largest difference or by any."""
    limit = np.iinfo(old.dtype).min
    steps = [rng.choice([-1, 1], len(old)), np.full(len(old), limit), random_words(rng, len(old), old.dtype)]
    picked = rng.random(len(old)) < rng.choice([0, 0.0001, 0.002, 0.02, 0.3, 1])
    return old + (steps[rng.integers(3)] * picked).astype(old.dtype)


def whole(words):
    return Holding(words, np.array([0]), np.array([len(words)]))


def one_frame(old, new):
    return Codec().pack(catch_up(old.copy(), torch.from_numpy(new)), np.array([0]))[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_chains_of_any_changes_give_the_new_bytes_in_any_parts_of_any_frames(dtype, device):
    codec = Codec()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        versions = [random_words(rng, rng.choice([1, 7, 300, 70_001]), dtype)]
        for _ in range(rng.integers(4)):
            versions.append(changed(rng, versions[-1]))
        first, last = versions[0], versions[-1]
        edges = np.unique([0, len(first), *rng.integers(len(first), size=rng.integers(4))])
        base = first.copy()
        links = [codec.pack(catch_up(base, torch.from_numpy(new).to(device)), edges[:-1]) for new in versions[1:]]
        assert np.array_equal(base, last)

        for frame, (start, stop) in enumerate(pairwise(edges)):
            holdings = [whole(torch.tensor(first[start:stop], device=device))]
            wanted = [last[start:stop]]
            for _ in range(2):
                cuts = np.unique(rng.integers(stop - start + 1, size=6))
                starts, stops = cuts[: len(cuts) // 2 * 2].reshape(-1, 2).T
                if len(starts):
                    held = start + np.concatenate(list(map(np.arange, starts, stops)))
                    holdings.append(Holding(torch.tensor(first[held], device=device), starts, stops))
                    wanted.append(last[held])
            patch(codec, holdings, stop - start, [link[frame] for link in links], digest(wanted))
            for holding, expected in zip(holdings, wanted, strict=True):
                assert np.array_equal(holding.words.cpu().numpy(), expected), seed


@pytest.mark.parametrize("device", DEVICES)
def test_the_device_finds_the_changes_that_the_host_does(device):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        old = random_words(rng, rng.integers(1, 5000), np.int16)
        new = changed(rng, old)
        expected = np.flatnonzero(old != new)
        for positions, values in (find_on_host(old, new), find_on_device(old, torch.from_numpy(new).to(device))):
            assert np.array_equal(positions, expected) and np.array_equal(values, new[expected])


def test_the_longest_gap_fits():
    old = np.zeros(FRAME_BYTES, np.int8)
    new = old.copy()
    new[-1] = -128
    words = torch.from_numpy(old.copy())
    assert patch(Codec(), [whole(words)], len(old), [one_frame(old, new)], digest([new])) == 1


def test_a_word_that_is_written_back_during_the_search_is_no_change(monkeypatch):
    old = np.arange(10, dtype=np.int16)
    monkeypatch.setattr(codec_module, "find_on_host", lambda *_: (np.array([2, 5]), np.array([2, 9], np.int16)))
    positions, differences = catch_up(old, torch.from_numpy(old.copy()))
    assert positions.tolist() == [5] and differences.tolist() == [4]


def test_a_damaged_frame_raises_or_gives_the_right_bytes_and_never_writes_elsewhere():
    rng = np.random.default_rng(0)
    old = random_words(rng, 5000, np.int16)
    new = old + (random_words(rng, 5000, np.int16) >> rng.integers(16, size=5000)).astype(np.int16) * (old % 50 == 0)
    frame = one_frame(old, new)
    chance = random.Random(0)
    refused = 0
    for _ in range(1500):
        damaged = bytearray(frame)
        place = chance.randrange(len(frame))
        damaged[place : place + chance.choice([0, 1, 1, 4, 10_000])] = chance.randbytes(chance.choice([0, 1, 1, 4]))
        memory = torch.from_numpy(np.concatenate([old, old, old]))
        try:
            patch(Codec(), [whole(memory[5000:10_000])], 5000, [bytes(damaged)], digest([new]))
            assert np.array_equal(memory[5000:10_000], new)
        except DeltaError:
            refused += 1
        assert np.array_equal(memory[:5000], old) and np.array_equal(memory[10_000:], old)
    assert refused > 1000


def test_a_frame_cannot_make_the_reader_allocate_more_than_it_covers():
    bomb = zstandard.compress(bytes(1 << 24))
    with pytest.raises(DeltaError, match="more changes than it has words"):
        Codec().unpack(len(bomb).to_bytes(8, "little") + bomb, 1000)


def test_a_base_with_one_value_up_and_another_down_is_found_out():
    old = np.arange(1000, dtype=np.int16)
    wrong = torch.from_numpy(old.copy())
    wrong[10] += 1
    wrong[20] -= 1
    with pytest.raises(DeltaError, match="hash"):
        patch(Codec(), [whole(wrong)], 1000, [b""], digest([old]))


def test_an_optimizers_change_takes_about_ten_bits():
    rng = np.random.default_rng(0)
    old = random_words(rng, FRAME_BYTES // 2, np.int16)
    new = old + (rng.choice([-1, 1], len(old)) * (rng.random(len(old)) < 0.017)).astype(np.int16)
    assert len(one_frame(old, new)) * 8 / (old != new).sum() < 10


def test_frames_tile_each_span_exactly():
    rng = np.random.default_rng(0)
    boxes = rng.choice([1, 3, FRAME_BYTES, FRAME_BYTES + 1, 3 * FRAME_BYTES + 2, 64 * FRAME_BYTES - 7], 200)
    starts = rng.integers(boxes)
    lengths = rng.integers(boxes - starts) + 1
    rows = split_spans(boxes, starts, lengths)
    assert np.array_equal(np.bincount(rows.span, rows.stop - rows.start), lengths)
    assert ((rows.start >= 0) & (rows.start < rows.stop) & (rows.stop <= rows.frame_bytes)).all()
    assert (rows.frame_bytes <= FRAME_BYTES).all()
    for span, part, start, skipped in zip(rows.span, rows.part, rows.start, rows.skipped, strict=True):
        box = boxes[span : span + 1]
        assert split_spans(box, box * 0, box).skipped[part] + start == starts[span] + skipped


@pytest.mark.parametrize("size", [10, 400_000])
def test_the_ring_keeps_the_newest_links_within_its_bounds(size):
    ring = Ring(4 << 20)
    ring.restart(0)
    for number in range(1, 101):
        link = Link(None if number == 98 else number, 0.0)
        ring.append(link)
        link.add([bytes(size)], [b""])
        assert ring.trim() and ring.nbytes <= 2 << 20
    oldest = 100 - (MOST_LINKS if size == 10 else 5)
    assert len(ring.chain(oldest, 100)) == 100 - oldest
    assert [link.number for link in ring.chain(97, 99)] == [None, 99]
    assert ring.chain(100, 100) == []
    assert ring.chain(oldest - 1, 100) is ring.chain(98, 100) is ring.chain(100, 99) is None
