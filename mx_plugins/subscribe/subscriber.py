"""The subscriber: any process's way to get a trainer's weights."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import torch

from mx_plugins.config import PublishConfig, clean_model_name
from mx_plugins.errors import ConfigError, LayoutError, MxError, PullError, WaitTimeout
from mx_plugins.layout.shards import local_tensor
from mx_plugins.layout.state_dict import float_tensors, read_state
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import runs
from mx_plugins.protocol.address import DEFAULT_ADDRESS, local_host, named_server
from mx_plugins.protocol.control import CALL_TIMEOUT, HEARTBEAT, Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import Deadline, Heartbeat
from mx_plugins.subscribe.puller import Puller
from mx_plugins.subscribe.watcher import Watcher

logger = logging.getLogger(__name__)

Target = Mapping[str, torch.Tensor] | torch.nn.Module


@dataclass(frozen=True)
class Weights:
    """One whole version. `step` and `run_id` are None for a version that ModelExpress's own trainer made."""

    tensors: Mapping[str, torch.Tensor] = field(repr=False)
    """The caller's own with `into=`; otherwise new CPU tensors, which later pulls leave alone."""
    version_id: str
    run_id: str | None
    step: int | None
    bytes_read: int
    pull_seconds: float
    """From finding the version until it was installed."""
    trainer_seconds: float | None
    """How long publishing it blocked the trainer's rank 0. None if it was pulled by id."""


class _Gone(PullError):
    """The version was retired before it could be leased."""


