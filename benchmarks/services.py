"""An idle publisher's CPU use, and the calls that `mx-plugins serve` sustains."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from mx_plugins import PublishConfig, Publisher
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import Control


def idle(url, seconds=10):
    with Publisher(PublishConfig(model_name="idle", server_url=url)) as publisher:
        publisher.bind({"w": torch.ones(1 << 20)})
        publisher.publish(0).wait()
        start = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - start) / seconds


def version_cost(url, server, ranks=2048):
    """The server's CPU seconds for one version: each rank creates a shard, and later deletes it."""
    control, slots = Control(url, "load", pb.TRAINER, "load"), [f"slot{rank}" for rank in range(ranks)]
    fields = {"version_id": "v", "worker_id": control.worker_id, "manifest_digest": "d", "manifest_endpoint": "h:1"}
    control.register()
    start = sum(server.cpu_times()[:2])
    with ThreadPoolExecutor(32) as pool:
        control.create_version("v", "v", [f"megatron:partition:{slot:>64}" for slot in slots])
        slots = control.version("v").expected_source_slots
        assert sum(pool.map(lambda slot: control.create_shard(pb.Shard(source_slot_id=slot, **fields)), slots)) >= 1
        control.retire("v")
        assert all(pool.map(lambda slot: control.delete_shard("v", slot, control.worker_id), slots))
    return sum(server.cpu_times()[:2]) - start


def report():
    command = [Path(sys.executable).with_name("mx-plugins"), "serve", "--port", "0"]
    for ranks in (256, 2048):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[-1]
                seconds = version_cost(url, psutil.Process(server.pid), ranks)
                print(f"Embedded server, {ranks} ranks: {seconds:.2f} CPU-seconds a version", flush=True)
                if ranks == 256:
                    print(f"Idle publisher: {idle(url):.2%} of a core")
            finally:
                server.terminate()
