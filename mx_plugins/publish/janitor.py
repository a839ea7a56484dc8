"""Retiring a run whose rank 0 ends without closing it.

SIGTERM, SIGKILL and crashes run no Python, and a signal handler would wait behind any collective that the job is stuck
in. So a shell waits on a pipe from rank 0, and runs this module if the pipe closes without a word.
"""

import atexit
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from mx_plugins.errors import MxError
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import runs
from mx_plugins.protocol.control import Control

_WAITER = (
    'trap "" HUP INT TERM; ids=; while read -r line; do [ "$line" = done ] && exit; ids=$line; done; exec "$@" "$ids"'
)


class Janitor:
    """`retire` is for an exit that does run Python: a container may not outlive its main process."""

    def __init__(self, address: str, model_name: str, run_id: str, retire: Callable[[], None]) -> None:
        self._retire, self._pid = retire, os.getpid()
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        self._waiter = subprocess.Popen(
            ["/bin/sh", "-c", _WAITER, "mx-janitor", sys.executable, "-m", __name__, address, model_name, run_id],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path},
            start_new_session=True,
        )
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            with suppress(MxError):
                self._retire()
            self.dismiss()

    def watch(self, version_ids: Sequence[str]) -> None:
        """An orchestrator's ids follow no pattern, so they cannot be searched for."""
        self._tell(" ".join(uid.encode().hex() for uid in version_ids))

    def _tell(self, line: str) -> None:
        assert self._waiter.stdin
        with suppress(BrokenPipeError, ValueError):  # It was killed, or has been dismissed.
            self._waiter.stdin.write(f"{line}\n".encode())

    def dismiss(self) -> None:
        atexit.unregister(self._at_exit)
        with self._waiter:
            self._tell("done")


def main(address: str, model_name: str, run_id: str, watched: str) -> None:
    with closing(Control(address, model_name, pb.TRAINER, "janitor")) as control:
        for uid in watched.split():
            control.retire(bytes.fromhex(uid).decode())
        if (run := runs.newest_run(control)) and run.run_id == run_id:
            runs.retire(control, run)


if __name__ == "__main__":
    main(*sys.argv[1:])
