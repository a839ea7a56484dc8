"""`PublishCallback` in Hugging Face's real Trainer. The oracle is the checkpoint that the Trainer saves."""

import logging
import math
import os
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import peft
import pytest
import torch
from support import follow_job, follow_until, on_policy, pretrained, published_steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainer_jobs import ARGUMENTS, EXPERTS, AtStep, assert_saved, make_trainer, save_base, saved, train_off_and_on
from transformers import AutoModelForCausalLM, TrainerCallback

from mx_plugins import ConfigError, LayoutError, PublishError, Subscriber, WaitTimeout
from mx_plugins.testing.launch import RankLauncher
from mx_plugins.testing.tiny import differences
from mx_plugins.transformers import PublishCallback


@pytest.fixture(scope="module")
def ranks():
    models = ("transformers.models.llama.modeling_llama", "transformers.models.qwen3_moe.modeling_qwen3_moe")
    with RankLauncher(__name__, *models, "mx_plugins.transport.nixl") as launcher:
        yield launcher


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}
ACCUMULATING = {"gradient_accumulation_steps": 2}
FSDP2 = {"fsdp": True}
AT_LOAD = {"save_only_model": True}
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
    "FSDP2, checkpointed": (
        2,
        "FSDPCheckpointWrapper",
        {},
        FSDP2 | {"fsdp_config": {"activation_checkpointing": True}},
    ),
    "loaded with FSDP2": (2, "FSDPLlamaDecoderLayer", TIED, AT_LOAD | {"parallel": {"fsdp_size": 2}}),
    "loaded with TP": (2, "LlamaForCausalLM", {}, AT_LOAD | {"parallel": {"tp_size": 2}}),
    "loaded with EP": (2, "Qwen3MoeForCausalLM", EXPERTS, AT_LOAD | {"parallel": {"tp_size": 2, "ep_size": 2}}),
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


def train(folder, settings, options, resume=None, callbacks=()):
    trainer = make_trainer(folder, *callbacks, PublishCallback(**settings), **options)
    trainer.train(resume and str(folder / resume))
    return trainer.state.log_history


def hosted(url, **settings):
    return {"model_name": "m", "server_url": url, "on_error": "raise", "timeout": 60} | settings


@pytest.mark.parametrize(("count", "options"), [(1, {}), (1, {"lora": {}}), (2, FSDP2)], ids=["one", "LoRA", "FSDP2"])
def test_a_resumed_job_starts_with_its_checkpoint(ranks, url, tmp_path, count, options):
    save_base(tmp_path)
    ranks.run(count, train, tmp_path, {"enabled": False}, options | {"max_steps": 2})
    versions = follow_job(ranks.start(count, train, tmp_path, on_policy(url), options, "checkpoint-2"), url)
    assert published_steps(url) == [2, 3]
    assert_saved(versions, tmp_path, [2, 3], merged="lora" in options)


def train_and_pull_checkpoints(folder, url, options):
    """Returns what a reader gets after each checkpoint."""
    versions = {}

    class Reader(TrainerCallback):
        def on_save(self, args, state, control, **_):
            with Subscriber("m", url) as subscriber:
                versions[state.global_step] = SimpleNamespace(
                    tensors=subscriber.pull(min_step=state.global_step).tensors
                )

    make_trainer(folder, PublishCallback(**hosted(url, every_n_steps=0, on_checkpoint=True)), Reader, **options).train()
    return versions


def test_checkpoints_are_published_after_an_evaluation_has_left_fsdp2_gathered(ranks, url, tmp_path):
    save_base(tmp_path)
    options = FSDP2 | EVALUATING | {"max_steps": 5, "save_steps": 2, "bf16": True}
    versions, _ = ranks.run(2, train_and_pull_checkpoints, tmp_path, url, options)
    assert published_steps(url) == [0, 2, 4, 5]
    assert_saved(versions, tmp_path, [2, 4, 5])


