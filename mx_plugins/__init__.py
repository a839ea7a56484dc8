"""Live weights from a running trainer, published over ModelExpress and read through NIXL."""

from importlib import import_module
from typing import TYPE_CHECKING

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, LayoutError, MismatchError, MxError, PublishError, PullError, WaitTimeout
from mx_plugins.transport.registry import register_transport

if TYPE_CHECKING:
    from mx_plugins.protocol.rpc import RpcError
    from mx_plugins.protocol.server import ControlServer
    from mx_plugins.publish.collectives import CollectiveError
    from mx_plugins.publish.orchestrator import Orchestrator
    from mx_plugins.publish.publication import Publication
    from mx_plugins.publish.publisher import Publisher
    from mx_plugins.serving.routes import ServerError
    from mx_plugins.serving.sglang import SglangError
    from mx_plugins.serving.sync import Sync, VllmSync
    from mx_plugins.serving.vllm import VllmError
    from mx_plugins.subscribe.subscriber import Prefetch, Subscriber, Weights
    from mx_plugins.subscribe.targets import Slice
    from mx_plugins.transport.base import Batch, ReadError, Transport

__all__ = [
    "Batch",
    "CollectiveError",
    "ConfigError",
    "ControlServer",
    "LayoutError",
    "MismatchError",
    "MxError",
    "Orchestrator",
    "Prefetch",
    "Publication",
    "PublishConfig",
    "PublishError",
    "Publisher",
    "PullError",
    "ReadError",
    "RpcError",
    "ServerError",
    "SglangError",
    "Slice",
    "Subscriber",
    "Sync",
    "Transport",
    "VllmError",
    "VllmSync",
    "WaitTimeout",
    "Weights",
    "register_transport",
]


_HOMES = {
    "protocol.rpc": ["RpcError"],
    "protocol.server": ["ControlServer"],
    "publish.collectives": ["CollectiveError"],
    "publish.orchestrator": ["Orchestrator"],
    "publish.publication": ["Publication"],
    "publish.publisher": ["Publisher"],
    "subscribe.subscriber": ["Prefetch", "Subscriber", "Weights"],
    "subscribe.targets": ["Slice"],
    "serving.routes": ["ServerError"],
    "serving.sglang": ["SglangError"],
    "serving.sync": ["Sync", "VllmSync"],
    "serving.vllm": ["VllmError"],
    "transport.base": ["Batch", "ReadError", "Transport"],
}


def __getattr__(name: str) -> object:
    """Import on first use, so that a disabled plugin and the control plane load no torch, NIXL or engine."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"mx_plugins.{home}"), name)
    if name in ("megatron", "torchtitan", "transformers", "vllm"):
        return import_module(f"mx_plugins.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
