"""Modules with the class names, parameter names and local shapes of Megatron's Transformer Engine layers.

They cannot run. They let each model's own layer spec be built, so that Bridge can export it as it would on a GPU.
"""

from typing import Any

import torch
from torch import nn


def _add(module: nn.Module, name: str, config: Any, *shape: int, split: int | None = None) -> None:
    parameter = nn.Parameter(torch.randn(shape).to(config.params_dtype))
    vars(parameter).update(tensor_model_parallel=split is not None, partition_dim=-1 if split is None else split)
    module.register_parameter(name, parameter)


def _add_norm(module: nn.Module, prefix: str, config: Any, size: int) -> None:
    for name in ("weight", "bias")[: 1 + (config.normalization == "LayerNorm")]:
        _add(module, prefix + name, config, size)


class TELinear(nn.Module):
    mode = "duplicated"

    def __init__(
        self, input_size: int, output_size: int, *, config: Any, bias: bool, suffixes: Any = ("",), **options: Any
    ) -> None:
        super().__init__()
        self.config, self.parallel_mode = config, options.get("parallel_mode", self.mode)
        split = {"column": 0, "row": 1}.get(self.parallel_mode)
        shape = [output_size, input_size]
        if split is not None:
            shape[split] //= (
                config.expert_tensor_parallel_size if options.get("is_expert") else config.tensor_model_parallel_size
            )
        self.out_features, self.in_features = shape
        for suffix in suffixes:
            if not options.get("skip_weight_param_allocation"):
                _add(self, f"weight{suffix}", config, *shape, split=split)
            if bias:
                _add(self, f"bias{suffix}", config, shape[0], split=0 if split == 0 else None)


class TEColumnParallelLinear(TELinear):
    mode = "column"


class TERowParallelLinear(TELinear):
    mode = "row"


class TELayerNormColumnParallelLinear(TELinear):
    mode = "column"

    def __init__(self, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(input_size, output_size, **options)
        _add_norm(self, "layer_norm_", self.config, input_size)


class TEGroupedLinear(TELinear):
    def __init__(self, num_gemms: int, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(input_size, output_size, suffixes=range(num_gemms), **options)
        self.num_gemms = num_gemms


class TEColumnParallelGroupedLinear(TEGroupedLinear):
    mode = "column"


class TERowParallelGroupedLinear(TEGroupedLinear):
    mode = "row"


class RMSNorm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, *_: object, **__: object) -> None:
        super().__init__()
        _add_norm(self, "", config, hidden_size)


def layer_norm(normalized_shape: int, dtype: torch.dtype, **_: object) -> nn.Module:
    """For Transformer Engine's own `LayerNorm`, which some vision encoders use."""
    return nn.LayerNorm(normalized_shape, dtype=dtype)


class TEDotProductAttention(nn.Module):
    def __init__(self, config: Any, *_: object, **__: object) -> None:
        super().__init__()
        self.config = config
        if config.softmax_type == "learnable":
            _add(
                self, "softmax_offset", config, config.num_attention_heads // config.tensor_model_parallel_size, split=0
            )


CLASSES = {name: value for name, value in list(globals().items()) if name.startswith("TE")}
