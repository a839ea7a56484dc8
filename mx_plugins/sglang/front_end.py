"""In the process that takes requests: passing `sync`'s calls to the schedulers."""

import asyncio
from typing import Any

import msgspec
from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput
from sglang.srt.managers.tokenizer_manager import ServerStatus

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
    if not drains or manager.is_pause or _reported_unhealthy:
        return await _ask(manager, request)
    if call.pause_mode == "abort":
        manager.abort_request(abort_all=True)
    try:
        # New requests queue behind a writer.
        await asyncio.wait_for(manager.model_update_lock.acquire_writer(), call.settings.timeout)
    except TimeoutError:
        error = MxError(f"its requests did not end within {call.settings.timeout:g} s")
        reply = Reply(State(None), placed=True, answers=[Answer.of(error)])
        return PluginWeightUpdateReqOutput(success=True, message=encode_reply(reply))
    try:
        return await _ask(manager, request)
    finally:
        await manager.model_update_lock.release_writer()


async def _ask(manager: Any, request: Any) -> PluginWeightUpdateReqOutput:
    output = PluginWeightUpdateReqOutput.merged(await manager.plugin_weight_update_communicator(request))
    if not output.success:
        return output
    replies = decode_replies(output.message)
    state = State.combined([reply.state for reply in replies])
    _report_health(manager, state.whole)
    if any(answer.touched for reply in replies for answer in reply.answers):
        if manager.mm_processor is not None:
            manager.mm_processor.clear_preprocess_cache()
        if state.version:
            manager._update_weight_version_if_provided(state.version.label)
    return output


def _report_health(manager: Any, whole: bool) -> None:
    """`/health` takes any answer from a scheduler as health, unless the server says that it is starting."""
    global _reported_unhealthy
    if not whole:
        manager.server_status = ServerStatus.Starting
    elif _reported_unhealthy:
        manager.server_status = ServerStatus.Up
    _reported_unhealthy = not whole
