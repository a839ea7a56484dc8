"""The few collectives that publishing needs.

They run on a gloo group of our own, so they never touch the training stream or the order of the job's collectives.
An error on any rank is raised on all, and names each that failed. Messages are MessagePack: nothing is unpickled.
"""

import copy
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from mx_plugins.errors import (
    ConfigError,
    LayoutError,
    MismatchError,
    MxError,
    PublishError,
    WaitTimeout,
    describe,
    listing,
)
from mx_plugins.protocol.address import is_loopback
from mx_plugins.protocol.timing import Deadline, Reminder
from mx_plugins.publish.blame import by_rank

T = TypeVar("T")
U = TypeVar("U")

_ERRORS = {kind.__name__: kind for kind in (ConfigError, LayoutError, MismatchError, PublishError, WaitTimeout)}
_ERROR_LENGTH = 16_000
_FRAME_BYTES = 1024
"""A broadcast has a size that all ranks know. A longer message takes a second one."""


class CollectiveError(MxError):
    """The ranks have lost touch with each other, so the job cannot go on."""


class _Result(msgspec.Struct, array_like=True):
    """A value, or the type and message of an error."""

    value: msgspec.Raw
    kind: str = ""
    error: str = ""

    @classmethod
    def of(cls, action: Callable[[], object]) -> tuple["_Result", Exception | None]:
        try:
            return cls(msgspec.Raw(msgspec.msgpack.encode(action()))), None
        except Exception as error:
            kind = next((name for name, known in _ERRORS.items() if isinstance(error, known)), MxError.__name__)
            return cls(msgspec.Raw(b"\xc0"), kind, describe(error)[:_ERROR_LENGTH]), error

    @classmethod
    def of_failures(cls, results: list["_Result"]) -> "_Result | None":
        """One error that carries every rank's, with the first one's type."""
        failed = {rank: result for rank, result in enumerate(results) if result.kind}
        if not failed:
            return None
        first = next(iter(failed.values()))
        messages = {rank: result.error for rank, result in failed.items()}
        if len(failed) < len(results):
            return cls(first.value, first.kind, f"on {by_rank(messages)}")
        others = {rank: message for rank, message in messages.items() if message != first.error}
        return cls(first.value, first.kind, f"{first.error}; on {by_rank(others)}" if others else first.error)

    def unwrap(self, kind: Any, cause: Exception | None) -> Any:
        if self.kind:
            raise _ERRORS.get(self.kind, MxError)(self.error) from (None if isinstance(cause, MxError) else cause)
        return msgspec.msgpack.decode(self.value, type=kind)


