"""A tiny job for Hugging Face's Trainer, and the checkpoints that the Trainer itself saves."""

import os
import random
from itertools import pairwise
from unittest.mock import patch

import peft
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.distributed import DistributedConfig

from mx_plugins.testing.tiny import LLAMA, WORDS, counting, differences
from mx_plugins.testing.transformers import allow_fsdp_on_cpu
from mx_plugins.transformers import PublishCallback

ARGUMENTS = {
    "max_steps": 3,
    "learning_rate": 3e-3,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 2,
    "save_steps": 1,
    "logging_steps": 1,
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
"""Trained as fused tensors, and saved one expert at a time."""


def save_base(folder, **changes):
    """The checkpoint that a job starts from. Its dropout shows any use of the random generator in the losses."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**LLAMA | {"dtype": "float32", "attention_dropout": 0.1} | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    return folder / "base"


def rows(count=64):
    starts = random.Random(0).choices(range(WORDS), k=count)
    return [{"input_ids": counting(start, 8), "labels": counting(start, 8)} for start in starts]


def make_trainer(folder, *callbacks, lora=None, parallel=None, optimizer=None, **arguments):
    """It starts from `folder/base`, and saves into `folder`."""
    if os.environ["WORLD_SIZE"] == "1":
        os.environ.pop("LOCAL_RANK", None)  # Or the Trainer would make a DDP job of one rank.
    args = TrainingArguments(**ARGUMENTS | {"output_dir": str(folder)} | arguments)
    if args.fsdp or parallel:
        allow_fsdp_on_cpu(args)
    set_seed(0)
    with patch("torch._C._get_accelerator", lambda: torch.device("cpu")):  # A CUDA build names CUDA even without one.
        distributed = parallel and DistributedConfig(**parallel)
        model = AutoModelForCausalLM.from_pretrained(folder / "base", distributed_config=distributed)
    if lora is not None:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **lora))
    return Trainer(
        model,
        args,
        train_dataset=rows(),
        eval_dataset=rows(4),
        callbacks=list(callbacks),
        optimizer_cls_and_kwargs=optimizer and (optimizer, {}),
    )


def losses(trainer):
    return [entry["loss"].hex() for entry in trainer.state.log_history if "loss" in entry]


def saved(folder, step):
    """The Trainer's checkpoint of a step; 0 is the start. PEFT merges one that holds only an adapter."""
    checkpoint = folder / (f"checkpoint-{step}" if step else "base")
    if not (checkpoint / "adapter_config.json").exists():
        return load_file(checkpoint / "model.safetensors")
    base = AutoModelForCausalLM.from_pretrained(folder / "base")
    return peft.PeftModel.from_pretrained(base, checkpoint).merge_and_unload().state_dict()


def assert_saved(versions, folder, steps, *, merged=False):
    """Each step is what the Trainer saved, and training moved the weights between them."""
    for step in steps:
        if merged:
            torch.testing.assert_close(dict(versions[step].tensors), saved(folder, step), rtol=2**-23, atol=1e-9)
        else:
            assert differences(versions[step].tensors, saved(folder, step)) == []
    for earlier, later in pairwise(steps):
        assert differences(versions[earlier].tensors, versions[later].tensors)


def train_off_and_on(folder, settings, options):
    """Returns the losses without the callback and with it, and the wrappers that the Trainer chose."""
    plain = make_trainer(folder, **options | {"save_strategy": "no"})
    plain.train()
    trainer = make_trainer(folder, PublishCallback(**settings), **options)
    trainer.train()
    return losses(plain), losses(trainer), {type(module).__name__ for module in trainer.model_wrapped.modules()}


class AtStep(TrainerCallback):
    """Calls `action(model=..., control=...)` at the end of one step."""

    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            self.action(model=model, control=control)
