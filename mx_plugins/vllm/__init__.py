"""The vLLM plugin: `--load-format mx_plugins`, and updates for callers who own the timing."""

import asyncio
from typing import Any

from mx_plugins.serving.updater import Update

__all__ = ["Update", "update", "update_async"]


def update(llm: Any, *, min_step: int | None = None, timeout: float | None = None) -> Update:
    """Install the trainer's newest version in an offline engine, unless it has that already.

    The engine's weights must be awake. If it was paused, or its KV cache sleeps, it stays that way.

    Args:
        llm: A `vllm.LLM` that was made with `load_format="mx_plugins"`.
        min_step: Wait for this step or a later one.
        timeout: Seconds for that wait. By default, the loader's `timeout` setting.

    Raises:
        WaitTimeout: No such version came in time.
        LayoutError: The version does not fit the model. Nothing has changed.
        PullError: It could not be read. Nothing has changed, unless `prefetch` is off.
        MxError: The weights are asleep, or the swap failed. After that, requests fail until an update succeeds.
    """
    from mx_plugins.vllm.frontend import offline_driver

    return offline_driver(llm).update(min_step, timeout)


async def update_async(engine: Any, *, min_step: int | None = None, timeout: float | None = None) -> Update:
    """`update` for an `AsyncLLM` whose loader has `follow` set to false. It goes on serving during the read."""
    from mx_plugins.vllm.frontend import async_driver

    return await asyncio.to_thread(async_driver(engine).update, min_step, timeout)
