"""The one list of settings, shared by both engines and the plain API."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

import msgspec

from mx_plugins.arguments import Address, Timeout, clean
from mx_plugins.errors import ConfigError, suggestion
from mx_plugins.protocol.address import parse_address
from mx_plugins.transport.registry import DEFAULT, find_transport

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Dtype = Literal["bfloat16", "float16", "float32"]
_DTYPE_SPELLINGS = {
    "auto": None,
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
}
MAX_NAME_LENGTH = 512


@dataclass(kw_only=True)
class PublishConfig:
    """How a job publishes its weights. Values may come as text, as a command line gives them."""

    enabled: bool = True
    """Whether to publish at all. When false, the plugin costs nothing and imports no NIXL."""

    model_name: str | None = None
    """The name that readers ask for, of up to 512 characters. Two live jobs cannot share one. The engine hooks take it
    from the recipe, and a plain `Publisher` needs it."""

    server_url: str | None = None
    """The control plane, as `host:port`. Without it, `MODEL_EXPRESS_URL` or else `MX_SERVER_ADDRESS` names one.
    Without those, rank 0 hosts one at `127.0.0.1:8001`, where readers also look."""

    every_n_steps: _Count = 1
    """How often the engine hooks publish. 0 turns step publishing off."""

    on_checkpoint: bool = False
    """Also publish the weights of each saved checkpoint, and keep them for the readers that follow checkpoints."""

    staging: Literal["device", "host", "in_place"] = "device"
    """Where a version is kept for readers. `device`: a copy beside the weights. `host`: pinned host memory.
    `in_place`: the live storage; boxes that need a cast or a reorder are still copied, and the engine hooks need
    `max_lag_steps=0`."""

    dtype: _Dtype | None = None
    """`bfloat16`, `float16` or `float32`. Without it, the engine hooks use the checkpoint's, and a plain `Publisher`
    leaves each tensor's as it is. Tensors that the model keeps in fp32 stay fp32."""

    replicas: Literal["split", "mirror"] = "split"
    """What data-parallel replicas serve. `split`: each a different part. `mirror`: each its whole partition, so that
    readers can fail over."""

    buffers: Annotated[int, msgspec.Meta(ge=1, le=16)] = 2
    """How many versions can be staged at once, up to 16.

    One holds the newest version while the next is copied into another. With 1, each step is checked before it
    overwrites the last, which is slower.
    """

    max_lag_steps: _Count | None = None
    """The trainer waits until there is a reader, and every follower has installed a step at most this old. 0 is
    on-policy. `every_n_steps` must then be from 1 to one more than this."""

    rollout_tp: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    """Stage row-parallel weights as this many column tiles: set it to the readers' tensor-parallel size. The engines
    know which weights those are; for `Publisher.bind`, a `transformers` model does, or pass `row_parallel=`
    patterns."""

    deltas: Literal["auto", "on", "off"] = "auto"
    """Send readers only the values that changed, losslessly. `auto`: while some reader's link is slow enough to gain
    by that. `on`: to every reader. Each rank then keeps a copy of its slot in host memory."""

    on_error: Literal["continue", "raise"] = "continue"
    """What the engine hooks do when a publish fails mid-run. `continue`: log and count it. `raise`: stop the job."""

    timeout: Timeout = 300.0
    """Seconds, for every wait. It must be above 0, and at most 1000000."""

    verify: bool = False
    """Compare one version with the engine's own gathered export."""

    audit: bool = True
    """Compare checksums between ranks, to find replicas that have drifted apart."""

    transport: str = DEFAULT
    """The data plane, which moves the bytes."""

    def __new__(cls, /, *unnamed: object, **settings: Any) -> Self:
        if unnamed:
            example = repr(unnamed[0]) if isinstance(unnamed[0], str) else "'policy'"
            raise ConfigError(f"PublishConfig takes its settings by name, as in PublishConfig(model_name={example})")
        cls.check_names(settings)
        return super().__new__(cls)

    @classmethod
    def check_names(cls, names: Iterable[str]) -> None:
        """Raise `ConfigError` for the first name that is not a setting."""
        known = [field.name for field in fields(cls)]
        for name in names:
            if name not in known:
                hint = suggestion(name, known) or f"; the settings are {', '.join(known)}"
                raise ConfigError(f"unknown setting {name!r}{hint}")

    def __post_init__(self) -> None:
        if self.dtype is not None:
            spelling = str(self.dtype).strip().lower().removeprefix("torch.")
            self.dtype = clean_setting("dtype", _DTYPE_SPELLINGS.get(spelling, spelling))
        for field in fields(self):
            setattr(self, field.name, clean(f"setting {field.name}", getattr(self, field.name), field.type))
        self.server_url = clean("setting server_url", self.server_url, Address | None)
        if self.model_name is not None:
            self.model_name = clean_model_name(self.model_name)
        if self.server_url is not None:
            self.server_url = parse_address(self.server_url, "server_url")
        if self.enabled and self.transport != DEFAULT:
            find_transport(self.transport)
        if self.max_lag_steps is not None and (self.every_n_steps or math.inf) > self.max_lag_steps + 1:
            raise ConfigError(
                f"max_lag_steps={self.max_lag_steps} would wait for weights that every_n_steps={self.every_n_steps} "
                f"never publishes; set every_n_steps between 1 and {self.max_lag_steps + 1}"
            )


def clean_model_name(name: object) -> str:
    """The model name as publishers and readers both spell it."""
    if not isinstance(name, str) or not 0 < len(name.strip()) <= MAX_NAME_LENGTH:
        raise ConfigError(f"model_name must be text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.80}")
    if re.search("[\x00-\x1f\ud800-\udfff]", name.strip()):
        raise ConfigError(f"model_name must not hold control characters or undecodable bytes, as {name!r:.80} does")
    return name.strip()


def clean_setting(name: str, value: object) -> Any:
    """One setting's value, for callers that have no `PublishConfig`."""
    return clean(f"setting {name}", value, PublishConfig.__annotations__[name])
