"""The HTTP routes of one stock vLLM server."""

import httpx

from mx_plugins.errors import ConfigError
from mx_plugins.serving.routes import Routes, ServerError


class VllmError(ServerError):
    """A call to a vLLM server failed, or did not do what it said."""


class Refused(VllmError):
    """It answered with an error."""


class VllmRoutes(Routes):
    """Each call raises `VllmError`, or `ConfigError` if the server has no such route."""

    def __init__(self, url: str) -> None:
        super().__init__(url, VllmError)

    def check(self, response: httpx.Response) -> None:
        if response.status_code == httpx.codes.NOT_FOUND:
            raise ConfigError(
                f"{self.url} has no {response.url.path}; is it vLLM, started with VLLM_SERVER_DEV_MODE=1? "
                "One with --load-format mx_plugins follows the trainer by itself, and needs no sync"
            )
        if not response.is_success:
            raise Refused(self.quote(response))
