"""Tracing Bridge's own export stream over this rank's model chunks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.utils import unwrap_model
from megatron.bridge.training.train import force_param_sync
from megatron.core.distributed.fsdp.src.megatron_fsdp import MegatronFSDP

from mx_plugins.config import PublishConfig
from mx_plugins.errors import listing
from mx_plugins.layout.binding import Binding, Replica, is_row_parallel
from mx_plugins.layout.source import DERIVED, EXPORTED, Layout, lay_out
from mx_plugins.layout.trace import LocalGather, Traced
from mx_plugins.megatron.parameters import Parameter, Ranges, fresh_ranges

_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
MOST_BOXES = 350_000
"""About 100 MB of manifests. If the owned ranges make more, syncing and dealing whole tensors costs readers less."""
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class _Export:
    """Bridge's export of this pipeline stage. Constructing it is collective."""

    def __init__(self, bridge: AutoBridge, chunks: list[Any]) -> None:
        # Each access makes a new model bridge, which would have to exchange parameter names again.
        self._bridge, self._hf, self._chunks = bridge._model_bridge, bridge.hf_pretrained, chunks
        self._show_shards()
        modules = unwrap_model(chunks)
        self._params_dtype = modules[0].config.params_dtype
        self._tied = self._bridge._share_embeddings_and_output_weights(modules[0])
        adapters = {
            module.to_wrap: module.adapter
            for chunk in modules
            for module in chunk.modules()
            if hasattr(module, "to_wrap")
        }
        self.parameters = {
            task.global_param_name: Parameter(
                task, adapters.get(task.megatron_module) if ".to_wrap.weight" in task.param_name else None
            )
            for task in self._bridge.build_conversion_tasks(self._hf, modules)
            if task is not None and task.param_weight is not None
        }
        self.makers: dict[str, str] = {}
        """For each exported name, the parameter whose task gave it."""

    def _show_shards(self) -> None:
        """Between steps, Megatron-FSDP's modules hold parameters whose storage is freed."""
        for chunk in self._chunks:
            if isinstance(wrapper := getattr(chunk, "module", None), MegatronFSDP):
                wrapper._replace_param_with_distributed_if_needed()

    def everything(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Collective over all ranks: what `export_hf_weights` gives."""
        self._show_shards()
        return self._bridge.stream_weights_megatron_to_hf(self._chunks, self._hf, cpu=False, show_progress=False)

    def _stream(self, tasks: list[Any]) -> Iterator[tuple[str, torch.Tensor]]:
        return self._bridge.stream_weights_megatron_to_hf(
            self._chunks,
            self._hf,
            cpu=False,
            show_progress=False,
            conversion_tasks=tasks,
            merge_adapter_weights=False,
            current_pp_stage_only=True,
        )

    def _task(self, parameter: Parameter, weight: torch.Tensor | None) -> Any:
        task = parameter.task

        def note(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
            for output in task.export_hook(name, tensor) if task.export_hook else [(name, tensor)]:
                self.makers[output[0]] = parameter.key
                yield output

        # Its adapter is merged already, and the wrapper's name would make Bridge call the result a base layer.
        return replace(
            task, param_weight=weight, export_hook=note, global_param_name=parameter.key.replace(".to_wrap", "")
        )

    def trace(self, config: PublishConfig, ranges: Ranges | None) -> Layout:
        tasks, masters = [], set()
        for key, parameter in self.parameters.items():
            weight = parameter.task.param_weight
            tasks.append(self._task(parameter, Traced.input(key, weight.shape, weight.dtype, parameter.pieces(ranges))))
            in_use = weight.orig_param.dtype if parameter.master_copy else weight.dtype
            if (
                weight.dtype == torch.float32
                and isinstance(weight, torch.nn.Parameter)
                and in_use == self._params_dtype
            ):
                masters.add(key)
        described = getattr(getattr(self._hf, "config", self._hf), "dtype", None)
        wire = (
            getattr(torch, config.dtype) if config.dtype else described if described in _FLOATS else self._params_dtype
        )

        def wire_dtype(own: torch.dtype, keys: Collection[str]) -> torch.dtype:
            kept = own not in _FLOATS or (own == torch.float32 and not (keys and masters.issuperset(keys)))
            return own if kept else wire

        with LocalGather():
            layout = lay_out(self._stream(tasks), wire_dtype)
        for key in self.parameters if self._tied else ():
            if key.endswith(_EMBEDDING):
                head = self._bridge.mapping_registry().megatron_to_hf_lookup(key.removesuffix(_EMBEDDING) + _HEAD)
                layout.tie(head.hf_param if head else "lm_head.weight", key)
        matrices = {key: each.task.megatron_module for key, each in self.parameters.items() if each.tensor().ndim > 1}
        layout.tile({key for key, module in matrices.items() if is_row_parallel(module)}, config.rollout_tp)
        return layout

    def gather(self, names: Collection[str], layout: Layout) -> Iterator[tuple[str, torch.Tensor]]:
        """Collective: the real export of these names, a few tensors at a time."""
        self._show_shards()
        keys = {key for name in names for key in (*layout.origins[name].inputs, self.makers.get(name))}
        chosen = [parameter for key, parameter in self.parameters.items() if key in keys]
        tasks = [
            self._task(each, each.derive(wanted=True) if each.adapter is not None else each.tensor()) for each in chosen
        ]
        return ((name, tensor) for name, tensor in self._stream(tasks) if name in names)


def _boxes_in_job(layout: Layout, chunk: torch.nn.Module) -> int:
    count = torch.tensor(len(layout.sources), device="cuda" if next(chunk.parameters()).is_cuda else "cpu")
    dist.all_reduce(count)
    return int(count)


@torch.no_grad()
def bind_model(
    bridge: AutoBridge, model: Sequence[Any], optimizer: Any, config: PublishConfig, after_step: Callable[[], bool]
) -> Binding:
    """Collective. `after_step` tells whether an optimizer step may have left parameters waiting for their gather."""
    chunks = [model] if isinstance(model, torch.nn.Module) else list(model)
    export = _Export(bridge, chunks)
    parameters = export.parameters.values()
    derived = [parameter for parameter in parameters if parameter.derived]
    ddp = getattr(chunks[0], "ddp_config", None)
    lazy = bool(ddp and ddp.overlap_param_gather and not any(parameter.sharded for parameter in parameters))
    # With an overlapped gather, each rank publishes the range that it has just updated. Failing that, it must sync.
    ranges = fresh_ranges(optimizer) if lazy and config.replicas == "split" and not derived else None
    layout = export.trace(config, ranges)
    if lazy and _boxes_in_job(layout, chunks[0]) > MOST_BOXES and ranges is not None:
        layout, ranges = export.trace(config, None), None
    untraced = layout.untraced
    sync = lazy and (ranges is None or bool(untraced))

    def force_sync() -> None:
        if lazy and after_step():
            force_param_sync(chunks, optimizer=optimizer)

    def replicas() -> Iterator[Replica]:
        force_sync()
        return (replica for parameter in parameters for replica in parameter.replicas())

    def reference() -> Iterator[tuple[str, torch.Tensor]]:
        force_sync()
        return export.everything()

    def derive(wanted: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        if sync:
            force_sync()
        for parameter in derived:
            if (tensor := parameter.derive(DERIVED + parameter.key in wanted)) is not None:
                yield DERIVED + parameter.key, tensor
        if untraced:
            yield from ((EXPORTED + name, tensor) for name, tensor in export.gather(untraced, layout))

    collectives = {
        "forcing the parameter sync": sync,
        "gathering LoRA adapters": any(parameter.adapter is not None for parameter in derived),
        f"gathering {listing(untraced)}": bool(untraced),
    }
    adapted = {parameter.key for parameter in derived if parameter.adapter is not None}
    return Binding(
        engine="megatron",
        layout=layout,
        live=lambda: {parameter.key: parameter.tensor() for parameter in parameters if not parameter.quantised},
        derive=derive,
        collectives=tuple(name for name, needed in collectives.items() if needed),
        replicas=replicas,
        reference=reference,
        merged={name for name, origin in layout.origins.items() if origin.inputs & adapted},
    )
