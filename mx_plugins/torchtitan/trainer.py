"""The recipe route: hooks on the trainer and its engine."""

from dataclasses import asdict, replace
from typing import Any

from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError
from mx_plugins.publish.schedule import Schedule
from mx_plugins.torchtitan.extend import extend
from mx_plugins.torchtitan.metrics import MetricsHooks
from mx_plugins.torchtitan.model import bind_model, with_defaults

OVERRIDE = "mx_plugins.torchtitan.publish"


class EngineHooks(TrainingEngine):
    schedule: Schedule | None = None
    """Set while the trainer trains."""

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> bool:
        loaded = super().load_checkpoint(*args, **kwargs)
        if schedule := self.schedule:
            parts, adapter = self.model_parts, self.state_dict_adapter
            saves = hasattr(self, "checkpointer") and not getattr(self.checkpointer, "load_only", False)
            schedule.start(lambda: bind_model(parts, adapter, schedule.config), self.num_completed_steps, saves=saves)
        return loaded

    def optim_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optim_step(*args, **kwargs)
        if self.schedule:
            self.schedule.after_step(self.num_completed_steps)
        return result

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> bool:
        saved = super().save_checkpoint(*args, **kwargs)
        if saved and self.schedule:
            self.schedule.after_checkpoint(self.num_completed_steps)
        return saved


class TrainerHooks(Trainer):
    engine_cls: type

    def __init__(self, config: Any) -> None:
        # On a recipe that already publishes, the override only changes settings.
        entries = [(entry, {}) if isinstance(entry, str) else tuple(entry) for entry in config.override.imports]
        settings = {name: value for target, given in entries if target == OVERRIDE for name, value in given.items()}
        config.mx = PublishConfig(**asdict(config.mx) | settings)
        config.override = replace(config.override, imports=[entry for entry in entries if entry[0] != OVERRIDE])
        if config.mx.enabled:
            self.engine_cls = type(self.engine_cls)("PublishingEngine", (EngineHooks, self.engine_cls), {})
            config.metrics = extend(config.metrics, MetricsHooks, config.mx)
        super().__init__(config)

    def train(self) -> None:
        if not self.config.mx.enabled:
            return super().train()
        if not isinstance(self.engine, EngineHooks):
            raise ConfigError(f"{type(self).__name__} does not build its engine from engine_cls, so it cannot publish")
        settings = with_defaults(self.config.mx, self.config.hf_assets_path)
        schedule = self.engine.schedule = self.metrics_processor.schedule = Schedule(settings)
        try:
            super().train()
            schedule.finish(self.engine.num_completed_steps)
        finally:
            self.engine.schedule = None
            schedule.abort()