class Ranks:
    """The ranks of a process group, or this process alone. Constructing it and calling it are collective."""

    def __init__(self, group: dist.ProcessGroup | None, host: str, timeout: float, reminder: Reminder) -> None:
        group = group or (dist.group.WORLD if dist.is_initialized() else None)
        self.rank = group.rank() if group else 0
        self.size = group.size() if group else 1
        self._timeout = timeout
        self._reminder = reminder
        self._run_offer: Callable[[Callable[[], Any]], Any] = lambda offer: offer()
        self._sending: dist.Work | None = None
        self._gloo: Any = None
        if group and self.size > 1:
            store = group.get_group_store()
            store = dist.PrefixStore(f"mx_plugins/{store.add(f'mx_plugins/count/{self.rank}', 1)}", store)
            self._check_hosts(store, host)
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            # The default device listens wherever the host's name points, even in a job that is all on loopback.
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
            # Long enough for rank 0 to run out its own waits, for a kept checkpoint and then for a buffer, and say so.
            options._timeout = timedelta(seconds=2 * timeout + 10)
            with self._waiting_for("the other ranks"):
                self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, options)

    def _check_hosts(self, store: dist.Store, host: str) -> None:
        keys = [f"host/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], f"{socket.gethostname()} {host}")

        def late() -> str:
            absent = listing(rank for rank, key in enumerate(keys) if not store.check([key]))
            return f"these ranks to call bind: {absent}"

        # A store serves one call at a time, so a blocking wait would keep the reminder from asking who is late.
        with self._reminded(lambda: f"Still waiting for {late()}"):
            awaited = ["verdict"] if self.rank else keys
            if not any(store.check(awaited) for _ in Deadline(self._timeout).attempts(0.25)):
                raise WaitTimeout(f"waited {self._timeout:g} s for {late()}")
        if self.rank == 0:
            names, hosts = zip(*(value.decode().rsplit(" ", 1) for value in store.multi_get(keys)), strict=True)
            unreachable = len(set(names)) > 1 and any(map(is_loopback, hosts))
            store.set("verdict", listing(sorted(set(names))) if unreachable else "")
        if spread := store.get("verdict").decode():
            raise ConfigError(
                f"this job runs on several hosts ({spread}), but its control plane is on loopback; start one with "
                "`mx-plugins serve --host ADDRESS` and set server_url to an address that every host can reach"
            )

    def offering_through(self, run: Callable[[Callable[[], Any]], Any]) -> "Ranks":
        """These ranks, for exchanges whose offers `run` makes, such as on another thread."""
        self._finish_sending()
        ranks = copy.copy(self)
        ranks._run_offer = run
        return ranks

    def _reminded(self, message: Callable[[], str]) -> AbstractContextManager[None]:
        """Rank 1 speaks for all that wait for rank 0."""
        return self._reminder.during(message) if self.rank <= 1 else nullcontext()

    @contextmanager
    def _waiting_for(self, who: str) -> Iterator[None]:
        try:
            with self._reminded(lambda: f"Rank {self.rank} is still waiting for {who}"):
                yield
        except (AttributeError, RuntimeError) as error:  # The first is from a group that was closed meanwhile.
            raise CollectiveError(f"rank {self.rank} gave up waiting for {who}: {error}") from None

    def lead(self, decide: Callable[[], T], kind: Any) -> T:
        """Rank 0 calls `decide`; all ranks get its small result in one broadcast, which rank 0 does not wait for."""
        if self.size == 1:
            return decide()
        result, cause = _Result.of(decide) if self.rank == 0 else (None, None)
        data = msgspec.msgpack.encode(result)
        with self._waiting_for("rank 0" if self.rank else "the other ranks"):
            frame = self._broadcast(len(data).to_bytes(4, "big") + data, _FRAME_BYTES)
            length = int.from_bytes(frame[:4], "big")
            data = frame[4 : 4 + length] if 4 + length <= _FRAME_BYTES else self._broadcast(data, length)
        return msgspec.msgpack.decode(data, type=_Result).unwrap(kind, cause)

    def _broadcast(self, data: bytes, size: int) -> bytes:
        message = bytearray(data[:size].ljust(size, b"\0"))
        self._finish_sending()
        self._sending = self._gloo.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0)
        if self.rank:
            self._finish_sending()
        return bytes(message)

    def all_true(self, own: bool) -> bool:
        """Whether every rank passed True."""
        if self.size == 1:
            return own
        dissent = torch.tensor([not own], dtype=torch.int32, device="cpu")
        with self._waiting_for("the other ranks"):
            self._gloo.allreduce([dissent]).wait()
        return not dissent.item()

    def _finish_sending(self) -> None:
        work = self._sending
        self._sending = None
        if work is not None:
            work.wait()

    def exchange(self, offer: Callable[[], T], offer_kind: Any, decide: Callable[[list[T]], list[U]], kind: Any) -> U:
        """Every rank calls `offer`; rank 0 turns the offers into one answer for each rank."""
        own, cause = _Result.of(lambda: self._run_offer(torch.no_grad()(offer)))
        if self.rank:
            self._send(0, own)
            return self._receive(0).unwrap(kind, cause)
        results = [own, *(self._receive(rank) for rank in range(1, self.size))]
        outcome = _Result.of_failures(results)
        if outcome is None:
            outcome, cause = _Result.of(lambda: decide([result.unwrap(offer_kind, None) for result in results]))
        if outcome.kind:
            answers = [outcome] * self.size
        else:
            answers = [_Result(raw) for raw in outcome.unwrap(list[msgspec.Raw], None)]
        for rank in range(1, self.size):
            self._send(rank, answers[rank])
        return answers[0].unwrap(kind, cause)

    def together(self, action: Callable[[], None]) -> None:
        """Every rank calls `action`, and none returns until all have succeeded."""
        self.exchange(action, None, lambda results: results, None)

    def _send(self, rank: int, result: _Result) -> None:
        data = bytearray(msgspec.msgpack.encode(result))
        with self._waiting_for(f"rank {rank}"):
            for part in (bytearray(len(data).to_bytes(8, "big")), data):
                self._gloo.send([torch.frombuffer(part, dtype=torch.uint8)], rank, 0).wait()

    def _receive(self, rank: int) -> _Result:
        def receive(size: int) -> bytearray:
            data = bytearray(size)
            self._gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
            return data

        with self._waiting_for(f"rank {rank}"):
            return msgspec.msgpack.decode(receive(int.from_bytes(receive(8), "big")), type=_Result)

    def close(self) -> None:
        self._sending = None
        self._gloo = None
