"""The Trainer's events, forwarded to the schedule."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mx_plugins.arguments import Texts, clean
from mx_plugins.checkpoint.binding import bind_plain
from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, PublishError
from mx_plugins.layout.binding import Binding
from mx_plugins.publish.schedule import Schedule, check_hook_settings
from mx_plugins.transformers.job import default_model_name, final_step, refuse_inexact
from mx_plugins.transformers.metrics import MetricsCallback

logger = logging.getLogger(__name__)

_publishing: dict[tuple[str | None, str | None], "PublishCallback"] = {}
"""This process's open runs, by model name and control plane.

The Trainer has no event for a failure, so a failed job's run stays open, and would keep the next job from its name.
"""


class PublishCallback(TrainerCallback):
    """Publishes the starting, step, checkpoint and final weights of each call of `Trainer.train`.

    Args:
        keep_fp32: Name patterns of fp32 tensors that `dtype` must not round, as for `Publisher.bind`.
        row_parallel: Those of the weights that `rollout_tp` tiles. A `transformers` model knows them itself.
        **settings: Fields of `PublishConfig`. `model_name` defaults to the id or path that the model was loaded from.
    """

    def __init__(
        self, *unnamed: object, keep_fp32: Collection[str] = (), row_parallel: Collection[str] = (), **settings: Any
    ) -> None:
        if unnamed:
            raise ConfigError("PublishCallback takes its settings by name, as in PublishCallback(model_name='policy')")
        self.config = PublishConfig(**settings)
        check_hook_settings(self.config)
        self._keep_fp32 = clean("keep_fp32", keep_fp32, Texts)
        self._row_parallel = clean("row_parallel", row_parallel, Texts)
        self._schedule: Schedule | None = None
        """Set while a run is open."""
        self._metrics = MetricsCallback(self._current_metrics)

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Refuse a backend before it spends minutes on the model. `add_callback` comes too late for this event."""
        if self.config.enabled:
            refuse_inexact(args, optimizer=None)

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: Any,
        optimizer: Any = None,
        **_: Any,
    ) -> None:
        """By now the model is wrapped and sharded, and a resumed job's checkpoint is loaded."""
        self.abort()
        if not self.config.enabled:
            return
        config = replace(self.config, model_name=self.config.model_name or default_model_name(model))
        if failed := _publishing.get((config.model_name, config.server_url)):
            logger.warning("Ending the run of %r that another Trainer of this process left open", config.model_name)
            failed.abort()

        def binding() -> Binding:
            refuse_inexact(args, optimizer)
            return bind_plain(model, config, self._keep_fp32, self._row_parallel)

        self._schedule = Schedule(config)
        _publishing[config.model_name, config.server_url] = self
        with self._aborting_on_error():
            self._schedule.start(binding, state.global_step, saves=args.save_strategy != "no")
        self._metrics.join_trainer()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """It comes once for each optimizer update, however many batches that accumulates."""
        if self._schedule:
            with self._aborting_on_error():
                self._schedule.after_step(state.global_step)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._schedule:
            with self._aborting_on_error():
                self._schedule.after_checkpoint(state.global_step)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._schedule:
            with self._aborting_on_error():
                _finish(self._schedule, args, state)
            self.abort()

    def abort(self) -> None:
        """End the run at once, for a program that goes on after `train` has raised. It does nothing otherwise."""
        schedule = self._schedule
        self._schedule = None
        if schedule:
            del _publishing[schedule.config.model_name, schedule.config.server_url]
            schedule.abort()

    def _current_metrics(self) -> dict[str, float]:
        return self._schedule.metrics() if self._schedule else {}

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise


def _finish(schedule: Schedule, args: TrainingArguments, state: TrainerState) -> None:
    try:
        step = final_step(args, state)
    except PublishError as error:
        schedule.publisher.close()
        if schedule.config.on_error == "raise":
            raise
        logger.warning("The final weights were not published: %s", error)
    else:
        schedule.finish(step)
