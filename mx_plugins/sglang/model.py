"""An SGLang model's weights, through its own loader."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from sglang.srt.model_loader.utils import set_default_torch_dtype

from mx_plugins.errors import MxError
from mx_plugins.serving.coverage import Weight, fused_label
from mx_plugins.serving.load_plan import plan_load
from mx_plugins.serving.load_trace import address
from mx_plugins.serving.model import Model, Placement, Specs
from mx_plugins.serving.module_state import geometry

_LAYER = re.compile(r"\blayers\.(\d+)\.")


class SglangModel(Model):
    """One worker's model. A reload takes the steps of SGLang's first load, so it gives the same weights.

    Args:
        runner: SGLang's runner of the served model. A draft model keeps its weights.
    """

    def __init__(self, runner: Any) -> None:
        self._module: torch.nn.Module = runner.model
        self._updater = runner.weight_updater
        self._config = runner.model_config
        self._planned_for = self._whereabouts()

    def has_moved(self) -> bool:
        """Whether SGLang has put any weight in other memory since this was made. A placement is then void."""
        return self._whereabouts() != self._planned_for

    def _whereabouts(self) -> list[object]:
        return [geometry(parameter) for parameter in self._module.parameters()]

    def place(self, specs: Specs) -> Placement:
        def trial(tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
            self._updater.begin_weight_update()
            self.load(tensors)

        placement = plan_load(self._module, trial, specs, list(self._weights()))
        placement.aliases |= self._tied_head(placement)
        return placement

    def _weights(self) -> Iterator[Weight]:
        for name, parameter in self._module.named_parameters():
            if not parameter.numel() or parameter.is_meta or getattr(parameter, "_skip_weight_check", False):
                continue
            yield Weight(fused_label(self._module, name), parameter, self._needed(name, parameter))

    def _needed(self, name: str, parameter: torch.Tensor) -> int:
        """How many of a parameter's elements a checkpoint fills."""
        path = name.rpartition(".")[0]
        parent_path, _, role = path.rpartition(".")
        owner: Any = self._module.get_submodule(path)
        parent: Any = self._module.get_submodule(parent_path)
        if isinstance(owner, VocabParallelEmbedding):
            return owner.shard_indices.num_org_elements * parameter[0].numel()
        # Attention that takes another layer's keys and values has room for weights of its own, and never uses it.
        if getattr(parent, "is_kv_shared_layer", False) and role in ("qkv_proj", "k_norm"):
            return parent.q_size * parameter[0].numel() if role == "qkv_proj" else 0
        return parameter.numel()

    def _tied_head(self, placement: Placement) -> dict[str, str]:
        """SGLang drops a tied model's `lm_head.weight`, whatever it holds."""
        if not getattr(self._config.hf_text_config, "tie_word_embeddings", False):
            return {}
        tables = {
            address(each.weight)
            for each in self._module.modules()
            if isinstance(each, VocabParallelEmbedding) and each.org_vocab_size == self._config.vocab_size
        }
        names = [each.name for each in placement.writes if address(each.view) in tables]
        return {"lm_head.weight": names[0]} if names and "lm_head.weight" not in placement.names else {}

    def has_no_use_for(self, name: str) -> bool:
        """Whether checkpoints of this model have such a tensor, though serving does without it."""
        config = self._config.hf_text_config
        layer = _LAYER.search(name)
        drafting_layers = range(getattr(config, "num_nextn_predict_layers", None) or 0)
        return "rotary_emb" in name or bool(layer and int(layer[1]) - config.num_hidden_layers in drafting_layers)

    @contextmanager
    def reloading(self) -> Iterator[None]:
        with torch.no_grad(), set_default_torch_dtype(self._config.dtype):
            self._updater.begin_weight_update()
            yield
            # What a loader derives, it derives inside `load`. A second time would scale some models' weights twice.
            if problem := self._updater.end_weight_update(run_post_load=False):
                raise MxError(problem)
            for module in self._module.modules():
                # Some routers fold their scale into a norm at their first forward pass, and SGLang never does so again.
                if getattr(module, "_scale_fused", False):
                    module.fuse_scale()  # type: ignore[operator]

    def load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        with self._updater.weight_scope(), set_default_torch_dtype(self._config.dtype):
            self._module.load_weights(tensors)  # type: ignore[operator]

    def keeps(self, view: torch.Tensor) -> bool:
        """A weight that `begin_weight_update` changes is never written directly, since the trial run includes it."""
        return True
