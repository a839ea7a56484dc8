"""Leaving a run while readers may still be copying from this rank's memory."""

import threading
from contextlib import closing, suppress

from mx_plugins.errors import MxError
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import LEASE_TTL, WORKER_TTL, Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.run_record import PARTING_TIMEOUT


def retire_shards(control: Control, slot_id: str, version_ids: list[str], patience: Deadline) -> list[str]:
    """Retire versions, and delete this rank's shards once no lease is left. Returns those that may still have one."""
    leased = version_ids
    with suppress(RpcError):
        for uid in version_ids:
            control.retire(uid, PARTING_TIMEOUT)
        for _ in patience.attempts():
            leased = _still_leased(control, slot_id, control.worker_id, leased)
            if not leased:
                break
    return leased


def _still_leased(control: Control, slot_id: str, worker_id: str, version_ids: list[str]) -> list[str]:
    return [uid for uid in version_ids if control.delete_shard(uid, slot_id, worker_id, PARTING_TIMEOUT) is False]


def keep_while_leased(memory: object, control: Control, slot_id: str, version_ids: list[str]) -> None:
    """Keep `memory` alive in the background until these versions have no lease, since reusing it could tear a read.

    If the control plane is silent, leases run out by themselves. It can tell only while this rank's registration lasts.
    """

    def watch(kept: object) -> None:
        leased = version_ids
        silence = Deadline(LEASE_TTL)
        with suppress(MxError), closing(Control(control.address, control.model_name, pb.TRAINER, "parting")) as own:
            for _ in Deadline(WORKER_TTL).attempts(0.5):
                with suppress(RpcError):
                    for uid in leased:
                        own.retire(uid, PARTING_TIMEOUT)
                    leased = _still_leased(own, slot_id, control.worker_id, leased)
                    silence = Deadline(LEASE_TTL)
                if not leased or not silence.left():
                    return

    with suppress(RuntimeError):  # No thread can start once the interpreter is exiting, and none is needed.
        threading.Thread(target=watch, args=[memory], name="mx-parting", daemon=True).start()
