"""The few collectives that publishing needs.

They run on a gloo group of our own, so they never touch the training stream or the order of the job's collectives.
An error on one rank is raised on all of them. Messages are MessagePack: nothing is unpickled.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

T = TypeVar("T")
U = TypeVar("U")

_ERRORS = {kind.__name__: kind for kind in (ConfigError, LayoutError, MismatchError, PublishError, WaitTimeout)}
_DECISION_BYTES = 8192


class CollectiveError(MxError):
    """The ranks have lost touch with each other, so the job cannot go on."""


class _Result(msgspec.Struct, array_like=True):
    value: msgspec.Raw
    kind: str = ""
    error: str = ""

    @classmethod
    def of(cls, action: Callable[[], object]) -> tuple["_Result", Exception | None]:
        try:
            return cls(msgspec.Raw(msgspec.msgpack.encode(action()))), None
        except Exception as error:
            return cls(msgspec.Raw(b"\xc0"), type(error).__name__, describe(error)[:1500]), error

    def unwrap(self, kind: Any, cause: Exception | None) -> Any:
        if self.kind:
            raise _ERRORS.get(self.kind, MxError)(self.error) from (None if isinstance(cause, MxError) else cause)
        return msgspec.msgpack.decode(self.value, type=kind)


class Ranks:
    """The ranks of a process group, or this process alone. Constructing it and calling it are collective."""

    def __init__(self, group: dist.ProcessGroup | None, host: str, timeout: float) -> None:
        group = group or (dist.group.WORLD if dist.is_initialized() else None)
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self._timeout = timeout
        self._sending: dist.Work | None = None
        self._gloo: Any = None
        if group and self.size > 1:
            store = group.get_group_store()
            store = dist.PrefixStore(f"mx_plugins/{store.add(f'mx_plugins/count/{self.rank}', 1)}", store)
            self._check_hosts(store, host)
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            # The default device listens wherever the host's name points, even in a job that is all on loopback.
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
            # Long enough for rank 0 to run out its own wait and say so.
            options._timeout = timedelta(seconds=2 * timeout + 10)
            with self._waiting_for("the other ranks"):
                self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, options)

    def _check_hosts(self, store: dist.Store, host: str) -> None:
        keys = [f"host/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], f"{socket.gethostname()} {host}")
        try:
            store.wait(["verdict"] if self.rank else keys, timedelta(seconds=self._timeout))
        except RuntimeError:
            late = listing(rank for rank, key in enumerate(keys) if not store.check([key]))
            raise WaitTimeout(f"waited {self._timeout:g} s for these ranks to call bind: {late}") from None
        if self.rank == 0:
            names, hosts = zip(*(value.decode().rsplit(" ", 1) for value in store.multi_get(keys)), strict=True)
            store.set(
                "verdict", listing(sorted(set(names))) if len(set(names)) > 1 and any(map(is_loopback, hosts)) else ""
            )
        if spread := store.get("verdict").decode():
            raise ConfigError(
                f"this job runs on several hosts ({spread}), but its control plane is on loopback; start one with "
                "`mx-plugins serve --host ADDRESS` and set server_url to an address that every host can reach"
            )

    @contextmanager
    def _waiting_for(self, who: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise CollectiveError(f"rank {self.rank} gave up waiting for {who}: {error}") from None

    def lead(self, decide: Callable[[], T], kind: Any) -> T:
        """Rank 0 calls `decide`; all ranks get its small result in one broadcast, which rank 0 does not wait for."""
        if self.size == 1:
            return decide()
        result, cause = _Result.of(decide) if self.rank == 0 else (None, None)
        message = bytearray(msgspec.msgpack.encode(result))
        message[:0] = len(message).to_bytes(4, "big")
        message = message.ljust(_DECISION_BYTES, b"\0")
        with self._waiting_for("rank 0" if self.rank else "the other ranks"):
            self._finish_sending()
            self._sending = self._gloo.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0)
            if self.rank:
                self._finish_sending()
        data = message[4 : 4 + int.from_bytes(message[:4], "big")]
        return msgspec.msgpack.decode(data, type=_Result).unwrap(kind, cause)

    def _finish_sending(self) -> None:
        work, self._sending = self._sending, None
        if work is not None:
            work.wait()

    def exchange(self, offer: Callable[[], T], offer_kind: Any, decide: Callable[[list[T]], list[U]], kind: Any) -> U:
        """Every rank calls `offer`; rank 0 turns the offers into one answer for each rank."""
        own, cause = _Result.of(offer)
        if self.rank:
            self._send(0, own)
            return self._receive(0).unwrap(kind, cause)
        results = [own, *(self._receive(rank) for rank in range(1, self.size))]
        if failed := [rank for rank, result in enumerate(results) if result.kind]:
            outcome = results[failed[0]]
            if len(failed) < self.size:
                outcome.error = f"on rank {failed[0]}: {outcome.error}"
        else:
            outcome, cause = _Result.of(lambda: decide([result.unwrap(offer_kind, None) for result in results]))
        answers = (
            [outcome] * self.size if outcome.kind else [_Result(raw) for raw in outcome.unwrap(list[msgspec.Raw], None)]
        )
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
        self._sending = self._gloo = None
