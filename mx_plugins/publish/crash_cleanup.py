"""Retiring a run whose rank 0 ends without closing it.

SIGTERM, SIGKILL and crashes run no Python, and a signal handler would wait behind any collective that the job is stuck
in. So a shell waits on a pipe from rank 0, and runs this module if the pipe closes without a word.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import runs
from mx_plugins.protocol.control import Control

_WAITER = (
    'trap "" HUP INT TERM; ids=; while read -r line; do [ "$line" = done ] && exit; ids=$line; done; exec "$@" "$ids"'
)
_active: set["CrashCleanup"] = set()


class CrashCleanup:
    """The shell that waits beside rank 0."""

    def __init__(self, address: str, model_name: str, run_id: str) -> None:
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        self._waiter = subprocess.Popen(
            ["/bin/sh", "-c", _WAITER, "mx-cleanup", sys.executable, "-m", __name__, address, model_name, run_id],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path},
            start_new_session=True,
        )
        _active.add(self)

    def watch(self, version_ids: Sequence[str]) -> None:
        """An orchestrator's ids follow no pattern, so they cannot be searched for."""
        self._tell(" ".join(uid.encode().hex() for uid in version_ids))

    def _tell(self, line: str) -> None:
        assert self._waiter.stdin
        with suppress(BrokenPipeError, ValueError):  # It was killed, or has been dismissed.
            self._waiter.stdin.write(f"{line}\n".encode())

    def dismiss(self) -> None:
        _active.discard(self)
        with self._waiter:
            self._tell("done")

    def disown(self) -> None:
        """In a forked child, whose copy of the pipe would keep the shell waiting after rank 0 has died."""
        assert self._waiter.stdin
        self._waiter.stdin.close()


def _disown_all() -> None:
    while _active:
        _active.pop().disown()


os.register_at_fork(after_in_child=_disown_all)


def main(address: str, model_name: str, run_id: str, watched: str) -> None:
    with closing(Control(address, model_name, pb.TRAINER, "cleanup")) as control:
        for uid in watched.split():
            control.retire(bytes.fromhex(uid).decode())
        if (run := runs.newest_run(control)) and run.run_id == run_id:
            runs.retire(control, run)


if __name__ == "__main__":
    main(*sys.argv[1:])