def train_grpo(folder, url):
    """With a KL penalty, TRL turns the adapter off for its reference model in every step."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    options = {"beta": 0.1, "num_generations": 2, "max_completion_length": 4, "bf16": False}
    GRPOTrainer(
        str(folder / "base"),
        reward_funcs=lambda completion_ids, **_: [float(sum(tokens)) for tokens in completion_ids],
        args=GRPOConfig(str(folder), **ARGUMENTS | ACCUMULATING | options),
        train_dataset=Dataset.from_dict({"prompt": ["w1 w2"] * 16}),
        peft_config=peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]),
        callbacks=[PublishCallback(**on_policy(url))],
    ).train()


def test_trls_grpo_publishes_its_checkpoints_with_the_adapter_merged(ranks, url, tmp_path):
    AutoModelForCausalLM.from_pretrained(pretrained(tmp_path), dtype=torch.float32).save_pretrained(tmp_path / "base")
    versions = follow_job(ranks.start(1, train_grpo, tmp_path, url), url)
    assert_saved(versions, tmp_path, [0, 1, 2, 3], merged=True)


def stop(control, **_):
    control.should_training_stop = True


def test_a_job_that_stops_early_ends_with_its_last_step_in_the_dtype_asked_for(ranks, url, tmp_path):
    save_base(tmp_path)
    settings = on_policy(url, every_n_steps=2, max_lag_steps=1, dtype="bf16", keep_fp32="*norm.weight", rollout_tp=2)
    training = ranks.start(1, train, tmp_path, settings, {"max_steps": 9}, None, [AtStep(3, stop)])
    final = follow_job(training, url)[3].tensors
    assert published_steps(url) == [0, 2, 3]
    expected = {name: each if "norm" in name else each.bfloat16() for name, each in saved(tmp_path, 3).items()}
    assert differences(final, expected) == []


def test_in_place_staging_serves_the_live_weights(ranks, url, tmp_path):
    save_base(tmp_path)
    versions = follow_job(ranks.start(2, train, tmp_path, on_policy(url, staging="in_place"), FSDP2), url)
    assert_saved(versions, tmp_path, [0, 1, 2, 3])


FIRST_IS_BEST = EVALUATING | {
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
    "greater_is_better": True,
}


@pytest.mark.parametrize("options", [{}, FSDP2], ids=["DDP", "FSDP2"])
def test_the_best_model_is_published_last_under_its_own_step(ranks, url, tmp_path, options):
    save_base(tmp_path)
    versions = follow_job(ranks.start(2, train, tmp_path, on_policy(url), FIRST_IS_BEST | options), url)
    assert published_steps(url) == [0, 1, 2, 3, 1]
    assert int(versions[1].version_id.rpartition("/")[2]) > int(versions[3].version_id.rpartition("/")[2])
    assert_saved(versions, tmp_path, [1, 3])


def train_without_a_shared_folder(folder, settings):
    output = folder / f"rank{os.environ['RANK']}"
    with patch.object(logging.getLogger("mx_plugins.transformers.callback"), "warning") as warning:
        train(folder, settings, FIRST_IS_BEST | {"output_dir": str(output)})
    return str(warning.call_args)


def test_ranks_that_end_with_different_steps_publish_no_mixture(ranks, url, tmp_path):
    save_base(tmp_path)
    training = ranks.start(2, train_without_a_shared_folder, tmp_path, on_policy(url, on_error="continue"))
    follow_job(training, url)
    assert published_steps(url) == [0, 1, 2, 3]
    assert all("weights of different steps (1, 3)" in warning for warning in training.result())


def test_metrics_reach_the_trainers_loggers_and_its_history(ranks, url, tmp_path):
    base = save_base(tmp_path)
    settings = on_policy(url, model_name=None)
    training = ranks.start(1, train, tmp_path, settings, EVALUATING | {"report_to": "tensorboard"})
    follow_until(training.done, url, model_name=str(base))
    (history,) = training.result()
    assert [entry["mx/version"] for entry in history if "loss" in entry] == [2, 3, 4]
    assert not any("mx/version" in entry for entry in history if "loss" not in entry)
    (run,) = (tmp_path / "runs").iterdir()
    board = EventAccumulator(str(run)).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/mx/version")] == [(1, 2), (2, 3), (3, 4)]
    assert board.Scalars("train/mx/bytes")[0].value == sum(each.nbytes for each in saved(tmp_path, 0).values())


def fail_and_train_again(folder, url):
    """As in a notebook: with the same Trainer, then with a new one. Only `abort` ends the last failed job's run."""

    def fail(**_):
        raise MemoryError

    def served_step():
        with Subscriber("m", url) as subscriber:
            return subscriber.pull(timeout=1).step

    trainer = make_trainer(folder, PublishCallback(**hosted(url, every_n_steps=0)), AtStep(2, fail))
    callback = PublishCallback(**hosted(url, every_n_steps=0))
    for each, resume in ((trainer, None), (trainer, True), (make_trainer(folder, callback, AtStep(2, fail)), None)):
        with pytest.raises(MemoryError):
            each.train(resume)
        assert served_step() == (1 if resume else 0)
    callback.abort()
    with pytest.raises(WaitTimeout):
        served_step()


