"""vLLM's workers without an engine around them. A launcher imports this once, and forks ranks from it."""

import os
import time

from vllm_models import ENVIRONMENT, MODELS, OPTIONS

os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import LLM, ModelRegistry, distributed  # noqa: F401
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
from vllm.plugins import load_general_plugins

import mx_plugins.publish.publisher
import mx_plugins.testing.vllm  # noqa: F401
from mx_plugins.serving.server import Version, raise_faults

load_general_plugins()
TritonExperts.is_supported_config = staticmethod(lambda *_, **__: (True, None))  # FP8 experts are only loaded here.
vars(torch.ops._C).update(static_scaled_fp8_quant=lambda *_: None)  # For a set-up that is then refused.
for kind in MODELS:
    # Given the class itself, vLLM starts no process to inspect it.
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def configure(folder, **options):
    options = OPTIONS | {"use_tqdm_on_load": False} | options
    return EngineArgs(str(folder), **options).create_engine_config()


def join(folder, **options):
    """Make vLLM's process groups."""
    config = configure(folder, **options)
    parallel = config.parallel_config
    rank = int(os.environ["RANK"])
    with set_current_vllm_config(config):
        address = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}"
        os.environ["VLLM_DIST_IDENT"] = os.environ["MASTER_PORT"]
        distributed.init_distributed_environment(parallel.world_size, rank, address, rank, "gloo")
        distributed.initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)


def load(folder, **options):
    config = configure(folder, **options)
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def swap(model, publication):
    """Returns the worker's answer."""
    replica = get_bound_model_loader(model).replica
    version = Version(publication.version_id, "run", publication.step)
    replica.prefetch(version)
    while replica.poll().pending:
        time.sleep(0.002)
    raise_faults([replica.poll()])
    answer = replica.install(version)
    raise_faults([answer])
    return answer


def tensors_of(model):
    """Parameters, buffers, and the tensors that are derived from them and kept as plain attributes."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in (module._parameters | module._buffers | vars(module)).items()
        if isinstance(value, torch.Tensor) and value.numel() and not value.is_meta
    }


def bits_of(model):
    tensors = tensors_of(model)
    if any(each.dtype == torch.float8_e4m3fn for each in tensors.values()):
        # vLLM's own quantiser restores these by a product with the identity, which turns -0 into 0.
        tensors |= {name: each + 0 for name, each in tensors.items() if name.endswith(("W_UK_T", "W_UV"))}
    return {name: each.detach().flatten().clone().view(torch.uint8) for name, each in tensors.items()}


def differing(ours, theirs):
    """Given two results of `bits_of`."""
    return [name for name, bits in theirs.items() if name not in ours or not torch.equal(ours[name], bits)]
