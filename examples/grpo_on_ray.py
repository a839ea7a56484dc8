"""A GRPO-style loop on Ray: sharded trainer actors publish every step, and rollout actors generate with transformers.

A tiny Llama is given a digit, and is rewarded for counting on from it. It learns that on a CPU in about a minute.

python examples/grpo_on_ray.py --lag 1
"""

import argparse
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps Ray on loopback.

import ray
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from mx_plugins import ControlServer, PublishConfig, Publisher, Subscriber

DIGITS, ANSWER, GROUP = 10, 3, 12
PROBE = torch.arange(DIGITS)[None]
"""Both sides score this text, to show that they have the same weights."""


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": DIGITS, "bos_token_id": None, "eos_token_id": None}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, tie_word_embeddings=True))


def log_probs(model, tokens):
    return model(tokens[:, :-1]).logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self, rank, ranks, store, config):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        self.model = fully_shard(new_model(), mesh=dist.init_device_mesh("cpu", (ranks,)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)
        self.publisher = Publisher(config)
        self.publisher.bind(self.model)

    def publish(self, step):
        self.publisher.publish(step)  # Waits if a rollout actor is more than max_lag_steps behind.
        with torch.no_grad():
            return log_probs(self.model, PROBE)

    def train(self, batch):
        ratio = (log_probs(self.model, batch["tokens"]) - batch["log_probs"]).exp()
        gains = torch.minimum(ratio * batch["advantages"], ratio.clamp(0.8, 1.2) * batch["advantages"])
        (-gains.mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def close(self):
        self.publisher.close()


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
class Rollout:
    def __init__(self, seed, server_url):
        self.model, self.step = new_model().eval(), -1
        torch.manual_seed(seed)
        self.subscriber = Subscriber("policy", server_url, follower=True)
        self.next = None

    def catch_up(self, min_step):
        while self.step < min_step:
            weights = self.next.install() if self.next else self.subscriber.pull(into=self.model, min_step=min_step)
            self.step = weights.step
            self.next = self.subscriber.prefetch(into=self.model, min_step=self.step + 1)  # Read while we generate.

    @torch.no_grad()
    def generate(self, min_step):
        self.catch_up(min_step)
        prompts = torch.arange(DIGITS).repeat_interleave(GROUP)[:, None]
        tokens = self.model.generate(prompts, do_sample=True, max_new_tokens=ANSWER)
        rewards = (tokens[:, 1:] == (tokens[:, :-1] + 1) % DIGITS).float().mean(1).view(DIGITS, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        batch = {"tokens": tokens, "log_probs": log_probs(self.model, tokens), "advantages": advantages.view(-1, 1)}
        return batch | {"reward": rewards.mean().item(), "step": self.step, "probe": log_probs(self.model, PROBE)}

    def close(self):
        self.subscriber.close()


def loop(trainers, rollouts, steps, lag, pulling=True):
    """Yields each step's batches, and the largest gap between a rollout actor's log-probabilities and the trainer's."""
    probes, training = {}, []
    for step in range(steps):
        probes[step] = [trainer.publish.remote(step) for trainer in trainers]
        # With a lag, this runs while the trainers are still busy with the step before.
        batches = ray.get([rollout.generate.remote(max(step - lag, 0) if pulling else -1) for rollout in rollouts])
        ray.get(training + probes[step])
        training = [trainer.train.remote(batch) for trainer, batch in zip(trainers, batches, strict=True)]
        gaps = [batch["probe"] - ray.get(probes[batch["step"] if pulling else step][0]) for batch in batches]
        yield batches, torch.stack(gaps).abs().max().item()
    ray.get([rollout.close.remote() for rollout in rollouts])
    ray.get([trainer.close.remote() for trainer in trainers])


def start_actors(server_url, folder, lag, pulling=True):
    config = PublishConfig(model_name="policy", server_url=server_url, max_lag_steps=lag if pulling else None)
    trainers = [Trainer.remote(rank, 2, Path(folder, "store"), config) for rank in range(2)]
    return trainers, [Rollout.remote(seed, server_url) for seed in (1, 2)]


def start_ray(folder):
    """A local Ray with no telemetry. Without a cluster config at home, it would ask three clouds where it is."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}
    with patch.dict(os.environ, settings, HOME=str(folder), OMP_NUM_THREADS="1"):
        return ray.init("local", include_dashboard=False, object_store_memory=100 << 20)


def get_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lag", type=int, choices=[0, 1], default=0, help="0 is on-policy")
    parser.add_argument("--no-pull", action="store_true", help="leave the rollout actors on their first weights")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, start_ray(folder), ControlServer(port=0) as server:
        actors = start_actors(server.address, folder, args.lag, not args.no_pull)
        for step, (batches, gap) in enumerate(loop(*actors, args.steps, args.lag, not args.no_pull)):
            reward = sum(batch["reward"] for batch in batches) / len(batches)
            used = [batch["step"] for batch in batches]
            print(
                f"step {step}: reward {reward:.2f} from the weights of steps {used}, log-prob gap {gap:.0e}", flush=True
            )


if __name__ == "__main__":
    main(get_args())
