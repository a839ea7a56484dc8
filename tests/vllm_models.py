"""Tiny random checkpoints that vLLM can load, and how to run its official wheel without a GPU."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file

from mx_plugins.testing.launch import LOCAL_ENVIRONMENT

ENVIRONMENT = LOCAL_ENVIRONMENT | {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # With any value, data-parallel workers may share one NUMA node.
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parents[1], Path(__file__).parent])),
}
OPTIONS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 64 << 20,
    "worker_cls": "mx_plugins.testing.vllm.Worker",
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
"""As arguments of `vllm.LLM`."""

SMALL = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 300,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
GROUPED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "n_group": 2, "topk_group": 1}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
MODELS = {
    "llama": {},
    "qwen2": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 128},
    "gemma3_text": {"tie_word_embeddings": True},
    "phi3": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"head_dim": 128},
    "glm4_moe": GROUPED | {"first_k_dense_replace": 0},
    "deepseek_v3": GROUPED
    | LATENT_ATTENTION
    | {"first_k_dense_replace": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": EXPERTS | LINEAR_ATTENTION | {"shared_expert_intermediate_size": 256},
    "mamba2": {"intermediate_size": 512, "num_heads": 8, "n_groups": 2, "state_size": 16},
}
"""By transformers' model type, with the changes to `SMALL`."""


def checkpoint(root, kind, seed, **changes):
    """A folder that transformers has saved, made once. No two tensors or seeds are alike."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = Path(root, "-".join(map(str, [kind, seed, *changes.values()])))
    if not folder.exists():
        torch.manual_seed(seed)
        config = AutoConfig.for_model(kind, **SMALL | MODELS[kind] | changes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, tensor in model.state_dict().items():
            tensor.normal_(mean=1.0 if "norm" in name else 0.0, std=0.05)
        model.save_pretrained(folder)
    return folder


def weights_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def without_weights(folder):
    """A folder with that one's config alone."""
    bare = folder.with_name(f"{folder.name}-config")
    if not bare.exists():
        bare.mkdir()
        (bare / "config.json").write_text((folder / "config.json").read_text())
    return bare


def flags(options):
    """Arguments of `vllm.LLM`, as those of `vllm serve`."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        words.append(flag if value is True else f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return words
