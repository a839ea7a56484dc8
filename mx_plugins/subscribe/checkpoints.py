"""A follower's place among a run's checkpoints, and the naming of those that it misses."""

import logging
import threading
from collections.abc import Sequence
from itertools import groupby

from mx_plugins.protocol import run_pb2, runs
from mx_plugins.protocol.control import CALL_TIMEOUT
from mx_plugins.protocol.rpc import RUN, Client, Code, RpcError
from mx_plugins.protocol.timing import LONG_POLL

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_REFUSALS = 4
"""After this many in a row, a run counts as gone. A cut connection causes one or two."""


class SaveWatch:
    """Learns of each checkpoint as the run saves it, on a thread of its own.

    A run may end while its follower is busy, and nobody is then left to ask what it had saved.

    Attributes:
        steps: Of the run's checkpoints, in order.
        closing: The run has published all that it will.
        last_step: Of its last version, once it is closing.
        gone: Its rank 0 is no longer there.
    """

    def __init__(self, run: runs.Run) -> None:
        self.run = run
        self.steps: list[int] = []
        self.closing = False
        self.last_step: int | None = None
        self.gone = False
        self._client = Client(RUN, run.endpoint)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mx-checkpoints", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        refusals = 0
        while not self._stopped.is_set():
            try:
                self._ask()
                refusals = 0
            except RpcError as error:
                refusals = refusals + 1 if error.code in (Code.UNAVAILABLE, Code.NOT_FOUND) else 0
                self._stopped.wait(_RETRY_SECONDS)
            self.gone = refusals >= _REFUSALS

    def _ask(self) -> None:
        reply = self._client.call(
            "Saved",
            LONG_POLL + CALL_TIMEOUT,
            run_id=self.run.run_id,
            known=len(self.steps),
            knows_closing=self.closing,
            wait_seconds=LONG_POLL,
        )
        self.steps = [*self.steps, *reply.steps]
        self.last_step = reply.last_step if reply.HasField("last_step") else None
        self.closing = reply.closing

    def stop(self) -> None:
        self._stopped.set()
        self._client.close()
        self._thread.join(CALL_TIMEOUT)


class CheckpointProgress:
    """Which checkpoints a reader has had, or been told that it missed. It outlasts each `follow`.

    Only `done`, `note_end` and `note_yielded` may be called from a second thread.
    """

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._place = ("", 0)
        """A run's id, and how many of its checkpoints are dealt with."""
        self._watch: SaveWatch | None = None
        self._finished_run = ""
        """The last of which it had everything."""
        self._last_step: int | None = None
        """Of the version that it last installed from this run."""
        self._missed: list[int] = []
        self._written_off: list[int] | None = None
        """Set once the run seems to be gone: the checkpoints that went with it."""
        self._unyielded: int | None = None
        """The step of a checkpoint that is installed, and has not reached the caller."""

    @property
    def missed(self) -> tuple[int, ...]:
        """The steps of those that it has missed since it last installed one."""
        return tuple(self._missed)

    def done(self, run_id: str) -> int:
        run, count = self._place
        return count if run == run_id else 0

    def follow(self, run: runs.Run) -> None:
        """Before each question to a run."""
        if self._watch and self._watch.run.run_id != run.run_id:
            self._write_off(self._watch)
            self.stop()
        if self._unyielded is not None:
            self._missed += self._name([self._unyielded], "the call that installed it was interrupted")
            self._unyielded = None
        if self._place[0] != run.run_id:
            self._place = (run.run_id, 0)
            self._last_step = None
            self._missed += self._written_off or []
            self._written_off = None
        if self._watch is None and self._finished_run != run.run_id:
            self._watch = SaveWatch(run)

    def note_answer(self, missed: Sequence[run_pb2.MissedCheckpoint]) -> None:
        """The run has answered, so it alone says what is missed, even if it had seemed to be gone."""
        self._written_off = None
        for reason, group in groupby(missed, lambda each: each.reason):
            self._missed += self._name([each.step for each in group], reason)
        if missed:
            self._place = (self._place[0], missed[-1].index)

    def note_installed(self, index: int, step: int | None) -> None:
        """`index` is 0 for final weights that are no checkpoint."""
        run, count = self._place
        if not index and not count:
            logger.warning(
                "The run %s of %r has ended without a checkpoint. Shorten the trainer's interval between them or, in a "
                "loop of your own, call publish(step, checkpoint=True)",
                run,
                self._model_name,
            )
        self._place = (run, max(count, index))
        self._last_step = step
        self._missed = []
        self._unyielded = step if index else None

    def note_yielded(self) -> None:
        self._unyielded = None

    def note_end(self, run_id: str) -> None:
        """The run has said that it has nothing more for this reader."""
        self._finished_run = run_id

    def look_for_losses(self) -> bool:
        """If the run is gone, name what it took with it. Returns true, once, if it had closed in an orderly way."""
        watch = self._watch
        if watch is None or not watch.gone:
            return False
        is_news = self._write_off(watch)
        if watch.closing:
            self.stop()
        return is_news and watch.closing

    def _write_off(self, watch: SaveWatch) -> bool:
        """Returns false if the reader had everything, or has been told of this already."""
        run_id = watch.run.run_id
        if self._finished_run == run_id or self._written_off is not None:
            return False
        ending = "closed" if watch.closing else "stopped"
        unread = watch.steps[self.done(run_id) :]
        self._written_off = unread and self._name(unread, f"the run {run_id} {ending} before this reader came for it")
        if not watch.closing:
            known = f"after step {watch.steps[-1]}" if watch.steps else "at all"
            logger.warning(
                "The run %s of %r is gone before its final weights. If it saved a checkpoint %s, that is missed too",
                run_id,
                self._model_name,
                known,
            )
        elif watch.last_step not in (None, self._last_step, *watch.steps[-1:]):
            logger.warning("Missed the final weights of %r, at step %d", self._model_name, watch.last_step)
        return True

    def _name(self, steps: list[int], reason: str) -> list[int]:
        """Log them as missed, and return them."""
        which = "checkpoint of step" if len(steps) == 1 else "checkpoints of steps"
        logger.warning("Missed the %s %s of %r: %s", which, ", ".join(map(str, steps)), self._model_name, reason)
        return steps

    def stop(self) -> None:
        watch = self._watch
        self._watch = None
        if watch:
            watch.stop()
