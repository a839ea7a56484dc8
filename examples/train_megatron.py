"""Pretrain a Megatron-Bridge recipe and publish its weights.

torchrun --nproc_per_node=1 examples/train_megatron.py --recipe megatron.bridge.recipes:llama32_1b_pretrain_config
"""

import argparse
from pkgutil import resolve_name

import mx_plugins


def get_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", required=True, help="module:function")
    parser.add_argument("overrides", nargs="*", help="such as mx.every_n_steps=2 or train.train_iters=100")
    return parser.parse_intermixed_args()


def main(args: argparse.Namespace) -> None:
    cfg = resolve_name(args.recipe)()  # First, so that a CPU test recipe can prepare Bridge's import.

    from megatron.bridge.training.gpt_step import forward_step
    from megatron.bridge.training.pretrain import pretrain
    from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

    cfg = mx_plugins.megatron.enable(cfg, model_name="policy")
    cfg = process_config_with_overrides(cfg, cli_overrides=args.overrides)
    pretrain(cfg, forward_step, callbacks=[mx_plugins.megatron.PublishCallback()])


if __name__ == "__main__":
    main(get_args())
