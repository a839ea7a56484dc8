"""Publishing from torchtitan: `enable(config)` in a recipe, or `--override mx_plugins.torchtitan.publish`."""

from dataclasses import asdict, replace
from typing import Any

from mx_plugins.config import PublishConfig
from mx_plugins.engines import importing
from mx_plugins.publish.schedule import check_hook_settings

with importing("torchtitan"):
    from torchtitan.config import Configurable, override
    from torchtitan.trainer import Trainer

    from mx_plugins.torchtitan import components
    from mx_plugins.torchtitan.extend import extend
    from mx_plugins.torchtitan.trainer import TrainerHooks

__all__ = ["enable", "publish"]


def enable(config: Trainer.Config, **settings: Any) -> Trainer.Config:
    """A copy of a recipe's config whose trainer, of whichever subclass, publishes. The settings are its `mx` field."""
    earlier = getattr(config, "mx", None)
    mx = PublishConfig(**(asdict(earlier) if earlier else {}) | settings)
    check_hook_settings(mx)
    return replace(config, mx=mx) if earlier else extend(config, TrainerHooks, mx)


@override(target=components.Hooked, description="Publish the model's weights to inference workers")
def publish(component: Configurable.Config, **settings: Any) -> Configurable.Config:
    """torchtitan calls this for each component that `components` hooks, with the override's JSON as the settings."""
    mx = PublishConfig(**settings)
    check_hook_settings(mx)
    return extend(component, components.hooks_for(component), mx) if mx.enabled else component
