"""The `vllm` command, with its processes forked from this one. Each would otherwise import vLLM again."""

import os

import vllm_ranks  # noqa: F401
from vllm.entrypoints.cli.main import main
from vllm.platforms.cpu import CpuPlatform

check = CpuPlatform.check_and_update_config


def check_and_fork(config):
    check(config)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    CpuPlatform.check_and_update_config = staticmethod(check_and_fork)
    main()
