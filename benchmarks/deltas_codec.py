"""Our codec beside ModelExpress's XOR delta, on one core, tensor by tensor."""

import time
import zlib
from math import prod

import numpy as np
import torch
import zstandard

from benchmarks.deltas_actors import RATES, around_step, shapes_in
from mx_plugins.delta.codec import Codec, catch_up
from mx_plugins.delta.frames import digest, split_spans
from mx_plugins.delta.patch import Holding, patch

_FRAMES_AT_ONCE = 4


def frames_of(sizes):
    """The start and stop of each frame, in words of the flat weights."""
    nbytes = 2 * np.array(sizes)
    lengths = split_spans(nbytes, 0 * nbytes, nbytes).frame_bytes // 2
    return np.column_stack([lengths.cumsum() - lengths, lengths.cumsum()])


def encode(base, new, frames):
    codec = Codec()
    encoded = []
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        group = frames[first : first + _FRAMES_AT_ONCE]
        chunk = slice(group[0, 0], group[-1, 1])
        packed = codec.pack(catch_up(base[chunk], torch.from_numpy(new[chunk])), group[:, 0] - chunk.start)
        encoded += zip(packed, [digest([base[start:stop]]) for start, stop in group], strict=True)
    return encoded


def apply(holdings, encoded):
    codec = Codec()
    for holding, (frame, expected) in zip(holdings, encoded, strict=True):
        patch(codec, [holding], len(holding.words), [frame], expected)


def xor_encode(old, new):
    from modelexpress_rl.utils import compress_delta, compute_delta

    encoded = []
    for before, after in zip(old, new, strict=True):
        delta, _ = compute_delta(after, before)
        encoded.append((b"", b"") if delta is None else (compress_delta(delta), zlib.adler32(after).to_bytes(4)))
    return encoded


def xor_apply(tensors, encoded):
    """As its receiver does it, in blocks of 2 MiB, but in memory and not in files."""
    for tensor, (compressed, expected) in zip(tensors, encoded, strict=True):
        if not expected:
            continue
        reader = zstandard.ZstdDecompressor().stream_reader(compressed)
        checksum = 1
        for start in range(0, len(tensor), 2 << 20):
            block = tensor[start : start + (2 << 20)]
            block ^= np.frombuffer(reader.read(len(block)), np.uint8)
            checksum = zlib.adler32(block, checksum)
        assert checksum.to_bytes(4) == expected


def timed(memory, old, action, *args):
    """The best of three, in milliseconds, each with `memory` holding the old weights."""
    best = float("inf")
    for _ in range(3):
        memory[:] = old
        started = time.thread_time()
        result = action(*args)
        best = min(best, time.thread_time() - started)
    return best * 1e3, result


def report(folder):
    sizes = [prod(shape) for shape in shapes_in(folder).values()]
    frames = frames_of(sizes)

    def by_tensor(flat):
        return np.split(flat.view(np.uint8), 2 * np.cumsum(sizes)[:-1])

    print("\n| Learning rate | Changed | Codec | MB | Encode, ms | Patch, ms |\n|---|---|---|---|---|---|")
    for rate in RATES:
        old, new = map(np.array, around_step(folder, rate))
        memory = old.copy()
        holdings = [
            Holding(torch.from_numpy(memory[start:stop]), np.array([0]), np.array([stop - start]))
            for start, stop in frames
        ]
        codecs = {
            "ours": ((encode, memory, new, frames), (apply, holdings)),
            "XOR and zstd": ((xor_encode, by_tensor(memory), by_tensor(new)), (xor_apply, by_tensor(memory))),
        }
        for name, (encoding, patching) in codecs.items():
            encode_ms, encoded = timed(memory, old, *encoding)
            patch_ms, _ = timed(memory, old, *patching, encoded)
            assert np.array_equal(memory, new)
            size = sum(len(data) + len(proof) for data, proof in encoded) / 1e6
            figures = f"{size:.2f} | {encode_ms:.0f} | {patch_ms:.0f}"
            print(f"| {rate:g} | {(old != new).mean():.2%} | {name} | {figures} |", flush=True)
