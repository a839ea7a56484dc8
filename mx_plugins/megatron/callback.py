"""Bridge's training events, forwarded to the schedule."""

import logging

from megatron.bridge.training.callbacks import Callback, CallbackContext
from megatron.bridge.training.utils.log_utils import warning_filter

from mx_plugins.errors import ConfigError
from mx_plugins.megatron.container import Section
from mx_plugins.megatron.model import bind_model
from mx_plugins.publish.schedule import Schedule


class PublishCallback(Callback):
    """Publishes as the config's `mx` section says. Pass it to `pretrain` or `finetune`."""

    def __init__(self) -> None:
        self._schedule: Schedule | None = None
        self._after_step = False
        """Bridge has gathered the parameters itself by the time of every other event."""

    def on_train_start(self, context: CallbackContext) -> None:
        state = context.state
        cfg = state.cfg
        if not isinstance(cfg, Section):
            raise ConfigError("PublishCallback needs an mx section: call mx_plugins.megatron.enable(cfg) first")
        if self._schedule:  # Bridge has restarted the job within the process.
            self._schedule.abort()
        self._schedule = None
        self._after_step = False
        cfg.mx_started = True
        if not cfg.mx.enabled:
            return
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("mx_plugins"):  # By default Bridge silences every warning, failed publishes included.
                logging.getLogger(name).removeFilter(warning_filter)
        settings, bridge = cfg.mx_resolve()
        self._schedule = Schedule(settings)
        self._schedule.start(
            lambda: bind_model(
                bridge, context.model, context.optimizer, settings, lambda: self._after_step, cfg.model.vocab_size
            ),
            state.train_state.step,
            saves=bool(cfg.checkpoint.save),
        )

    def on_train_step_end(self, context: CallbackContext) -> None:
        if self._schedule is None:
            return
        state = context.state
        step = state.train_state.step + 1  # The counter rises after this event.
        self._after_step = True
        self._schedule.after_step(step)
        self._after_step = False
        if step % state.cfg.logger.tensorboard_log_interval == 0:
            for name, value in self._schedule.metrics().items() if state.tensorboard_logger else ():
                state.tensorboard_logger.add_scalar(name, value, step)
            if state.wandb_logger:
                state.wandb_logger.log(self._schedule.metrics(), step)

    def on_checkpoint_save(self, context: CallbackContext) -> None:
        if self._schedule:
            self._schedule.after_checkpoint(context.state.train_state.step)

    def on_train_end(self, context: CallbackContext) -> None:
        schedule = self._schedule
        self._schedule = None
        if schedule:
            schedule.finish(context.state.train_state.step)
