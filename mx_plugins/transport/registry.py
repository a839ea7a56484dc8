"""Data planes by name: those registered in this process, and installed packages' entry points."""

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from mx_plugins.errors import ConfigError, describe

if TYPE_CHECKING:
    from mx_plugins.transport.base import Transport

GROUP = "mx_plugins.transports"
DEFAULT = "nixl"

_registered: dict[str, "type[Transport] | EntryPoint"] = {
    DEFAULT: EntryPoint(DEFAULT, "mx_plugins.transport.nixl:Nixl", GROUP),
    "nixl_libfabric": EntryPoint("nixl_libfabric", "mx_plugins.transport.nixl:NixlLibfabric", GROUP),
}


def register_transport(name: str, cls: "type[Transport]") -> None:
    """Make `transport=name` work in this process. Trainers and readers each need it."""
    from mx_plugins.transport.base import Transport

    if not (isinstance(cls, type) and issubclass(cls, Transport)):
        raise ConfigError(f"a transport must be a subclass of mx_plugins.Transport, not {cls!r}")
    if isinstance(_registered.get(spelling(name)), EntryPoint):
        raise ConfigError(f"the transport name {name!r} is built in; choose another")
    _registered[spelling(name)] = cls


def spelling(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _known() -> dict[str, "type[Transport] | EntryPoint"]:
    return {spelling(point.name): point for point in entry_points(group=GROUP)} | _registered


def _load(source: "type[Transport] | EntryPoint") -> "type[Transport] | str":
    """The class, or why it cannot be used."""
    try:
        cls = source.load() if isinstance(source, EntryPoint) else source
        return cls.unavailable() or cls
    except Exception as error:  # One package's broken plugin must not hide the others.
        return describe(error)


def availability() -> dict[str, str | None]:
    """Each name, with why it cannot be used here, if it cannot."""
    return {name: found if isinstance(found := _load(each), str) else None for name, each in _known().items()}


def find_transport(name: str) -> "type[Transport]":
    source = _registered.get(spelling(name)) or _known().get(spelling(name))
    found = _load(source) if source else "it is not registered in this process"
    if isinstance(found, str):
        usable = ", ".join(sorted(each for each, problem in availability().items() if not problem))
        raise ConfigError(f"the transport {name!r:.80} cannot be used: {found}. Available: {usable or 'none'}")
    return found