class Subscriber:
    """Reads the versions of one model. Use each subscriber from one thread at a time."""

    def __init__(self, model_name: str, server_url: str | None = None, *, timeout: float = 300.0) -> None:
        self.model_name, self.timeout = clean_model_name(model_name), PublishConfig(timeout=timeout).timeout
        address = named_server(server_url) or DEFAULT_ADDRESS
        host = local_host(address)
        self._control = Control(address, self.model_name, pb.GENERATOR, "reader")
        self._watcher, self._puller = Watcher(self._control), Puller(host, self._control.worker_id)
        self._lease: pb.Lease | None = None
        self._lease_lock = threading.Lock()
        self._closed = False
        self._heartbeat = Heartbeat(self._beat, HEARTBEAT)

    @property
    def plans_made(self) -> int:
        """Stays the same from pull to pull while the trainer's layout and the target do."""
        return self._puller.plans_made

    def pull(
        self,
        *,
        into: Target | None = None,
        min_step: int | None = None,
        version_id: str | None = None,
        direct: bool = False,
        timeout: float | None = None,
    ) -> Weights:
        """Read the newest version, waiting for one of at least `min_step` if given; or read `version_id`.

        With `into`, only the slices that those tensors or DTensors hold are read, and they are changed only once all
        of them have arrived. `direct` saves the scratch copy that this takes, but an error may leave them mixed.
        `timeout` bounds the wait for a version, and then the read.
        """
        if version_id is not None and min_step is not None:
            raise ConfigError("give min_step or version_id, not both")
        self._check_open()
        deadline = Deadline(self.timeout if timeout is None else timeout)
        read_timeout = max(deadline.seconds, 1.0)
        if version_id is not None:
            return self._read(self._wait_for(version_id, deadline), None, into, direct, read_timeout)
        while True:
            offer = self._watcher.next(deadline, min_step=min_step, newer=False)
            assert offer is not None
            try:
                return self._read(*offer, into, direct, read_timeout)
            except _Gone:
                if not deadline.left():
                    raise
                time.sleep(deadline.left(0.05))

    def follow(
        self, *, into: Target | None = None, direct: bool = False, timeout: float | None = None, until_end: bool = False
    ) -> Iterator[Weights]:
        """Yield the newest version, then each newer one, skipping those that pass while the caller is busy.

        It outlasts failed reads and trainer restarts. `timeout` bounds the wait for each version; by default it waits
        for ever. With `until_end` it stops after the last version of a run that closes.
        """
        self._check_open()
        self._watcher.following, self._watcher.ended_run, newer = True, None, False
        try:
            deadline = Deadline(math.inf if timeout is None else timeout)
            while offer := self._watcher.next(deadline, min_step=None, newer=newer, until_end=until_end):
                try:
                    weights = self._read(*offer, into, direct, self.timeout)
                except PullError as error:
                    if self._puller.wrote_targets or not deadline.left():
                        raise
                    logger.warning("Will try again: %s", error)
                    time.sleep(deadline.left(1.0))
                    continue
                newer = True
                yield weights
                del weights  # So that its memory can serve again, once the caller has let go too.
                self._check_open()
                deadline = Deadline(deadline.seconds)
        finally:
            self._stop_following()

    def _wait_for(self, version_id: str, deadline: Deadline) -> str:
        for _ in deadline.attempts():
            try:
                version = self._control.version(version_id, max(deadline.left(CALL_TIMEOUT), 0.5))
            except RpcError as error:
                obstacle = str(error)
                continue
            if version is None:
                raise PullError(f"the control plane at {self._control.address} has no version {version_id!r}")
            if version.model_name != self.model_name:
                raise PullError(f"{version_id} is a version of {version.model_name!r}, not of {self.model_name!r}")
            if version.payload_format != pb.FULL_TENSOR or version.HasField("object_storage"):
                payload = pb.Payload.Name(version.payload_format)
                raise PullError(
                    f"{version_id} is not FULL_TENSOR in trainer memory, but {payload} or in object storage"
                )
            if version.state != pb.STAGING:
                return version_id
            obstacle = "its trainer ranks have not all staged it"
        raise WaitTimeout(f"waited {deadline.seconds:g} s for {version_id}: {obstacle}")

    def _read(
        self, version_id: str, trainer_seconds: float | None, into: Target | None, direct: bool, timeout: float
    ) -> Weights:
        started, control, deadline = time.perf_counter(), self._control, Deadline(timeout)
        self._puller.wrote_targets = False
        try:
            targets = None if into is None else _targets(into)
            timeout = min(timeout, CALL_TIMEOUT)
            self._lease = control.lease(version_id, timeout)
            version = self._lease and control.version(version_id, timeout)
            if not version:
                raise _Gone(f"{version_id} has been retired; only a run's newest version is sure to be kept")
            plan, tensors = self._puller.fetch(version, control.shards(version_id, timeout), targets, direct, deadline)
            # No lease starts on a retired version, and no leased one is overwritten. So if the lease lived until now,
            # or the version is still READY, every byte read was this version's.
            if not self._release() and (control.version(version_id) or pb.Version()).state != pb.READY:
                raise PullError(
                    f"the lease on {version_id} ran out during the read, so the bytes read cannot be trusted"
                )
            plan.install()
            run_id, number, step = runs.parse_version_key(version.idempotency_key)
            if run_id and number:
                self._watcher.installed(run_id, number)
            return Weights(
                tensors, version_id, run_id, step, plan.bytes_read, time.perf_counter() - started, trainer_seconds
            )
        except (PullError, RpcError) as error:
            if self._puller.wrote_targets:
                raise PullError(
                    f"{error}. With direct=True the target is now mixed: pull again before using it"
                ) from None
            raise error if isinstance(error, PullError) else PullError(str(error)) from None
        finally:
            with suppress(RpcError):
                self._release()
            self._watcher.report(release_hold=True)

    def _release(self) -> bool:
        with self._lease_lock:
            lease, self._lease = self._lease, None
        return lease is not None and self._control.release(lease)

    def _beat(self) -> None:
        if self._watcher.following:
            self._watcher.report(release_hold=False)
        with self._lease_lock:
            if self._lease is not None:
                self._control.lease(self._lease.version_id, HEARTBEAT)

    def _stop_following(self) -> None:
        if self._watcher.following:
            self._watcher.following = False
            self._watcher.report(release_hold=True)

    def _check_open(self) -> None:
        if self._closed:
            raise MxError("this subscriber is closed")

    def close(self) -> None:
        self._closed = True
        self._heartbeat.stop()
        self._stop_following()
        self._puller.close()
        self._watcher.close()
        self._control.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _targets(into: Target) -> dict[str, torch.Tensor]:
    targets = {name: tensor for name, tensor in float_tensors(read_state(into)).items() if tensor.numel()}
    if not targets:
        raise LayoutError("into= holds no floating-point tensor to fill")
    if isinstance(into, torch.nn.Module):
        own = [*into.parameters(), *into.buffers()]
        identities = set(map(id, own))
        if others := {name: tensor for name, tensor in targets.items() if id(tensor) not in identities}:
            storages = {local_tensor("the target", tensor).untyped_storage() for tensor in own}
            for name, tensor in others.items():
                if local_tensor(name, tensor).untyped_storage() not in storages:
                    raise LayoutError(
                        f"the module's state dict gives a copy of {name}, so filling it would change nothing"
                    )
    return targets
