"""A vLLM model's weights, through vLLM's own load plans. All use of its internal `reload` package is here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import LoadPlan, check_plannable, finish_reload, plan_loads, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from mx_plugins.errors import ConfigError, LayoutError, describe
from mx_plugins.layout.box import Box
from mx_plugins.serving import fp8
from mx_plugins.serving.coverage import Weight, fused_label, head_of, mark_unfilled, prove_filled
from mx_plugins.serving.model import BlockFormat, Model, Placement, Specs, TensorSpec, Write
from mx_plugins.vllm.config import FP8_HINT

_SCALES = "_scale_inv"
"""Added to a weight's name, in block-wise FP8 checkpoints."""

Home = tuple[torch.Tensor, torch.Tensor]
"""A weight, and the memory that it is loaded into."""


def stored_parameters(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, torch.nn.Parameter]]:
    """The parameters that a checkpoint must fill, each once, with their names and modules."""
    seen: set[int] = set()
    for prefix, owner in module.named_modules():
        if isinstance(getattr(owner, "quant_method", None), BaseKVCacheMethod):
            # Attention's scales have defaults.
            seen.update(id(each) for name, each in owner.named_parameters(recurse=False) if name.endswith("_scale"))
        for name, parameter in owner.named_parameters(prefix, recurse=False):
            from_config = name.endswith(".input_scale_ub")
            if id(parameter) not in seen and parameter.numel() and not parameter.is_meta and not from_config:
                seen.add(id(parameter))
                yield name, owner, parameter


