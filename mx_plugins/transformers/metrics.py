"""Adding the publish metrics to the ones that the Trainer logs."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler


class MetricsCallback(TrainerCallback):
    """Adds metrics to each log of the training loss.

    The Trainer calls its loggers before its user's callbacks, so this one must be put ahead of them.
    """

    def __init__(self, metrics: Callable[[], dict[str, float]]) -> None:
        self._metrics = metrics

    def join_trainer(self) -> None:
        """Become the first callback of the Trainer whose event is under way."""
        handler = _calling_handler()
        if handler and self not in handler.callbacks:
            handler.callbacks = [self, *handler.callbacks]  # A new list, since the event is going through the old one.

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, *, logs: dict[str, float], **_: Any
    ) -> None:
        if "loss" in logs:
            metrics = self._metrics()
            logs.update(metrics)
            if state.log_history:
                state.log_history[-1].update(metrics)  # The Trainer's copy of `logs`.


def _calling_handler() -> CallbackHandler | None:
    """An event is given neither the Trainer nor its callbacks, so only the call stack leads to them."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not CallbackHandler.call_event.__code__:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
