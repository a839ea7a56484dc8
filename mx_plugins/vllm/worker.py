"""In each worker: the loader that starts from the trainer, and the calls that later reach its replica."""

import weakref
from dataclasses import replace
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader import BaseModelLoader, get_model_loader
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader

from mx_plugins.errors import ConfigError
from mx_plugins.serving.lockstep import load_first_version
from mx_plugins.serving.replica import Replica
from mx_plugins.serving.server import Answer, Version
from mx_plugins.vllm.config import check_supported, settings_of, share_log
from mx_plugins.vllm.model import Home, VllmModel, stored_parameters

CALL = "mx_plugins_call"
"""The name of the method that the plugin adds to workers and to engine cores."""


def gather(value: Any) -> list[Any]:
    """Among the workers that hold one model together, over vLLM's own group."""
    world = get_world_group()
    if world.world_size == 1:
        return [value]
    values = [None] * world.world_size
    dist.all_gather_object(values, value, world.cpu_group)
    return values


class Loader(BaseModelLoader):
    """Builds the model without weights, and then installs the trainer's newest version as any later one would be."""

    replica: Replica
    _built: list[Home]

    def download_model(self, model_config: ModelConfig) -> None:
        """Only the config and the tokenizer come from disk."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        """Values that any post-processing can take. Scales are in fp32, and must not be zero."""
        parameters = [parameter for _, _, parameter in stored_parameters(model)]
        for parameter in parameters:
            parameter.fill_(1 if parameter.dtype == torch.float32 else 0)
        # On a GPU, vLLM keeps a weight where its first post-processing has put it, for the sake of CUDA graphs.
        self._built = [(each, each.data) for each in parameters if each.is_cpu]

    def load_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> torch.nn.Module:
        if _is_draft(vllm_config, model_config):
            from_disk = replace(self.load_config, load_format="auto", model_loader_extra_config={})
            return get_model_loader(from_disk).load_model(vllm_config, model_config, prefix)
        share_log()
        settings = settings_of(vllm_config)
        check_supported(vllm_config, settings)
        _tie_as_configured(model_config)
        module = super().load_model(vllm_config, model_config, prefix)
        self.replica = Replica(VllmModel(module, vllm_config, self._built), settings)
        close = weakref.finalize(self, self.replica.close)  # vLLM lets go of its loader at shutdown.
        try:
            leads = get_world_group().rank_in_group == 0
            load_first_version("vllm, loading", self.replica, settings, gather, leads=leads)
        except BaseException:
            close()
            raise
        return module

    def reload_model(self, *_: object, **__: object) -> None:
        """vLLM's `reload_weights` without a source."""
        raise ConfigError("--load-format mx_plugins has no files to reload; call mx_plugins.vllm.update instead")


def _is_draft(vllm_config: VllmConfig, model_config: ModelConfig) -> bool:
    drafting = vllm_config.speculative_config
    return bool(drafting and drafting.draft_model_config is model_config is not drafting.target_model_config)


def _tie_as_configured(config: ModelConfig) -> None:
    """vLLM unties a model whose files hold an `lm_head`, as Qwen3-0.6B's do. Those files are not what is loaded."""
    if config.word_embeddings_untied_by_checkpoint:
        config.hf_config.tie_word_embeddings = True
        config.hf_config.get_text_config().tie_word_embeddings = True
        config.word_embeddings_untied_by_checkpoint = False


def call(worker: Any, action: str, argument: Any = None) -> Any:
    """Runs between two steps, and all but "install" return at once. Values travel as plain data."""
    replica = get_bound_model_loader(worker.get_model()).replica
    if action == "version":
        return msgspec.to_builtins(replica.version)
    if action == "poll":
        return msgspec.to_builtins(replica.poll())
    if action == "stop_comparing":
        return replica.stop_comparing()
    version = msgspec.convert(argument, Version)
    if action in ("prefetch", "prefetch_and_compare"):
        return replica.prefetch(version, compare=action == "prefetch_and_compare")
    answer = replica.install(version)
    if not answer.fault:
        try:
            worker.model_runner.on_target_weights_replaced()
        except Exception as error:
            answer = Answer.of(error, touched=True)
    return msgspec.to_builtins(answer)
