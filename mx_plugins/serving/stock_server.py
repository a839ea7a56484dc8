"""A vLLM server without the plugin, which reads through ModelExpress's reader while it is paused.

vLLM answers 200 to an update that did nothing: before init, after a restart, and after its transfer engine is shut
down. This class tells those answers from real ones.
"""

import logging
import re
from contextlib import suppress

from mx_plugins.errors import ConfigError, LayoutError, MxError, PullError
from mx_plugins.protocol.address import server_address
from mx_plugins.protocol.control import CALL_TIMEOUT
from mx_plugins.protocol.manifest import digest
from mx_plugins.protocol.rpc import MODELEXPRESS_RELEASE
from mx_plugins.protocol.timing import Deadline
from mx_plugins.serving.contents import RunContents
from mx_plugins.serving.remote import RemoteServer
from mx_plugins.serving.roll_call import RollCall
from mx_plugins.serving.server import Answer, State, Version
from mx_plugins.serving.settings import PauseMode, ServerSettings
from mx_plugins.serving.stock_fit import NEEDS_BACKEND, StockFit
from mx_plugins.serving.vllm import Refused, VllmError, VllmRoutes

logger = logging.getLogger(__name__)

_READER_TIMES = {"registration_ttl_seconds": 6, "lease_ttl_seconds": 60, "rpc_timeout_seconds": 10}
"""A reader registers again after a third of its TTL. By default a restarted control plane waits 30 s for that."""
_MARKER = re.compile(r" mx-plugins:(\w+)(:\d+)?$")
_PLUGINS_LABEL = re.compile(r"\d+@[0-9a-f]+")
_SHUTDOWNS = re.compile(r'^vllm:rl_weight_update_operation_duration_seconds_count\{operation="shutdown"\} .*', re.M)
_INSTALL = f"in its environment, run: pip install modelexpress=={MODELEXPRESS_RELEASE}"

# What vLLM and ModelExpress's reader say.
_NO_BACKEND = "Weight transfer not configured"
_NEWER_READER = "trainer_mesh_id"
_LACKS_MODULE = "No module named 'modelexpress"
_NO_SOURCE = "no usable refit source"
_UNCOVERED = "must cover every engine parameter"
_BEFORE_ANY_WRITE = (_NO_SOURCE, _UNCOVERED, "is not READY", "failed to resolve revision", "is not registered")


class Reconnecting(PullError):
    """Some of the server's workers have yet to find the control plane."""


