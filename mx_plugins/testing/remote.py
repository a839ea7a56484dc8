"""An object in a process of its own, to kill, freeze or put in a network namespace."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, Self

import psutil

from mx_plugins.testing.launch import LOCAL_ENVIRONMENT

_PRELOAD = ["mx_plugins.testing.actors", "mx_plugins.transport.nixl"]
_object: Any = None


class Remote:
    """Starts to make `kind(*args)` in a new process. Its methods are called in order, through this object."""

    def __init__(
        self, kind: Callable[..., Any], *args: Any, env: Mapping[str, str] = {}, namespace: str | None = None
    ) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOAD)
        self._pool = ProcessPoolExecutor(1, context)
        environment = {**os.environ, **LOCAL_ENVIRONMENT, **env}
        self.process = psutil.Process(self._pool.submit(_enter, environment, namespace).result())
        self.made = self._pool.submit(_make, kind, args)

    def start(self, method: str, *args: Any, **options: Any) -> Future[Any]:
        return self._pool.submit(_call, method, args, options)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        self.made.result()
        return lambda *args, **options: self.start(method, *args, **options).result()

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(signal.SIGKILL)
        self._pool.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


def _enter(environment: Mapping[str, str], namespace: str | None) -> int:
    os.environ.clear()
    os.environ.update(environment)
    if namespace:
        with open(f"/run/netns/{namespace}") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {namespace}")
    return os.getpid()


def _make(kind: Callable[..., Any], args: tuple[Any, ...]) -> None:
    global _object
    _object = kind(*args)


def _call(method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return getattr(_object, method)(*args, **options)
