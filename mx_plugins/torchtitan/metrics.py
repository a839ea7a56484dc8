"""Adding the publish metrics to the ones that torchtitan logs."""

from typing import Any

from torchtitan.observability.metrics import MetricsProcessor

from mx_plugins.publish.schedule import Schedule


class MetricsHooks(MetricsProcessor):
    schedule: Schedule | None = None

    def _with_ours(self, metrics: dict[str, Any] | None) -> dict[str, Any]:
        # In the same call: W&B would drop torchtitan's own metrics, which 0.5.0 logs late, if ours came first.
        return (metrics or {}) | (self.schedule.metrics() if self.schedule else {})

    def log(self, *args: Any, extra_metrics: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().log(*args, extra_metrics=self._with_ours(extra_metrics), **kwargs)

    def log_async(self, *args: Any, extra_metrics: dict[str, Any] | None = None, **kwargs: Any) -> None:
        """0.5.0's name for `log`."""
        super().log_async(*args, extra_metrics=self._with_ours(extra_metrics), **kwargs)
