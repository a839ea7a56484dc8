"""The `vllm.general_plugins` entry point, and every place where the plugin attaches itself to vLLM.

vLLM calls `register` in each of its processes. Under any other load format the hooks do nothing.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm import __version__
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from mx_plugins.engines import VLLM_LOAD_FORMAT, VLLM_RELEASE
from mx_plugins.errors import ConfigError


class _OtherRelease(BaseModelLoader):
    """Stands in for the loader under a release of vLLM that the plugin does not know."""

    def __init__(self, load_config: Any) -> None:
        raise ConfigError(
            f"--load-format {VLLM_LOAD_FORMAT} needs vLLM {VLLM_RELEASE}, and this is {__version__}; "
            f"run: pip install 'vllm=={VLLM_RELEASE}.*'"
        )

    download_model = load_weights = None


def register() -> None:
    """Add the load format, and the hooks that keep a server on the trainer's newest version."""
    if not __version__.startswith(f"{VLLM_RELEASE}."):
        register_model_loader(VLLM_LOAD_FORMAT)(_OtherRelease)
        return

    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.worker.worker_base import WorkerBase

    from mx_plugins.vllm import config, core, frontend, worker

    register_model_loader(VLLM_LOAD_FORMAT)(worker.Loader)
    # A method, so that --worker-extension-cls stays free for RL frameworks.
    setattr(WorkerBase, worker.CALL, worker.call)
    _before(EngineArgs, "create_model_config", config.prepare_arguments)
    # The core loads its plugins inside its constructor, so that is too late to be wrapped.
    _before(EngineCore, "_initialize_kv_caches", core.attach)
    # It is first called once there is an event loop, and before any request is added.
    _before(AsyncLLM, "_run_output_handler", frontend.follow)
    _before(AsyncLLM, "check_health", frontend.check_health)
    _before(AsyncLLM, "shutdown", frontend.stop)
    _before(LLMEngine, "sleep", frontend.note_sleep)
    _before(LLMEngine, "add_request", frontend.check_whole)


def _before(owner: type, method: str, hook: Callable[[Any], None]) -> None:
    """Call `hook` with the instance ahead of a method, if that instance is set up for our load format."""
    original = getattr(owner, method)

    @wraps(original)
    def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
        settings = self.vllm_config.load_config if hasattr(self, "vllm_config") else self
        if str(getattr(settings, "load_format", "")).lower() == VLLM_LOAD_FORMAT:
            hook(self)
        return original(self, *args, **kwargs)

    setattr(owner, method, hooked)
