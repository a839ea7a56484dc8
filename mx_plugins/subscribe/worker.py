"""A reader's own thread, and the jobs that callers give it.

A signal handler can raise between any two instructions of the main thread, which leaves locks held and copies half
done. So a reader's work runs on a thread where no handler does, and its caller only waits. The caller's side uses
nothing but plain attributes and `SimpleQueue`, whose operations an exception cannot cut in two.
"""

import atexit
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from mx_plugins.errors import MxError, WaitTimeout
from mx_plugins.protocol.timing import PATIENCE, Deadline

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")


class Cancelled(MxError):
    """A job was given up: its caller was interrupted or lost interest, or the reader was closed."""


class _Future(Protocol):
    """A call that is under way on another thread."""

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


def in_background(call: Callable[[], T]) -> Future[T]:
    """Make a blocking call on a thread that, unlike a pool's, does not hold up the end of the process."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="mx-call", daemon=True).start()
    return future


class Job(Generic[T]):
    """One call's work. The work is given its job, and does all its waiting through it, so that it can be cancelled."""

    def __init__(self, work: Callable[["Job[T]"], T]) -> None:
        self._work: Callable[[Job[T]], T] | None = work
        self._outcome: list[T] = []
        self._error: BaseException | None = None
        self._wake_worker: SimpleQueue[None] = SimpleQueue()
        self._wake_caller: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """Carries errands for the caller, and then None."""
        self._cancelled_at = math.inf
        self._grace: float | None = None
        self.done = False
        self.waiting_since = time.monotonic()
        self.waiting_for = "an earlier call, which was interrupted, to end"

    # For the work.

    def begin_wait(self, whom: str) -> None:
        """Say what the work is about to wait for. The caller logs it if that takes long."""
        self.waiting_since = time.monotonic()
        self.waiting_for = whom

    def check(self) -> None:
        """Raise `Cancelled` if the work should stop."""
        if time.monotonic() >= self._cancelled_at + (self._grace or 0.0):
            raise Cancelled("the call was cancelled")

    def commit(self, grace: float = 0.0) -> None:
        """Call before changing anything of the caller's. From now on, a caller that is interrupted waits for the end.

        Args:
            grace: Seconds for which the work goes on after it is cancelled.
        """
        if self._grace is None:
            self._grace = grace  # First, so that a caller either sees this or is seen to have cancelled.
            if self._cancelled_at < math.inf:
                raise Cancelled("the call was cancelled")

    def sleep(self, seconds: float) -> None:
        self._pause_until(lambda: False, Deadline(seconds))

    def wait_for(self, future: _Future) -> None:
        """Return once a call, which must have a timeout of its own, has ended."""
        ended = []
        wake = self._wake_worker

        def on_end(_: object) -> None:
            ended.append(True)
            wake.put(None)

        future.add_done_callback(on_end)
        self._pause_until(lambda: bool(ended), Deadline(math.inf))

    def on_caller(self, errand: Callable[[], R], deadline: Deadline) -> R:
        """Call something of the user's on the thread that waits for this job, with that thread's modes and locks."""
        values: list[R] = []
        errors: list[Exception] = []
        wake = self._wake_worker

        def run() -> None:
            try:
                values.append(errand())
            except Exception as error:
                errors.append(error)
            wake.put(None)

        self._wake_caller.put(run)
        self._pause_until(lambda: bool(values or errors), deadline)
        if errors:
            raise errors.pop()
        if not values:
            raise WaitTimeout(f"waited {deadline.seconds:g} s for {self.waiting_for}")
        return values.pop()

    def attempts(self, deadline: Deadline, longest_pause: float) -> Iterator[None]:
        """Yields at once, then after growing pauses, until the time is up."""
        pause = 0.001
        self.check()
        yield
        while deadline.left():
            self.sleep(deadline.left(pause))
            pause = min(pause * 1.5, longest_pause)
            yield

    def _pause_until(self, condition: Callable[[], bool], deadline: Deadline) -> None:
        self.check()
        while not condition() and deadline.left():
            until_stop = self._cancelled_at + (self._grace or 0.0) - time.monotonic()
            with suppress(Empty):
                self._wake_worker.get(timeout=deadline.left(min(max(until_stop, 0.0), 3600.0)))
            self.check()

    def run(self) -> None:
        work = self._work
        self._work = None
        try:
            assert work is not None
            self.check()
            self._outcome.append(work(self))
        except BaseException as error:
            self._error = error
        self.done = True
        self._wake_caller.put(None)

    # For the caller.

    def cancel(self) -> None:
        self._cancelled_at = min(self._cancelled_at, time.monotonic())
        self._wake_worker.put(None)

    def abandon(self) -> BaseException | None:
        """Cancel it and, if it has begun to change things, wait for its end. Returns what it then failed with."""
        self.cancel()
        while self._grace is not None and not self.done:
            try:  # noqa: SIM105  Entering a context manager would be one more place for an interrupt to land.
                self._wake_caller.get(timeout=1.0)
            except BaseException:
                pass
        return self._error if self._grace is not None else None

    def wait(self, seconds: float) -> bool:
        """Wait for its end or for an errand, which is then run. Returns whether it is done."""
        errand = None
        if not self.done:
            with suppress(Empty):
                errand = self._wake_caller.get(timeout=seconds)
        if errand:
            errand()
        return self.done

    def take(self) -> T:
        """Return or raise the outcome, and forget it, so that its memory goes when the caller is done with it."""
        try:
            if self._error is not None:
                raise self._error
            return self._outcome.pop()
        finally:
            self._error = None


