"""Rank 0's calls to the ranks that serve slots. The usual publish needs none of them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from mx_plugins.protocol.control import CALL_TIMEOUT
from mx_plugins.protocol.rpc import SLOT, Client, RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.versions import Fault

AT_ONCE = 64
"""Connections, each of which takes a file descriptor."""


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
    """The ranks that are still at work."""


class RankCalls:
    """Asks every rank the same thing, many at a time."""

    def __init__(self, holders: Sequence[SlotHolder], secret: str) -> None:
        self._holders = holders
        self._secret = secret

    def staged(self, number: int, seconds: float) -> Answers:
        """Wait this long for the ranks to have copied and checked a snapshot."""
        deadline = Deadline(seconds)
        answers = Answers({}, [])
        for group in self._groups():
            self._ask(group, "Staged", {"number": number, "wait_seconds": deadline.left()}, answers)
        return answers

    def offer(self, number: int, version_id: str, buffer: int) -> dict[int, Fault]:
        """Have the ranks record their shards of a version, in this buffer."""
        answers = Answers({}, [])
        for group in self._groups():
            self._ask(group, "Offer", {"number": number, "version_id": version_id, "buffer": buffer}, answers)
        return answers.faults

    def _groups(self) -> list[Sequence[SlotHolder]]:
        return [self._holders[start : start + AT_ONCE] for start in range(0, len(self._holders), AT_ONCE)]

    def _ask(self, group: Sequence[SlotHolder], method: str, fields: Mapping[str, Any], answers: Answers) -> None:
        with ExitStack() as stack:
            clients = [stack.enter_context(closing(Client(SLOT, holder.endpoint))) for holder in group]
            # A rank may need two calls of its own to answer.
            calls = [client.start(method, 3 * CALL_TIMEOUT, secret=self._secret, **fields) for client in clients]
            for holder, call in zip(group, calls, strict=True):
                try:
                    reply = call.result()
                except RpcError as error:
                    answers.faults[holder.rank] = Fault(str(error))
                    continue
                if reply.error:
                    answers.faults[holder.rank] = Fault(reply.error, reply.lost)
                elif not reply.done:
                    answers.unfinished.append(holder.rank)
