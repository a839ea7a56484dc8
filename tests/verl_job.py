"""A verl job without Ray or servers: its real manager, driving its real workers in processes forked from this one.

Make one in a rank of a `RankLauncher` that has imported `verl_workers` or `verl_megatron`.
"""

import asyncio
import ctypes
import inspect
import multiprocessing
import os
import pickle
import signal
import traceback
from multiprocessing.connection import wait
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

import torch

from mx_plugins.testing.launch import free_port, rank_environment
from mx_plugins.testing.tiny import differences

BACKEND = "actor_rollout_ref.rollout.checkpoint_engine.backend"
SETTINGS = "+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs"
ON_A_CPU = [
    "+actor_rollout_ref.model.load_tokenizer=false",
    "+actor_rollout_ref.model.override_config.attn_implementation=eager",
    "actor_rollout_ref.model.use_remove_padding=false",
    "actor_rollout_ref.model.enable_gradient_checkpointing=false",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.actor.optim.total_training_steps=100",
    "actor_rollout_ref.actor.optim.lr=1e-2",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.rollout.name=vllm",
]
_FUSIONS = ["apply_rope_fusion", "bias_activation_fusion", "gradient_accumulation_fusion", "moe_permute_fusion"]
MEGATRON = [
    "model_engine=megatron",
    "actor_rollout_ref.actor.megatron.sequence_parallel=false",
    *(f"++actor_rollout_ref.actor.megatron.override_transformer_config.{name}=false" for name in _FUSIONS),
]
_PR_SET_PDEATHSIG = 1


class WorkerError(Exception):
    """With the worker's traceback."""


class Worker:
    """An object in a forked process. `call` returns the worker, as Ray returns a reference, for `results`."""

    def __init__(self, kind, config, environment, namespace=None):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, kind, config, environment, namespace))
        self.process.start()
        theirs.close()
        self.unanswered = 1

    def call(self, method, *args, **options):
        self.pipe.send_bytes(pickle.dumps((method, args, options)))
        self.unanswered += 1
        return self

    def kill(self):
        self.process.kill()
        self.process.join()


def _serve(pipe, kind, config, environment, namespace):
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.environ.update(environment)
    if namespace:
        with open(f"/run/netns/{namespace}") as file:
            assert libc.setns(file.fileno(), 0) == 0
    loop = asyncio.new_event_loop()
    worker = None
    while True:
        try:
            if worker is None:
                worker = kind(config)
                result = None
            else:
                method, args, options = pickle.loads(pipe.recv_bytes())
                result = getattr(worker, method)(*args, **options)
            if inspect.iscoroutine(result):
                result = loop.run_until_complete(result)
            pipe.send_bytes(pickle.dumps((None, result)))
        except Exception:
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
            if worker is None:
                return


def results(workers):
    """As `ray.get`: the answer to each one's last call, or the first error."""
    answers = {}
    while waiting := {worker.pipe: worker for worker in workers if worker.unanswered}:
        worker = waiting[wait(list(waiting))[0]]
        error, answers[worker] = pickle.loads(worker.pipe.recv_bytes())
        worker.unanswered -= 1
        if error and not worker.unanswered:
            raise WorkerError(error)
    return [answers[worker] for worker in workers]


class Group:
    """As verl's `RayWorkerGroup`."""

    def __init__(self, worker_handles, ray_cls_with_init=None):
        self.workers = worker_handles
        self.world_size = len(worker_handles)

    def update_weights(self, **options):
        return [worker.call("update_weights", **options) for worker in self.workers]

    def execute_checkpoint_engine(self, method, **options):
        return [
            worker.call(
                "execute_checkpoint_engine", method[rank], **{name: each[rank] for name, each in options.items()}
            )
            for rank, worker in enumerate(self.workers)
        ]

    def all(self, method, *args):
        return results([worker.call(method, *args) for worker in self.workers])

    def apply(self, function, *args):
        """Call a module-level function with each worker."""
        return self.all("apply", function, *args)


class Job:
    """`overrides` are verl's own, and `settings` are the plugin's. `hosts` are the trainer's and the rollouts'."""

    def __init__(self, model, *overrides, ranks=2, rollouts=1, backend="mx_plugins", hosts=(None, None), **settings):
        import verl_workers
        from verl.checkpoint_engine import CheckpointEngineManager

        overrides = [*ON_A_CPU, f"actor_rollout_ref.model.path={model}", f"{BACKEND}={backend}", *overrides]
        overrides += [f"{SETTINGS}.{backend}.{name}='{value}'" for name, value in settings.items()]
        self._config = verl_workers.configuration(*overrides)
        self._hosts = hosts
        port = free_port()
        actors = [
            Worker(verl_workers.Actor, self._config, rank_environment(rank, ranks, port), hosts[0])
            for rank in range(ranks)
        ]
        self.actors = Group(actors)
        self.rollouts = Group([])
        engine_config = verl_workers.omega_conf_to_dataclass(self._config.rollout.checkpoint_engine)
        self.manager = CheckpointEngineManager(engine_config, self.actors, [])
        try:
            for _ in range(rollouts):
                self.add_rollout()
            results(actors)
        except BaseException:
            self.close()
            raise

    def add_rollout(self):
        import verl_workers

        worker = Worker(verl_workers.Rollout, self._config, rank_environment(0, 1, 1), self._hosts[1])
        self.rollouts = Group([*self.rollouts.workers, worker])
        self.manager.add_replicas([AsyncMock(workers=[worker])])
        results([worker])

    def sync(self, step):
        """Returns the metrics that verl's trainer would log."""
        from verl.checkpoint_engine import base

        with patch.multiple(base, ray=SimpleNamespace(get=results), RayWorkerGroup=Group):
            return self.manager.update_weights(step)

    def close(self):
        for worker in (*self.actors.workers, *self.rollouts.workers):
            worker.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def assert_synced(job, dtype=torch.bfloat16):
    """Every rollout worker has verl's own stream, bit for bit once that is cast. Returns the stream."""
    gathered, sent = job.actors.all("gathered")[0]
    assert sent or job.actors.world_size == 1, "verl's own gathers went uncounted"
    expected = {name: each.to(dtype) if dtype and each.is_floating_point() else each for name, each in gathered.items()}
    for received in job.rollouts.all("received"):
        assert not (wrong := differences(received, expected)), wrong
    return expected


def follow_training(job, dtype=torch.bfloat16, bind_bytes=0):
    """Sync the starting weights and two trained ones. Only binding may use the job's collectives, for `bind_bytes`."""
    job.actors.all("count_collectives")
    last = None
    for step in range(3):
        if step:
            job.actors.all("train")
        assert job.sync(step)["mx/version"] == step + 1
        for sent in job.actors.all("count_collectives"):
            assert sent.total() <= (0 if step else bind_bytes), sent
        weights = assert_synced(job, dtype)
        assert last is None or differences(weights, last), "training changed nothing"
        last = weights


def change_engine(actor, name, value):
    setattr(actor.engine, name, value)


def drive_with(launcher, tmp_path_factory, function, model, *args):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return launcher.run(1, function, str(folder), *args)[0]
