"""Imports SGLang once, and forks a server for each line of input. Each of its processes would import it again."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import psutil
import sgl_kernel  # noqa: F401
import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry  # noqa: F401
import torch
from sglang.launch_server import run_server
from sglang.srt.model_executor.weight_checker import WeightChecker
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

import mx_plugins.sglang.worker  # noqa: F401
from mx_plugins.sglang.model import SglangModel


def break_swaps_while(flag):
    """While this file exists, each swap fails on the last worker, after it has spoilt a weight."""
    reloading = SglangModel.reloading

    def faulty(self):
        is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        if is_last and Path(flag).exists():
            next(self._module.parameters()).data.zero_()
            raise RuntimeError("the test broke this swap")
        return reloading(self)

    SglangModel.reloading = faulty


def with_derived_tensors(checker, listed=WeightChecker._model_state):
    """SGLang's checksums leave out what modules keep as plain attributes, such as latent attention's matrices."""
    for module in checker._get_model().modules():
        if not getattr(module, "_scale_fused", True):
            module.fuse_scale()  # As its first forward pass would.
    yield from listed(checker)
    for prefix, module in checker._get_model().named_modules():
        yield from ((f"{prefix}.{name}", each) for name, each in vars(module).items() if torch.is_tensor(each))


def serve(arguments, log, variables):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(log, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(variables)
    break_swaps_while(f"{log}.break")
    multiprocessing.set_start_method("fork", force=True)
    load_plugins()
    with patch("multiprocessing.set_start_method"):
        run_server(prepare_server_args(arguments))


if __name__ == "__main__":
    WeightChecker._model_state = with_derived_tensors
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        pid = os.fork()
        if not pid:
            serve(**json.loads(line))
            os._exit(0)
        print("started", pid, flush=True)
    for orphan in psutil.Process().children(recursive=True):
        orphan.kill()