class Worker:
    """Runs jobs one after another, on a thread of its own.

    Args:
        name: Of the thread.
        finish: The last thing that the thread does.
        exit_seconds: How long the end of the process waits for that.
    """

    def __init__(self, name: str, finish: Callable[[], None], exit_seconds: float) -> None:
        self.exit_seconds = exit_seconds
        self._pid = os.getpid()
        self._jobs: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self._current: Job[Any] | None = None
        self._last_notice = ""
        self._serving = True
        self._ended = False
        """Not `Thread.is_alive`, which an interrupt can turn false for good."""
        self.stopping = False
        # Python waits for other threads before it runs exit handlers, and this one may be waiting for a trainer.
        self._thread = threading.Thread(target=self._serve, args=[finish], name=name, daemon=True)
        self._thread.start()
        _workers.add(self)

    @property
    def inherited(self) -> bool:
        """This process is a fork of the one that has the thread, and must leave the connections to it."""
        return os.getpid() != self._pid

    def _serve(self, finish: Callable[[], None]) -> None:
        while job := self._jobs.get():
            self._current = job
            if self.stopping:
                job.cancel()
            job.run()
            self._current = None
            del job
        self._serving = False
        try:
            finish()
        finally:
            self._ended = True

    def submit(self, job: Job[T]) -> Job[T]:
        self._jobs.put(job)
        return job

    def run(self, work: Callable[[Job[T]], T]) -> T:
        """Do some work on the thread, and wait for it. An interrupt cancels it."""
        job = Job(work)
        try:
            self.wait(self.submit(job))
        except BaseException as interrupt:
            error = job.abandon()
            if error is not None and not isinstance(error, Cancelled):
                interrupt.add_note(str(error))
            raise
        return job.take()

    def wait(self, job: Job[Any], stop: threading.Event | None = None) -> None:
        """Wait until a job ends, or `stop` is set.

        A long wait is logged within `PATIENCE` seconds: as a warning, unless the last one was for the same thing.
        """
        tick = PATIENCE / (20 if stop is None else 200)
        noticed = None
        while not job.wait(tick) and not (stop and stop.is_set()):
            if not self._serving and not job.done:
                raise Cancelled("the call was cancelled")
            since = job.waiting_since
            if since != noticed and time.monotonic() - since > PATIENCE - 2 * tick:
                noticed = since
                notice = job.waiting_for
                level = logging.INFO if notice == self._last_notice else logging.WARNING
                logger.log(level, "Still waiting for %s", notice)
                self._last_notice = notice

    def stop(self) -> None:
        """Cancel every job, and let the thread end. Returns at once, and may be called from anywhere."""
        self.stopping = True
        if job := self._current:
            job.cancel()
        self._jobs.put(None)

    def join(self, seconds: float | None = None) -> bool:
        """Returns whether the thread has ended."""
        if not self.inherited and self._thread is not threading.current_thread():
            self._thread.join(seconds)
        return self._ended


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is still in torch or NIXL when the interpreter is torn down would crash the process."""
    workers = [worker for worker in _workers if not worker.inherited]
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.join(worker.exit_seconds)
