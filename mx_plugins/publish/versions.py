"""The records that rank 0 keeps of snapshots and versions. They are plain data, which only the coordinator changes."""

import time
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from mx_plugins.errors import MxError


class Reason(Enum):
    """Why a publish is made, which decides what it waits for."""

    START = auto()
    """The fresh or resumed weights of an engine's job. They are not trained yet."""
    STEP = auto()
    """A training step. It is skipped if it would have to wait for a reader or for the control plane."""
    REQUIRED_STEP = auto()
    """A step that waits for both."""
    CHECKPOINT = auto()
    """A saved step, unless it is published already. It waits for readers, and briefly for the control plane."""
    FINAL = auto()
    """The job's last weights, unless they are published already. It waits for both."""

    @property
    def repeats_a_step(self) -> bool:
        return self in (Reason.CHECKPOINT, Reason.FINAL)


class Request(NamedTuple):
    """One publish, as every rank is asked for it."""

    step: int
    reason: Reason
    driver_version: str | None = None
    """The id of an orchestrator's version, to fill in place of one of the run's own."""
    problem: MxError | None = None
    """What is wrong with this rank's call. It still takes part, since the other ranks' calls may be right."""
    saved: bool = False
    """A loop of the user's own has saved this step."""

    @property
    def is_checkpoint(self) -> bool:
        return self.saved or self.reason is Reason.CHECKPOINT


@dataclass(frozen=True)
class Snapshot:
    """One copy of the weights. It usually has one version, and gets another if that one is lost while still wanted."""

    number: int
    step: int
    taken: float = field(default_factory=time.monotonic)


class State(Enum):
    """A version's life. It moves down this list, and may skip states."""

    COPYING = auto()
    """Rank 0's own copy has not completed. On a GPU that lasts until the end of the step."""
    STAGING = auto()
    """The ranks are recording their shards."""
    UNOFFERED = auto()
    """The ranks will record their shards when the keeper asks them to."""
    FAILING = auto()
    """A rank has failed, and the keeper is asking the others whether they did too."""
    READY = auto()
    WITHDRAWN = auto()
    """Readers are no longer given it, but the control plane has yet to be told."""
    RETIRED = auto()
    """It takes no new lease."""
    LEASED = auto()
    """It is retired, and had a lease at the last look."""
    FREED = auto()
    """No lease is left, so its buffer may be overwritten."""


PENDING = (State.COPYING, State.STAGING, State.UNOFFERED, State.FAILING)
UNFREED = (State.WITHDRAWN, State.RETIRED, State.LEASED)


class Retirer(Enum):
    """Who decides when a READY version is retired."""

    RUN = auto()
    """It is retired once a later one is READY."""
    DRIVER = auto()
    """An orchestrator created it, and will release it."""
    NOBODY = auto()
    """It was released, and is retired as soon as no reader is about to lease it."""


class Fault(NamedTuple):
    """Why one rank did not stage its slot."""

    message: str
    lost: bool = False
    """A call failed, and nothing is wrong with the weights."""


@dataclass(frozen=True)
class Version:
    """A snapshot under one id of the control plane."""

    version_id: str
    snapshot: Snapshot
    state: State
    buffer: int | None
    """None if the weights failed their check before any was taken, or a later version has taken it over."""
    retirer: Retirer = Retirer.RUN
    move_to: int | None = None
    """The buffer that stock readers have planned for, to which it moves before it is offered if that can be freed."""
    moved_to: int | None = None
    """The ranks were told to move it here. Until it is READY or FREED, readers may be in either buffer."""
    started: float = field(default_factory=time.monotonic)
    insist: bool = False
    """If the control plane loses it before it is READY, it is offered again under a new id."""
    trainer_seconds: float = 0.0
    faults: dict[int, Fault] = field(default_factory=dict)
    """By rank."""
    error: str = ""
    """Why it will never be READY."""

    @property
    def occupied(self) -> set[int]:
        """The buffers that its readers may be reading."""
        return {buffer for buffer in (self.buffer, self.moved_to) if buffer is not None}

    @property
    def number(self) -> int:
        return self.snapshot.number

    @property
    def step(self) -> int:
        return self.snapshot.step
