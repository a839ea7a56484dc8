"""Binding a state dict of tensors and their shards, as it is or through a function that renames and re-indexes it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase

import torch
from torch.distributed.tensor import DTensor

from mx_plugins.errors import LayoutError, listing
from mx_plugins.layout.binding import Binding, Replica
from mx_plugins.layout.box import Box, Shape
from mx_plugins.layout.flat import FlatRange
from mx_plugins.layout.lora import Adapter, merge_updates
from mx_plugins.layout.shards import held_boxes, local_tensor, shard_pieces
from mx_plugins.layout.source import DERIVED, EXPORTED, lay_out
from mx_plugins.layout.trace import Traced

StateDict = Mapping[str, torch.Tensor]
Export = Callable[[dict[str, torch.Tensor]], StateDict]
Named = Iterator[tuple[str, torch.Tensor]]


def tied_keys(state: StateDict, adapters: Mapping[str, Adapter] = {}, keys: Collection[str] = ()) -> dict[str, str]:
    """For each of `keys`, or else each key, the first whose tensor is the same view of the same memory.

    Weights that `adapters` change in different ways are not tied.
    """
    first: dict[object, str] = {}
    owners = {}
    for key in keys or state:
        tensor = state[key]
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        address = (local.device, local.data_ptr()) if local.layout is torch.strided and local.data_ptr() else id(tensor)
        adapted = adapters[key].identity(state) if key in adapters else ()
        owners[key] = first.setdefault((address, tensor.shape, tensor.stride(), tensor.dtype, adapted), key)
    return owners


@torch.no_grad()
def bind_state_dict(
    engine: str,
    read: Callable[[], StateDict],
    dtype: torch.dtype | None,
    keep_fp32: Collection[str],
    export: Export = dict,
    adapters: Mapping[str, Adapter] = {},
    replica_group: Callable[[str, torch.Tensor], str] = lambda key, tensor: "",
    *,
    flat: Mapping[str, FlatRange] = {},
    bundle: Callable[[str], str] = str,
) -> Binding:
    """Bind what `export` makes of the state dict that `read` gives.

    Args:
        engine: Starts the slot ids.
        read: Gives the live state dict, without communicating.
        dtype: What floating-point tensors are cast to, if anything.
        keep_fp32: The keys whose tensors are not cast.
        export: Makes the published names and layouts of a state dict, or of a part of one.
        adapters: Merged into the weights under their keys.
        replica_group: Gives `Replica.group`.
        flat: What the tensors that are flat shards hold, by key.
        bundle: Gives one name to the keys that `export` can only convert together.
    """
    bound = _BoundState(read, export, adapters, flat, bundle)
    kept = {bound.owners[key] for key in keep_fp32}

    def cast(own: torch.dtype, keys: Collection[str]) -> torch.dtype:
        return dtype if dtype and own.is_floating_point and kept.isdisjoint(keys) else own

    layout = lay_out(export(bound.traced_inputs()).items(), cast)
    inputs = {name: origin.inputs for name, origin in layout.origins.items()}
    untraced = {name: inputs[name] for name in layout.untraced}

    def derive(wanted: Collection[str]) -> Named:
        yield from bound.merged(wanted)
        if untraced:
            exported = bound.exported(untraced)
            yield from ((EXPORTED + name, tensor) for name, tensor in exported if name in untraced)

    def replicas() -> Iterator[Replica]:
        for key, tensor in read().items():
            if bound.owners[key] == key:
                yield Replica(key, bound.part(key), replica_group(key, tensor), local_tensor(key, tensor))

    def wire_dtype(name: str, own: torch.dtype) -> torch.dtype:
        return layout.empties[name][1] if name in layout.empties else cast(own, inputs.get(name, ()))

    collectives = []
    if bound.gathers_adapters:
        collectives.append("gathering LoRA adapters")
    if untraced:
        collectives.append(f"gathering {listing(untraced)}")
    return Binding(
        engine=engine,
        layout=layout,
        live=bound.live,
        derive=derive,
        collectives=tuple(collectives),
        replicas=replicas,
        reference=lambda: bound.exported(inputs, everything=True),
        merged={name for name, keys in inputs.items() if not keys.isdisjoint(adapters)},
        wire_dtype=wire_dtype,
    )


class _BoundState:
    """What this rank held of a state dict at bind, and the ways to read it since."""

    def __init__(
        self,
        read: Callable[[], StateDict],
        export: Export,
        adapters: Mapping[str, Adapter],
        flat: Mapping[str, FlatRange],
        bundle: Callable[[str], str],
    ) -> None:
        self._read = read
        self._export = export
        self._adapters = adapters
        self._flat = flat
        self._bundle = bundle
        state = read()
        self._held = {key: held_boxes(key, tensor) for key, tensor in state.items() if key not in flat}
        self.owners = tied_keys(state, adapters)
        self._ties = [(owner, key) for key, owner in self.owners.items() if key != owner]
        factors = {key for adapter in adapters.values() for key in adapter.factors}
        self._inputs: dict[str, tuple[Shape, torch.dtype]] = {
            key: (flat[key].shape if key in flat else tuple(tensor.shape), tensor.dtype)
            for key, tensor in state.items()
            if key not in factors
        }
        self.gathers_adapters = any(
            flat[key].group is not None if key in flat else isinstance(state[key], DTensor) for key in factors
        )

    def traced_inputs(self) -> dict[str, torch.Tensor]:
        inputs: dict[str, torch.Tensor] = {}
        for key, (shape, dtype) in self._inputs.items():
            owner = self.owners[key]
            source = DERIVED + owner if owner in self._adapters else owner
            pieces = self._flat[key].pieces(source) if key in self._flat else shard_pieces(source, self._held[key])
            inputs[key] = Traced.input(owner, shape, dtype, pieces)
        return inputs

    def part(self, key: str) -> str:
        """Equal on the ranks that hold the same part of a tensor."""
        if key in self._flat:
            return f"{self._flat[key].start} to {self._flat[key].stop}"
        return str([box for box, _ in self._held[key]])

    def live(self) -> StateDict:
        state = self._read()
        for owner, key in self._ties:
            if key in state and owner in state and tied_keys(state, self._adapters, (owner, key))[key] != owner:
                raise LayoutError(f"{key} was tied to {owner} at bind, and no longer is")
        return state

    def merged(self, wanted: Collection[str]) -> Named:
        """Collective if the adapters are sharded: this rank's part of each wanted weight, with its adapter added."""
        state = self._read() if self._adapters else {}
        for key, adapter in self._adapters.items():
            if self.owners[key] != key:
                continue
            updates = adapter.updates(lambda factor: self._gathered(state, factor))
            if DERIVED + key in wanted:
                base = local_tensor(key, state[key])
                merged = torch.empty_like(base)
                for (box, values), (_, place) in zip(self._views(key, base), self._views(key, merged), strict=True):
                    place.copy_(merge_updates(values, box, updates))
                yield DERIVED + key, merged

    def _views(self, key: str, local: torch.Tensor) -> list[tuple[Box, torch.Tensor]]:
        if key in self._flat:
            return self._flat[key].views(local)
        return [(box, local[place.within(Box.whole(local.shape))]) for box, place in self._held[key]]

    def _gathered(self, state: StateDict, key: str) -> torch.Tensor:
        local = local_tensor(key, state[key])
        return self._flat[key].gather(local) if key in self._flat else gathered(state[key])

    def _whole(self, state: StateDict, key: str) -> torch.Tensor:
        tensor = self._gathered(state, key)
        if key not in self._adapters:
            return tensor
        updates = self._adapters[key].updates(lambda factor: self._gathered(state, factor))
        return merge_updates(tensor, Box.whole(tensor.shape), updates)

    def exported(self, inputs: Mapping[str, Collection[str]], *, everything: bool = False) -> Named:
        """Collective: the real export of the names in `inputs`, gathering only what a few of them need at a time.

        It also gives any other name that the export makes on the way. With `everything`, every key goes through it.
        """
        state = self._read()
        members: dict[str, list[str]] = defaultdict(list)
        for key in self._inputs:
            members[self._bundle(self.owners[key])].append(key)
        groups: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for name, keys in inputs.items():
            groups[tuple(sorted({self._bundle(key) for key in keys}))].add(name)
        if everything:
            used = {bundle for bundles in groups for bundle in bundles}
            groups.update({(bundle,): set() for bundle in members if bundle not in used})
        for bundles, names in groups.items():
            tensors = self._export_part(state, [key for bundle in bundles for key in members[bundle]])
            yield from ((name, tensor) for name, tensor in tensors.items() if name in names or name not in inputs)

    def _export_part(self, state: StateDict, keys: list[str]) -> StateDict:
        given = {key: self._whole(state, key) for key in keys}
        while True:
            try:
                return self._export(dict(given))
            except KeyError as missing:  # It exports some tensors only together.
                key = missing.args[0]
                if key in given or key not in self._inputs:
                    raise
                given[key] = self._whole(state, key)


def matches(key: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """Collective for a DTensor: the whole tensor. Offloaded shards go back to the mesh's device first."""
    if isinstance(tensor, DTensor):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return tensor


def fp32_keys(state: StateDict) -> list[str]:
    """The fp32 tensors of a model that is mostly narrower than that, since they are no master copies."""
    floats = [tensor for tensor in state.values() if tensor.is_floating_point()]
    narrow = sum(tensor.numel() for tensor in floats if tensor.element_size() < 4)
    wide = sum(tensor.numel() for tensor in floats if tensor.element_size() >= 4)
    return [key for key, tensor in state.items() if tensor.dtype == torch.float32] if narrow > wide else []
