"""Finding a model's newest run, and naming a run's versions.

The refit protocol cannot list anything. So each run creates one placeholder version, its record, under the next free
number, and readers search those numbers. The record's idempotency key says where the run's service listens.
"""

import re
from typing import NamedTuple

from mx_plugins.errors import ConfigError
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import CALL_TIMEOUT, Control
from mx_plugins.protocol.rpc import RUN, Client, Code, RpcError

RECORD_PREFIX = "mx-plugins-run/"


class Run(NamedTuple):
    number: int
    run_id: str
    endpoint: str
    closed: bool = False


def version_id(model_name: str, run_id: str, number: int) -> str:
    return f"{model_name}/{run_id}/{number}"


def version_key(run_id: str, number: int, step: int) -> str:
    """A version's idempotency key, which is the only place where the control plane can keep its step."""
    return f"run={run_id} version={number} step={step}"


def parse_version_key(key: str) -> tuple[str, int, int] | tuple[None, None, None]:
    """The run, number and step of one of our versions."""
    match = re.fullmatch(r"run=(\w+) version=(\d+) step=(-?\d+)", key)
    return (match[1], int(match[2]), int(match[3])) if match else (None, None, None)


def record_id(model_name: str, number: int) -> str:
    return f"{RECORD_PREFIX}{model_name}/{number}"


def newest_run(control: Control, timeout: float = CALL_TIMEOUT) -> Run | None:
    """Doubles the number until a record is missing, then bisects."""
    record, low, high = None, 0, None
    while high is None or high - low > 1:
        probe = 2 * low + 1 if high is None else (low + high) // 2
        if found := control.version(record_id(control.model_name, probe), timeout):
            record, low = found, probe
        else:
            high = probe
    if record is None:
        return None
    run_id, _, endpoint = record.idempotency_key.partition(" ")
    return Run(low, run_id, endpoint, record.state == pb.RELEASING)


def announce(control: Control, run_id: str, endpoint: str) -> Run:
    """Make this run the model's newest, unless a live job has the name."""
    while True:
        last = newest_run(control)
        if last and last.run_id == run_id:
            return last
        if last and not last.closed and _is_alive(last):
            raise ConfigError(
                f"the model name {control.model_name!r} is in use by a live job, whose rank 0 is at {last.endpoint}; "
                "stop that job or choose another model_name"
            )
        number = last.number + 1 if last else 1
        try:
            control.create_version(record_id(control.model_name, number), f"{run_id} {endpoint}", ["run"])
            return Run(number, run_id, endpoint)
        except RpcError as error:
            if error.code is not Code.ALREADY_EXISTS:
                raise


def _is_alive(run: Run) -> bool:
    client = Client(RUN, run.endpoint)
    try:
        client.call("Report", 2.0, run_id=run.run_id)
        return True
    except RpcError:
        return False
    finally:
        client.close()
