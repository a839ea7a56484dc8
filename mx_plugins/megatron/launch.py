"""Running a Bridge recipe with publishing on, with no script to edit."""

import argparse
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from megatron.bridge import recipes
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

from mx_plugins.config import PublishConfig
from mx_plugins.errors import ConfigError, suggestion
from mx_plugins.megatron.callback import PublishCallback
from mx_plugins.megatron.container import enable


def get_args(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="torchrun -m mx_plugins.megatron", description=__doc__)
    parser.add_argument("--recipe", required=True, help="a stock recipe's name, or module:function")
    parser.add_argument("--step", default="megatron.bridge.training.gpt_step:forward_step", help="module:function")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as mx.every_n_steps=2")
    return parser.parse_intermixed_args(arguments)


def _find(name: str) -> Any:
    if ":" not in name:
        if not callable(getattr(recipes, name, None)):
            raise ConfigError(f"Bridge has no recipe {name!r}{suggestion(name, dir(recipes))}")
        return getattr(recipes, name)
    try:
        return resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise ConfigError(f"cannot load {name!r}: {error}") from error


def main(args: argparse.Namespace) -> None:
    # Bridge only warns of an unknown `+mx.name`, and does not suggest one.
    keys = (override.partition("=")[0].lstrip("+~").strip() for override in args.overrides)
    PublishConfig.check_names(key.removeprefix("mx.") for key in keys if key.startswith("mx."))
    cfg = process_config_with_overrides(enable(_find(args.recipe)()), cli_overrides=args.overrides)
    tuning = cfg.peft is not None or any(word in args.recipe for word in ("_sft", "_finetune"))
    (finetune if tuning else pretrain)(cfg, _find(args.step), callbacks=[PublishCallback()])