class StockServer(RemoteServer):
    """`prefetch` makes every check that needs no pause, and `install` is vLLM's own update.

    Args:
        url: The server's.
        settings: With `prefetch` off.
        pause_mode: It takes the place of the one in `settings`, which knows no "abort".
        contents: Shared among the servers of one model.
    """

    error_type = VllmError

    def __init__(self, url: str, settings: ServerSettings, pause_mode: PauseMode, contents: RunContents) -> None:
        self.url = url
        self.name = f"vllm {url}"
        self._address = server_address(settings.server_url)
        self._routes = VllmRoutes(url)
        self._timeout = settings.timeout
        self._pause_mode = pause_mode
        self._contents = contents
        self._source = {"model_name": settings.model_name, "server_url": self._address}
        self._tag = digest(repr(self._source).encode())[:8]
        self._roll_call = RollCall(self._address, settings.model_name)
        self._version: Version | None = None
        self._answers = False
        self._fit: StockFit | None = None
        self._marker: str | None = None
        """The weight version that we last gave it. It answers with another once it has restarted."""
        self._workers = 1
        self._all_present = False
        """Every worker answered the last roll call, and no update has failed since."""
        self._shutdowns: list[str] = []
        """vLLM's count of calls to shut its transfer engine down, at that roll call."""
        self._mixed = False
        """Its workers may hold different versions, or parts of two, so it must stay paused."""
        self._open = False
        """Some worker may be between the start and the finish of an update."""
        self._owes_resume = False

    @property
    def version(self) -> Version | None:
        return self._version if self._answers else None

    def state(self) -> State:
        deadline = Deadline(min(self._timeout, CALL_TIMEOUT))
        try:
            is_known = self._is_as_we_left_it(deadline)
        except MxError:
            self._answers = False
            raise
        if not is_known:
            self._marker = None
            self._fit = None
            self._version = None
        self._answers = True
        if self.leaves_sleepers and self._routes.get("/is_sleeping", deadline)["is_sleeping"]:
            self._version = None  # A deep sleep discards the weights.
            return State(None, asleep=True)
        if self._marker is not None:
            self.resume()
        return State(self._version, whole=not self._mixed)

    def _is_as_we_left_it(self, deadline: Deadline) -> bool:
        return self._weight_version(deadline) == self._marker

    def _weight_version(self, deadline: Deadline) -> str:
        return str(self._routes.get("/weight_info", deadline)["weight_version"])

    def _check_not_restarted(self, deadline: Deadline) -> None:
        if not self._is_as_we_left_it(deadline):
            raise VllmError(f"{self.url} restarted, or someone else updated it, during the update")

    def prefetch(self, version: Version) -> None:
        deadline = Deadline(self._timeout)
        if self._fit is None:
            self._check_is_free(deadline)
            self._fit = StockFit(self._routes, self._address, deadline)
        self._fit.check(self._contents.of(version))
        if self._marker is None:
            self._initialise(deadline)
        if not (self._all_present and self._roll_call.plane_is_the_same()):
            self._call_the_roll(deadline)

    def poll(self) -> list[Answer]:
        return [Answer()]

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"the vLLM server at {self.url} cannot be updated: {problem}")

    def _check_is_free(self, deadline: Deadline) -> None:
        found = self._weight_version(deadline)
        if _PLUGINS_LABEL.fullmatch(found):
            raise self._refusal("it runs with --load-format mx_plugins, so it follows by itself and needs no sync")
        earlier = _MARKER.search(found)
        if earlier and earlier[1] != self._tag:
            raise self._refusal(
                "it was initialised for another model name or control plane, and ignores a second init; restart it"
            )

    def _initialise(self, deadline: Deadline) -> None:
        """For a server that is new to us, or has restarted."""
        self._workers = self._routes.get("/get_world_size", deadline)["world_size"]
        if self._workers > 1:
            self._check_release(deadline)
        # Whoever paused it may have left it half updated.
        self._mixed = self._routes.get("/is_paused", deadline)["is_paused"]
        self._all_present = False
        # First, so that finding the marker later proves that the init reached the same process.
        marker = self._marked(_MARKER.sub("", self._weight_version(deadline)))
        self._routes.post("/update_weight_version", deadline, new_version=marker)
        try:
            self._routes.post("/init_weight_transfer_engine", deadline, init_info=self._source | _READER_TIMES)
        except Refused as error:
            if _NO_BACKEND in str(error):
                raise self._refusal(NEEDS_BACKEND) from None
            if _LACKS_MODULE in str(error):
                raise self._refusal(f"its ModelExpress is incomplete, as 0.8's nightlies are; {_INSTALL}") from None
            raise
        self._marker = marker
        self._open = self._mixed

    def _check_release(self, deadline: Deadline) -> None:
        """Older releases answer for several workers one call late after any failure, so a later one passes unseen."""
        release = self._routes.get("/version", deadline)["version"]
        numbers = re.match(r"(\d+)\.(\d+)\.\d", release)
        if numbers and (int(numbers[1]), int(numbers[2])) < (0, 36):
            raise self._refusal(
                f"with several workers it needs vLLM 0.36, not {release}; run: pip install vllm==0.36.0"
            )

    def _marked(self, label: str) -> str:
        return f"{label} mx-plugins:{self._tag}"

    def _call_the_roll(self, deadline: Deadline) -> None:
        """Prove that each worker's transfer engine lives and reaches the control plane. No weight is touched."""
        self._all_present = False
        self._shutdowns = self._count_shutdowns(deadline)
        with self._roll_call.held() as version_id:
            self._start(deadline)
            try:
                self._routes.post("/update_weights", deadline, update_info={"version_id": version_id})
                refusal = ""
            except Refused as error:
                refusal = str(error)
            if self._workers > 1:
                # vLLM answers at the first worker's failure. This waits for the others.
                self._routes.post("/collective_rpc", deadline, method="check_health")
        present = self._roll_call.present
        self._open = present < self._workers
        self._finish_if_open(deadline)
        self._check_not_restarted(deadline)
        if not refusal:
            raise VllmError(f"{self.url} accepts updates without applying them: its transfer engine is shut down")
        if _NEWER_READER in refusal:
            raise self._refusal(f"it has the reader of ModelExpress 0.8; {_INSTALL}")
        cannot_reach_us = present == 0 and _NO_SOURCE in refusal  # Then the first worker's lease must do for all.
        if present < self._workers and not cannot_reach_us:
            logger.debug("%s", refusal)
            raise Reconnecting(
                f"{present} of the {self._workers} workers of {self.url} reach the control plane at {self._address}; "
                "after its restart they need a while to find it again"
            )
        self._all_present = True

    def _count_shutdowns(self, deadline: Deadline) -> list[str]:
        return _SHUTDOWNS.findall(self._routes.get_text("/metrics", deadline))

    def _start(self, deadline: Deadline) -> None:
        self._finish_if_open(deadline)
        self._open = True
        self._routes.post("/start_weight_update", deadline)

    def _finish_if_open(self, deadline: Deadline) -> None:
        if self._open:
            with suppress(Refused):  # By the workers that have no update open.
                self._routes.post("/finish_weight_update", deadline)
            self._open = False

    def pause(self, mode: str) -> bool:
        self._owes_resume = True
        self._routes.post("/pause", Deadline(self._timeout), query={"mode": self._pause_mode, "clear_cache": True})
        return True

    def install(self, version: Version) -> list[Answer]:
        deadline = Deadline(self._timeout)
        self._all_present = False
        try:
            self._start(deadline)
            # vLLM refuses a shutdown while an update is open, so none can come after this.
            if self._count_shutdowns(deadline) != self._shutdowns:
                self._finish_if_open(deadline)
                raise VllmError(f"{self.url} was told to shut its transfer engine down")
        except MxError as error:
            return [Answer.of(error)]
        marker = self._marked(version.label)
        try:
            self._routes.post("/update_weights", deadline, update_info={"version_id": version.version_id})
            self._check_not_restarted(deadline)
            self._routes.post("/finish_weight_update", deadline, weight_version=marker)
        except MxError as error:
            return [self._failed(version, error)]
        self._open = False
        self._mixed = False
        self._all_present = True
        self._marker = marker
        self._version = version
        assert self._fit is not None
        self._fit.took(self._contents.of(version))
        return [Answer(touched=True)]

    def _failed(self, version: Version, error: MxError) -> Answer:
        """vLLM names only one worker's failure, so with several the others may have written."""
        touched = self._workers > 1 or not any(words in str(error) for words in _BEFORE_ANY_WRITE)
        if touched:
            self._mixed = True
            self._version = None
        if _UNCOVERED in str(error) and self._fit is not None:
            error = LayoutError(f"the version does not fit the model: {error}")
            self._fit.refused(version.run_id, str(error))
        return Answer.of(error, touched=touched)

    def resume(self) -> None:
        if self._owes_resume and not self._mixed:
            self._routes.post("/resume", Deadline(CALL_TIMEOUT))
            self._owes_resume = False

    def close(self) -> None:
        try:
            self.resume()
        except MxError as error:
            logger.warning("%s. It is still paused", error)
        self._roll_call.close()
        self._routes.close()
