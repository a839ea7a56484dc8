"""Import it in the place of `verl_workers`, for verl's Megatron engine on a CPU."""

import sys
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import Mock

import torch

_load_from_bytes = torch.storage._load_from_bytes
import_module("mx_plugins.testing.megatron.built")._choose_stand_ins()
torch.storage._load_from_bytes = _load_from_bytes  # Megatron's own cannot read the tensors that workers send back.
torch.cuda.mem_get_info = lambda: (0, 0)

# verl 0.9.1 was written for an older megatron-core. It imports two modules that are gone, for a patch that it then
# skips, and in two places it takes for a class what is now a function.
_GONE = [f"megatron.core.dist_checkpointing.strategies.{name}" for name in ("async_utils", "filesystem_async")]
sys.modules.update({name: Mock() for name in _GONE if not find_spec(name)})
import_module("verl_workers")
import_module("verl.workers.engine.megatron.transformer_impl").register_megatron_training_hooks = Mock()
_unwrap = import_module("verl.utils.megatron_utils").unwrap_model
_unwrap.__defaults__ = (tuple(kind for kind in _unwrap.__defaults__[0] if isinstance(kind, type)),)
import_module("mx_plugins.megatron.model")
