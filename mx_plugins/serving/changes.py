"""Writing only the values that differ, so that a pause after a delta is as short as the delta is small.

The changes are found while the model serves, by comparing its weights with the prefetched version, which is already
proved. So they are right whatever the weights hold: an older version, another run's, or something that a user wrote.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch

from mx_plugins.delta.codec import find_on_host
from mx_plugins.transport.memory import Copies, at_address, borrowed, reader_stream

MOST_CHANGED = 0.1
"""Of a view's values. Beyond that it is copied whole."""
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Pair = tuple[torch.Tensor, torch.Tensor]
"""A view of a weight, and the values that it is to get."""


class ChangedValues:
    """One version's changes. One thread calls `find`; the model's calls the rest.

    Args:
        keeps: Whether a view's memory stays as it is from now until `write`.
    """

    def __init__(self, keeps: Callable[[torch.Tensor], bool]) -> None:
        self._keeps = keeps
        self._lock = threading.Lock()
        self._abandoned = False
        self._scatters: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        """For each storage: its words, and in host memory the positions and the values to put there."""
        self._whole: Copies | None = None

    def abandon(self) -> None:
        """The weights may be about to change or to be unmapped. Once this returns, they are no longer looked at."""
        self._abandoned = True
        with self._lock:
            self._scatters = []

    @torch.inference_mode()
    def find(self, pairs: Sequence[Pair], device: torch.device) -> None:
        """On a GPU it works on a stream of its own, one view at a time."""
        found: dict[tuple[int, int, torch.dtype], list[Pair]] = defaultdict(list)
        whole = []
        with reader_stream(device):
            for view, values in pairs:
                with self._lock:
                    if self._abandoned:
                        return
                    changes = None
                    if view.itemsize in _BITS and self._keeps(view):
                        with suppress(torch.OutOfMemoryError):  # A whole copy takes none.
                            changes = _compare(view, values)
                if changes is None:
                    whole.append((view, values))
                elif len(changes[0]):
                    storage = view.untyped_storage()
                    found[storage.data_ptr(), storage.nbytes(), _BITS[view.itemsize]].append(changes)
        for (address, nbytes, dtype), parts in found.items():
            words = at_address(address, nbytes // dtype.itemsize, dtype, device)
            positions, values = map(torch.cat, zip(*parts, strict=True))
            narrow = device.type == "cuda" and len(words) < 1 << 31  # They cross the bus in the pause.
            self._scatters.append((words, positions.int() if narrow else positions, values))
        self._whole = Copies(whole)

    @torch.inference_mode()
    def write(self) -> bool:
        """Write the changes, on the current stream, once. Returns false if everything must be copied instead."""
        if self._abandoned or self._whole is None:
            return False
        scatters = self._scatters
        self.abandon()
        for words, positions, values in scatters:
            if words.is_cpu:
                words.numpy()[positions.numpy()] = values.numpy()  # Twice as fast as torch.
            else:
                words[positions.to(words.device)] = values.to(words.device)
        self._whole.run()
        return True


def _compare(view: torch.Tensor, values: torch.Tensor) -> Pair | None:
    """Where in its storage a view differs from some values, and the bits to put there, unless that is too often."""
    live = view.contiguous().view(-1).view(_BITS[view.itemsize])
    wanted = values.to(view.device).to(view.dtype).contiguous().view(-1).view(live.dtype)
    if view.is_cpu:
        found, bits = map(torch.from_numpy, find_on_host(borrowed(live).numpy(), borrowed(wanted).numpy()))
        if len(found) > MOST_CHANGED * len(live):
            return None
    else:
        differs = live != wanted
        if int(differs.count_nonzero()) > MOST_CHANGED * len(live):
            return None
        found = differs.nonzero().view(-1)
        bits = wanted[found].cpu()
        found = found.cpu()
    if not view.is_contiguous():
        found = torch.from_numpy(np.stack(np.unravel_index(found.numpy(), view.shape), 1) @ np.array(view.stride()))
    return found + view.storage_offset(), bits