class VllmModel(Model):
    """One worker's model.

    Args:
        module: Built and post-processed by vLLM's loader, with any values.
        config: The engine's.
        built: Weights that are to be loaded into the memory that they were built with, wherever they are now.
    """

    def __init__(self, module: torch.nn.Module, config: VllmConfig, built: Sequence[Home]) -> None:
        device = next(module.parameters()).device
        try:
            check_plannable(module)
        except RuntimeError as error:
            what = f"quantising to {config.model_config.quantization} as it loads; {FP8_HINT}"
            what = what if config.model_config.quantization else f"this model: {error}"
            raise ConfigError(f"--load-format mx_plugins does not support {what}") from None
        self._module = module
        self._config = config
        self._device = device
        methods = [each.quant_method for each in module.modules() if isinstance(each, RoutedExperts)]
        self._cpu_experts = [
            each for each in methods if device.type == "cpu" and isinstance(each, UnquantizedFusedMoEMethod)
        ]
        """They pack their weights only when they make their kernel, which a reload would skip."""
        self._built = built
        self._written: dict[str, Home] = {}
        """By vLLM's names, each weight that the placement writes, and its memory when that was planned."""
        self._cleared: set[int] = set()
        """The addresses of the storage that each reload fills with zeros."""
        self._unproved: list[tuple[Weight, int]] | None = None
        """Set from `place` until the first load. vLLM's reload stays open for that long, since it plans only in one."""

    @torch.no_grad()
    def place(self, specs: Specs) -> Placement:
        with set_current_vllm_config(self._config):
            start_reload(self._module)
            _return_home(self._built)
            # The others are made from these after loading.
            stored = [each for each in stored_parameters(self._module) if hasattr(each[2], "_ckpt")]
            weights = {
                name: Weight(fused_label(self._module, name), each, _needed(name, owner, each))
                for name, owner, each in stored
            }
            mark_unfilled(weights.values())
            specs = self._without_extra_heads({name: spec for name, spec in sorted(specs.items()) if spec.nbytes})
            placement, plan = self._place(specs)

        planned: Counter[str] = Counter()
        for name, entry in plan.entries.items():
            for write, (_, view) in zip(entry.writes or (), plan.get_dest(name) or (), strict=True):
                planned[f"{write.module}.{write.tensor}".lstrip(".")] += view.nbytes
        tensors = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        self._written = {name: (tensors[name], tensors[name].data) for name in planned}
        cleared = [each for each in tensors.values() if getattr(each, "fill_on_reload", False)]
        self._cleared = {each.untyped_storage().data_ptr() for each in cleared}
        self._unproved = [(each, planned[name] // each.tensor.itemsize) for name, each in weights.items()]
        placement.aliases = self._tied_head(plan, placement)
        return placement

    def _place(self, specs: Specs) -> tuple[Placement, LoadPlan]:
        placement = Placement(self._device)
        plan = self._plan(specs)
        # vLLM would cast these to FP8 without a scale. It is told of scales instead, which we then make ourselves.
        narrowed = {
            name
            for name, spec in specs.items()
            if not fp8.is_narrow(spec.dtype) and any(fp8.is_narrow(each.view.dtype) for each in _writes(plan, name))
        }
        if narrowed:
            placement.blocks = self._block_format(min(narrowed))
            plan = self._plan(dict(sorted({**specs, **_scale_specs(specs, narrowed, placement.blocks)}.items())))
        for name, spec in specs.items():
            if plan.get_dest(name) is None:
                placement.whole.append(name)
            elif placement.blocks and name in narrowed:
                scales = _writes(plan, name + _SCALES)
                placement.quantised += [
                    fp8.with_scales(each, spec.shape, scales, placement.blocks) for each in _writes(plan, name)
                ]
            else:
                placement.writes += _writes(plan, name)
        return placement, plan

    def _trace(self, specs: Specs, names: Iterable[str]) -> LoadPlan:
        return plan_loads(self._module, [ParamMeta(name, specs[name].dtype, specs[name].shape) for name in names])

    def _takes(self, specs: Specs, names: Iterable[str]) -> bool:
        try:
            self._trace(specs, names)
        except RuntimeError:
            return False
        return True

    def _plan(self, specs: Specs) -> LoadPlan:
        try:
            return self._trace(specs, specs)
        except RuntimeError as error:
            reason = describe(error.__cause__ or error)[:300]
        # Many loaders fail with a bare assertion, so the tensor is found by halving.
        names = list(specs)
        while len(names) > 1:
            half = len(names) // 2
            names = names[half:] if self._takes(specs, names[:half]) else names[:half]
        culprit = "it" if self._takes(specs, names) else f"{names[0]}, of shape {specs[names[0]].shape}"
        raise LayoutError(f"the version does not fit the model: vLLM cannot load {culprit} ({reason})")

    def _without_extra_heads(self, specs: Specs) -> Specs:
        heads = {head for name in specs if (head := head_of(name))}
        unknown = {head for head in heads if not self._takes(specs, [name for name in specs if head_of(name) == head])}
        return {name: spec for name, spec in specs.items() if head_of(name) not in unknown} if unknown else specs

    def _block_format(self, example: str) -> BlockFormat:
        method = self._config.quant_config
        size = getattr(method, "weight_block_size", None)
        if method is None or method.get_name() != "fp8" or size is None:
            raise LayoutError(
                f"{example} is FP8 here and not in the version, and only block-wise FP8 can be made in the worker; "
                f"serve the unquantised model, and {FP8_HINT}"
            )
        # DeepGEMM would otherwise quantise the weights a second time, to get such scales.
        power_of_two = method.scale_fmt == "ue8m0" or (is_deep_gemm_e8m0_used() and method.use_deep_gemm is not False)
        return BlockFormat(size[0], size[1], self._config.model_config.dtype, power_of_two)

    def _tied_head(self, plan: LoadPlan, placement: Placement) -> dict[str, str]:
        """vLLM drops a tied model's `lm_head.weight`, whatever it holds."""
        config = self._config.model_config
        if not getattr(config.hf_text_config, "tie_word_embeddings", False) or "lm_head.weight" in placement.names:
            return {}
        tables = [
            prefix
            for prefix, each in self._module.named_modules()
            if isinstance(each, VocabParallelEmbedding) and each.org_vocab_size == config.get_vocab_size()
        ]
        for name, entry in plan.entries.items():
            if entry.writes and entry.writes[0].module in tables[:1]:
                return {"lm_head.weight": name}
        return {}

    @contextmanager
    def reloading(self) -> Iterator[None]:
        with torch.no_grad(), set_current_vllm_config(self._config):
            if self._unproved is None:
                start_reload(self._module)
                _return_home(self._written.values())
            yield
            if self._unproved is not None:
                prove_filled(self._unproved)
                self._unproved = None
            for name in self._written:
                mark_loaded(self._module, name)
            for method in self._cpu_experts:
                method.moe_kernel = None
            finish_reload(self._module, self._config.model_config, self._device)

    def load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._module.load_weights(tensors)  # type: ignore[operator]

    def keeps(self, view: torch.Tensor) -> bool:
        return view.untyped_storage().data_ptr() not in self._cleared


def _return_home(weights: Iterable[Home]) -> None:
    """Some post-processing, on a CPU, leaves a weight in new memory, while other views of it stay with the old."""
    for weight, memory in weights:
        if weight.data_ptr() != memory.data_ptr():
            weight.data = memory.zero_() if getattr(weight, "fill_on_reload", False) else memory


def _writes(plan: LoadPlan, name: str) -> list[Write]:
    return [
        Write(name, Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans)), view)
        for spans, view in plan.get_dest(name) or ()
    ]


def _scale_specs(specs: Specs, names: Iterable[str], blocks: BlockFormat) -> Specs:
    scales = {}
    for name in names:
        if name + _SCALES in specs or len(specs[name].shape) < 2:
            raise LayoutError(
                f"{name} is FP8 here, and its {specs[name].dtype} values in the version cannot become that"
            )
        scales[name + _SCALES] = TensorSpec(fp8.in_blocks(Box.whole(specs[name].shape), blocks).shape, torch.float32)
    return scales


def _needed(name: str, owner: Any, parameter: torch.nn.Parameter) -> int:
    """How many of a parameter's elements a checkpoint fills. Other loaders fill their padding themselves."""
    size = parameter.numel()
    if not getattr(parameter, "fill_on_reload", False) or not isinstance(owner, RoutedExperts):
        return size
    if not name.endswith("_weight"):
        return 1  # Scales and biases are padded in ways of their own.
    config = owner.moe_config
    hidden = config.hidden_dim_unpadded or config.hidden_dim
    inner = config.intermediate_size_per_partition_unpadded or config.intermediate_size_per_partition
    return size * hidden * inner // (config.hidden_dim * config.intermediate_size_per_partition)
