"""When a training job publishes. Both engines' hooks forward their events here."""

from collections.abc import Callable

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, MxError, PublishError, describe
from mx_plugins.layout.binding import Binding
from mx_plugins.publish.publication import Publication
from mx_plugins.publish.publisher import Publisher
from mx_plugins.publish.versions import Reason, Request


def check_hook_settings(config: PublishConfig) -> None:
    if config.enabled and config.staging == "in_place" and config.max_lag_steps != 0:
        raise ConfigError(
            "staging=in_place serves the live weights, so the trainer must wait for its readers: set max_lag_steps=0"
        )


class Schedule:
    """Every method but `metrics` and `abort` is collective. Steps count completed optimizer updates."""

    def __init__(self, config: PublishConfig) -> None:
        self.publisher = Publisher(config)
        self.config = self.publisher.config
        check_hook_settings(self.config)
        self._owed = False
        """The last step that was due was skipped."""
        self._last: Publication | None = None

    def start(self, binding: Callable[[], Binding], step: int, *, saves: bool = True) -> None:
        """Bind, and publish the fresh or resumed weights. `saves` is false if the engine will save no checkpoint."""
        self.publisher.attach(binding, saves=saves)
        self._advance(step, Reason.START)

    def after_step(self, step: int) -> None:
        every = self.config.every_n_steps
        if self._owed or (every > 0 and step % every == 0):
            self._advance(step, Reason.STEP if self.config.max_lag_steps is None else Reason.REQUIRED_STEP)
        else:
            self._last = None
            self.publisher.pace(step)

    def after_checkpoint(self, step: int) -> None:
        # Under in_place, every step's weights have been published, installed and released.
        if self.config.on_checkpoint and self.config.staging != "in_place":
            self._publish(step, Reason.CHECKPOINT)

    def finish(self, step: int) -> None:
        """Publish the final weights, and let followers install them."""
        with self.publisher:
            publication = self._publish(step, Reason.FINAL) or self._last
            try:
                if publication is not None:
                    publication.wait()
            except MxError as error:
                self._fail(error)

    def metrics(self) -> dict[str, float]:
        """For the engine's own loggers."""
        return self.publisher.stats.metrics()

    def abort(self) -> None:
        self.publisher.abort()

    def _advance(self, step: int, reason: Reason) -> None:
        self._last = self._publish(step, reason)
        if self._last is not None and self.config.staging == "in_place":
            self._last.release()

    def _publish(self, step: int, reason: Reason) -> Publication | None:
        attempt = self.publisher.attempt(Request(step, reason))
        self._owed = bool(attempt.skipped)
        if attempt.error:
            self._fail(attempt.error)
        if attempt.earlier_failure:
            self._fail(PublishError(attempt.earlier_failure))
        if attempt.lag_error:
            raise attempt.lag_error
        return attempt.publication

    def _fail(self, error: Exception) -> None:
        if self.config.on_error == "raise":
            raise error
        self.publisher.warn(f"Publishing failed, and training goes on: {describe(error)}")
