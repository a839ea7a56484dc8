"""In the process that takes requests: passing `sync`'s calls to the schedulers."""

import asyncio
from typing import Any

import msgspec
from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput
from sglang.srt.managers.tokenizer_manager import ServerStatus
from sglang.srt.runtime_context import get_serving

from mx_plugins.errors import MxError
from mx_plugins.serving.server import Answer, State
from mx_plugins.serving.worker_calls import Call, Reply, decode_replies, encode_reply

_reported_unhealthy = False


async def relay(manager: Any, request: Any) -> PluginWeightUpdateReqOutput:
    """Stands in for the manager's `plugin_weight_update`."""
    manager.auto_create_handle_loop()
    call = msgspec.convert(request.payload, Call)
    # SGLang's "abort" pause is known only here.
    request.payload["front_end_paused"] = manager.is_pause
    drains = call.action == "install" and call.pause_mode != "keep"
    if call.pause_mode != "keep" and get_serving().tokenizer_worker_num > 1:
        problem = "with several tokenizer workers, no process knows of all requests; use --pause-mode keep"
        return _output(Reply(State(None), refusal=problem))
    if not drains or manager.is_pause or _reported_unhealthy:
        return await _ask(manager, request)
    if call.pause_mode == "abort":
        manager.abort_request(abort_all=True)
    try:
        # New requests queue behind a writer.
        await asyncio.wait_for(manager.model_update_lock.acquire_writer(), call.settings.timeout)
    except TimeoutError:
        async with manager.model_update_lock._cond:
            manager.model_update_lock._cond.notify_all()  # A writer that gives up wakes none of those behind it.
        error = MxError(f"its requests did not end within {call.settings.timeout:g} s")
        return _output(Reply(State(None), placed=True, answers=[Answer.of(error)]))
    try:
        return await _ask(manager, request)
    finally:
        await manager.model_update_lock.release_writer()


def _output(reply: Reply) -> PluginWeightUpdateReqOutput:
    return PluginWeightUpdateReqOutput(success=True, message=encode_reply(reply))


async def _ask(manager: Any, request: Any) -> PluginWeightUpdateReqOutput:
    output = PluginWeightUpdateReqOutput.merged(await manager.plugin_weight_update_communicator(request))
    if not output.success:
        return output
    replies = decode_replies(output.message)
    state = State.combined([reply.state for reply in replies])
    _report_health(manager, state.whole)
    if state.version and state.version.label != manager.config_value("weight_version"):
        manager._update_weight_version_if_provided(state.version.label)
        if manager.mm_processor is not None:
            manager.mm_processor.clear_preprocess_cache()
    return output


def _report_health(manager: Any, whole: bool) -> None:
    """`/health` takes any answer from a scheduler as health, unless the server says that it is starting."""
    global _reported_unhealthy
    if not whole:
        manager.server_status = ServerStatus.Starting
    elif _reported_unhealthy:
        manager.server_status = ServerStatus.Up
    _reported_unhealthy = not whole
