"""Train a torchtitan recipe and publish its weights.

torchrun --nproc_per_node=8 examples/train_torchtitan.py --recipe torchtitan_recipes.models.llama3:llama3_8b
"""

import argparse
from pkgutil import resolve_name

import torch.distributed as dist

import mx_plugins


def get_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", required=True, help="module:function")
    parser.add_argument("--model-name", default="policy")
    parser.add_argument("--server-url", help="host:port; by default rank 0 hosts the control plane")
    parser.add_argument("--every-n-steps", type=int, default=1)
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    config = resolve_name(args.recipe)()
    config = mx_plugins.torchtitan.enable(
        config, model_name=args.model_name, server_url=args.server_url, every_n_steps=args.every_n_steps
    )
    trainer = config.build()
    try:
        trainer.train()
    finally:
        trainer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(get_args())
