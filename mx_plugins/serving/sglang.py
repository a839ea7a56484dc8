"""An SGLang server, as `sync` sees it: one route, behind which the plugin does all the work.

It stops, swaps and goes on within one call, so `sync` may die at any time without leaving it paused.
"""

import os
from contextlib import suppress

import httpx
import msgspec

from mx_plugins.engines import SGLANG_HANDLER, SGLANG_RELEASE, is_supported_sglang
from mx_plugins.errors import ConfigError, LayoutError, MxError, PullError
from mx_plugins.protocol.control import CALL_TIMEOUT
from mx_plugins.protocol.timing import Deadline
from mx_plugins.serving.contents import RunContents
from mx_plugins.serving.remote import RemoteServer
from mx_plugins.serving.routes import Routes, ServerError
from mx_plugins.serving.server import Answer, State, Version, raise_faults
from mx_plugins.serving.settings import PauseMode, ServerSettings
from mx_plugins.serving.worker_calls import Action, Call, Reply, decode_replies

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
_ROUTE = "/plugin_weight_update"
_STATE_SECONDS = 30.0
"""Workers answer between two steps, and a long prompt makes a long step."""


class SglangError(ServerError):
    """A call to an SGLang server failed."""


def admin_key() -> str:
    """No message may quote it, which one from the HTTP client would if it could not be a header."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key:
        raise ConfigError(f"SGLang takes new weights only with its admin key; set {KEY_VARIABLE} for it and for sync")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{KEY_VARIABLE} has a character that an HTTP header cannot carry")
    return key


class SglangServer(RemoteServer):
    """The arguments are those of `StockServer`, and the admin key."""

    error_type = SglangError

    def __init__(
        self, url: str, settings: ServerSettings, pause_mode: PauseMode, contents: RunContents, key: str
    ) -> None:
        self.url = url
        self.name = f"sglang {url}"
        self._routes = Routes(url, SglangError, bearer=key)
        self._settings = settings
        self._pause_mode = pause_mode
        self._contents = contents
        self._version: Version | None = None
        self._misfit: tuple[str, str] | None = None
        """A run that the workers could not plan for, and why. Planning holds up requests, so it is tried once."""

    @property
    def version(self) -> Version | None:
        return self._version

    def state(self) -> State:
        replies = self._call("state", seconds=min(self._settings.timeout, _STATE_SECONDS))
        return State.combined([reply.state for reply in replies])

    def prefetch(self, version: Version) -> None:
        if self._misfit and self._misfit[0] == version.run_id:
            raise LayoutError(self._misfit[1])
        if all(reply.placed for reply in self._call("prefetch", version)):
            return
        try:
            raise_faults(_answers(self._call("place", version)))
        except LayoutError as error:
            self._misfit = (version.run_id, str(error))
            raise
        self._call("prefetch", version)

    def poll(self) -> list[Answer]:
        return self._once_placed("poll")

    def pause(self, mode: str) -> bool:
        return True

    def install(self, version: Version) -> list[Answer]:
        return self._once_placed("install", version)

    def resume(self) -> None:
        pass

    def _once_placed(self, action: Action, version: Version | None = None) -> list[Answer]:
        replies = self._call(action, version)
        if not all(reply.placed for reply in replies):
            return [Answer.of(PullError(f"{self.url} restarted, or fell asleep, during the update"))]
        return _answers(replies)

    def _call(self, action: Action, version: Version | None = None, seconds: float | None = None) -> list[Reply]:
        specs = self._contents.of(version).specs if version and action == "place" else {}
        tensors = {name: (list(spec.shape), str(spec.dtype)) for name, spec in specs.items()}
        call = Call(action, self._settings, self.leaves_sleepers, self._pause_mode, version, tensors)
        # A server that waits for its requests to end gives up after the timeout, and must have time to say so.
        deadline = Deadline(seconds or 2 * self._settings.timeout)
        body = {"handler": SGLANG_HANDLER, "payload": msgspec.to_builtins(call), "flush_cache": False}
        try:
            replies = self._replies(self._routes.send("POST", _ROUTE, deadline, json=body))
        except MxError:
            self._version = None
            self._misfit = None  # It may come back with another model.
            raise
        self._version = State.combined([reply.state for reply in replies]).version
        return replies

    def _replies(self, response: httpx.Response) -> list[Reply]:
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise self._refusal(f"it refused the admin key; give it and sync the same {KEY_VARIABLE}")
        if response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.BAD_REQUEST):
            raise self._refusal(self._why_no_plugin())
        try:
            replies = decode_replies(self._routes.json(response)["message"])
        except (KeyError, TypeError, AttributeError, msgspec.DecodeError) as error:
            raise self._refusal(f"its answer is not the plugin's ({error})") from None
        for reply in replies:
            if reply.refusal:
                raise self._refusal(reply.refusal)
        return replies

    def _why_no_plugin(self) -> str:
        release = None
        with suppress(MxError, KeyError, TypeError):
            release = self._routes.get("/get_server_info", Deadline(CALL_TIMEOUT))["version"]
        if release is None:
            return f"it does not answer as SGLang {SGLANG_RELEASE} with mx_plugins installed does"
        if not is_supported_sglang(str(release)):
            return f"it is SGLang {release!s:.40}; in its environment, run: pip install sglang=={SGLANG_RELEASE}"
        return "it has not loaded the plugin; install mx_plugins in its environment, and list it in any SGLANG_PLUGINS"

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"the SGLang server at {self.url} cannot be updated: {problem}")

    def close(self) -> None:
        self._routes.close()


def _answers(replies: list[Reply]) -> list[Answer]:
    return [answer for reply in replies for answer in reply.answers]
