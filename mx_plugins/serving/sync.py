"""Keeping stock vLLM servers on a model's newest version. Each server moves at its own pace."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from mx_plugins.arguments import MinStep, Texts, Timeout, clean
from mx_plugins.config import clean_model_name
from mx_plugins.errors import ConfigError, MxError
from mx_plugins.protocol.address import server_address
from mx_plugins.serving.follower import ServerFollower
from mx_plugins.serving.settings import ServerSettings
from mx_plugins.serving.stock_fit import RunContents
from mx_plugins.serving.stock_server import PauseMode, StockServer
from mx_plugins.serving.vllm import clean_url
from mx_plugins.subscribe.worker import Job

T = TypeVar("T")


class VllmSync:
    """Updates stock vLLM servers through their weight-update routes.

    Args:
        model_name: As the trainer gave it.
        urls: One server's, or several.
        server_url: The control plane's `host:port`. By default it is found as the trainer finds it.
        pause_mode: What becomes of requests that are under way: "wait" for them, "abort" them, or "keep" them.
        timeout: Seconds for the wait for a version, for each server's pause, and then for its update.
    """

    def __init__(
        self,
        model_name: str,
        urls: str | Iterable[str],
        server_url: str | None = None,
        *,
        pause_mode: PauseMode = "wait",
        timeout: float = 300.0,
    ) -> None:
        pause_mode = clean("pause_mode", pause_mode, PauseMode)
        self._timeout: float = clean("timeout", timeout, Timeout)
        name = clean_model_name(model_name)
        address = server_address(server_url)
        distinct = dict.fromkeys(map(clean_url, clean("urls", urls, Texts)))
        if not distinct:
            raise ConfigError("give at least one vLLM server")
        settings = ServerSettings(name, address, prefetch="off", timeout=self._timeout)
        self._contents = RunContents(settings)
        servers = [StockServer(url, settings, pause_mode, self._contents) for url in distinct]
        self._followers = [ServerFollower(server, settings) for server in servers]
        self._closed = False

    @property
    def steps(self) -> dict[str, int | None]:
        """Each server's installed step; None if it is not known, or the server is mixed."""
        return {follower.url: follower.step for follower in self._followers}

    @property
    def errors(self) -> dict[str, MxError]:
        """Why each server's last attempt failed, if it did."""
        return {follower.url: error for follower in self._followers if (error := follower.error)}

    def sync(self, min_step: int | None = None) -> dict[str, int | None]:
        """Install the newest version everywhere, and return `steps`. A server's failure goes to `errors`.

        Args:
            min_step: Wait for this step or a later one.

        Raises:
            ConfigError: A server is not set up for these weights. None has been paused.
            WaitTimeout: No version came in time.
        """
        min_step = clean("min_step", min_step, MinStep | None)
        passed = self._on_each(self._followers, lambda each, job: each.get_ready(job, min_step))
        ready = [follower for follower, is_ready in zip(self._followers, passed, strict=True) if is_ready]
        self._on_each(ready, lambda each, job: each.catch_up(job, min_step))
        return self.steps

    def follow(self, stop: threading.Event | None = None) -> None:
        """Keep every server on the newest version, across runs and restarts.

        Args:
            stop: It returns once this is set or `close` is called, and the updates that are under way have ended.
        """
        self._check_open()
        try:
            self._on_each(self._followers, ServerFollower.check_before_following, stop)
            self._on_each(self._followers, ServerFollower.follow, stop)
        except MxError:
            if not (self._closed or (stop and stop.is_set())):
                raise

    def _on_each(
        self,
        followers: Sequence[ServerFollower],
        work: Callable[[ServerFollower, Job[Any]], T],
        stop: threading.Event | None = None,
    ) -> list[T]:
        """Do the work for all these servers at once. Raises the first one's error, once all have ended."""
        self._check_open()
        jobs = [Job(partial(work, follower)) for follower in followers]
        try:
            for follower, job in zip(followers, jobs, strict=True):
                follower.worker.submit(job)
            for follower, job in zip(followers, jobs, strict=True):
                follower.worker.wait(job, stop)
        finally:
            for job in jobs:
                job.cancel()
        for follower, job in zip(followers, jobs, strict=True):
            follower.worker.wait(job)
        self._check_open()
        return [job.take() for job in jobs]

    def _check_open(self) -> None:
        if self._closed:
            raise MxError("this VllmSync is closed")

    def close(self) -> None:
        """Lets updates that are under way finish. Any thread may call it."""
        self._closed = True
        for follower in self._followers:
            follower.worker.stop()
        for follower in self._followers:
            follower.worker.join()
        self._contents.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
