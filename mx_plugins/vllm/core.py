"""In each engine core: the pause for a swap, kept apart from anyone else's pause or sleep."""

from concurrent.futures import Future
from functools import wraps
from typing import Any

import msgspec

from mx_plugins.errors import MxError
from mx_plugins.serving.server import Answer, State, Version
from mx_plugins.vllm.worker import CALL

NOT_WHOLE = "the weights are mixed, or were discarded by a sleep; call mx_plugins.vllm.update first"
_LEAVE_WEIGHTS_ALONE = ("has_incomplete_weight_update", "flush_aux_output")
"""What vLLM asks its workers at each readiness probe or pause. Any other call may write to the weights."""


def attach(core: Any) -> None:
    """Call it once the workers have loaded the model."""
    setattr(core, CALL, Gate(core).call)


class Gate:
    """Decides when one core's scheduler runs: only while neither we nor anyone else has it paused.

    vLLM has one pause for everybody, so a swap would end a user's pause, and a user's resume would serve half a swap.
    Everything here runs on the core's own thread, between two steps.
    """

    def __init__(self, core: Any) -> None:
        self._core = core
        self._ours = False
        self._theirs = False
        self._followed = False
        """A front end will repair the weights by itself, so requests may wait for that."""
        self._version: Version | None = None
        """None while the weights are mixed, or discarded by a sleep."""
        self._pause = core.pause_scheduler
        self._resume = core.resume_scheduler
        self._rpc = core.collective_rpc
        self._intercept()
        self._serve(msgspec.convert(self._workers("version")[0], Version))

    def _intercept(self) -> None:
        core = self._core
        sleep = core.sleep
        preprocess = core.preprocess_add_request

        @wraps(self._pause)
        def their_pause(mode: str = "abort", *args: Any, **kwargs: Any) -> Future[Any] | None:
            if self._version is None and mode == "wait":
                mode = "keep"  # Requests cannot finish on these weights.
            done = self._pause(mode, *args, **kwargs)
            self._theirs = True
            return done

        @wraps(self._resume)
        def their_resume() -> None:
            if self._ours:
                core.reject_new_requests = False
            else:
                self._resume()
            self._theirs = False

        @wraps(sleep)
        def their_sleep(level: int = 1, *args: Any, **kwargs: Any) -> Future[Any] | None:
            self._workers("stop_comparing")
            done = sleep(level, *args, **kwargs)
            if level >= 2:
                self._version = None
                self._ours = True
            return done

        @wraps(self._rpc)
        def their_rpc(method: Any, *args: Any, **kwargs: Any) -> Any:
            if method not in _LEAVE_WEIGHTS_ALONE:
                self._workers("stop_comparing")
            return self._rpc(method, *args, **kwargs)

        @wraps(preprocess)
        def admit(request: Any) -> Any:
            if self._version is None and not (self._followed or self._theirs):
                raise MxError(NOT_WHOLE)
            return preprocess(request)

        core.pause_scheduler = their_pause
        core.resume_scheduler = their_resume
        core.sleep = their_sleep
        core.collective_rpc = their_rpc
        core.preprocess_add_request = admit

    def call(self, action: str, argument: Any, following: bool) -> Any:
        """Do one of `Server`'s methods.

        Args:
            action: Its name.
            argument: Its argument, as plain data.
            following: The caller follows by itself, and so leaves a paused server alone. One that a user has told to
                update needs only the weights to be awake.
        """
        self._followed |= following
        executor = self._core.model_executor
        asleep = "weights" in executor.sleeping_tags or (following and (self._theirs or executor.is_sleeping))
        if action == "state":
            return msgspec.to_builtins(State(self._version, whole=self._version is not None, asleep=asleep))
        if action == "pause":
            return not asleep and self._hold(argument)
        if action == "install":
            return [msgspec.to_builtins(Answer(pending=True))] if asleep else self._install(argument)
        if action == "resume":
            return self._release()
        if action == "prefetch" and not executor.is_sleeping:
            return self._workers("prefetch_and_compare", argument)
        return self._workers(action, argument)

    def _workers(self, action: str, argument: Any = None) -> list[Any]:
        return list(self._rpc(CALL, args=(action, argument)))

    def _hold(self, mode: str) -> bool | Future[bool]:
        if self._ours:
            # Nothing has run since the caches were cleared. Engines that share experts would run a step to pause again.
            return True
        self._ours = True
        # Unlike pause_generation("wait"), this queues new requests. Those that are kept still need their images.
        stopping = self._pause(mode, clear_cache=True, reset_mm_cache=False)
        if stopping is None:
            return True
        stopped: Future[bool] = Future()
        stopping.add_done_callback(
            lambda done: stopped.set_exception(done.exception()) if done.exception() else stopped.set_result(True)
        )
        return stopped

    def _install(self, argument: Any) -> list[Any]:
        try:
            results = self._workers("install", argument)
        except BaseException:
            self._version = None
            raise
        answers = msgspec.convert(results, list[Answer])
        if not any(answer.fault for answer in answers):
            self._serve(msgspec.convert(argument, Version))
        elif any(answer.touched for answer in answers):
            self._version = None
        return results

    def _serve(self, version: Version) -> None:
        self._version = version
        self._core.set_weight_version(version.label)

    def _release(self) -> None:
        if self._ours and self._version is not None:
            self._ours = False
            if not self._theirs:
                self._resume()
