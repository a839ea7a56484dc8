"""How an inference server follows a model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, Self

from mx_plugins.arguments import Address, Timeout, clean
from mx_plugins.config import clean_model_name
from mx_plugins.errors import ConfigError, suggestion
from mx_plugins.protocol.address import server_address

PauseMode = Literal["wait", "abort", "keep"]
PrefetchPlace = Literal["host", "device", "off"]


@dataclass(frozen=True)
class ServerSettings:
    """What users may choose for a server that follows a trainer."""

    model_name: str
    """As the trainer gave it."""
    server_url: Address | None = None
    """The control plane. By default it is found as the trainer finds it."""
    pause_mode: Literal["keep", "wait"] = "keep"
    """Whether requests that are under way go on with the new weights, or finish first. New ones queue."""
    prefetch: PrefetchPlace = "host"
    """Where the next version waits. With "off" it is read into the weights, while the server is paused."""
    follow: bool = True
    """Whether the server installs each new version by itself, and counts for the trainer's `max_lag_steps`."""
    timeout: Timeout = 300.0
    """Seconds for reading one version."""

    @property
    def source(self) -> tuple[str, str | None]:
        """Whose weights these are."""
        return self.model_name, self.server_url

    @classmethod
    def parse(cls, given: Mapping[str, object], served_name: str) -> Self:
        """Settings as users typed them, with the control plane's address looked up.

        Args:
            given: Any of the fields.
            served_name: The default for `model_name`.
        """
        kinds = {field.name: field.type for field in fields(cls)}
        for name in given:
            if name not in kinds:
                hint = suggestion(name, kinds) or f"; the settings are {', '.join(kinds)}"
                raise ConfigError(f"mx_plugins has no setting {name!r} for a server{hint}")
        typed = {"model_name": served_name, **given}
        if typed.get("prefetch") is False:  # How YAML reads a bare `off`.
            typed["prefetch"] = "off"
        name = clean_model_name(typed.pop("model_name"))
        values = {key: clean(key, value, kinds[key]) for key, value in typed.items()}
        values["server_url"] = server_address(values.get("server_url"))
        return cls(name, **values)
