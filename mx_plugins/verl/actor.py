"""Binding verl's training engines. Every use of a private name of verl's, and the one change made to it, is here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from verl.utils.device import get_device_name
from verl.utils.model import convert_weight_keys
from verl.workers import engine as engines
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from mx_plugins.checkpoint.binding import bind_plain
from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError
from mx_plugins.layout.binding import Binding

_OTHER_BACKEND = "set checkpoint_engine.backend to another, such as nccl"


class Actor:
    """A training engine, in the place of its stream of gathered tensors. Iterating over it still gives that stream."""

    def __init__(self, engine: Any, export: Callable[[Any], Any]) -> None:
        self._engine = engine
        self._export = export
        self._is_fsdp = isinstance(engine, engines.FSDPEngine)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        stream, _ = self._export(self._engine)
        return iter(stream)

    @staticmethod
    def behind(weights: object) -> "Actor":
        """What `send_weights` was given, if it comes from an engine that can be bound."""
        if not isinstance(weights, Actor):
            raise ConfigError(
                "the checkpoint engine mx_plugins needs the actor strategy fsdp, fsdp2 or megatron, with verl's own "
                f"get_per_tensor_param. For any other, {_OTHER_BACKEND}"
            )
        return weights

    def with_defaults(self, config: PublishConfig, given: frozenset[str]) -> PublishConfig:
        """The settings, with this engine's choices for those that the user has not given."""
        if self._engine.is_param_offload_enabled and "staging" not in given:
            config = replace(config, staging="host")
        if config.dtype is None:
            config = replace(config, dtype=self._compute_dtype())
        return config

    def _compute_dtype(self) -> Any:
        if self._is_fsdp:
            return getattr(self._engine, "_autocast_dtype", torch.bfloat16)
        return self._engine.param_dtype

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Bring offloaded parameters to their device for a while. The copies in and out are on the current stream."""
        offloaded = self._engine.is_param_offload_enabled
        if offloaded:
            self._engine.to(get_device_name(), model=True, optimizer=False, grad=False)
        try:
            yield
        finally:
            if offloaded:
                self._engine.to("cpu", model=True, optimizer=False, grad=False)

    def binding(self, config: PublishConfig) -> Binding:
        """Collective: describe this rank's shards, under the names that verl's own stream has."""
        if self._engine._qat_enabled:
            raise ConfigError(f"under qat.enable verl quantises the weights as it gathers them; {_OTHER_BACKEND}")
        return self._bind_fsdp(config) if self._is_fsdp else self._bind_megatron(config)

    def _bind_fsdp(self, config: PublishConfig) -> Binding:
        module = self._engine.module
        model_type = self._engine.model_config.hf_config.model_type
        if hasattr(module, "peft_config"):
            self._check_merges_lora()

        def export(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return dict(unfuse_moe_params(convert_weight_keys(state, module).items(), model_type))

        return bind_plain(module, config, (), (), export)

    def _bind_megatron(self, config: PublishConfig) -> Binding:
        engine = self._engine
        if engine.vanilla_bridge:
            raise ConfigError(
                "the checkpoint engine mx_plugins needs Megatron-Bridge: set megatron.vanilla_mbridge=false"
            )
        if getattr(engine.bridge, "export_weight_dtype", None) == "fp8":
            raise ConfigError(f"this bridge exports FP8 weights with their scales; {_OTHER_BACKEND}")
        if engine.peft_cls is not None:
            self._check_merges_lora()
        from mx_plugins.megatron.model import bind_model

        binding = bind_model(engine.bridge, engine.module, engine.optimizer, config, after_step=lambda: True)
        binding.layout.drop_added_aliases()
        return binding

    def _check_merges_lora(self) -> None:
        if not self._engine.model_config.lora.get("merge", False):
            raise ConfigError(
                "a checkpoint engine carries whole weights, so the rollout would never get the LoRA adapters: "
                "set actor_rollout_ref.model.lora.merge=true"
            )


def expose_actors() -> None:
    """Have the engines give an `Actor` to a checkpoint engine, which otherwise sees only gathered tensors.

    verl asks with no arguments on a checkpoint engine's behalf, and drops the PEFT config that comes with the answer.
    The real method must not even start then, since under FSDP1 it gathers before it returns. Calls with arguments,
    which feed the replicas on the trainer's own GPUs, are left alone.
    """
    for kind in filter(None, (engines.FSDPEngine, engines.MegatronEngine)):
        if not hasattr(kind.get_per_tensor_param, "gives_actor"):
            kind.get_per_tensor_param = _giving_actor(kind.get_per_tensor_param)


def _giving_actor(export: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(export)
    def get_per_tensor_param(engine: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass that has its own method may be calling this one, to change what comes out.
        if args or kwargs or type(engine).get_per_tensor_param is not get_per_tensor_param:
            return export(engine, *args, **kwargs)
        return Actor(engine, export), None

    vars(get_per_tensor_param)["gives_actor"] = True
    return get_per_tensor_param
