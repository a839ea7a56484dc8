"""verl's real workers on a CPU, each of which runs in a process of `verl_job`."""

import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
import verl
from hydra import compose, initialize_config_dir
from torch.distributed.fsdp import _init_utils
from torch.utils._python_dispatch import TorchDispatchMode
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

from mx_plugins.testing.launch import free_port
from mx_plugins.verl import topology

WITH_MEGATRON = "megatron.bridge" in sys.modules
sys.modules["trl"] = None  # verl patches TRL if it is there, and fails on a release as new as this environment's.


class _CpuId(str):
    """verl passes a device's id as a device, and also writes it after `cpu:`."""

    def __format__(self, _):
        return "0"


class Cpu(PlatformCUDA):
    """verl has no platform for a CPU. This one uses the engines that are registered for CUDA."""

    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return _CpuId("cpu")

    def communication_backend_name(self):
        return "gloo"


if not WITH_MEGATRON:  # There, our stand-ins for CUDA do, so that verl's offloading really frees the parameters.
    set_platform(Cpu())
    vars(torch.cpu).update(
        empty_cache=lambda: None, get_device_name=lambda: "CPU", memory_reserved=int, memory_allocated=int
    )
    sys.modules["megatron"] = None
    _init_utils._check_module_states_for_sync_module_states = lambda _: None  # It insists on a GPU.

from verl.checkpoint_engine import CheckpointEngineWorker  # noqa: E402
from verl.utils.config import omega_conf_to_dataclass  # noqa: E402
from verl.workers import engine, engine_workers  # noqa: E402, F401

torch.compile = lambda function, **_: function  # Or each rank would import the compiler, for a loss that is not used.
list(transformers.AutoModelForImageTextToText._model_mapping.keys())  # verl does so in each rank, which takes seconds.
import_module("mx_plugins.verl.actor")
topology.ControlServer = partial(topology.ControlServer, port=free_port())  # Other tests need the default port.


@cache
def configuration(*overrides):
    """verl's own defaults, with overrides as its command line takes them."""
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return compose("ppo_trainer", list(overrides)).actor_rollout_ref


class _Collectives(TorchDispatchMode):
    """Counts the bytes that this thread hands to the job's process groups, by operation."""

    def __init__(self):
        super().__init__()
        self.nbytes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            tensors = [each for each in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(each)]
            self.nbytes[func.__name__] += sum(each.nbytes for each in tensors)
        return func(*args, **(kwargs or {}))


@contextmanager
def collectives():
    with _Collectives() as mode:
        yield mode.nbytes


class Actor(engine_workers.ActorRolloutRefWorker):
    """A trainer rank. It adds only ways to train without data and to look."""

    def __init__(self, config):
        dist.init_process_group("gloo")
        super().__init__(config, "actor")
        with patch.object(engine_workers, "set_numa_affinity"), patch.dict("os.environ", VERL_ENGINE_DEVICE="cuda"):
            self.init_model()
        self.engine = self.actor.engine
        self.counts = False
        self.delay = 0
        self.sent = None
        self.blocked = None

    async def update_weights(self, **options):
        time.sleep(self.delay)
        started = time.perf_counter()
        if self.counts:
            with collectives() as self.sent:
                return await super().update_weights(**options)
        metrics = await super().update_weights(**options)
        self.blocked = time.perf_counter() - started
        return metrics

    def count_collectives(self):
        """Returns those of the last sync."""
        self.counts = True
        return self.sent

    def train(self):
        """One step of verl's optimizer. Returns its gradient norm."""
        with self.engine.train_mode():
            self.engine.optimizer_zero_grad()
            if WITH_MEGATRON:
                self._make_up_gradients()
            else:
                tokens = torch.arange(3, 15)[None] + self.rank
                with torch.autocast("cpu", enabled=self.engine._autocast_dtype != torch.float32):
                    loss = self.engine.module(input_ids=tokens, labels=tokens, use_cache=False).loss
                loss.backward()
            return float(self.engine.optimizer_step())

    def _make_up_gradients(self):
        """verl's Megatron forward pass needs Transformer Engine."""
        for chunk in self.engine.module:
            for parameter in chunk.parameters():
                if parameter.requires_grad:
                    parameter.main_grad.copy_(torch.arange(parameter.numel()).cos().view(parameter.shape))

    def gathered(self):
        """verl's own stream, as the replicas on the trainer's GPUs get it, and the bytes that gathering it took."""
        with collectives() as sent:
            stream, _ = self.engine.get_per_tensor_param(base_sync_done=True)
            tensors = {name: tensor.detach().clone() for name, tensor in stream}
        if self.engine.is_param_offload_enabled:
            self.engine.to("cpu", model=True, optimizer=False, grad=False)
        return tensors, sent

    def apply(self, function, *args):
        return function(self, *args)


class Server:
    """In the place of verl's adapter for vLLM or SGLang. It keeps what `keep` makes of each tensor."""

    def __init__(self):
        self.keep = lambda name, tensor: tensor
        self.tensors = {}

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        self.tensors = {}
        async for name, tensor in weights:
            assert name not in self.tensors
            self.tensors[name] = self.keep(name, tensor)


class Rollout(CheckpointEngineWorker):
    """The worker beside one of an inference server's GPUs."""

    def __init__(self, config):
        if WITH_MEGATRON:
            set_platform(Cpu())
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        super().__init__(omega_conf_to_dataclass(config.rollout), None, Server())

    def received(self):
        return self.server_adapter.tensors

    def apply(self, function, *args):
        return function(self, *args)
