"""verl's calls to a checkpoint engine, forwarded to a publisher in the trainer and to a stream in the rollout."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from mx_plugins.arguments import Step, clean
from mx_plugins.config import PublishConfig
from mx_plugins.engines import importing
from mx_plugins.errors import ConfigError, listing
from mx_plugins.protocol.address import named_server
from mx_plugins.publish.publisher import Publisher
from mx_plugins.subscribe.stream import Streamer
from mx_plugins.verl.topology import Report, Sync, agree, host_control_plane

with importing("verl"):
    from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
    from verl.utils.device import get_device_id, get_device_name, is_device_available

_DECIDED_BY_VERL = {"enabled", "every_n_steps", "max_lag_steps", "on_checkpoint", "on_error"}


@CheckpointEngineRegistry.register("mx_plugins")
class MxCheckpointEngine(CheckpointEngine):
    """One in each trainer rank and each rollout worker. It opens nothing until its first sync.

    For each sync verl calls `prepare` on all of them, `build_topology` on its driver, and `init_process_group` on all.
    Then `send_weights` and `receive_weights` run side by side, and `finalize` follows.

    Args:
        bucket_size: The most bytes that a rollout worker reads at a time, unless one tensor has more.
        is_master: Whether this is the trainer's rank 0. verl gives rollout workers none.
        delta_dir: Where a rollout worker keeps the version that deltas patch. By default, the temporary directory.
        settings: Those of `PublishConfig`.
    """

    def __init__(
        self, bucket_size: int, is_master: bool | None = None, delta_dir: str | None = None, **settings: Any
    ) -> None:
        self._config = _config(settings)
        self._given = frozenset(settings)
        self._bucket_size = bucket_size
        self._is_master = bool(is_master)
        self._delta_dir = clean("delta_dir", delta_dir, str | None)
        self._sync = Sync(named_server(self._config.server_url), last_snapshot=0)
        self._step = 0
        self._publisher: Publisher | None = None
        self._streamer: Streamer | None = None
        self._resources = ExitStack()
        if is_master is not None:
            from mx_plugins.verl.actor import expose_actors  # Rollout workers need none of the training engines.

            expose_actors()

    def prepare(self) -> Report:
        if not self._is_master:
            return Report.here(None)
        if self._sync.server_url is None:
            self._sync = self._sync._replace(server_url=self._resources.enter_context(host_control_plane()).address)
        return Report.here(Sync(self._sync.server_url, self._publisher.stats.version if self._publisher else 0))

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: Sequence[Report]
    ) -> tuple[dict[str, list[Sync]], dict[str, list[Sync]]]:
        sync = agree(metadata)
        return {"sync": [sync] * actor_wg_world_size}, {"sync": [sync] * rollout_world_size}

    def init_process_group(self, sync: Sync) -> None:
        self._sync = sync

    def finalize(self) -> None:
        """Connections and plans are kept for the next sync, and the version stays readable."""

    async def send_weights(self, weights: object, global_steps: int | None = None) -> dict[str, float]:
        """Collective: publish the actor's shards. Returns rank 0's metrics, which verl logs."""
        from mx_plugins.verl.actor import Actor

        actor = Actor.behind(weights)
        if global_steps is not None:
            self._step = global_steps
        with actor.loaded():
            if self._publisher is None:
                config = actor.with_defaults(replace(self._config, server_url=self._sync.server_url), self._given)
                publisher = Publisher(config)
                publisher.attach(lambda: actor.binding(config))
                self._resources.callback(publisher.abort)
                self._publisher = publisher
            publication = self._publisher.publish(self._step)
        publication.wait()  # The rollout waits for this very version, so its failure must stop the job.
        return self._publisher.stats.metrics() if self._is_master else {}

    async def receive_weights(self, global_steps: int | None = None) -> AsyncGenerator[tuple[str, torch.Tensor], None]:
        """Yield each tensor of the version that this sync publishes, as a new one on this worker's device."""
        device = torch.device(get_device_name(), get_device_id()) if is_device_available() else torch.device("cpu")
        if self._streamer is None:
            self._streamer = Streamer(
                str(self._config.model_name),
                self._sync.server_url,
                timeout=self._config.timeout,
                bucket_bytes=self._bucket_size,
                device=device,
                delta_dir=self._delta_dir,
            )
            self._resources.callback(self._streamer.close)
        min_step = clean("global_steps", global_steps, Step | None)
        with closing(self._streamer.start(min_step, after=self._sync.last_snapshot)) as stream:
            while bucket := await asyncio.to_thread(stream.next_bucket):
                copied = None
                for name, view in bucket.items():
                    if view is not copied:  # Tied names come one after another, and share a copy.
                        tensor = view.to(device, copy=True)
                        copied = view
                    yield name, tensor

    def close(self) -> None:
        """Stop serving or reading. verl never calls it, and the end of the process does the same."""
        self._resources.close()


def _config(settings: dict[str, Any]) -> PublishConfig:
    if refused := sorted(settings.keys() & _DECIDED_BY_VERL):
        raise ConfigError(f"verl decides when weights are synced, and waits for each sync; remove {listing(refused)}")
    config = PublishConfig(**settings)
    if config.staging == "in_place":
        raise ConfigError("verl moves and frees the live weights, so staging must be device or host, not in_place")
    return replace(config, model_name=config.model_name or "policy")
