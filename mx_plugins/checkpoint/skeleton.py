"""The transformers model of a `config.json`, built without memory, and what a version would make of it."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from mx_plugins.checkpoint.contents import Contents
from mx_plugins.checkpoint.loading import trace_loading
from mx_plugins.errors import MxError, describe

_NAMES_CODE = re.compile(r"auto_map|.*_implementation(_internal)?")
"""The keys by which a config can make transformers fetch and run code from the hub."""
_LAYER = re.compile(r"(.*?\.|)(\d+)\.")
"""The start of a name in a list of layers: the list, and the layer's number."""


class UnknownModelError(MxError):
    """The config's model cannot be built here. The message says why."""


class Skeleton:
    """A config's model on the meta device, matched to a version as `from_pretrained` would match them."""

    def __init__(self, config: dict[str, Any], contents: Contents) -> None:
        self.config = config
        self._contents = contents
        if contents.is_quantised():
            raise UnknownModelError("the weights are quantised")
        try:
            self._model, self._has_head = _build(config)
            self._loading = trace_loading(self._model, contents.tensors)
        except UnknownModelError:
            raise
        except Exception as error:  # A model's constructor may raise anything, as may a transformers before 5.
            raise UnknownModelError(f"transformers cannot build the model ({describe(error)})") from None
        self.name = type(self._model).__name__
        self._state = self._model.state_dict(keep_vars=True)

    def problems(self) -> list[str]:
        """A sentence for each weight that would be made up, and for each part of a layer that would be dropped."""
        dropped = [f"there is no place for {name}" for name in self._dropped()]
        return [*self._loading.problems.values(), *dropped]

    def resized_vocabulary(self) -> tuple[int, int] | None:
        """The config's number of tokens and the version's, if they differ."""
        old = getattr(self._model.config.get_text_config(decoder=True), "vocab_size", None)
        sizes: set[int] = set()
        for key, module in self._model.named_modules(remove_duplicate=False):
            loaded = self._loading.weights.get(f"{key}.weight")
            if loaded and isinstance(module, torch.nn.Embedding) and module.num_embeddings == old:
                sizes.update(loaded.shape[:1])
        if not isinstance(old, int) or len(sizes - {old}) != 1:
            return None
        return old, (sizes - {old}).pop()

    def ties_distinct_tensors(self) -> bool:
        """Whether the model has one weight where the version has two."""
        identities = self._contents.identities
        return any(identities[alias] != identities[kept] for alias, kept in self._ties())

    def aliases(self) -> dict[str, str]:
        """The version's names that the model would tie again, each with the name that it would tie them to."""
        identities = self._contents.identities
        return {alias: kept for alias, kept in self._ties() if identities[alias] == identities[kept]}

    def differs_only_in(self, other: "Skeleton", key: str) -> bool:
        """Whether transformers reads the two configs alike, except for this key."""
        pattern = re.compile(re.escape(key))
        return bool(_without(self._model.config.to_dict(), pattern) == _without(other._model.config.to_dict(), pattern))

    def _ties(self) -> Iterator[tuple[str, str]]:
        """Pairs of the version's names that fill one weight of the model. The second is the one that is saved."""
        first_names: dict[int, str] = {}
        for key in sorted(self._state, key=self._model.all_tied_weights_keys.__contains__):
            loaded = self._loading.weights.get(key)
            if loaded and len(loaded.origin.inputs) == 1:
                (name,) = loaded.origin.inputs
                kept = first_names.setdefault(id(self._state[key]), name)
                if kept != name and key in self._model.all_tied_weights_keys:
                    yield name, kept
        embeddings = self._contents.embeddings()
        if not self._has_head and embeddings and getattr(self._model.config, "tie_word_embeddings", False):
            for name in self._contents.heads():
                yield name, embeddings[0]

    def _dropped(self) -> Iterator[str]:
        """The names in the model's lists of layers that it has no use for. An extra head beside them is harmless."""
        used = {name for loaded in self._loading.weights.values() for name in loaded.origin.inputs}
        lists = {match[1] for match in map(_LAYER.match, used) if match}
        expected = [*(self._model._keys_to_ignore_on_load_unexpected or ()), r"\.inv_freq$"]
        text = self._model.config.get_text_config(decoder=True)
        depth = getattr(text, "num_hidden_layers", None) or 0
        # Layers that predict further tokens follow the model's own. Servers use them, and transformers does not.
        drafts = range(depth, depth + (self.config.get("num_nextn_predict_layers") or 0))
        for name, (_, dtype) in self._contents.tensors.items():
            layer = _LAYER.match(name)
            if name in used or not layer or layer[1] not in lists or int(layer[2]) in drafts:
                continue
            if dtype.is_floating_point and not any(re.search(pattern, name) for pattern in expected):
                yield name


def _build(config: dict[str, Any]) -> tuple[Any, bool]:
    """The model, and whether it is the one that the config names. If not, it is only that model's body."""
    try:
        import transformers
    except ImportError:
        raise UnknownModelError("transformers is not installed") from None
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UnknownModelError(f"transformers {transformers.__version__} does not know the model_type {kind!r}")
    parsed = transformers.CONFIG_MAPPING[kind].from_dict(_without(config, _NAMES_CODE))
    named = [getattr(transformers, name, None) for name in config.get("architectures") or ()]
    classes = [each for each in named if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)]
    if not classes and "auto_map" in config:
        raise UnknownModelError("the model is defined by its own code, which is never run")
    with torch.device("meta"):
        if classes:
            return classes[0](parsed), True
        return transformers.AutoModel.from_config(parsed, trust_remote_code=False), False


def _without(value: Any, keys: re.Pattern[str]) -> Any:
    """A copy of a config without some keys, at any depth."""
    if isinstance(value, dict):
        return {key: _without(each, keys) for key, each in value.items() if not keys.fullmatch(str(key))}
    if isinstance(value, list):
        return [_without(each, keys) for each in value]
    return value
