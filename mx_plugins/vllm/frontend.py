"""In the process that takes requests: the update loop, connected to vLLM's engine cores."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.engine.exceptions import EngineDeadError

from mx_plugins.arguments import MinStep, Seconds, clean
from mx_plugins.engines import VLLM_LOAD_FORMAT
from mx_plugins.errors import ConfigError, MxError
from mx_plugins.serving.lockstep import Lockstep
from mx_plugins.serving.server import Answer, Server, State, Version
from mx_plugins.serving.updater import Update, Updater
from mx_plugins.vllm.config import settings_of, share_log, shares_experts
from mx_plugins.vllm.core import NOT_WHOLE
from mx_plugins.vllm.worker import CALL, gather


class Cores(Server):
    """The engine cores behind one front end.

    Args:
        ask: Calls each core's `Gate.call`, and returns all their results.
        following: See `Gate.call`.
        can_drain: False if nothing steps the engine while it pauses.
    """

    name = "vllm"

    def __init__(self, ask: Callable[..., list[Any]], *, following: bool, can_drain: bool) -> None:
        self._ask = ask
        self._following = following
        self._can_drain = can_drain

    def _call(self, action: str, argument: object = None) -> list[Any]:
        return self._ask(action, msgspec.to_builtins(argument), self._following)

    def _answers(self, action: str, argument: object = None) -> list[Answer]:
        return msgspec.convert([each for answers in self._call(action, argument) for each in answers], list[Answer])

    def state(self) -> State:
        return State.combined(msgspec.convert(self._call("state"), list[State]))

    def prefetch(self, version: Version) -> None:
        self._call("prefetch", version)

    def poll(self) -> list[Answer]:
        return self._answers("poll")

    def pause(self, mode: str) -> bool:
        return all(self._call("pause", mode if self._can_drain else "keep"))

    def install(self, version: Version) -> list[Answer]:
        return self._answers("install", version)

    def resume(self) -> None:
        self._call("resume")


class Driver:
    """One front end's updater. It holds nothing that keeps the engine alive, and is closed when the engine goes."""

    def __init__(self, engine: Any, server: Server) -> None:
        share_log()
        self._settings = settings_of(engine.vllm_config)
        self._one_at_a_time = threading.Lock()
        self.updater = Updater(server, self._settings, counted=self._settings.follow)
        self.close = weakref.finalize(engine, self.updater.close)

    def update(self, min_step: int | None, timeout: float | None) -> Update:
        """The arguments are a user's."""
        min_step = clean("min_step", min_step, MinStep | None)
        seconds = clean("timeout", timeout, Seconds | None)
        with self._one_at_a_time:
            return self.updater.update(min_step, self._settings.timeout if seconds is None else seconds)


class HealthWatch:
    """For a server's other front ends, which must know of a failed swap too. It asks the cores twice a second."""

    def __init__(self, engine: Any) -> None:
        self.mixed = False
        self._task = asyncio.create_task(self._watch(engine.engine_core))

    async def _watch(self, client: Any) -> None:
        with suppress(EngineDeadError):
            while True:
                states = await client.call_utility_all_async(CALL, "state", None, True)
                state = State.combined(msgspec.convert(states, list[State]))
                self.mixed = not state.whole and not state.asleep
                await asyncio.sleep(0.5)


_drivers: weakref.WeakKeyDictionary[Any, Driver] = weakref.WeakKeyDictionary()
_watches: weakref.WeakKeyDictionary[Any, HealthWatch] = weakref.WeakKeyDictionary()
_slept: weakref.WeakSet[Any] = weakref.WeakSet()
"""Offline engines whose weights have not been seen whole since a sleep."""


def follow(engine: Any) -> None:
    """Start to follow, in the first of a server's front ends."""
    if engine.output_handler is not None or not settings_of(engine.vllm_config).follow:
        return
    if engine.engine_core.client_index == 0:
        driver = Driver(engine, _async_cores(engine, following=True))
        _drivers[engine] = driver
        threading.Thread(target=driver.updater.follow, name="mx-follow", daemon=True).start()
    else:
        _watches[engine] = HealthWatch(engine)


def check_health(engine: Any) -> None:
    """vLLM's `/health` answers 503 for this error alone."""
    watcher = _drivers[engine].updater if engine in _drivers else _watches.get(engine)
    if watcher and watcher.mixed:
        raise EngineDeadError("A swap of the weights failed halfway.")


def note_sleep(engine: Any) -> None:
    _slept.add(engine)


def check_whole(engine: Any) -> None:
    """An offline engine would wait for ever on a request that its core holds back, so it is given none."""
    if engine in _slept or (engine in _drivers and _drivers[engine].updater.mixed):
        state = _offline_cores(engine).state()
        if not state.whole and not state.asleep:
            raise MxError(NOT_WHOLE)
        if state.whole:
            _slept.discard(engine)


def stop(engine: Any) -> None:
    if driver := _drivers.get(engine):
        driver.close()


def async_driver(engine: Any) -> Driver:
    """For an `AsyncLLM` that does not follow. Call it on the engine's event loop."""
    if not hasattr(engine, "output_handler"):
        raise ConfigError(f"update_async takes an AsyncLLM, not a {type(engine).__name__}; for an LLM, call update")
    _check_format(engine.vllm_config)
    if settings_of(engine.vllm_config).follow:
        raise ConfigError('this engine follows the trainer by itself; give its loader {"follow": false} to update it')
    _check_one_front_end(engine.vllm_config, engine.vllm_config.parallel_config.local_engines_only)
    return _drivers.get(engine) or _drivers.setdefault(engine, Driver(engine, _async_cores(engine, following=False)))


def offline_driver(llm: Any) -> Driver:
    """For an `LLM`, or its `LLMEngine`."""
    engine = getattr(llm, "llm_engine", llm)
    if not hasattr(engine, "step"):
        raise ConfigError(f"update takes a vllm.LLM, not a {type(llm).__name__}; for an AsyncLLM, await update_async")
    config = engine.vllm_config
    _check_format(config)
    if driver := _drivers.get(engine):
        return driver
    server: Server = _offline_cores(engine)
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        server = Lockstep(server, gather, leads=get_world_group().rank_in_group == 0)
    else:
        _check_one_front_end(config, several=True)
    return _drivers.setdefault(engine, Driver(engine, server))


def _check_format(config: VllmConfig) -> None:
    if config.load_config.load_format != VLLM_LOAD_FORMAT:
        raise ConfigError(f'only an engine that was made with load_format="{VLLM_LOAD_FORMAT}" can be updated')


def _check_one_front_end(config: VllmConfig, several: bool) -> None:
    if several and shares_experts(config):
        raise ConfigError("engines that share experts must be updated together, and these have separate front ends")


def _offline_cores(engine: Any) -> Cores:
    client = weakref.proxy(engine.engine_core)

    def ask(*args: Any) -> list[Any]:
        if isinstance(client, InprocClient):
            return [getattr(client.engine_core, CALL)(*args)]
        return [client.call_utility(CALL, *args)]

    return Cores(ask, following=False, can_drain=False)


def _async_cores(engine: Any, *, following: bool) -> Cores:
    client = engine.engine_core
    loop = asyncio.get_running_loop()

    def ask(*args: Any) -> list[Any]:
        # The public collective_rpc drops the answers of all data-parallel engines but the first.
        return asyncio.run_coroutine_threadsafe(client.call_utility_all_async(CALL, *args), loop).result()

    return Cores(ask, following=following, can_drain=True)
