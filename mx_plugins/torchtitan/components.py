"""The override route. An override cannot replace the trainer, so four of its components share the hooks.

torchtitan builds them in this order: the metrics processor knows the recipe, `Optim` has the model and the steps, the
checkpointer (if any) saves, and the profiler is entered and left around the training loop.
"""

import sys
from abc import ABC
from dataclasses import dataclass
from typing import Any, Self

from torchtitan.components.checkpointer import BaseCheckpointManager
from torchtitan.components.optim import Optim
from torchtitan.config import Configurable
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.observability.profiler import Profiler

from mx_plugins.errors import ConfigError
from mx_plugins.publish.schedule import Schedule
from mx_plugins.torchtitan.metrics import MetricsHooks
from mx_plugins.torchtitan.model import bind_model, with_defaults


@dataclass
class _Job:
    schedule: Schedule
    assets: str
    parts: Any = None
    step: int | None = None
    """None until training starts."""
    saves: bool = False


_jobs: list[_Job] = []
"""The trainer being built or run in this process, if any."""


def _job() -> _Job:
    if not _jobs:
        raise ConfigError("this trainer has no metrics processor to hook; use mx_plugins.torchtitan.enable instead")
    return _jobs[0]


class _MetricsHooks(MetricsHooks):
    def __init__(self, config: Any, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        assets = kwargs["config_dict"]["hf_assets_path"]
        self.schedule = Schedule(with_defaults(config.mx, assets))
        _jobs[:] = [_Job(self.schedule, assets)]


class _OptimHooks(Optim):
    def __init__(self, config: Any, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        _job().parts = kwargs["model_parts"]

    def step(self, *args: Any, current_step: int, **kwargs: Any) -> Any:
        result, job = super().step(*args, current_step=current_step, **kwargs), _job()
        job.step = current_step
        job.schedule.after_step(current_step)
        return result


class _CheckpointHooks(BaseCheckpointManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if _jobs:
            _job().saves |= not getattr(self, "load_only", False)

    def save(self, curr_step: int, *args: Any, **kwargs: Any) -> bool:
        saved = super().save(curr_step, *args, **kwargs)
        if saved and _jobs and _job().step is not None:
            _job().schedule.after_checkpoint(curr_step)
        return saved


class _ProfilerHooks(Profiler):
    def __init__(self, config: Any, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self._mx_first_step = kwargs["global_step"]

    def __enter__(self) -> Self:
        job = _job()
        model, job.step = job.parts[0], self._mx_first_step
        adapter = model.state_dict_adapter_cls and model.state_dict_adapter_cls(model.config, job.assets)
        try:
            job.schedule.start(lambda: bind_model(job.parts, adapter, job.schedule.config), job.step, saves=job.saves)
        except BaseException:
            _jobs.pop().schedule.abort()
            raise
        return super().__enter__()

    def __exit__(self, *details: Any) -> bool:
        job = _jobs.pop() if _jobs else None
        try:
            # 0.4.0 passes no details, but leaves the profiler while the error is in flight.
            if job and job.step is not None and sys.exception() is None:
                job.schedule.finish(job.step)
        finally:
            if job:
                job.schedule.abort()
            result = super().__exit__(*details)
        return result


_HOOKS = {
    MetricsProcessor.Config: _MetricsHooks,
    Optim.Config: _OptimHooks,
    BaseCheckpointManager.Config: _CheckpointHooks,
    Profiler.Config: _ProfilerHooks,
}


class Hooked(Configurable.Config, ABC):
    """An override has one target class. The four configs are virtual subclasses of this one."""


for _config in _HOOKS:
    Hooked.register(_config)


def hooks_for(config: Configurable.Config) -> type:
    return next(hooks for kind, hooks in _HOOKS.items() if isinstance(config, kind))
