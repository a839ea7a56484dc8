"""The `mx` section of a Bridge config."""

from dataclasses import asdict, field, make_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.hf_pretrained.state import SafeTensorsStateSource, StateDict
from megatron.bridge.training.config import ConfigContainer
from megatron.bridge.training.setup import _register_pre_wrap_hook
from megatron.bridge.training.utils import checkpoint_utils

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError
from mx_plugins.megatron.vocabulary import keep_vocabulary
from mx_plugins.publish.schedule import check_hook_settings


def enable(cfg: ConfigContainer, *, bridge: AutoBridge | None = None, **settings: Any) -> ConfigContainer:
    """Give a recipe's config an `mx` section, which takes overrides like any other, and return the config.

    Args:
        cfg: The config, which is changed in place.
        bridge: Gives the Hugging Face names and config. By default it is made from the model id that `cfg` records.
        **settings: Fields of `PublishConfig`.
    """
    mx = PublishConfig(**(asdict(cfg.mx) if isinstance(cfg, Section) else {}) | settings)
    if not isinstance(cfg, Section):
        cfg.__class__ = _with_section(cfg.__class__)
    cfg.mx = mx
    cfg.mx_bridge = bridge or cfg.mx_bridge
    return cfg


@cache
def _with_section(stock: type) -> type:
    fields = [("mx", PublishConfig, field(default_factory=PublishConfig))]
    return make_dataclass(stock.__name__, fields, bases=(Section, stock), namespace={"stock": stock}, kw_only=True)


def _blank(stock: type) -> object:
    return object.__new__(_with_section(stock))


class Section(ConfigContainer):
    """Mixed into the class of an enabled config."""

    stock: type
    mx: PublishConfig
    mx_bridge: AutoBridge | None = None
    mx_started = False
    """Set by the callback."""
    mx_guarded = False

    def __reduce__(self) -> tuple[object, ...]:
        return _blank, (self.stock,), vars(self)

    def to_dict(self, **overrides: Any) -> dict[str, Any]:
        """What Bridge saves in checkpoints, which must load without this package."""
        saved = super().to_dict(**overrides)
        del saved["mx"]
        return saved | {"_target_": f"{self.stock.__module__}.{self.stock.__qualname__}"}

    def validate(self) -> None:
        """Bridge assigns overrides without looking at their types, so they are checked here."""
        self.mx = replace(self.mx)
        source = checkpoint_utils.get_hf_source_from_model_config(self.model)[0]
        keep_vocabulary(self, source)  # With publishing off too, so that the same model trains either way.
        if self.mx.enabled:
            check_hook_settings(self.mx)
            if self.mx.on_checkpoint and self.checkpoint.async_save:
                raise ConfigError(
                    "mx.on_checkpoint cannot work with checkpoint.async_save, which reports a checkpoint after the "
                    "weights have moved on; turn one off, or set mx.every_n_steps to checkpoint.save_interval"
                )
            if source is None and self.mx_bridge is None:
                raise ConfigError(
                    "the model config names no Hugging Face model: set model.hf_model_id, or pass bridge="
                )
            if source is None and self.mx.model_name is None:
                raise ConfigError("mx.model_name must be set, since the model config names no Hugging Face model")
            if not self.mx_guarded:
                self.mx_guarded = True
                _register_pre_wrap_hook(self.model, self._require_callback)
        super().validate()

    def _require_callback(self, chunks: list[torch.nn.Module]) -> list[torch.nn.Module]:
        """A config cannot see the callbacks, so the first training forward pass checks that ours has run."""

        def check(chunk: torch.nn.Module, _: object) -> None:
            if chunk.training and self.mx.enabled and not self.mx_started:
                raise ConfigError(
                    "mx.enabled is true, but nothing would be published: "
                    "pass callbacks=[mx_plugins.megatron.PublishCallback()] to pretrain or finetune"
                )
            if chunk.training:
                for handle in handles:
                    handle.remove()

        handles = [chunk.register_forward_pre_hook(check) for chunk in chunks]
        return chunks

    def mx_resolve(self) -> tuple[PublishConfig, AutoBridge]:
        """The settings with their default name, and the bridge to export through."""
        source, revision = checkpoint_utils.get_hf_source_from_model_config(self.model)
        settings = replace(self.mx, model_name=self.mx.model_name or source)
        if self.mx_bridge is not None:
            return settings, self.mx_bridge
        options = {"revision": revision} if revision else {}
        options |= {"text_only": True} if getattr(self.model, "hf_model_text_only", False) else {}
        trusted = bool(getattr(self.model, "trust_remote_code", False))
        bridge = AutoBridge.from_hf_pretrained(source, trust_remote_code=trusted, **options)
        if Path(source).is_dir() and not any(Path(source).glob("*.safetensors*")):
            return settings, AutoBridge.from_hf_config(bridge.hf_pretrained.config)
        if "text_only" not in options:
            # The export asks for the checkpoint's tensor names. Bridge would download every weight file to list them.
            names = SafeTensorsStateSource(source, revision=revision, hub_kwargs={})
            bridge.hf_pretrained._state_dict_accessor = StateDict(names)
        return settings, bridge
