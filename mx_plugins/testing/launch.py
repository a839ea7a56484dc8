"""Starting several ranks on this host, on loopback only."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from mx_plugins.protocol.timing import Deadline

LOCAL_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
}
"""Keeps a job on loopback, with no telemetry and no search for cloud credentials."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def torchrun_arguments(ranks: int, *arguments: str) -> list[str]:
    return [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments]


def torchrun_command(ranks: int, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", *torchrun_arguments(ranks, *arguments)]


def rank_environment(rank: int, ranks: int, port: int) -> dict[str, str]:
    """What torchrun tells a rank."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
    return {name: str(value) for name, value in numbers.items()} | {"MASTER_ADDR": "127.0.0.1"}


class RankLauncher:
    """Imports `preload` once in a helper process and forks ranks from it, which is much faster than torchrun.

    `path` goes first on the helper's module search path.
    """

    def __init__(self, *preload: str, path: Sequence[str] = ()) -> None:
        self._helper = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (preload, path))

    def start(self, ranks: int, function: Callable[..., Any], *args: Any, timeout: float = 300) -> Future[list[Any]]:
        """Call a module-level function on each rank, with torchrun's environment. The result is a list by rank."""
        return self._helper.submit(_fork, ranks, function, args, timeout)

    def run(self, ranks: int, function: Callable[..., Any], *args: Any, timeout: float = 300) -> list[Any]:
        return self.start(ranks, function, *args, timeout=timeout).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._helper.shutdown(cancel_futures=True)


def _prepare(preload: Sequence[str], path: Sequence[str]) -> None:
    os.environ.update(LOCAL_ENVIRONMENT)
    sys.path[:0] = path
    for module in preload:
        import_module(module)
    gc.freeze()  # Or each rank's first collection would copy the whole heap.


def _fork(ranks: int, function: Callable[..., Any], args: tuple[Any, ...], timeout: float) -> list[Any]:
    context, port, deadline = multiprocessing.get_context("fork"), free_port(), Deadline(timeout)
    processes, pending, results = [], dict[Any, int](), {}
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_rank, args=(theirs, rank, ranks, port, function, args)))
            processes[-1].start()
            theirs.close()
            pending[ours] = rank
        first = next(iter(pending))
        while pending:
            if not (ready := wait(list(pending), deadline.left())):
                raise TimeoutError(f"ranks {sorted(pending.values())} did not finish in {timeout:g} s")
            pipe: Any = ready[0]
            rank = pending.pop(pipe)
            try:
                failure, results[rank] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                processes[rank].join()
                failure = f"it exited with code {processes[rank].exitcode}"
            if failure:
                raise RuntimeError(f"rank {rank} failed: {failure}")
        first.send(None)
        for process in processes:
            process.join(10)
        return [results[rank] for rank in range(ranks)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _rank(
    pipe: Connection, rank: int, ranks: int, port: int, function: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    os.environ.update(rank_environment(rank, ranks, port))
    try:
        pipe.send_bytes(pickle.dumps((None, function(*args))))
    except BaseException:
        pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
    if rank == 0:  # It hosts the store, which the others may still need.
        pipe.recv()
