"""Adding hooks to a torchtitan component by subclassing whichever class the recipe chose."""

from dataclasses import field, make_dataclass

from torchtitan.config import Configurable, derive

from mx_plugins.config import PublishConfig


def extend(config: Configurable.Config, hooks: type, mx: PublishConfig) -> Configurable.Config:
    """A copy of `config`, with an `mx` field, that builds its component with `hooks` mixed in first."""
    component = config._owner
    name = f"Publishing{component.__name__}"
    fields = [("mx", PublishConfig, field(default_factory=PublishConfig))]
    extended = make_dataclass(f"{name}Config", fields, bases=(type(config),), kw_only=True, slots=True)
    type(component)(name, (hooks, component), {"Config": extended})  # Defining it makes it the config's owner.
    return derive(config, extended, mx=mx)
