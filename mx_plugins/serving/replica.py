"""One worker's weights, as a follower's: reading the next version while they serve, and swapping it in."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from mx_plugins.errors import MxError, PullError
from mx_plugins.layout.box import Shape
from mx_plugins.layout.bulk import paused_gc
from mx_plugins.serving.batches import Batch, Batcher
from mx_plugins.serving.changes import ChangedValues
from mx_plugins.serving.coverage import Contract
from mx_plugins.serving.model import Model, Placement, Specs
from mx_plugins.serving.server import Answer, Version
from mx_plugins.serving.settings import ServerSettings
from mx_plugins.subscribe.landing import Landing
from mx_plugins.subscribe.receiver import Received, Receiver, Request
from mx_plugins.subscribe.run_client import Offer
from mx_plugins.subscribe.session import Session
from mx_plugins.subscribe.traffic import Traffic
from mx_plugins.subscribe.worker import Job
from mx_plugins.transport.memory import work_beside

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class _Prefetched:
    """A version that is proved to fit and, unless `prefetch` is off, has arrived."""

    version: Version
    batches: list[Batch]
    landings: list[Landing]
    skipped: list[str]


class Replica:
    """Lives in a worker. Call it between the model's steps, on their thread; it reads on a thread of its own.

    Args:
        model: The engine's hooks.
        settings: The server's.
    """

    def __init__(self, model: Model, settings: ServerSettings) -> None:
        self.model = model
        self.version: Version | None = None
        """What the weights hold, unless they hold nothing whole."""
        self._settings = settings
        self._direct = settings.prefetch == "off"
        self._receiver = Receiver(settings.model_name, settings.server_url, settings.timeout)
        self._device: torch.device
        self._contract: Contract
        self._batcher: Batcher
        self._job: Job[Received[_Prefetched]] | None = None
        self._prefetched: _Prefetched | None = None
        self._changes: ChangedValues | None = None
        """Of the version that was last prefetched, if its plain copies may be written sparsely."""
        self._traffic = Traffic()
        """Of the version that was last prefetched."""
        self._answer = Answer()
        """To the last `prefetch`, once its job has ended."""

    def describe(self, version: Version) -> Specs:
        """A version's tensors, for `Model.place`."""
        return self._in_session(version, lambda session: session.catalog().specs)

    def adopt(self, specs: Specs, placement: Placement, reaches: Sequence[Mapping[str, Shape]]) -> None:
        """Take a placement, before the first `prefetch`. The arguments are those of `Contract`."""
        self._contract = Contract(specs, placement, reaches)
        self._batcher = Batcher(placement, self._settings.prefetch)
        self._device = placement.device

    def prefetch(self, version: Version, *, compare: bool = False) -> None:
        """Start to check and read a version, and return at once. The weights are not written.

        Args:
            version: A READY one.
            compare: If it comes as a delta, find what differs from the weights, so that `install` writes only that.
                Call `stop_comparing` before anything else writes to them or unmaps them.
        """
        prefetched = self._prefetched
        if prefetched and prefetched.version == version and self._job is None and not self._direct:
            if not compare:
                self.stop_comparing()
            self._answer = self._success(prefetched)
            return
        self.stop_comparing()
        if self._job is not None:
            self._job.cancel()
            self._job = None
            self._prefetched = None  # That read may have overwritten it.
        changes = ChangedValues(self.model.keeps) if compare and not self._direct else None
        self._changes = changes
        self._job = self._receiver.fetch_job(
            self._request(version), lambda session: self._read(session, version, changes)
        )
        self._receiver.start(self._job)

    def stop_comparing(self) -> None:
        """The next `install` will write everything. On return, no other thread looks at the weights."""
        if self._changes:
            self._changes.abandon()
        self._changes = None

    def _read(self, session: Session, version: Version, changes: ChangedValues | None) -> _Prefetched:
        """On the reader's thread."""
        if self._device.type == "cuda":
            work_beside(self._device)
        catalog = session.catalog()
        skipped = self._contract.check(catalog.specs)
        self._prefetched = None  # Its bytes are about to be overwritten.
        with paused_gc():
            batches = self._batcher.batches(catalog.specs, catalog.ties)
        landings = session.prefetch_portions([batch.portion for batch in batches])
        if changes and session.deltas.traffic.bytes_patched:
            plain = [landing for batch, landing in zip(batches, landings, strict=True) if batch.plain]
            changes.find([pair for landing in plain for pair in landing.pairs], self._device)
        return _Prefetched(version, batches, landings, skipped)

    def poll(self) -> Answer:
        """How the last `prefetch` stands."""
        job = self._job
        if job is not None:
            if not job.done:
                return Answer(pending=True)
            self._job = None
            try:
                received = job.take()
                self._prefetched = received.value
                self._traffic = received.traffic
                self._answer = self._success(self._prefetched)
            except Exception as error:
                self._answer = Answer.of(error)
        return self._answer

    def _success(self, prefetched: _Prefetched, *, touched: bool = False) -> Answer:
        return Answer(touched=touched, traffic=self._traffic, skipped=prefetched.skipped)

    def install(self, version: Version) -> Answer:
        """Swap in a version that has been prefetched. The model must not run meanwhile, nor after a failure."""
        prefetched = self._prefetched
        if self._job is not None or prefetched is None or prefetched.version != version:
            return Answer.of(PullError(f"{version.version_id} has not been prefetched"))
        self.version = None
        changes = self._changes
        self._changes = None
        try:
            with paused_gc(), self.model.reloading():
                self._write(prefetched, plain_written=changes is not None and changes.write())
            self._synchronize()
        except Exception as error:
            if not isinstance(error, MxError):
                logger.exception("The swap to step %s failed", version.step)
            return Answer.of(error, touched=True)
        self.version = version
        return self._success(prefetched, touched=True)

    def _write(self, prefetched: _Prefetched, *, plain_written: bool) -> None:
        batches = prefetched.batches
        for_loader = [number for number, batch in enumerate(batches) if batch.whole]

        def whole_tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for number in for_loader:
                self._fill(prefetched, [number])
                for name, tensor in batches[number].whole.items():
                    yield name, tensor.clone()

        left = [number for number, batch in enumerate(batches) if not (batch.plain and plain_written)]
        self._fill(prefetched, [number for number in left if not batches[number].whole])
        if for_loader:
            self.model.load(whole_tensors())

    def _fill(self, prefetched: _Prefetched, numbers: Sequence[int]) -> None:
        batches = prefetched.batches
        if not self._direct:
            for number in numbers:
                prefetched.landings[number].install()
                batches[number].finish()
            return

        def filled(number: int) -> None:
            batches[number].finish()
            self._synchronize()

        self._synchronize()  # The transport knows nothing of streams.
        portions = [batch.portion for batch in batches]

        def fill(session: Session) -> Traffic:
            session.fill_portions(portions, numbers, filled)
            return session.deltas.traffic

        self._traffic = self._traffic.plus(self._in_session(prefetched.version, fill))

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _in_session(self, version: Version, action: Callable[[Session], T]) -> T:
        return self._receiver.peek(self._request(version), action)

    def _request(self, version: Version) -> Request:
        timeout = self._settings.timeout
        return Request(timeout, timeout, offer=Offer(version.version_id, version.run_id, version.step))

    def close(self) -> None:
        self.stop_comparing()
        self._receiver.close()
        self._prefetched = None
