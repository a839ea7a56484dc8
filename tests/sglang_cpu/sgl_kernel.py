"""In place of SGLang's compiled kernels, which it imports even where it falls back to torch."""

import sys

import torch

NAMED_AT_IMPORT = [
    "fused_gdn_gating_cpu",
    "fused_qkvzba_split_reshape_cat_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
    "gemma4_fused_routing_cpu",
    "gemma_dual_rmsnorm_residual_scalar_cpu",
    "gemma_qkv_rmsnorm_cpu",
    "gemma_rmsnorm_residual_scalar_cpu",
    "gemma_routing_post_topk_cpu",
]
"""Kernels without which SGLang cannot import some models, though loading them needs none."""

__path__ = []
sys.modules[f"{__name__}.mamba"] = sys.modules[__name__]


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"{name} needs SGLang's compiled kernels")

    return kernel


for name in NAMED_AT_IMPORT:
    setattr(torch.ops.sgl_kernel, name, __getattr__(name))
