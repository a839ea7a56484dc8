"""Adding the publish metrics to the ones that torchtitan logs."""

from typing import Any

from torchtitan.observability.metrics import MetricsProcessor

from mx_plugins.publish.schedule import Schedule


class MetricsHooks(MetricsProcessor):
    schedule: Schedule | None = None

    def log(self, *args: Any, extra_metrics: dict[str, Any] | None = None, **kwargs: Any) -> None:
        # In the same call: W&B would drop torchtitan's own metrics, which 0.5.0 logs late, if ours came first.
        ours = self.schedule.metrics() if self.schedule else {}
        super().log(*args, extra_metrics=(extra_metrics or {}) | ours, **kwargs)
