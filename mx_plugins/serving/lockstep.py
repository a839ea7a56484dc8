"""Workers that each run the update loop themselves, in step: as they start, or when one script drives each of them."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from mx_plugins.errors import MxError
from mx_plugins.serving.coverage import reach
from mx_plugins.serving.replica import Replica
from mx_plugins.serving.server import Answer, Server, State, Version, raise_faults
from mx_plugins.serving.settings import ServerSettings
from mx_plugins.serving.updater import Update, Updater

T = TypeVar("T")

Gather = Callable[[Any], list[Any]]
"""A collective of the engine's: each worker gives a value, and gets them all, in order of rank."""


def everywhere(gather: Gather, action: Callable[[], T]) -> T:
    """Call `action` on each worker. If it raises on any, this raises on all."""
    try:
        result = action()
    except Exception as error:
        try:
            raise_faults(gather(Answer.of(error)))
        except MxError as shared:
            raise shared from (None if isinstance(error, MxError) else error)
    else:
        raise_faults(gather(Answer()))
    return result


class Lockstep(Server):
    """Joins each process's part of a server into one, so that all of them take the same decisions.

    Args:
        part: This process's workers.
        gather: Among the processes.
        leads: True in the first of them, which chooses the versions and speaks to the trainer.
    """

    def __init__(self, part: Server, gather: Gather, *, leads: bool) -> None:
        self.name = part.name
        self.reports = leads
        self._part = part
        self._gather = gather

    def choose(self, pick: Callable[[], Version | None]) -> Version | None:
        own = everywhere(self._gather, pick if self.reports else lambda: None)
        return self._gather(own)[0]

    def state(self) -> State:
        return State.combined(self._gather(self._part.state()))

    def prefetch(self, version: Version) -> None:
        self._part.prefetch(version)

    def poll(self) -> list[Answer]:
        return [answer for answers in self._gather(self._part.poll()) for answer in answers]

    def pause(self, mode: str) -> bool:
        return all(self._gather(self._part.pause(mode)))

    def install(self, version: Version) -> list[Answer]:
        return [answer for answers in self._gather(self._part.install(version)) for answer in answers]

    def resume(self) -> None:
        self._part.resume()


class _Starting(Server):
    """A worker that has no weights yet, and nothing to pause."""

    def __init__(self, name: str, replica: Replica, gather: Gather) -> None:
        self.name = name
        self._replica = replica
        self._gather = gather
        self._placed = False

    def state(self) -> State:
        return State(version=None, whole=False)

    def prefetch(self, version: Version) -> None:
        replica = self._replica
        if not self._placed:
            specs = everywhere(self._gather, lambda: replica.describe(version))
            placement = everywhere(self._gather, lambda: replica.model.place(specs))
            reaches = self._gather(reach(placement, specs))
            everywhere(self._gather, lambda: replica.adopt(specs, placement, reaches))
            self._placed = True
        replica.prefetch(version)

    def poll(self) -> list[Answer]:
        return [self._replica.poll()]

    def pause(self, mode: str) -> bool:
        return True

    def install(self, version: Version) -> list[Answer]:
        return [self._replica.install(version)]

    def resume(self) -> None:
        pass


def load_first_version(name: str, replica: Replica, settings: ServerSettings, gather: Gather, *, leads: bool) -> Update:
    """Wait for a trainer, plan for its tensors, and load the same version on every worker. Each of them calls this.

    Args:
        name: How `mx-plugins status` shows the server while it loads.
        replica: This worker's.
        settings: The server's.
        gather: Among the workers that hold the model together.
        leads: True on the first of them.

    Raises:
        LayoutError: The version does not fit the model.
    """
    server = Lockstep(_Starting(name, replica, gather), gather, leads=leads)
    with closing(Updater(server, settings, counted=False)) as updater:
        return updater.update()
