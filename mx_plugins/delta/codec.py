"""Finding the words that changed, and writing them in about ten bits each.

A change is the gap since the last one, and the difference between the new word and the old. It takes two bytes:

- The low byte has the difference's sign and the gap's seven lowest bits, which are mostly noise.
- The high byte has four bits for the rest of the gap and four for the difference's size. It is nearly always 0, since
  an optimizer mostly moves a value by one unit in the last place.

zstd's Huffman stage compresses each kind by itself. A frame is their two lengths, the high bytes, the low bytes, and
then as 16-bit words the gaps and the sizes that four bits could not hold. A frame without changes is empty.
"""

import struct
from typing import NamedTuple

import numpy as np
import torch
import zstandard

from mx_plugins.errors import PullError

_ESCAPE = 15
_HEADER = struct.Struct("<II")
_HUFFMAN = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17)
"""The bytes have no repeats that are worth finding."""


class DeltaError(PullError):
    """A delta is malformed, or does not turn the bytes at hand into the trainer's."""


class Changes(NamedTuple):
    """The words that differ between two buffers."""

    positions: np.ndarray
    """Ascending."""
    differences: np.ndarray
    """The new word less the old, wrapped, as int16. None is 0."""


def catch_up(old: np.ndarray, new: torch.Tensor) -> Changes:
    """Make `old` equal to `new`, and return what that changed. Both are flat, and int8 or int16.

    Each new word is read once. So even if `new` is being overwritten, the changes are exactly those made to `old`.
    """
    positions, values = find_on_host(old, new.numpy()) if new.is_cpu else find_on_device(old, new)
    differences = values - old.take(positions)
    old[positions] = values
    if not differences.all():  # It was overwritten with the old value between the comparison and the read.
        positions = positions[differences != 0]
        differences = differences[differences != 0]
    return Changes(positions, differences.astype(np.int16, copy=False))


def find_on_host(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions where two arrays differ, and the new values there. NumPy does it three times as fast as torch."""
    mask = np.empty(len(old) + -len(old) % 8, bool)
    mask[len(old) :] = False
    np.not_equal(old, new, out=mask[: len(old)])
    # NumPy's nonzero is fastest above 10% true, so look first among groups of eight, and then within them.
    groups = mask.view(np.int64)
    changed_groups = np.flatnonzero(groups != 0)
    within = np.flatnonzero(groups.take(changed_groups).view(bool))
    positions = changed_groups.take(within >> 3)
    positions <<= 3
    positions |= within & 7
    return positions, new.take(positions)


def find_on_device(old: np.ndarray, new: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """`find_on_host`, on the device of `new`. Only the changes come back, and only the current stream is awaited."""
    positions = torch.nonzero(torch.from_numpy(old).to(new.device) != new).view(-1)
    return positions.cpu().numpy(), new[positions].cpu().numpy()


class Codec:
    """Packs and unpacks frames. It holds zstd's working memory, so each thread needs its own."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(compression_params=_HUFFMAN)
        self._decompressor = zstandard.ZstdDecompressor()

    def pack(self, changes: Changes, starts: np.ndarray) -> list[bytes]:
        """The changes as frames, which begin at the ascending positions `starts`. The first of those is 0."""
        positions, differences = changes
        bounds = np.append(np.searchsorted(positions, starts), len(positions))
        gaps = np.empty(len(positions), np.int32)
        np.subtract(positions[1:], positions[:-1], out=gaps[1:], casting="unsafe")
        gaps -= 1
        filled = bounds[:-1] < bounds[1:]
        firsts = bounds[:-1][filled]
        gaps[firsts] = positions[firsts] - starts[filled]

        low = (gaps.astype(np.uint8) & 127) | ((differences < 0).view(np.uint8) * np.uint8(128))
        far = (gaps >> 7).astype(np.uint16)
        sizes = np.abs(differences).view(np.uint16) - np.uint16(1)
        high = (np.minimum(far, _ESCAPE) * np.uint16(16) + np.minimum(sizes, _ESCAPE)).astype(np.uint8)
        columns = (_split(high, bounds), _split(low, bounds), _escapes(far, bounds), _escapes(sizes, bounds))
        return [self._frame(*parts) for parts in zip(*columns, strict=True)]

    def _frame(self, high: memoryview, low: memoryview, *escapes: memoryview) -> bytes:
        if not len(high):
            return b""
        compressed = [self._compressor.compress(high), self._compressor.compress(low)]
        return b"".join([_HEADER.pack(*map(len, compressed)), *compressed, *escapes])

    def unpack(self, frame: bytes, words: int) -> Changes:
        """The changes in a frame of so many words. It may be any bytes: what does not fit raises `DeltaError`."""
        if not frame:
            return Changes(np.empty(0, np.int64), np.empty(0, np.int16))
        if len(frame) < _HEADER.size:
            raise DeltaError("a frame is shorter than its header")
        high_bytes, low_bytes = _HEADER.unpack_from(frame)
        low_start = _HEADER.size + high_bytes
        escapes_start = low_start + low_bytes
        high = self._decompress(frame[_HEADER.size : low_start], words)
        low = self._decompress(frame[low_start:escapes_start], words).view(np.int8)
        gaps = (high >> 4).astype(np.int64)
        sizes = (high & 15).astype(np.int16)
        far = (high >= _ESCAPE << 4).nonzero()[0]
        large = (sizes == _ESCAPE).nonzero()[0]
        if len(low) != len(high) or len(frame) != escapes_start + 2 * (len(far) + len(large)):
            raise DeltaError("a frame's length does not match its changes")
        escapes = np.frombuffer(frame[escapes_start:], np.uint16)
        gaps[far] = escapes[: len(far)]
        sizes[large] = escapes[len(far) :]

        gaps <<= 7
        gaps += low & 127
        gaps[1:] += 1
        positions = gaps.cumsum(out=gaps)
        if positions[-1] >= words:
            raise DeltaError("a change lies beyond the end of its frame")
        # For a negative difference this gives ~size, which is -(size + 1).
        signs = (low >> 7).astype(np.int16)
        sizes ^= signs
        sizes += signs + 1
        return Changes(positions, sizes)

    def _decompress(self, data: bytes, most: int) -> np.ndarray:
        try:
            if not 0 < zstandard.frame_content_size(data) <= most:
                raise DeltaError("a frame claims more changes than it has words")
            return np.frombuffer(self._decompressor.decompress(data), np.uint8)
        except zstandard.ZstdError as error:
            raise DeltaError(f"a frame cannot be decompressed: {error}") from None


def _split(values: np.ndarray, bounds: np.ndarray) -> list[memoryview]:
    data = values.data
    edges = bounds.tolist()
    return [data[edges[frame] : edges[frame + 1]] for frame in range(len(edges) - 1)]


def _escapes(values: np.ndarray, bounds: np.ndarray) -> list[memoryview]:
    """For each frame, the values that four bits cannot hold."""
    escaped = np.flatnonzero(values >= _ESCAPE)
    return _split(values.take(escaped), np.searchsorted(escaped, bounds))
