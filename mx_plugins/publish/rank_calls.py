"""Rank 0's calls to the ranks that serve slots. The usual publish needs none of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mx_plugins.protocol import run_pb2
from mx_plugins.protocol.control import CALL_TIMEOUT
from mx_plugins.protocol.rpc import SLOT, Client, RpcError
from mx_plugins.publish.versions import Fault


class SlotHolder(NamedTuple):
    """A rank that serves a slot."""

    rank: int
    slot_id: str
    worker_id: str
    endpoint: str


class Answers(NamedTuple):
    """What the ranks said."""

    faults: dict[int, Fault]
    unfinished: list[int]
    """The ranks that are still at work, or could not be asked."""


class RankCalls:
    """Asks every rank the same thing at once. Each connection is made at the first need, and kept."""

    def __init__(self, holders: Sequence[SlotHolder], secret: str) -> None:
        self._holders = holders
        self._secret = secret
        self._clients: dict[int, Client] = {}

    def staged(self, number: int, seconds: float) -> Answers:
        """Wait this long for the ranks to have copied and checked a snapshot."""
        answers = Answers({}, [])
        for rank, reply in self._ask("Staged", seconds + CALL_TIMEOUT, number=number, wait_seconds=seconds):
            if isinstance(reply, RpcError) or not reply.done:
                answers.unfinished.append(rank)
            elif reply.error:
                answers.faults[rank] = Fault(reply.error)
        return answers

    def offer(self, number: int, version_id: str, buffer: int) -> dict[int, Fault]:
        """Have the ranks record their shards of a version, in this buffer. Each may need two calls of its own."""
        faults = {}
        for rank, reply in self._ask("Offer", 3 * CALL_TIMEOUT, number=number, version_id=version_id, buffer=buffer):
            if isinstance(reply, RpcError):
                faults[rank] = Fault(str(reply), lost=True)
            elif reply.error:
                faults[rank] = Fault(reply.error, reply.lost)
        return faults

    def _ask(self, method: str, timeout: float, **fields: Any) -> Iterator[tuple[int, run_pb2.RankReply | RpcError]]:
        if not self._clients:
            self._clients = {holder.rank: Client(SLOT, holder.endpoint) for holder in self._holders}
        calls = {
            rank: client.start(method, timeout, secret=self._secret, **fields) for rank, client in self._clients.items()
        }
        for rank, call in calls.items():
            try:
                yield rank, call.result()
            except RpcError as error:
                yield rank, error

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
