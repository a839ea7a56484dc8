"""A placement for an engine that has no load plans of its own, from a trial run of its loader.

A tensor is copied straight into the weights only if that is all that the loader does with it, and with the weight that
it goes to. Any other is given to the loader, whole, which then redoes whatever it derives.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch

from mx_plugins.errors import LayoutError
from mx_plugins.serving.coverage import Weight, check_counts, reach
from mx_plugins.serving.load_trace import Loader, LoadTrace, address, trace_load
from mx_plugins.serving.model import Placement, Specs, Write
from mx_plugins.serving.module_state import geometry


def plan_load(model: torch.nn.Module, load: Loader, specs: Specs, weights: Sequence[Weight]) -> Placement:
    """Find where a version's tensors go, and prove that they fill the weights. None is touched.

    Args:
        model: One worker's.
        load: The engine's own loader.
        specs: Of the version.
        weights: What it must fill.

    Raises:
        LayoutError: The loader fails on these tensors, or leaves some of a weight as it was.
    """
    specs = {name: spec for name, spec in sorted(specs.items()) if spec.nbytes}
    trace = trace_load(model, load, specs)
    copies, aliases = _without_repeats(trace.copies)
    padded = {address(weight.tensor) for weight in weights if weight.needed < weight.tensor.numel()}
    views = [each.view for each in copies]
    views += [each.view for each in trace.stores if each.fills]
    views += [each for each in trace.padding if address(each) not in padded]
    written = _by_address(views)
    check_counts((each, _count_distinct(_inside(each.tensor, written[address(each.tensor)]))) for each in weights)

    device = weights[0].tensor.device
    whole = _needing_the_loader(trace, copies, padded)
    if not _does_as_much(model, load, {name: specs[name] for name in whole}, trace, padded):
        whole |= {each.name for each in copies}
    placement = Placement(device, writes=[each for each in copies if each.name not in whole], whole=sorted(whole))
    placement.aliases = aliases
    placement.whole_reach = reach(Placement(device, [each for each in copies if each.name in whole]), specs)
    for name in trace.computed:
        placement.whole_reach.pop(name, None)
    return placement


def _without_repeats(copies: Iterable[Write]) -> tuple[list[Write], dict[str, str]]:
    """Leave out a name that only fills the same memory as others do, such as a tied head. Returns those as aliases."""
    by_name: dict[str, list[Write]] = defaultdict(list)
    for copy in copies:
        by_name[copy.name].append(copy)
    first: dict[object, str] = {}
    aliases = {}
    for name in sorted(by_name, key=lambda name: "lm_head" in name):
        places = frozenset((each.box, geometry(each.view)) for each in by_name[name])
        if first.setdefault(places, name) != name:
            aliases[name] = first[places]
    kept = {(each.name, each.box, geometry(each.view)): each for each in copies if each.name not in aliases}
    return list(kept.values()), aliases


def _by_address(views: Iterable[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    groups = defaultdict(list)
    for view in views:
        groups[address(view)].append(view)
    return groups


def _inside(weight: torch.Tensor, views: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Several weights may lie side by side in one piece of memory."""
    start = weight.data_ptr()
    return [view for view in views if start <= view.data_ptr() < start + _extent(weight) * weight.itemsize]


def _count_distinct(views: Sequence[torch.Tensor]) -> int:
    """How many elements some views of one piece of memory cover."""
    spans = sorted((int(each.storage_offset()), each.numel()) for each in views if _extent(each) == each.numel())
    if len(spans) == len(views):
        count = 0
        end = 0
        for start, length in spans:
            count += max(start + length - max(start, end), 0)
            end = max(end, start + length)
        return count
    marks = torch.zeros(views[0].untyped_storage().nbytes() // views[0].itemsize, dtype=torch.bool, device="cpu")
    for view in views:
        marks.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(True)
    return int(marks.count_nonzero())


def _extent(view: torch.Tensor) -> int:
    """The elements from its first to its last, with any gaps."""
    return 1 + sum((length - 1) * stride for length, stride in zip(view.shape, view.stride(), strict=True))


def _needing_the_loader(trace: LoadTrace, copies: Sequence[Write], padded: set[int]) -> set[str]:
    """The names that it computes with, and all that share a weight with anything but plain, disjoint copies."""
    not_plain = trace.revisited | _changed(trace, padded)
    for place, views in _by_address(each.view for each in copies).items():
        if _count_distinct(views) != sum(view.numel() for view in views):
            not_plain.add(place)
    whole = trace.computed.union(*(each.names for each in trace.stores))
    return whole | {each.name for each in copies if address(each.view) in not_plain}


def _changed(trace: LoadTrace, padded: set[int]) -> set[int]:
    """The memory that a loader stores to. Declared padding stays as the server's first load left it."""
    return {address(each.view) for each in trace.stores if not (each.pads and address(each.view) in padded)}


def _does_as_much(model: torch.nn.Module, load: Loader, specs: Specs, full: LoadTrace, padded: set[int]) -> bool:
    """Whether the loader, given only these tensors, still does all that it does beyond copying."""
    with suppress(LayoutError):  # Some loaders insist on a whole checkpoint.
        part = trace_load(model, load, specs) if specs else LoadTrace()
        return _changed(part, padded) >= _changed(full, padded) and part.assigned >= full.assigned
    return False
