"""What `sync` needs of a server, beyond what the update loop does."""

from abc import abstractmethod

from mx_plugins.serving.routes import ServerError
from mx_plugins.serving.server import Server, Version


class RemoteServer(Server):
    """One that is driven over HTTP."""

    remote = True
    url: str
    error_type: type[ServerError]
    leaves_sleepers = True
    """False while a caller, who may have woken the weights alone, says when to update."""

    @property
    @abstractmethod
    def version(self) -> Version | None:
        """What every worker holds, unless that is unknown or the server is down."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the server, which goes on serving."""
