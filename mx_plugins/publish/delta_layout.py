"""A slot's frames: where each lies in the rank's buffers, and the chunks in which they are compared."""

from typing import NamedTuple

import numpy as np
import torch

from mx_plugins.delta.frames import split_spans, word_type
from mx_plugins.publish.staging import Staging
from mx_plugins.transport.memory import ALIGNMENT, aligned, borrowed

HOST_CHUNK_BYTES = 2 << 20
"""Few enough calls that the GIL is seldom taken, on few enough bytes that they stay in the cache."""
DEVICE_CHUNK_BYTES = 8 << 20
"""Bounds the device memory that a comparison takes: about 14 MB, and 56 MB if every word has changed."""


class Chunk(NamedTuple):
    """Neighbouring frames with one word size, and the padding between them."""

    words: list[torch.Tensor]
    """By buffer."""
    starts: np.ndarray
    stops: np.ndarray
    """Of each frame, in words, as `starts` are."""
    base_start: int
    """Its first byte in a copy of the whole slot."""


class DeltaLayout:
    """Frames are numbered in the order of their addresses, in which readers also ask for them.

    Args:
        staging: The rank's buffers.
        listed: For each box of the slot's manifest, the index of its source.

    Attributes:
        nbytes: What a copy of every chunk takes.
    """

    def __init__(self, staging: Staging, listed: list[int]) -> None:
        self._listed = np.array(listed, np.int64)
        self._arenas = staging.arenas
        boxes = [values for _, values in staging.boxes(0)]
        addresses = np.array([values.data_ptr() for values in boxes], np.int64)
        order = np.argsort(addresses, kind="stable")
        sizes = np.array([values.nbytes for values in boxes], np.int64)[order]
        frames = split_spans(sizes, np.zeros_like(sizes), sizes)
        source = order[frames.span]
        self.frame_bytes = frames.frame_bytes
        self._frame_counts = np.bincount(source, minlength=len(boxes))
        self._first_frames = np.empty(len(boxes), np.int64)
        self._first_frames[order] = self._frame_counts[order].cumsum() - self._frame_counts[order]

        self.chunks: list[Chunk] = []
        self.nbytes = 0
        self._places: list[tuple[Chunk, int]] = []
        """For each frame, its chunk and its index there."""
        starts = addresses[source] + frames.skipped
        self._group([boxes[index] for index in source.tolist()], starts, staging.device)

    def _group(self, boxes: list[torch.Tensor], starts: np.ndarray, device: torch.device) -> None:
        limit = HOST_CHUNK_BYTES if device.type == "cpu" else DEVICE_CHUNK_BYTES
        stops = starts + self.frame_bytes
        first = 0
        for frame in range(1, len(boxes) + 1):
            joins = frame < len(boxes) and stops[frame] - starts[first] <= limit
            if joins and boxes[frame] is not boxes[first]:
                staged = self._is_staged(boxes[first]) and self._is_staged(boxes[frame])
                alike = word_type(boxes[frame].itemsize) == word_type(boxes[first].itemsize)
                joins = staged and alike and 0 <= starts[frame] - stops[frame - 1] < ALIGNMENT
            if not joins:
                self._add_chunk(boxes[first], starts[first:frame], stops[first:frame])
                first = frame

    def _is_staged(self, box: torch.Tensor) -> bool:
        return 0 <= box.data_ptr() - self._arenas[0].data_ptr() < len(self._arenas[0])

    def _add_chunk(self, box: torch.Tensor, starts: np.ndarray, stops: np.ndarray) -> None:
        # NumPy would forbid live storage to be resized, so it sees that through a borrowed pointer.
        memories = self._arenas if self._is_staged(box) else [borrowed(box).view(torch.uint8)]
        offset = int(starts[0]) - memories[0].data_ptr()
        nbytes = int(stops[-1] - starts[0])
        dtype = word_type(box.itemsize)
        words = [memory[offset : offset + nbytes].view(dtype) for memory in memories]
        chunk = Chunk(words, (starts - starts[0]) // dtype.itemsize, (stops - starts[0]) // dtype.itemsize, self.nbytes)
        self.chunks.append(chunk)
        self._places += [(chunk, index) for index in range(len(starts))]
        self.nbytes += aligned(nbytes)

    def find(self, boxes: np.ndarray, parts: np.ndarray) -> list[int] | None:
        """The frames that are these parts of these boxes of the manifest, unless one does not exist."""
        if len(boxes) != len(parts) or (boxes >= len(self._listed)).any():
            return None
        sources = self._listed[boxes]
        if (parts >= self._frame_counts[sources]).any():
            return None
        return list((self._first_frames[sources] + parts).tolist())

    def frame(self, buffer: int, frame: int) -> torch.Tensor:
        """A frame's words in a buffer."""
        chunk, index = self._places[frame]
        return chunk.words[buffer][chunk.starts[index] : chunk.stops[index]]

    def sample(self, buffer: int, places: int = 64, each: int = 256) -> torch.Tensor:
        """Words from all over a buffer, always from the same positions."""
        ends = [chunk.base_start for chunk in self.chunks[1:]]
        picked = np.searchsorted(ends, (np.arange(places) + 0.5) * self.nbytes / places)
        samples = []
        for place, index in enumerate(picked.tolist()):
            words = self.chunks[index].words[buffer]
            step = len(words) // each | 1
            samples.append(words[place % step :: step][:each].to(torch.int16))
        return torch.cat(samples).cpu()
