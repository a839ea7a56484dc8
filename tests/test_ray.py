"""Real Ray actors: the GRPO example, and versions that a driver manages."""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import ray
import torch
import torch.distributed as dist
from socket_transport import SocketTransport
from torch.distributed.tensor import Shard, distribute_tensor

from examples import grpo_on_ray as example
from mx_plugins import ConfigError, Orchestrator, PublishConfig, Publisher, Subscriber
from mx_plugins.transport import registry

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with patch.dict(os.environ, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}"):
        assert example.start_ray(tmp_path_factory.mktemp("home")).address_info["node_ip_address"] == "127.0.0.1"
    yield
    ray.shutdown()


def test_the_example_learns_with_a_lag_of_one_step():
    command = [sys.executable, *example.__doc__.split("\npython ")[1].split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"step (\d+): reward (\S+) .* \[(\d+), (\d+)\], log-prob gap (\S+)", done.stdout)
    steps, rewards, first, second, gaps = zip(*[map(float, row) for row in rows], strict=True)
    assert {step - used for step, *both in zip(steps, first, second, strict=True) for used in both} - {0} == {1}
    assert len(steps) == 100 and rewards[0] < 0.2 and statistics.mean(rewards[-5:]) > 0.8 and max(gaps) < 1e-5


def test_on_policy_it_learns_and_a_killed_actor_rejoins_at_the_newest_version(cluster, url, tmp_path):
    trainers, rollouts = example.start_actors(url, tmp_path, 0)
    rewards, pids = [], []
    for step, (batches, gap) in enumerate(example.loop(trainers, rollouts, 100, 0)):
        assert [batch["step"] for batch in batches] == [step, step] and gap < 1e-5
        rewards.append(batches[0]["reward"])
        pids.append(ray.get(rollouts[0].__ray_call__.remote(lambda _: os.getpid())))
        if step == 20:
            os.kill(pids[-1], 9)
    assert rewards[0] < 0.2 and statistics.mean(rewards[-5:]) > 0.8 and len(set(pids)) == 2


def test_without_pulling_the_reward_stays_flat(cluster, url, tmp_path):
    results = list(example.loop(*example.start_actors(url, tmp_path, 0, False), 100, 0, False))
    assert max(batches[0]["reward"] for batches, _ in results) < 0.2
    assert results[0][1] < 1e-5 and results[-1][1] > 0.1


def weights_at(step):
    return {"w": torch.arange(24.0).view(6, 4) + step}


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, rank, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        self.state = {"w": distribute_tensor(weights_at(0)["w"], dist.init_device_mesh("cpu", (2,)), [Shard(0)])}

    def bind(self, config):
        self.publisher = Publisher(config)
        return self.publisher.bind(self.state)

    def publish(self, step, version_id):
        self.publisher.publish(step, version_id=version_id).wait()
        self.state["w"] += 1

    def close(self):
        self.publisher.close()


@ray.remote(num_cpus=0)
class Rollout:
    def pull(self, url, version_id):
        with Subscriber("m", url) as subscriber:
            return subscriber.pull(version_id=version_id)


@pytest.fixture(scope="module")
def actors(cluster, tmp_path_factory):
    store = tmp_path_factory.mktemp("ranks") / "store"
    return [Trainer.remote(rank, store) for rank in range(2)], Rollout.remote()


@ray.remote(num_cpus=0)
class StockDriver:
    """`ModelExpressControlClient`, with our client's method names."""

    def __init__(self, url):
        from modelexpress_rl import ModelExpressControlClient

        self.client = ModelExpressControlClient.connect(server_url=url)

    def create_version(self, slots, payload="FULL_TENSOR", base=None):
        from modelexpress_rl import WeightPayloadFormat

        fields = {
            "payload_format": WeightPayloadFormat[payload],
            "expected_source_slots": slots,
            "base_version_id": base,
        }
        return self.client.create_weight_version(
            model_name="m", idempotency_key=os.urandom(8).hex(), **fields
        ).version_id

    def release(self, version_id):
        self.client.delete_weight_version(version_id)


@pytest.mark.parametrize("client", ["ours", "stock"])
def test_a_driver_manages_the_versions(actors, plane, client):
    trainers, rollout = actors
    driver = StockDriver.remote(plane.url) if client == "stock" else ray.remote(Orchestrator).remote("m", plane.url)
    config = PublishConfig(model_name="m", server_url=plane.url, buffers=1, timeout=60)
    slots, first = ray.get([trainer.bind.remote(config) for trainer in trainers]), None
    for step in range(3):
        version_id = ray.get(driver.create_version.remote(slots))
        ray.get([trainer.publish.remote(step, version_id) for trainer in trainers])
        weights = ray.get(rollout.pull.remote(plane.url, version_id))
        first = weights.tensors["w"][0, 0] if first is None else first
        assert weights.step == step and torch.equal(weights.tensors["w"], weights_at(first + step)["w"])
        if client == "stock":
            delta = ray.get(driver.create_version.remote(slots, "XOR_DELTA", version_id))
            for call in [trainer.publish.remote(step, delta) for trainer in trainers]:
                with pytest.raises(ConfigError, match="asks for the payload XOR_DELTA"):
                    ray.get(call)
        ray.get(driver.release.remote(version_id))
    ray.get([trainer.close.remote() for trainer in trainers])


def test_a_transport_that_only_the_driver_has_fails_on_the_worker_at_once(actors, url, monkeypatch):
    monkeypatch.setitem(registry._registered, "socket", SocketTransport)
    with pytest.raises(ConfigError, match=r"'socket' cannot be used: it is not registered.*Available: nixl"):
        ray.get(actors[0][0].bind.remote(PublishConfig(model_name="m", server_url=url, transport="socket")), timeout=60)
