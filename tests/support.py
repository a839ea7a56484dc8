"""Helpers shared by the tests."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import torch
from typer.testing import CliRunner

from mx_plugins import PublishConfig, Publisher, Subscriber, WaitTimeout
from mx_plugins.cli import app
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import runs
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.rpc import MANIFESTS, SLOT, Client, RpcError
from mx_plugins.protocol.server import RefitService
from mx_plugins.protocol.timing import Deadline
from mx_plugins.publish.versions import Reason, Request
from mx_plugins.testing.actors import Trainer
from mx_plugins.testing.launch import torchrun_command
from mx_plugins.testing.tiny import TinyJob, differences, load_export

COMMAND = str(Path(sys.executable).with_name("mx-plugins"))


def publisher(url, **settings):
    return Publisher(PublishConfig(**{"model_name": "m", "server_url": url, "timeout": 30} | settings))


def control(url, model_name="m"):
    return closing(Control(url, model_name, pb.GENERATOR, "test"))


@contextmanager
def leased(url, version_id, model_name="m"):
    """A lease as ModelExpress's own reader takes it: without a word to rank 0."""
    with control(url, model_name) as client:
        lease = client.lease(version_id)
        assert lease is not None
        try:
            yield client
        finally:
            client.release(lease)


def raw_manifest(shard):
    with closing(Client(MANIFESTS, shard.manifest_endpoint)) as client:
        fields = {"version_id": shard.version_id, "source_slot_id": shard.source_slot_id}
        return client.call("GetWeightVersionShardManifest", 5, **fields).manifest


def manifests(url, version_id):
    with control(url) as client:
        return [json.loads(raw_manifest(shard)) for shard in client.shards(version_id)]


class StepRecorder(RefitService):
    """A control plane that asks the ranks which step each version is, since the protocol has no place for that."""

    by_url = {}

    def __init__(self):
        super().__init__()
        self.steps = {}
        """By run id, then by the snapshot's number."""

    def CreateWeightVersionShard(self, request):
        shard = request.shard
        if shard.worker_id.startswith("rank") and shard.manifest_endpoint.startswith("127."):
            with suppress(RpcError), closing(Client(SLOT, shard.manifest_endpoint)) as rank:
                served = rank.call("Serves", 5, version_id=shard.version_id)
                self.steps.setdefault(served.run_id, {})[served.number] = served.step
        return super().CreateWeightVersionShard(request)


def published_steps(url, model_name="m"):
    """The step of every snapshot that the model's newest run offered. `url` is the fixture's."""
    with control(url, model_name) as client:
        steps = StepRecorder.by_url[url].steps[runs.newest_run(client).run_id]
    return [steps[number] for number in sorted(steps)]


def publish_unpaced(trainer, step):
    """Without the wait for `max_lag_steps`. Returns None if that step is published already."""
    return trainer.attempt(Request(step, Reason.FINAL)).publication


def follow_until(done, url, model_name="m"):
    """Follow a job until `done()`, and return each version by step."""
    versions = {}
    with Subscriber(model_name, url) as subscriber:
        while not done():
            with suppress(WaitTimeout):
                for weights in subscriber.follow(timeout=0.5):
                    versions[weights.step] = weights
    return versions


def follow_job(job, url):
    versions = follow_until(job.done, url)
    job.result()
    return versions


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name].cpu(), tensor.cpu()), name


TITAN_RECIPE = ("--module", "mx_plugins.testing.torchtitan.recipe", "--config", "tiny")


def train_titan(folder, *arguments):
    import torchtitan.trainer
    from torchtitan.train import main

    torchtitan.trainer.time = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})  # It idles 2 s at the end.
    os.chdir(folder)
    sys.argv[1:] = [*TITAN_RECIPE, *arguments]
    main()
    return torchtitan.__version__


def on_policy(url, **settings):
    """Settings under which a follower sees every step."""
    return {"model_name": "m", "server_url": url, "max_lag_steps": 0, "on_error": "raise", "timeout": 120} | settings


