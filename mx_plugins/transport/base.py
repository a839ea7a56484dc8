"""What a data plane must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mx_plugins.errors import PullError


class Batch(NamedTuple):
    """Reads from one peer's device to one of ours."""

    peer: str
    peer_metadata: bytes
    peer_memory: str
    """"DRAM" or "VRAM"."""
    peer_device: int
    device: torch.device
    spans: np.ndarray
    """Rows of remote address, local address and length."""


class ReadError(PullError):
    """One peer could not be read. The reader then closes its transport, and tries a mirror if there is one."""

    def __init__(self, peer: str, reason: str) -> None:
        super().__init__(reason)
        self.peer = peer


class Transport(ABC):
    """One process's end of a data plane. A trainer rank calls `serve`, and a reader the other methods."""

    @classmethod
    def unavailable(cls) -> str | None:
        """Why it cannot work on this machine, if it cannot."""
        return None

    def __init__(self, host: str) -> None:
        """Listen, if at all, only on `host`: this machine's address on the route to the control plane."""
        self.host, self.description = host, type(self).__name__

    @abstractmethod
    def serve(self, tensors: Sequence[torch.Tensor]) -> tuple[str, bytes]:
        """Let peers read these tensors' storage until `close`. Returns a name never used before, and metadata."""

    def is_serving(self) -> bool:
        """Asked every few seconds. If new peers can no longer connect, the rank closes this and makes another."""
        return True

    def register(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Reads will land in these tensors' storage. Returns what `deregister` takes."""
        return None

    def deregister(self, registration: Any) -> None:
        return None

    def prepare(self, batches: Sequence[Batch]) -> Any:
        """Returns a transfer, which is read many times and then released."""
        return batches

    def release(self, transfer: Any) -> None:
        return None

    @abstractmethod
    def read(self, transfer: Any, waiting: Callable[[str], None]) -> None:
        """Return once every byte has landed, or raise `ReadError`.

        While a peer keeps it waiting, call `waiting(peer)` at least once a second. That raises when time is up.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop serving. After this returns, no read may still write to memory."""