def test_a_process_can_train_again_after_a_failure(ranks, url, tmp_path):
    save_base(tmp_path)
    ranks.run(1, fail_and_train_again, tmp_path, url)


def train_into_nan(folder, url):
    def spoil(model, **_):
        model.lm_head.weight.data[0, 0] = math.nan

    options = {"save_strategy": "no"}
    history = train(folder, hosted(url, on_error="continue"), options, callbacks=[AtStep(2, spoil)])
    assert history[-1]["step"] == 3
    with pytest.raises(PublishError, match=r"lm_head\.weight"):
        train(folder, hosted(url), options, callbacks=[AtStep(2, spoil)])
    with Subscriber("m", url) as subscriber, pytest.raises(WaitTimeout):
        subscriber.pull(timeout=0.2)


def test_a_failed_publish_stops_the_job_only_if_asked_to(ranks, url, tmp_path):
    save_base(tmp_path)
    ranks.run(1, train_into_nan, tmp_path, url)


class Swapping(torch.optim.SGD):
    """Has the two methods by which the Trainer drives a schedule-free optimizer."""

    def train(self):
        pass

    def eval(self):
        pass


def refuse_at_start(folder, url):
    def assert_refused(trainer, kind, message):
        with pytest.raises(kind, match=message):
            trainer.train()
        assert trainer.state.global_step == 0

    callback = PublishCallback(**hosted(url))
    assert_refused(make_trainer(folder, callback, lora={"use_dora": True}), LayoutError, "DoRA")
    assert_refused(make_trainer(folder, callback, optimizer=Swapping, **EVALUATING), LayoutError, "Swapping swaps")
    nameless = make_trainer(folder, PublishCallback(server_url=url))
    nameless.model.name_or_path = ""
    assert_refused(nameless, ConfigError, "model_name must be set")
    make_trainer(folder, callback, optimizer=Swapping).train()


def test_what_cannot_be_published_is_refused_before_the_first_step(ranks, url, tmp_path):
    save_base(tmp_path)
    ranks.run(1, refuse_at_start, tmp_path, url)
    assert published_steps(url)[-1] == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(PublishCallback, "policy"), "by name"),
        (partial(PublishCallback, every_n_step=2), "did you mean 'every_n_steps'"),
        (partial(PublishCallback, buffers=0), "buffers=0 is not valid"),
        (partial(PublishCallback, staging="in_place"), "max_lag_steps=0"),
        (partial(PublishCallback, keep_fp32=1), "keep_fp32"),
    ],
)
def test_a_bad_setting_is_refused_at_once(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
