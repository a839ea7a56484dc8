"""`PublishCallback` in Hugging Face's real Trainer. The oracle is the checkpoint that the Trainer saves."""

from itertools import pairwise

import pytest
import torch
from support import follow_job, on_policy, published_steps
from trainer_jobs import EXPERTS, losses, make_trainer, save_base, saved

from mx_plugins.testing.launch import RankLauncher
from mx_plugins.testing.tiny import differences
from mx_plugins.transformers import PublishCallback


@pytest.fixture(scope="module")
def ranks():
    models = ("transformers.models.llama.modeling_llama", "transformers.models.qwen3_moe.modeling_qwen3_moe")
    with RankLauncher(__name__, *models, "mx_plugins.transport.nixl") as launcher:
        yield launcher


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


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}
ACCUMULATING = {"gradient_accumulation_steps": 2}
FSDP2 = {"fsdp": True}
TIED = {"tie_word_embeddings": True}
JOBS = {  # Ranks, a class that proves the wrapping, changes to the model, and the job's options.
    "one process": (1, "LlamaForCausalLM", TIED, ACCUMULATING | EVALUATING),
    "one process, bf16 experts": (1, "Qwen3MoeForCausalLM", EXPERTS | {"dtype": "bfloat16"}, {}),
    "one process, LoRA": (1, "LoraModel", {}, {"lora": {"modules_to_save": ["lm_head"]}}),
    "DDP": (2, "DistributedDataParallel", TIED, ACCUMULATING | {"bf16": True}),
    "DDP, LoRA": (2, "DistributedDataParallel", {}, ACCUMULATING | {"lora": {}}),
    "FSDP2": (2, "FSDPLlamaDecoderLayer", TIED, FSDP2 | ACCUMULATING | EVALUATING | {"bf16": True}),
    "FSDP2, experts": (2, "FSDPQwen3MoeDecoderLayer", EXPERTS, FSDP2),
    "FSDP2, LoRA": (2, "FSDPLlamaDecoderLayer", {}, FSDP2 | ACCUMULATING | {"lora": {}}),
}


@pytest.mark.parametrize("job", JOBS)
def test_every_step_is_the_trainers_checkpoint_and_the_losses_do_not_change(ranks, url, tmp_path, job):
    count, wrapper, changes, options = JOBS[job]
    save_base(tmp_path, **changes)
    training = ranks.start(count, train_off_and_on, tmp_path, on_policy(url, verify=True), options)
    versions = follow_job(training, url)
    assert published_steps(url) == [0, 1, 2, 3]
    assert_saved(versions, tmp_path, [0, 1, 2, 3], merged="lora" in options)
    for off, on, classes in training.result():
        assert off == on and len(on) == 3
        assert wrapper in classes
