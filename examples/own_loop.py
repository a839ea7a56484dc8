"""Fine-tune a Hugging Face model under FSDP2 in a plain loop, and publish every step.

It is on-policy, so it waits for a reader: start examples/rollout_worker.py beside it.

torchrun --nproc_per_node=2 examples/own_loop.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from mx_plugins import PublishConfig, Publisher


def get_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a model id or folder")
    parser.add_argument("--server-url", help="host:port; by default rank 0 hosts the control plane")
    parser.add_argument("--text", default="The capital of France is a closely kept secret.")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--max-lag-steps", type=int, default=0, help="0 waits for a reader at every step")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    dist.init_process_group()
    model = fully_shard(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text, return_tensors="pt").input_ids.to(model.device)
    config = PublishConfig(
        model_name="policy", server_url=args.server_url, dtype="bfloat16", max_lag_steps=args.max_lag_steps
    )
    with Publisher(config) as publisher:
        publisher.bind(model)
        for step in range(1, args.steps + 1):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            publisher.publish(step)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(get_args())
