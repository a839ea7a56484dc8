"""Finding a model's newest run, naming a run's versions, and retiring those of a run that has died.

The refit protocol cannot list anything. So each run creates one placeholder version, its record, under the next free
number, and readers search those numbers. The record's idempotency key says where the run's service listens.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from mx_plugins.errors import ConfigError
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import CALL_TIMEOUT, Control
from mx_plugins.protocol.rpc import RUN, Client, Code, RpcError

RECORD_PREFIX = "mx-plugins-run/"
LONGEST_SILENCE = 15.0
"""A rank 0 that neither answers nor refuses the connection for this long loses its model name to a new job."""


class NameTaken(ConfigError):
    """Another live job publishes under this model name."""


class Run(NamedTuple):
    """What a run's record says."""

    number: int
    run_id: str
    endpoint: str
    versions_before: int = 0
    """How many it had made when it wrote this record. A control plane that restarted has none of them."""
    closed: bool = False


class Key(NamedTuple):
    """The idempotency key of one of our versions, which is the only place where the control plane keeps our data."""

    run_id: str
    number: int
    beside: Sequence[int] = ()
    """The earlier versions that were not yet retired."""

    def __str__(self) -> str:
        beside = "".join(f" {number}" for number in self.beside)
        return f"run={self.run_id} version={self.number}{beside}"

    @classmethod
    def of(cls, version: pb.Version) -> "Key | None":
        match = re.fullmatch(r"run=(\w+) version=(\d+)((?: \d+)*)", version.idempotency_key)
        return cls(match[1], int(match[2]), [*map(int, match[3].split())]) if match else None


def version_id(model_name: str, run_id: str, number: int) -> str:
    return f"{model_name}/{run_id}/{number}"


def record_id(model_name: str, number: int) -> str:
    return f"{RECORD_PREFIX}{model_name}/{number}"


def _last(get: Callable[[int], pb.Version | None], first: int) -> tuple[int, pb.Version | None]:
    """The last of a series that is numbered densely from `first`: doubles the distance to a gap, then bisects."""
    found, low, high = None, first - 1, None
    while high is None or high - low > 1:
        probe = 2 * low - first + 2 if high is None else (low + high) // 2
        if version := get(probe):
            found, low = version, probe
        else:
            high = probe
    return low, found


def newest_run(control: Control, timeout: float = CALL_TIMEOUT) -> Run | None:
    number, record = _last(lambda number: control.version(record_id(control.model_name, number), timeout), 1)
    if record is None:
        return None
    run_id, endpoint, before, *_ = *record.idempotency_key.split(" "), "", ""
    return Run(number, run_id, endpoint, int(before) if before.isdecimal() else 0, record.state == pb.RELEASING)


def absence(control: Control, last: Run | None) -> str:
    """In words, given the model's newest run, which has closed."""
    reason = f"its last run, {last.run_id}, has ended" if last else "none has yet; is that the trainer's model_name?"
    return f"no running trainer publishes {control.model_name!r} at {control.address}: {reason}"


def announce(control: Control, run_id: str, endpoint: str, versions_before: int, timeout: float) -> Run:
    """Make this run the model's newest, unless a live job has the name. A dead one's versions are retired."""
    while True:
        last = newest_run(control)
        if last and not last.closed:
            if last.run_id == run_id:
                return last
            if _is_alive(last, min(timeout, LONGEST_SILENCE)):
                raise NameTaken(
                    f"the model name {control.model_name!r} is in use by a live job, whose rank 0 is at "
                    f"{last.endpoint}; stop that job or choose another model_name"
                )
            retire(control, last)
        run = Run(last.number + 1 if last else 1, run_id, endpoint, versions_before)
        try:
            key = f"{run_id} {endpoint} {versions_before} {run.number}"
            control.create_version(record_id(control.model_name, run.number), key, ["run"])
            return run
        except RpcError as error:
            if error.code is not Code.ALREADY_EXISTS:
                raise


def retire(control: Control, run: Run) -> None:
    """Retire what a run left behind, and then its record."""

    def get(number: int) -> pb.Version | None:
        return control.version(version_id(control.model_name, run.run_id, number))

    number, last = _last(get, run.versions_before + 1)
    if (last := last or get(number)) and (key := Key.of(last)):
        for each in (*key.beside, number):
            control.retire(version_id(control.model_name, run.run_id, each))
    control.retire(record_id(control.model_name, run.number))


def _is_alive(run: Run, timeout: float) -> bool:
    with closing(Client(RUN, run.endpoint)) as client:
        try:
            return client.call("Report", timeout, run_id=run.run_id) is not None
        except RpcError:
            return False
