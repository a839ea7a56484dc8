"""When a training job publishes. Both engines' hooks forward their events here."""

from collections.abc import Callable
from dataclasses import asdict

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, MismatchError, MxError, PublishError, describe
from mx_plugins.layout.binding import Binding
from mx_plugins.publish.collectives import CollectiveError
from mx_plugins.publish.publication import Publication
from mx_plugins.publish.publisher import Publisher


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
        self._last: Publication | None = None

    def start(self, binding: Callable[[], Binding], step: int) -> None:
        """Bind, and publish the fresh or resumed weights."""
        self.publisher.attach(binding)
        self._first_step = step
        self._advance(step, due=True, wait=True)

    def after_step(self, step: int) -> None:
        every = self.config.every_n_steps
        due = self._owed or (every > 0 and step % every == 0)
        self._advance(step, due=due, wait=self.config.max_lag_steps is not None)

    def after_checkpoint(self, step: int) -> None:
        # Under in_place, every step's weights have been published, installed and released.
        if self.config.on_checkpoint and self.config.staging != "in_place":
            self._publish(step, wait=True, once=True, patient=False)

    def finish(self, step: int) -> None:
        """Publish the final weights, and let followers install them."""
        with self.publisher:
            publication = self._publish(step, wait=True, once=True) or self._last
            try:
                if publication is not None:
                    publication.wait()
            except MxError as error:
                self._fail(error)

    def metrics(self) -> dict[str, float]:
        """For the engine's own loggers."""
        return {f"mx/{name}": value for name, value in asdict(self.publisher.stats).items()}

    def abort(self) -> None:
        self.publisher.abort()

    def _advance(self, step: int, *, due: bool, wait: bool) -> None:
        self._last = self._publish(step, wait=wait, once=False) if due else None
        self._last = self.publisher.pace(step) or self._last
        if self._last is not None and self.config.staging == "in_place":
            self._last.release()

    def _publish(self, step: int, *, wait: bool, once: bool, patient: bool = True) -> Publication | None:
        publication = None
        try:
            publication = self.publisher.snapshot(
                step, wait=wait, patient=patient, once=once, trained=step != self._first_step
            )
        except (CollectiveError, MismatchError):
            raise
        except Exception as error:
            self._fail(error)
        decision = self.publisher.last_decision
        self._owed = bool(decision.skipped)
        if decision.failures:
            self._fail(PublishError(decision.last_failure))
        return publication

    def _fail(self, error: Exception) -> None:
        if self.config.on_error == "raise":
            raise error
        self.publisher.warn(f"Publishing failed, and training goes on: {describe(error)}")