def assert_exported(versions, folder, steps, wire_dtype=None):
    """Each step is bit-equal to the engine's own export, and training moved the weights between them.

    `wire_dtype` is for an engine that exports its fp32 master weights.
    """
    exports = [load_export(folder, step) for step in steps]
    if wire_dtype:
        assert {tensor.dtype for export in exports for tensor in export.values()} == {torch.float32}
        exports = [{name: tensor.to(wire_dtype) for name, tensor in export.items()} for export in exports]
    for step, export in zip(steps, exports, strict=True):
        assert export and differences(versions[step].tensors, export) == []
    for earlier, later in itertools.pairwise(steps):
        assert differences(versions[earlier].tensors, versions[later].tensors)


def torchrun(ranks, folder, url, *arguments):
    """Run a job under the real torchrun, and return the versions that it published."""
    with open(folder / "log.txt", "w") as log:
        job = subprocess.Popen(torchrun_command(ranks, *arguments), cwd=folder, stdout=log, stderr=log)
        try:
            versions = follow_until(lambda: job.poll() is not None, url)
        finally:
            job.terminate()
    assert job.wait() == 0, (folder / "log.txt").read_text()[-6000:]
    return versions


def train_megatron(folder, prepare=None):
    """Returns what the plugin's binding communicates for at each publish."""
    from mx_plugins.megatron import callback
    from mx_plugins.testing.megatron import recipe

    os.chdir(folder)
    cfg, bindings, bind_model = recipe.tiny(), [], callback.bind_model
    callback.bind_model = lambda *args: bindings.append(bind_model(*args)) or bindings[-1]
    if prepare:
        prepare(cfg)
    recipe.train(cfg)
    return bindings and bindings[0].collectives


def pretrained(folder):
    """A tiny Hugging Face checkpoint."""
    from transformers import AutoConfig, AutoModelForCausalLM

    TinyJob().write(folder)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "assets")).save_pretrained(folder / "base")
    for file in (folder / "assets").glob("tokenizer*"):
        shutil.copy(file, folder / "base")
    return str(folder / "base")


def wait_for_port(port, process, log):
    while process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise AssertionError(log.read_text()[-4000:])


def until(condition, seconds=30):
    """The condition's first true value."""
    for _ in Deadline(seconds).attempts():
        if value := condition():
            return value
    raise AssertionError(f"still false after {seconds} s")


def ready_versions(url, run_id, model_name="m"):
    """The numbers of a run's READY versions."""
    with control(url, model_name) as client:
        versions = {n: client.version(runs.version_id(model_name, run_id, n)) for n in range(1, 200)}
    return [number for number, version in versions.items() if version and version.state == pb.READY]


class Job:
    """Trainer ranks in processes of their own. A call goes to all of them, and returns rank 0's result."""

    def __init__(self, spawn, url, ranks=2, step=0, env=None, places=None, **settings):
        settings = {"model_name": "m", "server_url": url, "timeout": 20} | settings
        store = str(spawn.folder / uuid.uuid4().hex)
        self.ranks = [
            spawn(Trainer, rank, ranks, store, step, settings, **place)
            for rank, place in enumerate(places or [{"env": env or {}}] * ranks)
        ]

    def start(self, method, *args, **options):
        for rank in self.ranks:
            rank.made.result()
        return [rank.start(method, *args, **options) for rank in self.ranks]

    def __getattr__(self, method):
        return lambda *args, **options: [call.result() for call in self.start(method, *args, **options)][0]  # noqa: RUF015

    def kill(self):
        for rank in self.ranks:
            rank.kill()


def cli(*arguments, url, code=0):
    """Run a command in this process, and return what it printed. Our errors are raised."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        result = CliRunner().invoke(
            app, [*map(str, arguments), "--server-url", url], env={"COLUMNS": "250"}, catch_exceptions=False
        )
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert result.exit_code == code, result.output
    return result.output
