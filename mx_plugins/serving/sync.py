"""Keeping inference servers on a model's newest version. Each server moves at its own pace."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Self, TypeVar

import msgspec

from mx_plugins.arguments import MinStep, Texts, Timeout, clean
from mx_plugins.config import clean_model_name
from mx_plugins.errors import ConfigError, MxError
from mx_plugins.protocol.address import server_address
from mx_plugins.serving.contents import RunContents
from mx_plugins.serving.follower import ServerFollower
from mx_plugins.serving.routes import clean_url
from mx_plugins.serving.settings import PauseMode, PrefetchPlace, ServerSettings
from mx_plugins.serving.sglang import SglangServer, admin_key
from mx_plugins.serving.stock_server import StockServer
from mx_plugins.serving.turns import Turns
from mx_plugins.subscribe.worker import Job

T = TypeVar("T")
MaxPaused = Annotated[int, msgspec.Meta(ge=1, description="a number of servers, 1 or more")]


class Sync:
    """Updates SGLang servers through the plugin in their workers, and stock vLLM servers through their own routes.

    Args:
        model_name: As the trainer gave it.
        server_url: The control plane's `host:port`. By default it is found as the trainer finds it.
        vllm: One vLLM server's URL, or several.
        sglang: The same for SGLang. Its admin key is read from `SGLANG_ADMIN_API_KEY`.
        pause_mode: What becomes of requests that are under way: "wait" for them, "abort" them, or "keep" them. The
            default is "keep" for SGLang and "wait" for vLLM.
        max_paused: How many servers may be paused at once. By default, all.
        prefetch: Where the next version waits in SGLang's workers: "host", "device", or "off" to read it in the pause.
        timeout: Seconds for the wait for a version, for each server's pause, and then for its update.
    """

    def __init__(
        self,
        model_name: str,
        server_url: str | None = None,
        *,
        vllm: str | Iterable[str] = (),
        sglang: str | Iterable[str] = (),
        pause_mode: PauseMode | None = None,
        max_paused: int | None = None,
        prefetch: PrefetchPlace = "host",
        timeout: float = 300.0,
    ) -> None:
        pause_mode = clean("pause_mode", pause_mode, PauseMode | None)
        turns = Turns(clean("max_paused", max_paused, MaxPaused | None))
        settings = ServerSettings(
            clean_model_name(model_name),
            server_address(server_url),
            prefetch=clean("prefetch", prefetch, PrefetchPlace),
            timeout=clean("timeout", timeout, Timeout),
        )
        stock_settings = replace(settings, prefetch="off")
        vllm_urls = _distinct_urls(vllm, "vllm", "a vLLM server")
        sglang_urls = _distinct_urls(sglang, "sglang", "an SGLang server")
        if not vllm_urls and not sglang_urls:
            raise ConfigError("give at least one vLLM or SGLang server")
        if both := set(vllm_urls) & set(sglang_urls):
            raise ConfigError(f"{min(both)} is given both as a vLLM server and as an SGLang server")
        key = admin_key() if sglang_urls else ""

        self._contents = RunContents(settings)
        self._followers: list[ServerFollower] = []
        for url in vllm_urls:
            stock = StockServer(url, stock_settings, pause_mode or "wait", self._contents)
            self._followers.append(ServerFollower(stock, stock_settings, turns))
        for url in sglang_urls:
            plugged = SglangServer(url, settings, pause_mode or "keep", self._contents, key)
            self._followers.append(ServerFollower(plugged, settings, turns))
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
            raise MxError(f"this {type(self).__name__} is closed")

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


class VllmSync(Sync):
    """A `Sync` for vLLM servers alone, whose URLs come second."""

    def __init__(
        self,
        model_name: str,
        urls: str | Iterable[str],
        server_url: str | None = None,
        *,
        pause_mode: PauseMode = "wait",
        max_paused: int | None = None,
        timeout: float = 300.0,
    ) -> None:
        urls = clean("urls", urls, Texts)
        if not urls:
            raise ConfigError("give at least one vLLM server")
        super().__init__(
            model_name, server_url, vllm=urls, pause_mode=pause_mode, max_paused=max_paused, timeout=timeout
        )


def _distinct_urls(given: str | Iterable[str], argument: str, kind: str) -> list[str]:
    return list(dict.fromkeys(clean_url(text, kind) for text in clean(argument, given, Texts)))
