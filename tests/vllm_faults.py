"""A CPU worker that fails on demand, and whose deep sleep discards its weights as a GPU's does."""

import os
from pathlib import Path

import torch

from mx_plugins.subscribe.landing import Landing
from mx_plugins.testing import vllm


class Worker(vllm.Worker):
    """While the file that FAIL_SWAPS names exists, the last worker fails once it has written to its weights."""

    def init_device(self):
        super().init_device()
        install = Landing.install
        last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1

        def failing(landing):
            install(landing)
            if last and Path(os.environ["FAIL_SWAPS"]).exists():
                self.forget()
                raise RuntimeError("the device is on fire")

        Landing.install = failing

    def sleep(self, level=1):
        if level == 2:
            self.forget()

    def forget(self):
        for parameter in self.get_model().parameters():
            parameter.data.zero_()
