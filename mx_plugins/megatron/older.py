"""Megatron-Bridge 0.5, which verl uses: the parts of a later Bridge that binding needs, and that it lacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch
from megatron.bridge.models.conversion.model_bridge import WeightConversionTask
from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping

Named = tuple[str, torch.Tensor]

IS_OLDER = "export_hook" not in {field.name for field in fields(WeightConversionTask)}


@dataclass(frozen=True)
class _Task(WeightConversionTask):
    """A task with a hook, which each tensor that it gives passes through."""

    export_hook: Callable[[str, torch.Tensor], Iterable[Named]] | None = None

    @property
    def hf_param_names(self) -> list[str]:
        names = self.mapping.hf_param
        return [names] if isinstance(names, str) else list(names.values())


def with_hooks(tasks: Sequence[Any]) -> list[Any]:
    """A parameter that has no mapping has None for its task."""
    return [_Task(**vars(task)) for task in tasks if task is not None]


@contextmanager
def _one_stage() -> Iterator[None]:
    """Mappings broadcast to the other pipeline stages unless there are none. They nest, so the class must say that."""
    pp_size = MegatronParamMapping.pp_size
    MegatronParamMapping.pp_size = 1
    try:
        yield
    finally:
        MegatronParamMapping.pp_size = pp_size


def stage_stream(
    model_bridge: Any, chunks: list[Any], hf: Any, *, conversion_tasks: Sequence[Any], **options: Any
) -> Iterator[Named]:
    """The export of this pipeline stage's tasks, which come from `with_hooks`."""
    started: list[Any] = []

    def tasks() -> Iterator[Any]:
        for task in conversion_tasks:
            if not model_bridge._should_skip_mtp_duplicate_embedding_export(task, chunks):
                started.append(task)
                yield task

    stream = iter(model_bridge.stream_weights_megatron_to_hf(chunks, hf, conversion_tasks=tasks(), **options))
    while True:
        with _one_stage():
            output = next(stream, None)
        if output is None:
            return
        yield from started[-1].export_hook(*output)
