"""In each scheduler: `sync`'s calls, which SGLang delivers to all of a model's workers between the same two steps."""

import logging
import math
import time
from typing import Any

import msgspec
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.distributed.communication_op import control_request_all_gather_object as gather
from sglang.srt.managers.io_struct import (
    ContinueGenerationReqInput,
    PauseGenerationReqInput,
    PluginWeightUpdateReqOutput,
)

from mx_plugins.errors import MxError, PullError
from mx_plugins.serving.coverage import reach, refuse_unread
from mx_plugins.serving.lockstep import everywhere
from mx_plugins.serving.replica import Replica
from mx_plugins.serving.server import Answer, State, Version
from mx_plugins.serving.settings import ServerSettings
from mx_plugins.serving.worker_calls import Call, Reply, encode_reply
from mx_plugins.sglang.config import refusal
from mx_plugins.sglang.model import SglangModel

logger = logging.getLogger(__name__)

_BUSY = "SGLang cannot clear its cache while it compiles a grammar or moves cached tokens"
_CLAIM_SECONDS = 10.0
"""For so long after its last call, a `sync` that follows keeps away any that has another model's weights."""


class Worker:
    """Owns this scheduler's replica. Every worker takes the same branches, so that they meet in each `gather`.

    Args:
        updater: The scheduler's weight updater.
    """

    def __init__(self, updater: Any) -> None:
        self.mixed = False
        """A swap has failed halfway, and the scheduler stays paused until one succeeds."""
        self._updater = updater
        self._scheduler = updater.scheduler
        self._refusal = refusal(updater)
        self._model: SglangModel | None = None
        self._replica: Replica | None = None
        self._settings: ServerSettings | None = None
        """Of the `sync` that the replica is for."""
        self._last_call = -math.inf
        self._paused_by_us = False

    def answer(self, payload: dict[str, Any]) -> PluginWeightUpdateReqOutput:
        """An exception here would end the server, so errors go back as values."""
        try:
            reply = self._reply(msgspec.convert(payload, Call))
        except msgspec.ValidationError as error:
            reply = Reply(State(None), refusal=f"it and sync have different releases of mx_plugins ({error})")
        return PluginWeightUpdateReqOutput(success=True, message=encode_reply(reply))

    def forget_version(self) -> None:
        """Someone else is about to write the weights, or to take their memory away."""
        if self._replica:
            self._replica.stop_comparing()
            self._replica.version = None

    def _reply(self, call: Call) -> Reply:
        if self._refusal:
            return Reply(State(None), refusal=self._refusal)
        asleep = self._is_asleep(call)
        try:
            own = [Answer(pending=True)] if asleep and call.action == "install" else self._act(call, asleep)
        except Exception as error:
            own = [Answer.of(error)]
        replica = self._replica_for(call)
        state = State(replica.version if replica else None, whole=not self.mixed, asleep=asleep)
        states, answers = zip(*gather((state, own)), strict=True)
        if replica and call.leaves_sleepers:
            self._last_call = time.monotonic()
        return Reply(State.combined(states), replica is not None, [each for part in answers for each in part])

    def _is_asleep(self, call: Call) -> bool:
        updater = self._updater
        if GPU_MEMORY_TYPE_WEIGHTS in updater.offload_tags or updater._session is not None:
            return True
        paused = call.front_end_paused or (self._scheduler.pause_state.paused and not self._paused_by_us)
        return call.leaves_sleepers and bool(paused or updater.offload_tags)

    def _replica_for(self, call: Call) -> Replica | None:
        ours = self._settings
        fits = ours and ours.source == call.settings.source and ours.prefetch == call.settings.prefetch
        return self._replica if fits else None

    def _act(self, call: Call, asleep: bool) -> list[Answer]:
        if call.action == "place":
            self._place(call, asleep)
        if call.action == "prefetch" and self._model and any(gather(self._model.has_moved())):
            self._drop_replica()
        replica = self._replica_for(call)
        if replica and call.action == "poll":
            return [replica.poll()]
        if replica and call.version and call.action == "prefetch":
            replica.prefetch(call.version, compare=not asleep)
        if replica and call.version and call.action == "install":
            return [self._swap(replica, call.version)]
        return []

    def _place(self, call: Call, asleep: bool) -> None:
        if asleep:
            raise PullError("the server is asleep")
        earlier = self._settings
        if earlier and earlier.source != call.settings.source and gather(self._is_claimed())[0]:
            raise MxError(f"another sync is keeping it on {earlier.model_name!r}, from {earlier.server_url}")
        self._drop_replica()
        started = time.monotonic()
        model = SglangModel(self._updater.tp_worker.model_runner)
        specs = call.specs()
        placement = everywhere(gather, lambda: model.place(specs))
        reaches = gather(reach(placement, specs))
        made: list[Replica] = []

        def adopt() -> None:
            wanted = {name: spec for name, spec in specs.items() if not model.has_no_use_for(name)}
            refuse_unread(wanted, placement, reaches)
            made.append(Replica(model, call.settings))
            made[0].adopt(specs, placement, reaches)

        try:
            everywhere(gather, adopt)
        except MxError:
            for replica in made:
                replica.close()
            raise
        self._model = model
        self._replica = made[0]
        self._settings = call.settings
        figures = (len(specs), time.monotonic() - started, len(placement.whole))
        logger.info("mx_plugins planned for %d tensors in %.1f s; %d of them go to the loader whole", *figures)

    def _is_claimed(self) -> bool:
        return time.monotonic() - self._last_call < _CLAIM_SECONDS

    def _drop_replica(self) -> None:
        if self._replica:
            self._replica.close()
        self._model = None
        self._replica = None
        self._settings = None

    def _swap(self, replica: Replica, version: Version) -> Answer:
        """Requests under way go back to the queue, and are recomputed with the new weights."""
        scheduler = self._scheduler
        moves_tokens = scheduler.enable_hierarchical_cache and scheduler.tree_cache.transfers_in_flight()
        if any(gather(bool(scheduler.grammar_manager.grammar_queue or moves_tokens))):
            raise PullError(_BUSY)  # Before any request has lost its KV cache.
        self._paused_by_us = self._paused_by_us or not scheduler.pause_state.paused
        scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
        try:
            # The cache is cleared first, since SGLang may refuse, and then nothing must have changed.
            if not all(gather(scheduler.is_fully_idle(ignore_waiting=True))):
                raise PullError(_BUSY)
            scheduler.wait_for_launched_forward()
            scheduler.flush_cache(empty_cache=False, pp_all_idle=True)
            answer = replica.install(version)
            answers = gather(answer)
            if not any(each.fault for each in answers):
                self.mixed = False
                scheduler.record_weight_version_change(version.label)
            elif any(each.touched for each in answers):
                self.mixed = True
            return answer
        finally:
            if self._paused_by_us and not self.mixed:
                self._paused_by_us = False
                scheduler.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))
