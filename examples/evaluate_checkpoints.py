"""Evaluate every checkpoint of a live job, and then its final weights, however long each takes.

The trainer needs on_checkpoint=True. Start this first, so that even the first checkpoint is kept for it.

torchrun --nproc_per_node=1 examples/evaluate_checkpoints.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mx_plugins import Subscriber


def get_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a model id or folder, for its config and tokenizer")
    parser.add_argument("--model-name", default="policy")
    parser.add_argument("--server-url", help="host:port; by default the trainer's own, on this host")
    parser.add_argument("--text", default="The capital of France is a closely kept secret.", help="to score")
    return parser.parse_args()


@torch.no_grad()
def main(args: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model)).eval()
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text, return_tensors="pt").input_ids
    with Subscriber(args.model_name, args.server_url) as subscriber:
        for weights in subscriber.follow(into=model, checkpoints=True, until_end=True):
            for step in weights.missed_checkpoints:
                print(f"checkpoint {step}: missed")
            kind = "checkpoint" if weights.checkpoint else "final weights"
            print(f"{kind} {weights.step}: loss {model(tokens, labels=tokens).loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main(get_args())
