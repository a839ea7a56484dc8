"""Publishing from Megatron-Bridge: `enable` and `PublishCallback` for a recipe, or `bind` for your own loop."""

from collections.abc import Sequence
from typing import Any

from mx_plugins.engines import importing
from mx_plugins.publish.publisher import Publisher

with importing("megatron"):
    from megatron.bridge import AutoBridge

    from mx_plugins.megatron.callback import PublishCallback
    from mx_plugins.megatron.container import enable
    from mx_plugins.megatron.model import bind_model

__all__ = ["PublishCallback", "bind", "enable"]


def bind(publisher: Publisher, bridge: AutoBridge, model: Sequence[Any], optimizer: Any = None) -> str | None:
    """Collective: `publisher.bind` for this rank's model chunks, under the names of `bridge`'s Hugging Face model.

    Args:
        publisher: A publisher that is not yet bound.
        bridge: Gives the Hugging Face names and config.
        model: This rank's chunks, with their wrappers and adapters. Replacing a part of them later is an error.
        optimizer: Pass it if there is one. Under `overlap_param_gather` it knows which weights are fresh after a step.
    """
    return publisher.attach(lambda: bind_model(bridge, model, optimizer, publisher.config, after_step=lambda: True))
