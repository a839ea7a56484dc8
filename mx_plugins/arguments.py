"""Arguments as people type them, cleaned in one place for every call."""

import numbers
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from mx_plugins.errors import ConfigError, suggestion

_MAX_INT64 = 2**63 - 1

Seconds = Annotated[float, msgspec.Meta(ge=0, description="a number of seconds, 0 or more")]
"""How long one call may wait. 0 looks once, and infinity waits for ever."""
Timeout = Annotated[
    float, msgspec.Meta(gt=0, le=1e6, description="a number of seconds, above 0 and at most 1000000 (11 days)")
]
"""A constructor's `timeout`. It also bounds transfers and collectives, so it can be neither 0 nor infinite."""
Step = Annotated[int, msgspec.Meta(ge=0, le=_MAX_INT64, description="a step, which is a whole number, 0 or more")]
"""The step of a version."""
MinStep = Annotated[int, msgspec.Meta(ge=-_MAX_INT64, le=_MAX_INT64, description="a step, which is a whole number")]
"""The oldest step that will do. It may be negative, as `step - lag` is at the start of a run."""
Address = Annotated[str, msgspec.Meta(description="host:port")]
"""Unlike a plain `str`, it is never the word "none"."""
Texts = tuple[str, ...]
"""Several strings. One string counts as one of them, and not as its characters."""

_NOTHING = ("none", "null")
_TRUE = ("true", "yes", "y", "on", "1")
_FALSE = ("false", "no", "n", "off", "0")


class _Kind(NamedTuple):
    """An annotation, taken apart."""

    required: Any
    """The annotation without `| None`."""
    optional: bool
    base: Any
    """`required` without its limits."""
    limits: msgspec.Meta
    choices: tuple[str, ...]


def clean(name: str, value: object, kind: Any) -> Any:
    """Return an argument as a plain Python value of its type.

    Numbers may come as text, or from NumPy or torch, and seconds as a `timedelta`. Booleans may come as "yes" or
    "off", and choices in any case. "none" and "null" stand for None where that is allowed, except for a plain `str`,
    in which they could be a name.

    Args:
        name: What the caller knows the argument as.
        value: What the caller gave.
        kind: `bool`, `int`, `float`, `str`, a `Literal` of strings or a kind from this module. It may be `Annotated`
            with a `msgspec.Meta`, and it may end in `| None`.

    Raises:
        ConfigError: The value is not of that kind. The message names the argument and says what it takes.
    """
    wanted = _take_apart(kind)
    plain = _plain(value)
    if wanted.optional and _means_nothing(plain, wanted):
        return None
    try:
        return msgspec.convert(_respelled(plain, wanted), wanted.required, strict=False)
    except (msgspec.ValidationError, OverflowError):
        hint = suggestion(plain, wanted.choices) if isinstance(plain, str) else ""
        raise ConfigError(f"{name}={value!r:.80} is not valid: expected {_expectation(wanted)}{hint}") from None


@cache
def _take_apart(kind: Any) -> _Kind:
    optional = get_origin(kind) in (Union, UnionType)
    if optional:
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
    base, limits = get_args(kind) if get_origin(kind) is Annotated else (kind, msgspec.Meta())
    choices = get_args(base) if get_origin(base) is Literal else ()
    return _Kind(kind, optional, base, limits, choices)


def _plain(value: Any) -> object:
    """The built-in value that an enum member, a NumPy scalar or a tensor of one element stands for."""
    if isinstance(value, Enum):
        value = value.value
    if hasattr(value, "item"):
        with suppress(TypeError, ValueError, RuntimeError):  # Several elements: the caller refuses it as it is.
            value = value.item()
    return value.strip() if isinstance(value, str) else value


def _means_nothing(value: object, wanted: _Kind) -> bool:
    if isinstance(value, str) and wanted.required is not str:
        return value.lower() in _NOTHING and value.lower() not in wanted.choices
    return value is None


def _respelled(value: object, wanted: _Kind) -> object:
    """The value as msgspec spells it. What cannot be respelled is returned for msgspec to refuse."""
    if wanted.base in (int, float):
        return _number(value, wanted.base)
    if wanted.base == Texts and isinstance(value, Iterable):
        return (value,) if isinstance(value, str) else tuple(map(_plain, value))
    if not isinstance(value, str):
        return value
    if wanted.choices:
        return value.lower().replace("-", "_").replace(" ", "_")
    if wanted.base is bool and value.lower() in _TRUE + _FALSE:
        return value.lower() in _TRUE
    return value


def _number(value: object, base: type) -> object:
    if isinstance(value, str):
        for parse in (int, float):
            with suppress(ValueError):
                return parse(value)
    if isinstance(value, timedelta) and base is float:
        return value.total_seconds()
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value)
    return value


def _expectation(wanted: _Kind) -> str:
    limits = wanted.limits
    if limits.description:
        return limits.description
    if wanted.choices:
        return f"one of {', '.join(wanted.choices)}"
    noun = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Texts: "a list of strings"}
    bounds = {"at least": limits.ge, "above": limits.gt, "at most": limits.le, "below": limits.lt}
    stated = " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)
    return f"{noun[wanted.base]}, {stated}" if stated else noun[wanted.base]
