"""The `sglang.srt.plugins` entry point, and every place where the plugin attaches itself to SGLang.

SGLang's own way to call a plugin's handler first waits for every request to end, and needs an open update, in which
the weights are unpacked. So calls for our handler are taken off that route at both of its ends.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang import __version__
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from mx_plugins.engines import SGLANG_HANDLER, SGLANG_RELEASE, is_supported_sglang

logger = logging.getLogger(__name__)

_FRONT_END = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_OTHER_WRITERS = (
    "begin_weight_update",
    "update_weights_from_disk",
    "update_weights_from_ipc",
    "release_memory_occupation",
)

_worker: Any = None
"""In a scheduler's process, once `sync` has called."""


def register() -> None:
    """SGLang calls this in each of its processes."""
    if not is_supported_sglang(__version__):
        logger.warning("mx_plugins works only in SGLang %s, and this is %s", SGLANG_RELEASE, __version__)
        return
    HookRegistry.register(f"{_FRONT_END}.plugin_weight_update", _in_front_end, HookType.AROUND)
    HookRegistry.register(f"{_UPDATER}.plugin_weight_update", _in_scheduler, HookType.AROUND)
    HookRegistry.register(f"{_SCHEDULER}.continue_generation", _unless_mixed, HookType.AROUND)
    HookRegistry.register(f"{_UPDATER}.check_weights", _before_a_check, HookType.BEFORE)
    for method in _OTHER_WRITERS:
        HookRegistry.register(f"{_UPDATER}.{method}", _before_another_write, HookType.BEFORE)


def _in_front_end(original: Callable[..., Any], manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if request.handler != SGLANG_HANDLER:
        return original(manager, request, *args, **kwargs)
    from mx_plugins.sglang.front_end import relay

    return relay(manager, request)


def _in_scheduler(original: Callable[..., Any], updater: Any, request: Any) -> Any:
    global _worker
    if request.handler != SGLANG_HANDLER:
        return original(updater, request)
    from mx_plugins.sglang.worker import Worker

    _worker = _worker or Worker(updater)
    return _worker.answer(request.payload)


def _unless_mixed(original: Callable[..., None], scheduler: Any, request: Any) -> None:
    if not (_worker and _worker.mixed):
        original(scheduler, request)


def _before_a_check(updater: Any, request: Any) -> None:
    if request.action == "reset_tensors":
        _before_another_write(updater, request)


def _before_another_write(updater: Any, request: Any) -> None:
    if _worker:
        _worker.forget_version()
