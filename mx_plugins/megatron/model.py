"""Binding this rank's model chunks: what is read in place at a publish, and what must be computed or gathered first."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.utils import unwrap_model

from mx_plugins.config import PublishConfig
from mx_plugins.errors import listing
from mx_plugins.layout.binding import Binding, Replica
from mx_plugins.layout.source import DERIVED, EXPORTED, Layout
from mx_plugins.megatron.export import Export, Stream
from mx_plugins.megatron.parameters import fresh_ranges
from mx_plugins.megatron.source_checkpoint import is_from_checkpoint
from mx_plugins.megatron.structure import Structure
from mx_plugins.megatron.sync import check_can_gather, check_no_hidden_wrapper, gather_now, gathers_lazily

MOST_BOXES = 350_000
"""About 100 MB of manifests. If the owned ranges make more, syncing and dealing whole tensors costs readers less."""


def _sum_over_job(number: int, chunk: torch.nn.Module) -> int:
    total = torch.tensor(number, device="cuda" if next(chunk.parameters()).is_cuda else "cpu")
    dist.all_reduce(total)
    return int(total)


def _trace(bridge: AutoBridge, chunks: list[Any], optimizer: Any, config: PublishConfig) -> tuple[Export, Layout, bool]:
    """Collective. The flag says whether the layout reads only the ranges that this rank's optimizer step updates."""
    lazy = gathers_lazily(chunks)
    boxes = 0
    try:
        export = Export(bridge, chunks)
        derived = any(parameter.derived for parameter in export.parameters.values())
        ranges = fresh_ranges(optimizer) if lazy and config.replicas == "split" and not derived else None
        layout = export.trace(config, ranges)
        boxes = len(layout.sources)
    finally:  # A stage that is refused must not leave the others waiting.
        too_many = lazy and _sum_over_job(boxes, chunks[0]) > MOST_BOXES
    if too_many and ranges is not None:
        return export, export.trace(config, None), False
    return export, layout, ranges is not None


def _unpadded_vocab_size(chunk: torch.nn.Module) -> int | None:
    """A builder leaves its config on the chunk. A provider is the config of the model itself."""
    return getattr(getattr(chunk, "model_config", unwrap_model(chunk).config), "vocab_size", None)


@torch.no_grad()
def bind_model(
    bridge: AutoBridge,
    model: Sequence[Any],
    optimizer: Any,
    config: PublishConfig,
    after_step: Callable[[], bool],
    vocab_size: int | None = None,
) -> Binding:
    """Collective: describe this rank's chunks to the publication core.

    Args:
        bridge: Gives the Hugging Face names and config.
        model: This rank's chunks, with their wrappers.
        optimizer: Megatron's optimizer, or None.
        config: The publisher's settings.
        after_step: Tells whether an optimizer step may have left parameters waiting for their gather.
        vocab_size: The model's vocabulary size before padding, where the chunks do not say it.
    """
    given = [model] if isinstance(model, torch.nn.Module) else model
    chunks = list(given)
    lazy = gathers_lazily(chunks)
    if lazy:
        check_can_gather(chunks, optimizer)
    export, layout, own_ranges_only = _trace(bridge, chunks, optimizer, config)
    export.compare_with_config(layout, vocab_size or _unpadded_vocab_size(chunks[0]))
    structure = Structure(given)
    trained = (weight for chunk in chunks for weight in chunk.parameters() if weight.requires_grad)
    samples = list(islice(trained, 1))
    parameters = export.parameters.values()
    derived = [parameter for parameter in parameters if parameter.derived]
    adapted = {parameter.key for parameter in derived if parameter.adapter is not None}
    untraced = layout.untraced
    constants = {key for origin in layout.origins.values() for key in origin.inputs if is_from_checkpoint(key)}
    syncs = lazy and (not own_ranges_only or bool(untraced))

    def force_sync() -> None:
        if lazy and after_step():
            for parameter in parameters:
                parameter.check_storage()
            gather_now(chunks, optimizer)

    def live() -> dict[str, torch.Tensor]:
        structure.check()
        if not lazy:
            check_no_hidden_wrapper(samples)
        return {parameter.key: parameter.tensor() for parameter in parameters if not parameter.quantised}

    def replicas() -> Iterator[Replica]:
        force_sync()
        return export.replicas()

    def reference() -> Stream:
        force_sync()
        return export.everything()

    def derive(wanted: Collection[str]) -> Stream:
        if syncs:
            force_sync()
        for parameter in derived:
            if (tensor := parameter.derive(DERIVED + parameter.key in wanted)) is not None:
                yield DERIVED + parameter.key, tensor
        if untraced:
            yield from ((EXPORTED + name, tensor) for name, tensor in export.gather(untraced, layout))
        yield from export.checkpoint.tensors([key for key in constants if key in wanted]).items()

    collectives = {
        "forcing the parameter sync": syncs,
        "gathering LoRA adapters": bool(adapted),
        f"gathering {listing(untraced)}": bool(untraced),
    }
    return Binding(
        engine="megatron",
        layout=layout,
        live=live,
        derive=derive,
        collectives=tuple(name for name, needed in collectives.items() if needed),
        replicas=replicas,
        reference=reference,
        merged={name for name, origin in layout.origins.items() if origin.inputs & adapted},
        wire_dtype=partial(export.wire_dtype, config, layout),
    )
