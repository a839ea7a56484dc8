"""Run as the first process of a new pid namespace: a trainer dies before a read, and its successor gets its pid."""

import multiprocessing
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch

from mx_plugins import PublishConfig, Publisher, PullError, Subscriber
from mx_plugins.transport.nixl import Nixl

SIZE = 1 << 22
context = multiprocessing.get_context("fork")
published, paused, replaced = context.Semaphore(0), context.Event(), context.Event()


def train(step):
    trainer = Publisher(PublishConfig(model_name="m", server_url=sys.argv[1], timeout=30))
    trainer.bind({"w": torch.full((SIZE,), float(step))})
    trainer.publish(step).wait()
    published.release()
    time.sleep(120)


def read():
    def late(*args, read=Nixl.read):
        paused.set()
        replaced.wait()
        read(*args)

    target = {"w": torch.zeros(SIZE)}
    with Subscriber("m", sys.argv[1], timeout=60) as reader:
        reader.pull(into=target)
        try:
            with patch.object(Nixl, "read", late):
                reader.pull(into=target)
        except PullError:
            print("refused", target["w"].unique().tolist())
        print(reader.pull(into=target).step, target["w"].unique().tolist())


def start(function, *args):
    process = context.Process(target=function, args=args, daemon=True)
    process.start()
    return process


if __name__ == "__main__":
    reader, first = start(read), start(train, 1)
    assert published.acquire(timeout=60) and paused.wait(60)
    first.kill()
    first.join()
    for _ in range(20):  # Another process may start a thread in between.
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(first.pid - 1))
        second = start(train, 2)
        if second.pid == first.pid:
            break
        second.kill()
        second.join()
    assert second.pid == first.pid and published.acquire(timeout=60)
    replaced.set()
    reader.join(60)
    sys.exit(reader.exitcode != 0)
