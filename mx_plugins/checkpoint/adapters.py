"""PEFT's adapters: LoRA as updates to merge on the way out, and the refusal of every other kind."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch

from mx_plugins.checkpoint.unwrap import AdaptedLayer, Unwrapped, own_class
from mx_plugins.errors import LayoutError
from mx_plugins.layout.lora import Update
from mx_plugins.layout.shards import is_plain, local_tensor

_LORA_MODULE = "peft.tuners.lora.layer"
_MERGEABLE = {"Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper"}


class _Term(NamedTuple):
    """One named adapter of one layer, and the keys of its factors."""

    layer: Any
    kind: str
    """The layer's class in PEFT, or "bias" for what `lora_bias` adds to the bias."""
    name: str
    a: str
    b: str

    @property
    def scale(self) -> float:
        """What the layer's next forward pass would add to the base weight as it is now, in units of `B @ A`."""
        layer = self.layer
        scaling = float(layer.scaling[self.name])
        if layer.disable_adapters:
            return -scaling if self.name in layer.merged_adapters else 0.0
        return scaling if self.name in layer.active_adapters and not layer.merged else 0.0

    @property
    def transposed(self) -> bool:
        """Whether the weight has its input dimension first."""
        if self.kind == "ParamWrapper" and self.layer.num_experts > 1:
            return not getattr(self.layer, "_did_swap_in_out_features", False)
        return self.kind == "Embedding" or (self.kind == "Linear" and self.layer.fan_in_fan_out)

    def update(self, whole: Callable[[str], torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Update:
        """It rounds where PEFT's own merge does."""
        b = whole(self.b)
        if self.kind == "bias":
            return Update(b[:, None], b.new_ones(1), self.scale, roundings=(b.dtype,))
        a = whole(self.a)
        shared = 0
        if self.kind == "ParamWrapper" and len(shape) == 3:
            shared = 1
            a = a.unflatten(0, (shape[0], -1))
            b = b.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
        elif self.kind.startswith("Conv"):
            b = b.flatten(1)
        if self.transposed:
            a, b = b.mT, a.mT
        roundings = (b.dtype, dtype) if self.kind in ("Embedding", "ParamWrapper") else (b.dtype,)
        return Update(b, a, self.scale, shared, roundings)


@dataclass
class PeftAdapter:
    """All the LoRA adapters of one weight. Which of them count, and how much, is read again at every publish."""

    terms: list[_Term]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def factors(self) -> list[str]:
        return [key for term in self.terms for key in (term.a, term.b)]

    def updates(self, whole: Callable[[str], torch.Tensor]) -> list[Update]:
        return [term.update(whole, self.shape, self.dtype) for term in self.terms if term.scale]

    def identity(self, state: Mapping[str, torch.Tensor]) -> object:
        """PEFT ties a head's adapter to the embedding's by giving it transposed views of the same two matrices."""

        def memory(key: str) -> object:
            local = local_tensor(key, state[key])
            return local.data_ptr() if local.ndim == 2 and local.numel() else key

        marks = []
        for term in self.terms:
            rows, columns = (term.a, term.b) if term.transposed else (term.b, term.a)
            marks.append((term.name, memory(rows), memory(columns), term.scale))
        return tuple(marks)


def find_adapters(found: Unwrapped) -> dict[str, PeftAdapter]:
    """The LoRA adapters of each adapted weight, by the weight's name."""
    refuse_other_adapters(found)
    terms: dict[str, list[_Term]] = defaultdict(list)
    for layer in found.adapted_layers:
        for key, term in _terms(layer):
            terms[key].append(term)
    adapters = {}
    for key, own in terms.items():
        if key not in found.tensors:
            _refuse(f"LoRA that adapts a missing {key}")
        base = local_tensor(key, found.tensors[key])
        if not (is_plain(base) and base.is_floating_point() and base.element_size() > 1):
            _refuse(f"LoRA on the quantised weight {key}")
        adapters[key] = PeftAdapter(own, found.shape(key), base.dtype)
        _check_shapes(key, adapters[key], found)
    return adapters


def _terms(adapted: AdaptedLayer) -> Iterator[tuple[str, _Term]]:
    layer = adapted.module
    kind = _lora_kind(layer)
    own = adapted.own_prefix
    weight = adapted.prefix + getattr(layer, "parameter_name", "weight")
    for name in layer.lora_embedding_A:
        yield weight, _Term(layer, kind, name, f"{own}lora_embedding_A.{name}", f"{own}lora_embedding_B.{name}")
    for name in layer.lora_A:
        yield weight, _Term(layer, kind, name, f"{own}lora_A.{name}.weight", f"{own}lora_B.{name}.weight")
        if layer.lora_bias[name]:
            bias = f"{own}lora_B.{name}.bias"
            yield adapted.prefix + "bias", _Term(layer, "bias", name, bias, bias)


def _check_shapes(key: str, adapter: PeftAdapter, found: Unwrapped) -> None:
    def meta(factor: str) -> torch.Tensor:
        return torch.empty(found.shape(factor), device="meta")

    for term in adapter.terms:
        shape = term.update(meta, adapter.shape, adapter.dtype).shape
        if shape != adapter.shape:
            _refuse(f"a LoRA update of shape {shape} to {key}, whose shape is {adapter.shape},")


def _lora_kind(layer: Any) -> str:
    """The name of PEFT's class for a layer. Empty unless it is plain LoRA."""
    kind = own_class(type(layer))
    return kind.__name__ if kind.__module__ == _LORA_MODULE and kind.__name__ in _MERGEABLE else ""


def refuse_other_adapters(found: Unwrapped) -> None:
    """Raise if the model computes anything that its weights plus `B @ A` do not describe."""
    for wrapper in found.peft_wrappers:
        for config in getattr(wrapper, "peft_config", {}).values():
            if config.peft_type != "LORA":
                _refuse(f"PEFT's {config.peft_type.value} adapter ({type(config).__name__})")
    for layer, prefix, _ in found.adapted_layers:
        place = prefix.removesuffix(".")
        if not _lora_kind(layer):
            kind = own_class(type(layer))
            method = kind.__module__.removeprefix("peft.tuners.").partition(".")[0].upper()
            _refuse(f"the {method} layer {kind.__module__}.{kind.__name__} at {place}")
        for name, variant in layer.lora_variant.items():
            _refuse(f"{'DoRA' if layer.use_dora.get(name) else type(variant).__name__} at {place}")
        if getattr(layer.get_base_layer(), "groups", 1) > 1:
            _refuse(f"LoRA on the grouped convolution {place}")
        if getattr(layer, "quantization_backend", None) is not None:
            _refuse(f"LoRA on the quantised layer {place}")


def _refuse(what: str) -> NoReturn:
    raise LayoutError(
        f"{what} cannot be merged on the way out; only plain LoRA on unquantised weights can. "
        "Merge it into a copy of the model, and bind that"
    )
