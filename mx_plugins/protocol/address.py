"""Addresses: where the control plane is, and which of this host's own faces it."""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from mx_plugins.arguments import Address, clean
from mx_plugins.errors import ConfigError

DEFAULT_PORT = 8001
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
_VARIABLES = ("MODEL_EXPRESS_URL", "MX_SERVER_ADDRESS")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(text: object, what: str) -> str:
    """`text` as `host:port`. It may start with `http://` or `grpc://`, as ModelExpress's addresses do."""
    problem = f"{what} must be host:port, such as {DEFAULT_ADDRESS}, not {text!r:.200}"
    if not isinstance(text, str):
        raise ConfigError(problem)
    try:
        url = urlsplit(text.strip() if "://" in text else "//" + text.strip())
        host, port = url.hostname, url.port
    except ValueError:
        raise ConfigError(problem) from None
    if url.scheme == "https":
        raise ConfigError(f"{what} asks for TLS, which the refit protocol does not use; give host:port")
    extras = url.path.strip("/") or url.query or url.fragment or url.username
    if not host or not port or extras or " " in host or url.scheme not in ("", "http", "grpc"):
        raise ConfigError(problem)
    return join_address(host, port)


def named_server(server_url: str | None) -> str | None:
    """The control plane that the setting or ModelExpress's environment variables name, if any."""
    if isinstance(server_url, str):
        server_url = clean("server_url", server_url, Address | None)
    if server_url is not None:
        return parse_address(server_url, "server_url")
    return next(
        (parse_address(os.environ[name], name) for name in _VARIABLES if os.environ.get(name, "").strip()), None
    )


def server_address(server_url: str | None) -> str:
    return named_server(server_url) or DEFAULT_ADDRESS


def local_host(address: str) -> str:
    """This host's IP address on the route to `address`. Nothing is sent."""
    url = urlsplit("//" + address)
    try:
        family, kind, _, _, peer = min(socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(peer)
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"there is no route to the control plane at {address}: {error}") from None


def is_loopback(host: str) -> bool:
    return ip_address(host).is_loopback


def is_local_only(host: str) -> bool:
    """Whether only this machine can reach a server that listens at this name or address."""
    try:
        return all(is_loopback(str(info[4][0])) for info in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host!r}: {error}") from None


def unreachable_hint(endpoint: str, control_address: str) -> str:
    """To end the message about a rank that does not answer."""
    with suppress(ConfigError, ValueError):
        if is_loopback(str(urlsplit("//" + endpoint).hostname)) and not is_loopback(local_host(control_address)):
            return ". The trainer listens on loopback only: give it a server_url that is not a loopback address"
    return ""
