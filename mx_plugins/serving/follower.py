"""One stock vLLM server, as a follower of a model."""

import logging
from contextlib import suppress
from typing import Any, Literal

from mx_plugins.errors import ConfigError, MxError, PullError, WaitTimeout, describe
from mx_plugins.protocol import manifest
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import CALL_TIMEOUT, Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.serving.vllm import VllmError, VllmServer
from mx_plugins.subscribe.run_client import HOLD, Offer, RunClient
from mx_plugins.subscribe.worker import Cancelled, Job, Worker

logger = logging.getLogger(__name__)

PauseMode = Literal["wait", "abort", "keep"]
_PAUSED_WAIT = 30.0
"""The longest that a paused server waits for the trainer to have a READY version."""
_RESTART_CHECK = 2.0
"""While no version comes, a server is asked this often whether it has restarted."""
_ATTEMPTS = 3
"""In one `sync`, for a server that an update has left mixed."""


class ServerFollower:
    """Updates one server, on a thread of its own. The methods that take a job are work for `worker`."""

    def __init__(self, url: str, model_name: str, address: str, pause_mode: PauseMode, timeout: float) -> None:
        self.url = url
        self.step: int | None = None
        self.error: MxError | None = None
        """Why the last attempt failed, if it did."""
        self._server = VllmServer(url, model_name, address)
        self._control = Control(address, model_name, pb.GENERATOR, f"vllm {url}")
        self._run = RunClient(self._control)
        self._pause_mode = pause_mode
        self._timeout = timeout
        self._version_id: str | None = None
        self._checked_run: str | None = None
        self._owes_resume = False
        self._failures = 0
        self.worker = Worker("mx-sync", self._finish, exit_seconds=2 * timeout)

    def lacks_newest(self, job: Job[Any], min_step: int | None, wait: float) -> bool:
        """Wait for a version. Returns whether the server lacks it and can take it; raises if it never can."""
        offer = self._newest(job, min_step, Deadline(wait), hold=0)
        try:
            self._forget_error()
            return self._get_ready(job, offer.version_id)
        except (ConfigError, Cancelled):
            raise
        except Exception as error:
            self._fail(error)
            self._forget_version()
            return False

    def catch_up(self, job: Job[Any], min_step: int | None) -> None:
        """Update a server that lacks the newest version. One that is left mixed is tried again."""
        for attempt in range(_ATTEMPTS):
            try:
                if attempt:
                    offer = self._newest(job, min_step, Deadline(_PAUSED_WAIT), hold=0)
                    self._get_ready(job, offer.version_id)
                self._update(job, min_step)
                self._forget_error()
                return
            except Cancelled:
                raise
            except Exception as error:
                self._fail(error)
                if not self._server.mixed:
                    return

    def follow(self, job: Job[Any]) -> None:
        """Install each new version, until the job is cancelled."""
        while True:
            try:
                self._follow_once(job)
            except Cancelled:
                return
            except Exception as error:  # One server's odd answer must not stop the others.
                self._fail(error)
                with suppress(Cancelled):
                    job.sleep(1.0)

    def _follow_once(self, job: Job[Any]) -> None:
        current = self._version_id is not None and self.error is None
        try:
            offer = self._run.next(job, Deadline(_RESTART_CHECK), newer=current, hold=0)
        except WaitTimeout as reason:
            logger.debug("%s", reason)
            self._resume()
            if self._version_id is not None:
                self._get_ready(job, self._version_id)
            return
        if offer and self._get_ready(job, offer.version_id):
            self._update(job, None)
            logger.info("%s is at step %s", self.url, self.step)
        self._forget_error()

    def keep_alive(self) -> None:
        """For the heartbeat's thread."""
        self._run.keep_alive()

    def _newest(self, job: Job[Any], min_step: int | None, deadline: Deadline, hold: float) -> Offer:
        offer = self._run.next(job, deadline, min_step=min_step, hold=hold)
        assert offer is not None
        return offer

    def _get_ready(self, job: Job[Any], version_id: str) -> bool:
        """Check and initialise the server as need be, without pausing it. Returns whether it lacks this version."""
        deadline = Deadline(self._timeout)
        run_id = self._run.run_id or self._checked_run
        job.begin_wait(f"the vLLM server at {self.url} to answer")
        unknown = not self._server.is_as_we_left_it(Deadline(min(self._timeout, CALL_TIMEOUT)))
        if unknown:
            self._forget_version()
            self._checked_run = None
        if self._checked_run != run_id:
            self._server.check(self._sample(job, version_id, deadline), deadline)
        if unknown:
            self._server.initialise(deadline)
        self._checked_run = run_id
        self._run.following = True
        self._resume()
        return self._version_id != version_id

    def _sample(self, job: Job[Any], version_id: str, deadline: Deadline) -> manifest.Manifest:
        """The manifest of the largest slot of this version or, if the trainer has moved on, of a later one."""
        for _ in job.attempts(deadline, longest_pause=0.05):
            if shards := self._control.shards(version_id):
                with suppress(RpcError):
                    shard = max(shards, key=lambda shard: shard.total_bytes)
                    data = manifest.download(shard, CALL_TIMEOUT)
                    return manifest.decode(data, shard.manifest_digest, shard.manifest_endpoint)
            version_id = self._newest(job, None, deadline, HOLD).version_id
        raise PullError(f"could not fetch a manifest of {version_id}")

    def _update(self, job: Job[Any], min_step: int | None) -> None:
        """The pause may outlast many steps, so a version is chosen after it, and held until all workers have it."""
        installed = None
        job.check()
        try:
            self._owes_resume = True
            job.begin_wait(f"the vLLM server at {self.url} to pause")
            self._server.pause(self._pause_mode, Deadline(self._timeout))
            deadline = Deadline(self._timeout)
            before = self._server.prepare(deadline)
            offer = self._newest(job, min_step, Deadline(deadline.left(_PAUSED_WAIT)), hold=self._timeout)
            if self._control.version(offer.version_id) is None:
                raise PullError(f"the control plane has lost {offer.version_id}")
            job.begin_wait(f"the vLLM server at {self.url} to install {offer.version_id}")
            self._server.update(offer.version_id, before, deadline)
            self._version_id = offer.version_id
            self.step = offer.step
            installed = offer
        finally:
            if self._server.mixed:
                self._forget_version()
            try:
                self._resume()
            finally:
                if installed:
                    self._run.installed(installed)
                else:
                    self._run.release_hold()

    def _resume(self) -> None:
        if self._owes_resume and not self._server.mixed:
            self._server.resume()
            self._owes_resume = False

    def _forget_version(self) -> None:
        self._version_id = None
        self.step = None

    def _forget_error(self) -> None:
        self.error = None
        self._run.error = ""

    def _fail(self, cause: Exception) -> None:
        """A server that is down or refused stops counting as a follower, so it cannot hold up the trainer."""
        error = cause if isinstance(cause, MxError) else VllmError(f"{self.url}: {describe(cause)}")
        mixed = self._server.mixed
        self._failures = self._failures + 1 if self.error else 1
        if str(error) != str(self.error):
            logger.warning("%s%s", error, ". It stays paused until an update succeeds" if mixed else "")
        self.error = error
        # A mixed one counts a little longer, so that a closing trainer still has a version to mend it with.
        self._run.following = mixed and self._failures < _ATTEMPTS
        self._run.failed(str(error))

    def _finish(self) -> None:
        try:
            self._resume()
        except MxError as error:
            logger.warning("%s. It is still paused", error)
        self._run.close()
        self._control.close()
        self._server.close()
