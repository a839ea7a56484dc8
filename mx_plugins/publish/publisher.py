"""The publisher: every rank's way to turn its live weights into versions."""

import logging
import math
import operator
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist

from mx_plugins.checkpoint.binding import bind_plain
from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, MxError, WaitTimeout, listing
from mx_plugins.layout.binding import Binding
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish import checks
from mx_plugins.publish.board import Version
from mx_plugins.publish.collectives import CollectiveError
from mx_plugins.publish.lifecycle import Busy
from mx_plugins.publish.node import Node
from mx_plugins.publish.publication import Decision, Publication, complete

logger = logging.getLogger(__name__)

WARNING_INTERVAL = 60.0
MAX_ID_BYTES = 4000


@dataclass
class Stats:
    """This rank's counts so far."""

    version: int = 0
    """The number of the last version started."""
    skips: int = 0
    failures: int = 0
    """Versions that were started and never turned READY, and publishes that could not start one."""
    bytes: int = 0
    """What this rank serves of each version."""
    blocked_seconds: float = 0.0
    """How long the last publish kept the calling thread, not counting waits for `max_lag_steps`."""


class Publisher:
    """Publishes the weights that the ranks of `process_group` hold: by default all ranks, or this process alone.

    `bind`, `publish` and `close` are collective: every rank calls them, in the same order.
    """

    def __init__(self, config: PublishConfig, process_group: dist.ProcessGroup | None = None) -> None:
        self.config = replace(config)  # Checks fields that were assigned after construction.
        if self.config.enabled and self.config.model_name is None:
            raise ConfigError("model_name must be set: it is the name that readers ask for")
        self.stats = Stats()
        self.last_decision = Decision()
        self._group = process_group
        self._node: Node | None = None
        self._bound = False
        self._last_warning = -math.inf
        self._hurried = Deadline(0)
        self._unreleased = 0
        self._checked = False

    def bind(
        self,
        tensors: Mapping[str, torch.Tensor] | torch.nn.Module,
        *,
        keep_fp32: Collection[str] = (),
        row_parallel: Collection[str] = (),
    ) -> str | None:
        """Say what to publish, once. Returns this rank's slot id, or None if it has nothing to serve.

        A module's state dict is read again at every publish, which also follows tensors that are replaced.
        `keep_fp32` holds name patterns, such as `"*.expert_bias"`, of fp32 tensors that `dtype` must not round, and
        `row_parallel` those of the weights that `rollout_tp` tiles, which a `transformers` model knows itself.
        """
        return self.attach(lambda: bind_plain(tensors, self.config, keep_fp32, row_parallel))

    def attach(self, binding: Callable[[], Binding]) -> str | None:
        """`bind`, for engine hooks. An error in `binding` on any rank is raised on all."""
        if self._bound:
            raise MxError("this publisher is already bound; make a new one to publish other tensors")
        if self.config.enabled:
            self._node = Node(self.config, self._group, binding)
        self._bound = True
        slot = self._node and self._node.slot
        self.stats.bytes = slot.nbytes if slot else 0
        return slot.slot_id if slot else None

    def publish(self, step: int, *, version_id: str | None = None, wait: bool = True) -> Publication:
        """Publish the weights as they are now. On return they may change, except under `staging="in_place"`.

        It waits while readers hold every buffer or the control plane is down; without `wait` it skips the step then.
        It always waits for readers if `max_lag_steps` is set. `version_id` names an orchestrator's version to fill.
        """
        publication = self.snapshot(step, wait=wait or self.config.max_lag_steps is not None, given=version_id)
        if self.last_decision.failures:
            logger.warning("%s", self.last_decision.last_failure)
        return self.pace(step) or publication or Publication(step)

    def snapshot(
        self,
        step: int,
        *,
        wait: bool,
        patient: bool = True,
        once: bool = False,
        trained: bool = True,
        given: str | None = None,
    ) -> Publication | None:
        """`publish` without the wait for readers. Returns None if it was skipped; `last_decision` says why.

        Without `wait` it is skipped when no buffer is free; with `once`, when this step is already published.
        Unless `patient`, it soon fails if the control plane is down.
        The audit and `verify` wait for the first weights that are `trained`; before that the audit only warns.
        """
        if not self.config.enabled:
            return None
        node, step, started = self._live_node(), operator.index(step), time.perf_counter()
        if self._unreleased and not node.released(self._unreleased):
            raise MxError("staging=in_place serves the live weights: call release() on the last publication first")
        live, failure = None, None
        try:
            live = node.staging.read_live()
        except Exception as error:
            failure = error

        def start() -> tuple[Version, int] | None:
            assert node.lifecycle
            if failure is not None:
                raise failure
            if given is not None and not (isinstance(given, str) and 0 < len(given.encode()) <= MAX_ID_BYTES):
                raise ConfigError(f"version_id must be text of up to {MAX_ID_BYTES} bytes, not {given!r:.80}")
            deadline = Deadline(self.config.timeout)
            if once and node.lifecycle.has_published(step, deadline):
                return None
            if wait:
                return node.lifecycle.start(step, given, deadline, patient=patient)
            return node.lifecycle.start_now(step, given)

        self.last_decision = Decision()
        try:
            decision = node.ranks.lead(lambda: self._decide(node, step, start), Decision)
        except MxError:
            self.stats.failures += 1
            raise
        self.last_decision = decision
        self.stats.failures += decision.failures
        self.stats.skips += bool(decision.skipped)
        if not decision.number:
            return None
        self.stats.version = decision.number
        if given not in (None, decision.version_id):
            failure = ConfigError(f"rank {node.ranks.rank} was given {given!r:.200}, but rank 0 {decision.version_id}")
        if given and node.janitor and node.lifecycle:
            node.background.submit(node.janitor.watch, [each.version_id for each in node.lifecycle.unretired()])
        try:
            finish = node.staging.snapshot(decision.buffer, live)
        except CollectiveError:
            raise
        except Exception as error:
            failure = failure or error
        try:
            self._check(node, decision.buffer, trained, failure)
        except MxError as error:
            failure = error
        if failure is not None:
            node.background.submit(node.settle, decision.number, failure)
            raise failure
        self.stats.blocked_seconds = time.perf_counter() - started
        if node.lifecycle and node.lifecycle.last:
            node.lifecycle.last.trainer_seconds = self.stats.blocked_seconds
        self._unreleased = decision.number if self.config.staging == "in_place" else 0
        return Publication(step, node, decision, node.background.submit(complete, node, decision, finish))

    def _check(self, node: Node, buffer: int, trained: bool, failure: Exception | None) -> None:
        if self._checked or not (self.config.audit or self.config.verify):
            return
        # A rank that could not read its tensors must not enter the engine's collectives, so then none does.
        if node.ranks.exchange(lambda: failure is None, bool, lambda staged: [all(staged)] * len(staged), bool):
            if self.config.verify and trained:
                checks.verify(node.ranks, node.binding, node.staging, buffer)
            if self.config.audit:
                checks.audit(node.ranks, node.binding, strict=trained)
            self._checked = trained

    def _decide(self, node: Node, step: int, start: Callable[[], tuple[Version, int] | None]) -> Decision:
        assert node.board
        decision = Decision()
        try:
            if started := start():
                decision = Decision(started[0].number, started[0].version_id, started[1])
        except Busy as reason:
            if self._hurried.left() == 0:
                self._hurried = Deadline(0.2)
                node.heartbeat.hurry()
            node.board.skip(step, str(reason))
            self.warn(f"Skipped publishing step {step}: {reason}")
            decision = Decision(skipped=str(reason)[:800])
        if failed := node.board.take_failures():
            message = f"step {failed[-1].step} was not published: {failed[-1].error}"
            return decision._replace(failures=len(failed), last_failure=message[:800])
        return decision

    def warn(self, message: str) -> None:
        """For what may go wrong at every step."""
        if time.monotonic() - self._last_warning > WARNING_INTERVAL:
            self._last_warning, stats = time.monotonic(), self.stats
            logger.warning("%s (%d skipped and %d failed before)", message, stats.skips, stats.failures)

    def pace(self, step: int) -> Publication | None:
        """Wait until readers are within `max_lag_steps` of `step`, if that is set.

        Returns a publication if the control plane lost the last one, so that the weights were published again.
        """
        lag = self.config.max_lag_steps
        if not self.config.enabled or lag is None:
            return None
        node, deadline, again = self._live_node(), Deadline(self.config.timeout), None

        def wait() -> bool:
            assert node.board
            return node.board.wait_for_readers(step - lag, deadline)

        while not node.ranks.lead(wait, bool):
            self._unreleased = 0
            again = self.snapshot(step, wait=True, trained=False)
        return again

    def _live_node(self) -> Node:
        if self._node is None:
            raise MxError("this publisher is closed" if self._bound else "call bind before publish")
        return self._node

    def close(self) -> None:
        """Let followers install the last version and readers finish, then retire everything and stop serving."""
        node = self._node
        try:
            if node is not None:
                node.background.shutdown()
                node.ranks.together(lambda: None)
                node.ranks.lead(lambda: self._drain(node), None)
                node.leave(orderly=True)
        finally:
            self.abort()

    def _drain(self, node: Node) -> None:
        assert node.lifecycle and node.board
        deadline = Deadline(self.config.timeout)
        node.heartbeat.hurry()
        node.lifecycle.wait_until_settled(deadline)
        for version in node.board.take_failures():
            logger.warning("step %d was not published: %s", version.step, version.error)
        if late := node.board.end(deadline):
            logger.warning("Closing after %g s, before %s had the last version", deadline.seconds, listing(late))
        try:
            node.lifecycle.free(None, deadline)
        except (WaitTimeout, RpcError) as error:
            logger.warning("Closing with versions still in use: %s", error)

    def abort(self) -> None:
        """Stop serving at once, without the other ranks. Readers get an error or a whole version, never a mix."""
        node, self._node, self._bound = self._node, None, True
        if node is not None:
            node.leave(orderly=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self.abort()
