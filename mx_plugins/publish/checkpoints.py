"""Rank 0's list of a run's checkpoints. It is plain data, which is read and written under the coordinator's lock."""

from dataclasses import dataclass

from mx_plugins.config import PublishConfig


def why_no_checkpoints(config: PublishConfig, *, saves: bool = True) -> str:
    """Why a job publishes no checkpoints, and the fix. Empty if it does. `saves` tells whether its engine saves any."""
    causes = []
    if not config.on_checkpoint:
        causes.append("set on_checkpoint=True in the trainer's settings")
    if config.staging == "in_place":
        causes.append("set staging to device or host, since in_place has no copy to keep")
    if not saves:
        causes.append("turn on the trainer's own checkpointing, since it saves none")
    return ", and ".join(causes)


@dataclass
class Checkpoint:
    """A step that the trainer has saved."""

    index: int
    """Counts the run's checkpoints from 1, whatever their steps do."""
    step: int
    number: int | None = None
    """Of the snapshot that has its weights, once there is one."""
    loss: str = ""
    """Why it is not kept for anyone, if it is not."""


class Checkpoints:
    """Every checkpoint of a run, in order.

    Attributes:
        refusal: What would make the run publish checkpoints. Empty if it does.
        publishing: The one whose publish is under way, and which may yet get a snapshot.
    """

    def __init__(self, refusal: str = "") -> None:
        self.refusal = refusal
        self.publishing: Checkpoint | None = None
        self._all: list[Checkpoint] = []
        self._by_number: dict[int, Checkpoint] = {}

    def __len__(self) -> int:
        return len(self._all)

    def after(self, index: int, most: int) -> list[Checkpoint]:
        """Up to `most` of those that follow the one with this index."""
        return self._all[index : index + most]

    def of_snapshot(self, number: int) -> Checkpoint | None:
        return self._by_number.get(number)

    def begin(self, step: int) -> None:
        self.publishing = Checkpoint(len(self._all) + 1, step)
        self._all.append(self.publishing)

    def assign(self, number: int) -> None:
        """If a checkpoint is being published, this snapshot has its weights, in place of any that has failed."""
        if checkpoint := self.publishing:
            if checkpoint.number is not None:
                del self._by_number[checkpoint.number]
            checkpoint.number = number
            self._by_number[number] = checkpoint

    def end(self, error: str) -> None:
        """The publish has returned. `error` says why, in case it has made no snapshot."""
        if self.publishing and self.publishing.number is None:
            self.publishing.loss = f"it could not be published: {error}"
        self.publishing = None
