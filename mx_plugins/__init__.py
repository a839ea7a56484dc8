"""Live weights from a running trainer, published over ModelExpress and read through NIXL."""

from importlib import import_module
from typing import TYPE_CHECKING

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, LayoutError, MismatchError, MxError, PublishError, PullError, WaitTimeout

if TYPE_CHECKING:
    from mx_plugins.publish.publisher import Publication, Publisher
    from mx_plugins.subscribe.subscriber import Subscriber, Weights
    from mx_plugins.subscribe.sync import VllmSync

__all__ = [
    "ConfigError",
    "LayoutError",
    "MismatchError",
    "MxError",
    "Publication",
    "PublishConfig",
    "PublishError",
    "Publisher",
    "PullError",
    "Subscriber",
    "VllmSync",
    "WaitTimeout",
    "Weights",
]


def __getattr__(name: str) -> object:
    """Import on first use, so that a disabled plugin and the control plane load no torch, NIXL or engine."""
    if name in ("Publication", "Publisher"):
        return getattr(import_module("mx_plugins.publish.publisher"), name)
    if name in ("Subscriber", "Weights"):
        return getattr(import_module("mx_plugins.subscribe.subscriber"), name)
    if name == "VllmSync":
        return import_module("mx_plugins.subscribe.sync").VllmSync
    if name in ("megatron", "torchtitan"):
        return import_module(f"mx_plugins.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
