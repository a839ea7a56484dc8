"""A sync through verl's manager and workers, beside its gathered stream over gloo: `python -m benchmarks.verl_sync`.

Two FSDP2 ranks hold fp32 shards, and one rollout worker copies each tensor of the stream into a bf16 model. End to end
is `CheckpointEngineManager.update_weights`; blocked is the slower rank's `update_weights`. Times are medians.
"""

import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from mx_plugins.testing.launch import RankLauncher

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from verl_job import Job

MODELS = {
    "135M": {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152},
    "360M": {"num_hidden_layers": 32, "hidden_size": 960, "intermediate_size": 2560, "vocab_size": 49152},
}
HEADS = {"135M": (9, 3), "360M": (15, 5)}
"""The shapes of SmolLM2."""
WARM_UP = 2
ROUNDS = 3


@torch.no_grad()
def save_model(size, folder):
    heads, kv_heads = HEADS[size]
    config = LlamaConfig(
        **MODELS[size], num_attention_heads=heads, num_key_value_heads=kv_heads, tie_word_embeddings=True
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.copy_(torch.rand(parameter.shape[-1]) + torch.rand(*parameter.shape[:-1], 1))
    model.save_pretrained(folder)


def serve(rollout):
    """As a server loads it: a tied head is passed over."""
    weights = {}

    def install(name, tensor):
        if name == "lm_head.weight":
            return None
        if name not in weights:
            weights[name] = torch.empty_like(tensor, dtype=torch.bfloat16)
        return weights[name].copy_(tensor)

    rollout.server_adapter.keep = install


def checksums(rollout):
    held = rollout.received().items()
    return {name: zlib.crc32(each.view(torch.uint8).numpy()) for name, each in held if each is not None}


@torch.no_grad()
def step(actor):
    for parameter in actor.engine.module.parameters():
        parameter.to_local().mul_(1.01)


def blocked(actor):
    return actor.blocked


def measure(folder, options):
    ends = []
    blocks = []
    with Job(folder, "actor_rollout_ref.actor.strategy=fsdp2", **options) as job:
        job.rollouts.apply(serve)
        for number in range(WARM_UP + ROUNDS):
            job.actors.apply(step)
            started = time.perf_counter()
            job.sync(number)
            ends.append(time.perf_counter() - started)
            blocks.append(max(job.actors.apply(blocked)))
        return statistics.median(ends[WARM_UP:]), statistics.median(blocks[WARM_UP:]), job.rollouts.apply(checksums)


def report(sizes=tuple(MODELS)):
    print("| Model | Backend | End to end, ms | Times as fast | Blocked, ms | Share of gloo's |\n" + "|---" * 6 + "|")
    with RankLauncher("benchmarks.verl_sync", "verl_workers", "benchmarks.verl_gloo") as launcher:
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                save_model(size, folder)
                backends = {
                    "verl's stream over gloo": {"backend": "gloo", "folder": folder},
                    "`mx_plugins`": {},
                }
                if size == "135M":  # The same bytes as verl sends.
                    backends["`mx_plugins`, `dtype=float32`"] = {"dtype": "float32"}
                rows = {title: launcher.run(1, measure, folder, options)[0] for title, options in backends.items()}
            peer_end, peer_block, expected = next(iter(rows.values()))
            for title, (end, block, sums) in rows.items():
                assert sums == expected, f"{title} installed other weights"
                cells = f"{1e3 * end:.0f} | {peer_end / end:.1f} | {1e3 * block:.0f} | {block / peer_block:.0%}"
                print(f"| {size} | {title} | {cells} |", flush=True)


if __name__ == "__main__":
    from benchmarks import verl_sync  # Under this name, the launcher's processes can find its functions.

    verl_sync.report(sys.argv[1:] or tuple(MODELS))
