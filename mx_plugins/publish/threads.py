"""The threads of a rank: plain workers, and the courier that keeps a publish whole when its caller is interrupted."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from mx_plugins.errors import PublishError
from mx_plugins.protocol.timing import Deadline

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Worker:
    """Runs jobs in order. Unlike an executor, it works in exit handlers and never holds up the interpreter's exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Callable[..., object], *args: object) -> None:
        self._jobs.put(partial(job, *args))

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                logger.exception("A background job failed")
            del job  # It may refer to staging memory.

    def close(self, seconds: float = 2.0) -> None:
        """Wait this long for the jobs that were submitted."""
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)


class _Result(NamedTuple, Generic[T]):
    """What a function returned or raised."""

    value: Any
    error: Exception | None

    @classmethod
    def of(cls, function: Callable[[], T]) -> "_Result[T]":
        try:
            return cls(function(), None)
        except Exception as error:
            return cls(None, error)

    def unwrap(self) -> T:
        if self.error is not None:
            raise self.error
        return self.value


class Caller:
    """The thread that waits for a courier's job, as that job sees it."""

    def __init__(self, timeout: float, needed: bool) -> None:
        self.interrupted = False
        self._timeout = timeout
        self._needed = needed
        self._in_call = False
        self._deadlines: list[Deadline] = []
        self._left = False
        # These queues are written in C, so an interrupt cannot leave a lock of theirs held.
        self._requests: queue.SimpleQueue[Callable[[], Any] | _Result[Any]] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[_Result[Any]] = queue.SimpleQueue()

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the caller's thread, and so on its CUDA stream. Raises if the caller is interrupted."""
        if self._left:
            raise _interrupted()
        self._in_call = True
        self._requests.put(function)
        reply: _Result[T] = self._replies.get()
        self._in_call = False
        return reply.unwrap()

    def deadline(self) -> Deadline:
        """For one wait. It runs out at once if the caller is interrupted."""
        deadline = Deadline(self._timeout)
        self._deadlines.append(deadline)
        if self.interrupted:
            deadline.expire()
        return deadline

    def excuse(self) -> None:
        """The job has no more calls to make."""
        self._needed = False

    def serve(self) -> _Result[Any]:
        while not isinstance(request := self._requests.get(), _Result):
            self._replies.put(_Result.of(request))
        return request

    def finish(self, job: Callable[["Caller"], object]) -> None:
        self._requests.put(_Result.of(lambda: job(self)))

    def stay_while_needed(self) -> None:
        """After an interrupt. If that landed in one of the job's calls, staying would mend nothing."""
        cut_short = self._in_call
        self._end_waits()
        while self._needed and not cut_short:
            with suppress(queue.Empty):
                request = self._requests.get(timeout=0.05)
                if isinstance(request, _Result):
                    return
                self._replies.put(_Result.of(request))

    def leave(self) -> None:
        self._left = True
        self._replies.put(_Result(None, _interrupted()))
        self._end_waits()

    def _end_waits(self) -> None:
        self.interrupted = True
        for deadline in self._deadlines:
            deadline.expire()


def _interrupted() -> PublishError:
    return PublishError("the publish was interrupted")


class Courier:
    """Runs the ranks' exchanges on a thread where no signal handler can raise.

    Ctrl-C may land anywhere in the calling thread: with a lock held, or between two messages that the other ranks
    expect. Here it only makes the caller leave. The job goes on to its end, and treats that as this rank's failure.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._worker = Worker("mx-publish")
        self._caller: Caller | None = None

    def run(self, job: Callable[[Caller], T], *, needed: bool = False) -> T:
        """If the caller is `needed`, as for the engine's own collectives, an interrupt waits until it is excused."""
        self._dismiss()  # In case a second interrupt cut the last call's clean-up short.
        caller = self._caller = Caller(self._timeout, needed)
        try:
            self._worker.submit(caller.finish, job)
            try:
                result = caller.serve()
            except BaseException:
                caller.stay_while_needed()
                raise
        finally:
            self._dismiss()
        value: T = result.unwrap()
        return value

    def afterwards(self, job: Callable[[], object]) -> None:
        """Run `job` after the current one, and wait for neither."""
        self._worker.submit(job)

    def _dismiss(self) -> None:
        if caller := self._caller:
            caller.leave()
            self._caller = None

    def close(self) -> None:
        self._dismiss()
        self._worker.close()
