"""A version as a stream of whole tensors, for a process that passes them on and has no room for a model."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import torch

from mx_plugins.errors import ConfigError
from mx_plugins.protocol.timing import LONG_POLL, Deadline
from mx_plugins.subscribe.buckets import Bucket, make_buckets
from mx_plugins.subscribe.catalog import Catalog
from mx_plugins.subscribe.receiver import Receiver, Request
from mx_plugins.subscribe.session import Session
from mx_plugins.subscribe.spill import Spill
from mx_plugins.transport.memory import work_beside


class _Reader:
    """Reads versions of one layout, bucket by bucket. It belongs to the receiver's thread."""

    def __init__(self, catalog: Catalog, bucket_bytes: int, device: torch.device, delta_dir: str) -> None:
        if device.type == "cuda":
            work_beside(device)
        self._layout = (catalog.specs, catalog.ties)
        self.buckets = make_buckets(catalog, bucket_bytes, pinned=device.type == "cuda")
        self.spill = Spill(delta_dir, [len(bucket.memory) for bucket in self.buckets])
        self._portions = [bucket.portion for bucket in self.buckets]

    def fits(self, catalog: Catalog) -> bool:
        return self._layout == (catalog.specs, catalog.ties)

    def snapshot_number(self, session: Session) -> int:
        """Filling nothing asks a rank which snapshot the version is."""
        session.fill_portions(self._portions, [], lambda _: None)
        return session.deltas.snapshot.number if session.deltas.snapshot else 0

    def read(self, session: Session, number: int) -> None:
        """Fill a bucket, and have the ranks vouch for it. Its memory holds another bucket, which is no base."""
        route = session.peers.portion_routes(session.tables()[0].header.transport, self._portions)[number]
        base = self.spill.load(number, self.buckets[number].memory) if _takes_deltas(session) else None
        if base:
            route.landing.uninstall()
        route.to_scratch.base = base
        route.to_slices.base = base
        session.fill_portions(self._portions, [number], lambda _: None)


def _takes_deltas(session: Session) -> bool:
    peers = session.peers
    return peers.gauge.most_changed(session.tables()[0].header.deltas, same_host=peers.on_this_host) > 0


class Streamer:
    """Reads one model's versions in two buckets of host memory. Use it from one thread at a time.

    Args:
        model_name: As the trainer gave it.
        server_url: The control plane's address.
        timeout: Seconds for the wait for a version, for reading each bucket, and for the caller's work on each.
        bucket_bytes: The most that a bucket holds, unless one tensor has more.
        device: Where the caller copies the tensors to.
        delta_dir: Where the last version is kept while deltas pay. By default, the temporary directory.
    """

    def __init__(
        self,
        model_name: str,
        server_url: str | None,
        *,
        timeout: float,
        bucket_bytes: int,
        device: torch.device,
        delta_dir: str | None = None,
    ) -> None:
        self._delta_dir = os.path.expanduser(delta_dir or tempfile.gettempdir())
        if not os.path.isdir(self._delta_dir):
            raise ConfigError(f"delta_dir must be a folder on this reader's host, and {delta_dir!r} is not")
        self._bucket_bytes = bucket_bytes
        self._device = device
        self._receiver = Receiver(model_name, server_url, timeout)
        self._reader: _Reader | None = None
        self._stream: Stream | None = None

    def start(self, min_step: int | None = None, after: int = 0) -> "Stream":
        """Begin to read the newest version in the background. It ends the stream before.

        Args:
            min_step: Wait for this step or a later one.
            after: Wait for a later snapshot than the one of this number, which is the trainer's `stats.version`.
        """
        if self._stream:
            self._stream.close()
        self._stream = Stream(self._receiver, self._receiver.request(min_step), partial(self._read, after))
        return self._stream

    def _read(self, after: int, session: Session, hand_over: Callable[[Bucket], None]) -> bool:
        """Returns False, having read nothing, for a version that is too old."""
        catalog = session.catalog()
        if self._reader is None or not self._reader.fits(catalog):
            self._drop_reader()
            self._reader = _Reader(catalog, self._bucket_bytes, self._device, self._delta_dir)
        reader = self._reader
        if after and reader.snapshot_number(session) <= after:
            return False
        saved = False
        for number, bucket in enumerate(reader.buckets):
            reader.read(session, number)
            hand_over(bucket)
            if session.deltas.snapshot and _takes_deltas(session):
                reader.spill.save(number, bucket.memory, session.deltas.snapshot)
                saved = True
        if not saved:
            reader.spill.clear()
        return True

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.spill.clear()
        self._reader = None

    def close(self) -> None:
        self._receiver.close()
        self._drop_reader()


class Stream:
    """One version on its way. Every bucket that it gives is of that version; an error may come after some of them."""

    def __init__(
        self, receiver: Receiver, request: Request, read: Callable[[Session, Callable[[Bucket], None]], bool]
    ) -> None:
        self._receiver = receiver
        self._request = request
        self._read = read
        self._arrived: SimpleQueue[Bucket] = SimpleQueue()
        self._begin(request)

    def _begin(self, request: Request) -> None:
        self._job = self._receiver.fetch_job(request, lambda session: self._read(session, self._hand_over))
        self._receiver.start(self._job)

    def _hand_over(self, bucket: Bucket) -> None:
        """Returns once the caller has taken it, and so is done with the memory that the next one needs."""
        self._job.begin_wait("the stream's consumer to ask for more tensors")
        self._job.on_caller(lambda: self._arrived.put(bucket), Deadline(self._request.read_seconds))

    def next_bucket(self) -> dict[str, torch.Tensor]:
        """Wait for more tensors, which are views that last until the next call. There are none at the end.

        Raises:
            WaitTimeout: No such version came in time.
            PullError: The version could not be read.
        """
        while self._arrived.empty():
            if self._job.wait(LONG_POLL) and self._arrived.empty():
                if self._receiver.install(self._job.take(), lambda received: received.value):
                    return {}
                self._begin(replace(self._request, newer=True))
        return self._arrived.get().tensors

    def close(self) -> None:
        """Stop reading, and give the version up. Any thread may call it."""
        self._job.cancel()
