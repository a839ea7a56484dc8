"""The HTTP routes of one stock vLLM server."""

from typing import Any

import httpx

from mx_plugins.errors import ConfigError, MxError, describe
from mx_plugins.protocol.timing import Deadline

_QUOTED_CHARACTERS = 600


class VllmError(MxError):
    """A call to a vLLM server failed, or did not do what it said."""


class Refused(VllmError):
    """It answered with an error."""


def clean_url(text: str) -> str:
    """A server's base URL, from `host:port`, or from the `/v1` URL that OpenAI clients take."""
    try:
        url = httpx.URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.query or not 0 < (url.port or 80) < 65536:
        raise ConfigError(f"a vLLM server must be given as http://host:port, not {text!r:.200}")
    return str(url).rstrip("/").removesuffix("/v1")


class Routes:
    """Calls to one server. Each raises `VllmError`, or `ConfigError` if the server has no such route."""

    def __init__(self, url: str) -> None:
        self.url = url
        # vLLM drops a connection after an error, which would fail the resume that follows on it.
        self._http = httpx.Client(base_url=url, trust_env=False, headers={"Connection": "close"})

    def get(self, path: str, deadline: Deadline, **query: str) -> Any:
        return self._json(path, self._send("GET", path, deadline, params=query))

    def get_text(self, path: str, deadline: Deadline) -> str:
        return self._send("GET", path, deadline).text

    def post(self, path: str, deadline: Deadline, query: dict[str, Any] | None = None, **body: object) -> Any:
        return self._json(path, self._send("POST", path, deadline, params=query, json=body))

    def _send(self, method: str, path: str, deadline: Deadline, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, timeout=max(deadline.left(), 0.05), **options)
        except httpx.HTTPError as error:
            raise VllmError(f"{self.url}{path} failed: {describe(error)}") from None
        if response.status_code == httpx.codes.NOT_FOUND:
            raise ConfigError(
                f"{self.url} has no {path}; is it vLLM, started with VLLM_SERVER_DEV_MODE=1? "
                "One with --load-format mx_plugins follows the trainer by itself, and needs no sync"
            )
        if not response.is_success:
            raise Refused(f"{self.url}{path} answered {response.status_code}: {response.text[:_QUOTED_CHARACTERS]}")
        return response

    def _json(self, path: str, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError as error:
            raise VllmError(f"{self.url}{path} failed: {describe(error)}") from None

    def close(self) -> None:
        self._http.close()
