"""Import it in the place of `verl_workers`, for verl's Megatron engine on a CPU, with either release of Megatron."""

import sys
from importlib import import_module
from importlib.metadata import version
from unittest.mock import Mock

import torch

_load_from_bytes = torch.storage._load_from_bytes
import_module("mx_plugins.testing.megatron")
torch.storage._load_from_bytes = _load_from_bytes  # Megatron's own cannot read the tensors that workers send back.
torch.cuda.mem_get_info = lambda: (0, 0)


def _with_verls_megatron():
    """Have the layer specs take our stand-ins for Transformer Engine."""
    provider = import_module("megatron.core.extensions.transformer_engine_spec_provider")
    provider.is_te_min_version = lambda *_, **__: True
    for name in ("gpt_layer_specs", "moe_module_specs"):
        vars(import_module(f"megatron.core.models.gpt.{name}")).update(
            HAVE_TE=True, TESpecProvider=provider.TESpecProvider
        )
    norm = import_module("mx_plugins.testing.megatron.te").RMSNorm
    import_module("megatron.core.transformer.transformer_block").LayerNormImpl = norm
    import_module("verl_workers")


def _with_a_newer_megatron():
    """verl imports two modules that are gone, for a patch that it then skips, and takes a function for a class."""
    import_module("mx_plugins.testing.megatron.built")._choose_stand_ins()
    for name in ("async_utils", "filesystem_async"):
        sys.modules[f"megatron.core.dist_checkpointing.strategies.{name}"] = Mock()
    import_module("verl_workers")
    import_module("verl.workers.engine.megatron.transformer_impl").register_megatron_training_hooks = Mock()
    unwrap = import_module("verl.utils.megatron_utils").unwrap_model
    unwrap.__defaults__ = (tuple(kind for kind in unwrap.__defaults__[0] if isinstance(kind, type)),)


if version("megatron-bridge").startswith("0.5."):
    _with_verls_megatron()
else:
    _with_a_newer_megatron()
import_module("verl.workers.engine.megatron")
import_module("mx_plugins.megatron.model")
