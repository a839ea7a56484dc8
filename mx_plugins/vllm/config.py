"""The plugin's settings among vLLM's, and the set-ups that it refuses."""

import logging
import os
import threading
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.model_loader.reload.direct import direct_reload_refusal

from mx_plugins.errors import ConfigError
from mx_plugins.serving.settings import ServerSettings

BLOCK_FP8 = "fp8_per_block"
FP8_HINT = f"for FP8, use --quantization {BLOCK_FP8}"
_AS_STORED = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def settings_of(config: VllmConfig) -> ServerSettings:
    return ServerSettings.parse(config.load_config.model_loader_extra_config, config.model_config.served_model_name)


def prepare_arguments(arguments: Any) -> None:
    """Check the settings before any worker starts, and take over vLLM's block-wise FP8 quantisation."""
    given = arguments.model_loader_extra_config
    # Workers on other hosts may lack this one's environment.
    arguments.model_loader_extra_config = {**given, "server_url": ServerSettings.parse(given, "any").server_url}
    if any(thread.name.startswith("mx-") for thread in threading.enumerate()):
        # A trainer or a reader lives in this process, and gRPC does not work in a fork of one.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    plain = arguments.quantization_config == resolve_quantization_config(BLOCK_FP8, None)
    if arguments.quantization == BLOCK_FP8 and plain and isinstance(arguments.hf_overrides, dict):
        # vLLM cannot plan for layers that quantise as they load. Those of an FP8 checkpoint hold the same values.
        arguments.hf_overrides = {**arguments.hf_overrides, "quantization_config": _AS_STORED}
        arguments.quantization = None
        arguments.quantization_config = None


def check_supported(config: VllmConfig, settings: ServerSettings) -> None:
    """Raise `ConfigError` for a set-up whose weights cannot be replaced exactly, or not on all workers at once."""
    parallel = config.parallel_config
    feature = direct_reload_refusal(config)
    if config.lora_config is not None:
        feature = "--enable-lora (the trainer publishes its own adapters merged)"
    elif parallel.enable_eplb:
        feature = "--enable-eplb"
    elif envs.VLLM_RELOAD_MODE == "layerwise":
        feature = "VLLM_RELOAD_MODE=layerwise"
    elif config.model_config.quantization_config is not None and config.model_config.quantization != "fp8":
        feature = f"quantising to {config.model_config.quantization} as it loads; {FP8_HINT}"
    elif settings.follow and envs.VLLM_USE_RUST_FRONTEND is not False:
        feature = "following under the Rust frontend; set VLLM_USE_RUST_FRONTEND=0"
    elif settings.follow and shares_experts(config) and parallel.local_engines_only:
        feature = "following with experts shared among engines that have separate front ends (external or hybrid LB)"
    if feature:
        raise ConfigError(f"--load-format mx_plugins does not support {feature}")


def shares_experts(config: VllmConfig) -> bool:
    """Whether its data-parallel engines hold one model together."""
    return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)


class _ToVllm(logging.Handler):
    """Writes a record to vLLM's log."""

    def emit(self, record: logging.LogRecord) -> None:
        theirs = logging.getLogger("vllm")
        if theirs.isEnabledFor(record.levelno):
            theirs.handle(record)


def share_log() -> None:
    """vLLM sets up only its own logger. Ours joins it, unless the user has set up one that hears it."""
    ours = logging.getLogger("mx_plugins")
    if not ours.hasHandlers() and not logging.getLogger("vllm").propagate:
        ours.addHandler(_ToVllm())
        ours.setLevel(ours.level or logging.getLogger("vllm").getEffectiveLevel())
        ours.propagate = False
