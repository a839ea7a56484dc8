"""HTTP calls to one inference server."""

from typing import Any

import httpx

from mx_plugins.errors import ConfigError, MxError, describe
from mx_plugins.protocol.timing import Deadline

_QUOTED_CHARACTERS = 600


class ServerError(MxError):
    """A call to an inference server failed, or did not do what it said."""


def clean_url(text: str, kind: str) -> str:
    """A server's base URL, from `host:port`, or from the `/v1` URL that OpenAI clients take."""
    try:
        url = httpx.URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.query or not 0 < (url.port or 80) < 65536:
        raise ConfigError(f"{kind} must be given as http://host:port, not {text!r:.200}")
    return str(url).rstrip("/").removesuffix("/v1")


class Routes:
    """Calls to one server.

    Args:
        url: The server's.
        error_type: What a call that fails raises.
        bearer: A key to send with each call.
    """

    def __init__(self, url: str, error_type: type[ServerError], bearer: str | None = None) -> None:
        self.url = url
        self._error_type = error_type
        # A server drops a connection after an error, or when it has been idle, which would fail the next call on it.
        headers = {"Connection": "close"}
        if bearer:
            headers["Authorization"] = f"Bearer {bearer}"
        self._http = httpx.Client(base_url=url, trust_env=False, headers=headers)

    def get(self, path: str, deadline: Deadline, **query: str) -> Any:
        return self.json(self.send("GET", path, deadline, params=query))

    def get_text(self, path: str, deadline: Deadline) -> str:
        response = self.send("GET", path, deadline)
        self.check(response)
        return response.text

    def post(self, path: str, deadline: Deadline, query: dict[str, Any] | None = None, **body: object) -> Any:
        return self.json(self.send("POST", path, deadline, params=query, json=body))

    def send(self, method: str, path: str, deadline: Deadline, **options: Any) -> httpx.Response:
        """The response, whatever its status."""
        try:
            return self._http.request(method, path, timeout=max(deadline.left(), 0.05), **options)
        except httpx.HTTPError as error:
            raise self._error_type(f"{self.url}{path} failed: {describe(error)}") from None

    def check(self, response: httpx.Response) -> None:
        if not response.is_success:
            raise self._error_type(self.quote(response))

    def quote(self, response: httpx.Response) -> str:
        return f"{self.url}{response.url.path} answered {response.status_code}: {response.text[:_QUOTED_CHARACTERS]}"

    def json(self, response: httpx.Response) -> Any:
        self.check(response)
        try:
            return response.json()
        except ValueError as error:
            raise self._error_type(f"{self.url}{response.url.path} failed: {describe(error)}") from None

    def close(self) -> None:
        self._http.close()
