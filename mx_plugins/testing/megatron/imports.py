"""Imports Bridge without Transformer Engine, which some of its modules demand although megatron-core does not."""

import os
import sys
from importlib import import_module
from types import ModuleType
from unittest.mock import NonCallableMock, patch

import torch

from mx_plugins.testing.megatron import te

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Megatron compiles its small fused functions otherwise.
vars(torch.jit).setdefault("script", lambda function, *_, **__: function)  # Gone from torch; ModelOpt still calls it.

_INSISTENT = (
    "megatron.bridge.models.gpt_full_te_layer_autocast_spec",
    "megatron.bridge.models.muse_glimmer.modeling_muse_glimmer",
    "megatron.bridge.peft.lora",
    "megatron.bridge.peft.lora_layers",
)


def _placeholder(name: str) -> type:
    return type(name, (torch.nn.Module,), {})


class _Absent(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Absent(name) if name.islower() else _placeholder(name))


def _import(name: str, *args: object, real: object = __import__, **kwargs: object) -> object:
    if name.startswith("transformer_engine") and sys._getframe(1).f_globals.get("__name__") in _INSISTENT:
        return _Absent(name)
    return real(name, *args, **kwargs)  # type: ignore[operator]


# megatron-core leaves mocks in place of its Transformer Engine classes, and Bridge cannot subclass those.
_classes = vars(import_module("megatron.core.extensions.transformer_engine"))
_mocked = [
    name for name, value in _classes.items() if name.startswith("TE") and isinstance(value, NonCallableMock | None)
]
_stand_ins = {name: _placeholder(name) for name in _mocked} | te.CLASSES
_classes["TENorm"].__new__ = lambda _, *args, **kwargs: te.RMSNorm(*args, **kwargs)  # Some specs hold it already.
_classes.update(_stand_ins)

with patch("builtins.__import__", _import):
    import_module("megatron.bridge")

# These copied the mocks, or made their own, before the stand-ins were in place.
for _module in [module for name, module in sys.modules.items() if name.startswith("megatron.core")]:
    vars(_module).update({name: _stand_ins[name] for name in _stand_ins.keys() & vars(_module).keys()})
