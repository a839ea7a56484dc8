"""The one list of settings, shared by both engines and the plain API."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import msgspec

from mx_plugins.errors import ConfigError, suggestion
from mx_plugins.protocol.address import parse_address
from mx_plugins.transport.registry import DEFAULT, find_transport

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Dtype = Literal["bfloat16", "float16", "float32"]
_DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
MAX_NAME_LENGTH = 512


@dataclass(kw_only=True)
class PublishConfig:
    """How a job publishes its weights. `docs/settings.md` describes each field."""

    enabled: bool = True
    model_name: str | None = None
    server_url: str | None = None
    every_n_steps: _Count = 1
    on_checkpoint: bool = False
    staging: Literal["device", "host", "in_place"] = "device"
    dtype: _Dtype | None = None
    replicas: Literal["split", "mirror"] = "split"
    buffers: Annotated[int, msgspec.Meta(ge=1, le=16)] = 2
    max_lag_steps: _Count | None = None
    rollout_tp: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    on_error: Literal["continue", "raise"] = "continue"
    timeout: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 300.0
    verify: bool = False
    audit: bool = True
    transport: str = DEFAULT

    def __new__(cls, **settings: Any) -> Self:
        cls.check_names(settings)
        return super().__new__(cls)

    @classmethod
    def check_names(cls, names: Iterable[str]) -> None:
        known = [field.name for field in fields(cls)]
        for name in names:
            if name not in known:
                raise ConfigError(f"unknown setting {name!r}{suggestion(name, known)}")

    def __post_init__(self) -> None:
        if self.dtype is not None:
            spelling = str(self.dtype).strip().lower().removeprefix("torch.")
            self.dtype = _convert("dtype", _DTYPE_SPELLINGS.get(spelling, spelling), _Dtype)
        for field in fields(self):
            setattr(self, field.name, _convert(field.name, getattr(self, field.name), field.type))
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
    return _convert(name, value, PublishConfig.__annotations__[name])


def _convert(name: str, value: object, kind: Any) -> Any:
    """The value as its field's type. Text such as "2" or "true" is accepted, as command lines produce it."""
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    if isinstance(value, str):
        value = value.strip().lower().replace("-", "_") if choices else value.strip()
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        reason = f"expected one of {', '.join(choices)}{suggestion(str(value), choices)}" if choices else error
        raise ConfigError(f"setting {name}={value!r} is not valid: {reason}") from None
