"""Bridge's own export stream over this rank's model chunks: traced once, and run for real where that is needed."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.utils import unwrap_model
from megatron.core.distributed.fsdp.src.megatron_fsdp import MegatronFSDP

from mx_plugins.config import PublishConfig
from mx_plugins.layout.binding import Replica, is_row_parallel
from mx_plugins.layout.source import Layout, lay_out
from mx_plugins.layout.trace import LocalGather, Traced
from mx_plugins.megatron import hf_config, older
from mx_plugins.megatron.parameters import Parameter, Ranges, find_parameters
from mx_plugins.megatron.source_checkpoint import SourceCheckpoint
from mx_plugins.megatron.structure import reshard
from mx_plugins.megatron.tied_head import EMBEDDING, HEAD, head_copies

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
Stream = Iterator[tuple[str, torch.Tensor]]


def _model_bridge(bridge: AutoBridge) -> Any:
    """A model bridge of our own, whose export does not quantise again what the original checkpoint had quantised.

    These two hooks quantise unless their task has a `weight_dtype`. Only they see one, so that nothing is cast.
    """
    model_bridge = bridge._model_bridge
    if older.IS_OLDER:  # Its tasks have no such field.
        return model_bridge

    def unquantised(hook: Callable[..., Any], task: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(replace(task, weight_dtype=task.weight_dtype or torch.bfloat16), *args, **kwargs)

    for name in ("maybe_modify_converted_hf_weight", "_accumulate_grouped_export"):
        setattr(model_bridge, name, partial(unquantised, getattr(model_bridge, name)))
    return model_bridge


def _stage_stream(model_bridge: Any) -> Callable[..., Stream]:
    """The export of one pipeline stage, which does not communicate with the others."""
    if older.IS_OLDER:
        return partial(older.stage_stream, model_bridge)
    if "current_pp_stage_only" in inspect.signature(model_bridge.stream_weights_megatron_to_hf).parameters:
        return partial(model_bridge.stream_weights_megatron_to_hf, current_pp_stage_only=True)
    # Some families override the stream and leave that option out, so it is given to the method that they all end in.
    local = copy.copy(model_bridge)
    events = local._stream_weight_events_megatron_to_hf

    def stage_events(*args: Any, **kwargs: Any) -> Any:
        return events(*args, **kwargs | {"current_pp_stage_only": True})

    local._stream_weight_events_megatron_to_hf = stage_events
    return local.stream_weights_megatron_to_hf


class Export:
    """Bridge's export of this pipeline stage. Constructing it is collective."""

    def __init__(self, bridge: AutoBridge, chunks: list[Any]) -> None:
        self._bridge = _model_bridge(bridge)
        self._hf = bridge.hf_pretrained
        self._config = getattr(self._hf, "config", self._hf)
        self._chunks = chunks
        self._show_shards()
        reshard(chunks)
        modules = unwrap_model(chunks)
        self._params_dtype = modules[0].config.params_dtype
        knows_of_tie = modules[0].config if older.IS_OLDER else modules[0]
        self._tied = self._bridge._share_embeddings_and_output_weights(knows_of_tie)
        tasks = self._bridge.build_conversion_tasks(self._hf, modules)
        self._tasks = older.with_hooks(tasks) if older.IS_OLDER else tasks
        self._stage_stream = _stage_stream(self._bridge)
        self._head_copies = head_copies(modules) if self._tied else {}
        self._makers: dict[str, str] = {}
        """For each exported name, the parameter whose task gave it."""
        self.parameters = find_parameters(self._tasks, modules)
        self.checkpoint = SourceCheckpoint(self._hf)

    def _show_shards(self) -> None:
        """Between steps, Megatron-FSDP's modules hold parameters whose storage is freed."""
        for chunk in self._chunks:
            if isinstance(wrapper := getattr(chunk, "module", None), MegatronFSDP):
                wrapper._replace_param_with_distributed_if_needed()

    def everything(self) -> Stream:
        """Collective over all ranks: what `export_hf_weights` gives."""
        self._show_shards()
        return self._bridge.stream_weights_megatron_to_hf(self._chunks, self._hf, cpu=False, show_progress=False)

    def _stream(self, tasks: list[Any]) -> Stream:
        return self._stage_stream(
            self._chunks, self._hf, cpu=False, show_progress=False, conversion_tasks=tasks, merge_adapter_weights=False
        )

    def _task(self, parameter: Parameter, weight: torch.Tensor | None) -> Any:
        task = parameter.task

        def note(name: str, tensor: torch.Tensor) -> Stream:
            for output in task.export_hook(name, tensor) if task.export_hook else [(name, tensor)]:
                self._makers[output[0]] = parameter.key
                yield output

        # Its adapter is merged already, and the wrapper's name would make Bridge call the result a base layer.
        return replace(task, param_weight=weight, export_hook=note, global_param_name=parameter.bare_key)

    def trace(self, config: PublishConfig, ranges: Ranges | None) -> Layout:
        """What this rank can serve. With `ranges`, it serves only those parts of the trained parameters."""
        tasks = []
        for key, parameter in self.parameters.items():
            weight = parameter.task.param_weight
            tasks.append(self._task(parameter, Traced.input(key, weight.shape, weight.dtype, parameter.pieces(ranges))))
        with self.checkpoint.traced(), LocalGather():
            layout = lay_out(self._stream(tasks), partial(self._wire_dtype, config))
        for key in self.parameters if self._tied else ():
            if key.endswith(EMBEDDING):
                head = self._bridge.mapping_registry().megatron_to_hf_lookup(key.removesuffix(EMBEDDING) + HEAD)
                layout.tie(head.hf_param if head else "lm_head.weight", key)
        matrices = {key: each.task.megatron_module for key, each in self.parameters.items() if each.tensor().ndim > 1}
        layout.tile({key for key, module in matrices.items() if is_row_parallel(module)}, config.rollout_tp)
        return layout

    def wire_dtype(self, config: PublishConfig, layout: Layout, name: str, exported: torch.dtype) -> torch.dtype:
        """The dtype in which this stage publishes `name`, which the export gives as `exported`."""
        keys = layout.origins[name].inputs if name in layout.origins else [self._makers.get(name, "")]
        return self._wire_dtype(config, exported, keys)

    def _wire_dtype(self, config: PublishConfig, exported: torch.dtype, keys: Collection[str]) -> torch.dtype:
        """An fp32 tensor stays so, unless it is only in fp32 because all the model's parameters are held that way."""
        if exported not in _FLOATS:
            return exported
        if exported == torch.float32 and not (keys and all(map(self._is_ordinary_fp32, keys))):
            return exported
        if config.dtype:
            return getattr(torch, config.dtype)
        described = getattr(self._config, "dtype", None)
        return described if described in _FLOATS else self._params_dtype

    def _is_ordinary_fp32(self, key: str) -> bool:
        if key not in self.parameters:
            return False
        parameter = self.parameters[key]
        weight = parameter.task.param_weight
        in_use = weight.orig_param.dtype if parameter.master_copy else weight.dtype
        return weight.dtype == torch.float32 and isinstance(weight, torch.nn.Parameter) and in_use == self._params_dtype

    def compare_with_config(self, layout: Layout, vocab_size: int | None) -> None:
        """Refuse, or warn of, what a model built from the Hugging Face config could not take."""
        group = self._tasks[0].mapping.pp_group
        if 0 not in (dist.get_process_group_ranks(group) if group is not None else [dist.get_rank()]):
            return  # One rank speaks for each stage.
        for parameter in self.parameters.values():
            name = parameter.task.mapping.hf_param
            if not isinstance(name, str) or name not in layout.shapes:
                continue
            if parameter.bare_key.endswith(EMBEDDING):
                hf_config.check_vocabulary(self._config, name, layout.shapes[name][0], vocab_size)
            elif parameter.bare_key.endswith(HEAD) and name.endswith("lm_head.weight"):
                hf_config.check_untied_head(self._config, name)
        all_names = [name for task in self._tasks for name in task.hf_param_names]
        hf_config.warn_of_other_shapes(self._config, layout.shapes, all_names)

    def replicas(self) -> Iterator[Replica]:
        """This rank's tensors. A stage's copy of a tied embedding counts as a replica of that embedding."""
        for parameter in self.parameters.values():
            yield from parameter.replicas()
        for task in self._tasks:
            if (weight := self._head_copies.get(task.global_param_name)) is not None:
                yield from Parameter(replace(task, param_weight=weight), None).replicas()

    def gather(self, names: Collection[str], layout: Layout) -> Stream:
        """Collective: the real export of these names, a few tensors at a time."""
        self._show_shards()
        keys = {key for name in names for key in (*layout.origins[name].inputs, self._makers.get(name))}
        chosen = [parameter for key, parameter in self.parameters.items() if key in keys]
        tasks = [
            self._task(each, each.derive(wanted=True) if each.adapter is not None else each.tensor()) for each in chosen
        ]
        return ((name, tensor) for name, tensor in self._stream(tasks) if name in names)
