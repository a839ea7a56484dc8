"""What the update loop needs of an inference server, and the plain values that pass between the two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, Self

import msgspec

from mx_plugins.errors import LayoutError, MxError, PullError, WaitTimeout, describe
from mx_plugins.subscribe.traffic import Traffic

Fault = Literal["refused", "unreadable", "late", "other"]
_ERRORS: dict[Fault, type[MxError]] = {
    "refused": LayoutError,
    "unreadable": PullError,
    "late": WaitTimeout,
    "other": MxError,
}


class Version(msgspec.Struct, frozen=True):
    """One step of one run."""

    version_id: str
    run_id: str
    step: int

    @property
    def label(self) -> str:
        """As a server's responses show it."""
        return f"{self.step}@{self.run_id}"


class Answer(msgspec.Struct, frozen=True):
    """One worker's. Errors travel as values, since engines stop collecting answers at the first exception."""

    pending: bool = False
    """It is still reading, or it was left alone because the server sleeps."""
    fault: Fault | None = None
    error: str = ""
    touched: bool = False
    """It has written to its weights."""
    traffic: Traffic = Traffic()
    """What the version has taken so far. Without a prefetch, most of that comes with the install."""
    skipped: Sequence[str] = ()
    """The version's tensors that the model has no place for."""

    @classmethod
    def of(cls, error: Exception, *, touched: bool = False) -> Self:
        fault: Fault = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "other")
        return cls(fault=fault, error=describe(error), touched=touched)


def raise_faults(answers: Sequence[Answer]) -> None:
    """If any worker failed, raise an error of the gravest kind among theirs that names every cause."""
    failed = [answer for answer in answers if answer.fault]
    if not failed:
        return
    faults = {answer.fault for answer in failed}
    kind = next(_ERRORS[fault] for fault in ("refused", "other", "unreadable", "late") if fault in faults)
    raise kind("; ".join(dict.fromkeys(answer.error for answer in failed)))


class State(msgspec.Struct, frozen=True):
    """A server as a whole."""

    version: Version | None
    """What every worker holds. None if they differ, or are not `whole`."""
    whole: bool = True
    """False if it cannot serve until the next swap: one failed halfway, or a sleep has discarded the weights."""
    asleep: bool = False
    """Someone else has paused it or put it to sleep."""

    @classmethod
    def combined(cls, parts: Sequence["State"]) -> Self:
        versions = {part.version for part in parts}
        return cls(
            version=versions.pop() if len(versions) == 1 else None,
            whole=all(part.whole for part in parts),
            asleep=any(part.asleep for part in parts),
        )


class Server(ABC):
    """The workers that move from version to version together. Each has a `Replica`, and a method goes to them all."""

    name: str
    """How `mx-plugins status` shows it."""
    reports = True
    """Whether this process speaks to the trainer for the server."""
    remote = False
    """It is driven from outside, so it may be down, and its pause may outlast many steps."""

    def choose(self, pick: Callable[[], Version | None]) -> Version | None:
        """Call `pick`. A server that several processes drive calls it in one, and gives them all its result."""
        return pick()

    @abstractmethod
    def state(self) -> State:
        """It is asked every few seconds, so it must not disturb the workers."""

    @abstractmethod
    def prefetch(self, version: Version) -> None:
        """Have each worker start to check and read a version, while it goes on serving."""

    @abstractmethod
    def poll(self) -> list[Answer]:
        """How each worker's `prefetch` stands."""

    @abstractmethod
    def pause(self, mode: str) -> bool:
        """Stop between two steps, queue new requests, and clear the caches. Returns False if the server sleeps."""

    @abstractmethod
    def install(self, version: Version) -> list[Answer]:
        """Have each worker swap in what it has prefetched, and label tokens with this version from now on."""

    @abstractmethod
    def resume(self) -> None:
        """Undo `pause`, but not anyone else's. It is harmless on a server that `pause` has not stopped."""
