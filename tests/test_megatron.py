"""The real Bridge `pretrain`, against `export_hf_weights` after real optimizer steps."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import (
    assert_exported,
    control,
    follow_job,
    on_policy,
    pretrained,
    published_steps,
    torchrun,
    train_megatron,
)

from mx_plugins.protocol import runs
from mx_plugins.testing.tiny import TinyJob, differences, load_export, load_losses

TP, PP, EP = (f"model.{name}_model_parallel_size" for name in ("tensor", "pipeline", "expert"))
OVERLAP = {"ddp.overlap_param_gather": True, "ddp.overlap_grad_reduce": True, "ddp.bucket_size": 30_000}
NO_OVERLAP = {"ddp.overlap_param_gather": False}
SYNC = ("forcing the parameter sync",)
MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "head_dim": 16,
}
TRAINED = {
    "tp2": (2, {TP: 2}, {}),
    "dp2 without overlap": (2, NO_OVERLAP, {}),
    "dp3 with ranges that cut rows": (
        3,
        OVERLAP | {"train.global_batch_size": 6},
        {"hidden_size": 120, "head_dim": 16},
    ),
    "virtual pp": (2, {PP: 2, "model.virtual_pipeline_model_parallel_size": 2}, {"num_hidden_layers": 4}),
    "one kv head at tp2": (2, {TP: 2}, {"num_attention_heads": 4, "num_key_value_heads": 1}),
    "a rank of padding": (
        2,
        {TP: 2, "model.should_pad_vocab": True, "model.make_vocab_size_divisible_by": 128},
        {"vocab_size": 100},
    ),
    "tied at pp3": (3, {PP: 3}, {"num_hidden_layers": 3, "tie_word_embeddings": True}),
    "four experts at ep2": (4, OVERLAP | {EP: 2}, MOE),
    "expert tp": (2, {"model.expert_tensor_parallel_size": 2}, MOE),
    "megatron-fsdp": (
        2,
        {
            "ddp.use_megatron_fsdp": True,
            "ddp.data_parallel_sharding_strategy": "optim_grads_params",
            "checkpoint.ckpt_format": "fsdp_dtensor",
        },
        {},
    ),
    "fsdp2": (
        2,
        NO_OVERLAP
        | {
            "dist.use_torch_fsdp2": True,
            "optimizer.use_distributed_optimizer": False,
            "ddp.use_distributed_optimizer": False,
        },
        {},
    ),
}


@pytest.mark.parametrize("case", TRAINED)
def test_each_layout_is_exact_with_no_collective(megatron, url, tmp_path, case):
    ranks, changes, hf_config = TRAINED[case]
    TinyJob(
        changes=changes, hf_config=hf_config, steps=3, mx=on_policy(url, verify=True, rollout_tp=2), export_steps=[0, 3]
    ).write(tmp_path)
    job = megatron.start(ranks, train_megatron, tmp_path)
    versions = follow_job(job, url)
    assert_exported(versions, tmp_path, [0, 3], torch.bfloat16 if case == "megatron-fsdp" else None)
    assert job.result() == [()] * ranks
    assert {tensor.dtype for tensor in versions[3].tensors.values()} == {torch.bfloat16}
    assert len(versions[3].tensors["lm_head.weight"]) == hf_config.get("vocab_size", 256)
    assert "num_experts" not in hf_config or "model.layers.1.mlp.experts.3.up_proj.weight" in versions[3].tensors


@pytest.mark.slow
def test_eight_ranks_under_torchrun_are_exact_and_train_the_same(megatron, url, tmp_path):
    on, off, changes = tmp_path / "on", tmp_path / "off", OVERLAP | {TP: 2, PP: 2}
    TinyJob(changes=changes, steps=3, mx=on_policy(url), export_steps=[2, 3]).write(on)
    TinyJob(changes=changes, steps=3).write(off)
    assert_exported(torchrun(8, on, url, "-m", "mx_plugins.testing.megatron.recipe"), on, [2, 3])
    megatron.run(8, train_megatron, off)
    assert load_losses(on) == load_losses(off)
    assert len(set(load_losses(on)["losses-7.txt"])) == 3


@pytest.mark.slow
def test_a_tied_head_on_the_last_stage_passes_the_audit_under_the_overlapped_gather(megatron, url, tmp_path):
    mx = on_policy(url, every_n_steps=3, max_lag_steps=2)
    job = TinyJob(changes=OVERLAP | {PP: 2}, hf_config={"tie_word_embeddings": True}, steps=3, mx=mx, export_steps=[3])
    job.write(tmp_path)
    assert_exported(follow_job(megatron.start(4, train_megatron, tmp_path), url), tmp_path, [3])


def test_mirror_forces_the_sync_and_trains_the_same(megatron, url, tmp_path):
    on, off = tmp_path / "on", tmp_path / "off"
    TinyJob(changes=OVERLAP, steps=4, mx=on_policy(url, replicas="mirror"), export_steps=[3]).write(on)
    TinyJob(changes=OVERLAP, steps=4).write(off)
    job = megatron.start(2, train_megatron, on)
    assert_exported(follow_job(job, url), on, [3])
    assert job.result() == [SYNC] * 2
    megatron.run(2, train_megatron, off)
    assert load_losses(on) == load_losses(off) != {}


def count_gathers(folder):
    """Train, and return how many parameter gathers each step started by itself, and how many were forced."""
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Buckets

    from mx_plugins.testing.megatron import recipe

    own, forced, start = [0], [], Buckets.start_param_sync

    def start_param_sync(buckets, force_sync=False):
        forced.append(force_sync)
        own[-1] += not force_sync
        return start(buckets, force_sync)

    Buckets.start_param_sync = start_param_sync
    recipe.Recorder._export = lambda *_: own.append(0)
    train_megatron(folder)
    return own[1:-1], sum(forced)


EARLY_GATHER = {
    PP: 2,
    "model.virtual_pipeline_model_parallel_size": 2,
    "optimizer.overlap_param_gather_with_optimizer_step": True,
}


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(2, {}), pytest.param(4, EARLY_GATHER, marks=pytest.mark.slow)],
    ids=["in the forward pass", "with the optimizer step"],
)
@pytest.mark.slow
def test_forced_syncs_leave_every_step_its_own_gathers_and_its_loss(megatron, url, tmp_path, ranks, changes):
    def train(name, settings):
        mx = settings and {"model_name": name, "server_url": url, "on_error": "raise"} | settings
        job = TinyJob(changes=OVERLAP | changes, hf_config={"num_hidden_layers": 4}, steps=5, mx=mx)
        job.write(tmp_path / name)
        return *megatron.run(ranks, count_gathers, tmp_path / name)[0], load_losses(tmp_path / name)

    gathers, forced, losses = train("off", None)
    assert len(gathers) == 5 and all(gathers[1:]) and losses
    causes = {
        "audit": {"every_n_steps": 3},
        "verify": {"every_n_steps": 3, "audit": False, "verify": True},
        "publish": {"every_n_steps": 2, "audit": False, "replicas": "mirror"},
    }
    for cause, settings in causes.items():
        gathers_on, forced_on, losses_on = train(cause, settings)
        assert forced_on > forced, cause
        assert (gathers_on, losses_on) == (gathers, losses), cause


def change_after_the_first_step(cfg):
    from megatron.bridge.peft.lora_layers import LoRALinear

    from mx_plugins.testing.megatron import recipe

    def change(_, context, step):
        if step == 1:
            (mlp, *_) = [module for module in context.model[0].modules() if hasattr(module, "linear_fc2")]
            mlp.linear_fc1.weight = torch.nn.Parameter(torch.zeros(mlp.linear_fc1.weight.shape))
            mlp.linear_fc2 = LoRALinear(mlp.linear_fc2, torch.nn.Identity())

    recipe.Recorder._export = change


@pytest.mark.parametrize("case", ["dp2 without overlap", "megatron-fsdp", "fsdp2"])
def test_a_change_under_any_wrapper_stops_publishing(megatron, url, tmp_path, case):
    mx = {"model_name": "m", "server_url": url, "on_error": "raise", "every_n_steps": 0}
    TinyJob(changes=TRAINED[case][1], steps=1, mx=mx).write(tmp_path)
    changes = r"added \S+linear_fc2.to_wrap.weight; removed \S+linear_fc2.weight; replaced \S+linear_fc1.weight"
    with pytest.raises(RuntimeError, match=rf"the model changed after bind \({changes}\)"):
        megatron.run(2, train_megatron, tmp_path, change_after_the_first_step)
    assert published_steps(url) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["megatron-fsdp", "fsdp2"])
def test_what_an_evaluation_leaves_gathered_is_no_change(megatron, url, tmp_path, case):
    changes = TRAINED[case][1] | {"validation.eval_iters": 1, "validation.eval_interval": 1}
    mx = on_policy(url, every_n_steps=0, max_lag_steps=None, verify=True)
    TinyJob(changes=changes, steps=2, mx=mx).write(tmp_path)
    megatron.run(2, train_megatron, tmp_path)
    assert published_steps(url) == [0, 2]


def add_hook(cfg, change):
    def hook(chunks):
        with torch.no_grad():
            for chunk in chunks:
                change(chunk)
        return chunks

    cfg.model.post_wrap_hooks.append(hook)


def randomise_adapters(cfg):
    def randomise(chunk):
        for name, parameter in chunk.named_parameters():
            if "linear_out" in name:
                parameter.normal_(
                    std=0.05, generator=torch.Generator(parameter.device).manual_seed(int(os.environ["RANK"]) % 2)
                )

    add_hook(cfg, randomise)


def test_lora_is_merged_within_one_unit_in_the_last_place(megatron, url, tmp_path):
    base = pretrained(tmp_path)
    TinyJob(
        pretrained=base, lora=True, changes=OVERLAP | {TP: 2}, mx=on_policy(url, verify=True), export_steps=[2]
    ).write(tmp_path)
    job = megatron.start(4, train_megatron, tmp_path, randomise_adapters)
    pulled, export, frozen = (
        follow_job(job, url)[2].tensors,
        load_export(tmp_path, 2),
        load_file(Path(base, "model.safetensors")),
    )
    assert job.result()[0] == (*SYNC, "gathering LoRA adapters")
    assert pulled.keys() == export.keys()
    for name, tensor in export.items():
        assert (pulled[name].view(torch.int16).int() - tensor.view(torch.int16)).abs().max() <= 1, name
    assert differences(pulled, frozen) == sorted(name for name in frozen if "_proj" in name)


def train_without_the_package(folder):
    """Resume, then export the checkpoint, in a process where importing anything of ours fails."""
    from megatron.bridge import AutoBridge
    from megatron.bridge.training.utils.checkpoint_utils import read_run_config

    from mx_plugins.testing.megatron import recipe

    os.chdir(folder)
    cfg = recipe.tiny()
    sys.modules.update(dict.fromkeys([name for name in sys.modules if name.startswith("mx_plugins")]))
    assert "mx" not in read_run_config("checkpoints/iter_0000006/run_config.yaml")
    recipe.train(cfg)
    AutoBridge.from_hf_pretrained("base").export_ckpt("checkpoints/iter_0000006", "exported", show_progress=False)


def test_checkpoints_are_published_resume_under_their_step_and_do_not_need_the_plugin(megatron, url, tmp_path):
    pretrained(tmp_path)
    settings = {"server_url": url, "every_n_steps": 0, "on_checkpoint": True}
    TinyJob(steps=5, checkpoint_every=2, changes=OVERLAP, mx=settings, export_steps=[5]).write(tmp_path)
    megatron.run(2, train_megatron, tmp_path)
    assert published_steps(url, "assets") == [0, 2, 4, 5]
    with control(url, "assets") as client:
        version = client.version(runs.version_id("assets", runs.newest_run(client).run_id, 1))
        assert all(slot.startswith("megatron:partition:") for slot in version.expected_source_slots)

    TinyJob(steps=6, checkpoint_every=2, changes=OVERLAP, mx=on_policy(url)).write(tmp_path)
    versions = follow_job(megatron.start(2, train_megatron, tmp_path), url)
    assert published_steps(url) == [5, 6]
    assert_exported(versions, tmp_path, [5])

    assert subprocess.run(["grep", "-r", "mx_plugins", tmp_path / "checkpoints"]).returncode == 1
    TinyJob(steps=7, checkpoint_every=2, changes={"checkpoint.load_optim": False}, export_steps=[6]).write(tmp_path)
    megatron.run(1, train_without_the_package, tmp_path)
    assert_exported(versions, tmp_path, [6])
    assert differences(versions[6].tensors, load_file(tmp_path / "exported/model.safetensors")) == []


def launch(folder, *arguments):
    from mx_plugins.megatron.launch import get_args, main

    os.chdir(folder)
    main(get_args(["--recipe", "mx_plugins.testing.megatron.recipe:tiny", *arguments]))


def test_the_launcher_takes_a_recipe_and_overrides(megatron, url, tmp_path):
    TinyJob().write(tmp_path)
    overrides = ("mx.model_name=m", f"mx.server_url={url}", "mx.every_n_steps=2", "train.train_iters=5")
    megatron.run(1, launch, tmp_path, *overrides)
    assert published_steps(url) == [0, 2, 4, 5]
    megatron.run(1, launch, tmp_path, "mx.enabled=false", "mx.model_name=off", f"mx.server_url={url}")
    with control(url, "off") as client:
        assert runs.newest_run(client) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mx.every_n_steps=often"], "setting every_n_steps='often' is not valid"),
        (["+mx.every_n_step=2"], "did you mean 'every_n_steps'"),
        (["mx.on_checkpoint=true", "checkpoint.async_save=true"], "cannot work with checkpoint.async_save"),
        (
            ["--recipe", "llama32_1b_pretrain"],
            "no recipe 'llama32_1b_pretrain'; did you mean 'llama32_1b_pretrain_config'",
        ),
    ],
)
def test_bad_launches_stop_at_the_start(megatron, tmp_path, arguments, message):
    TinyJob().write(tmp_path)
    with pytest.raises(RuntimeError, match=message):
        megatron.run(1, launch, tmp_path, *arguments)


def forget_the_callback(folder):
    import pickle

    from mx_plugins.testing.megatron import recipe

    os.chdir(folder)
    cfg = pickle.loads(pickle.dumps(recipe.tiny()))
    recipe.pretrain(cfg, recipe.forward_step, callbacks=[recipe.Recorder()])


def test_an_enabled_config_without_the_callback_fails_loudly(megatron, tmp_path):
    TinyJob(mx={}).write(tmp_path)
    with pytest.raises(RuntimeError, match=r"nothing would be published: pass callbacks=\["):
        megatron.run(1, forget_the_callback, tmp_path)
    assert not load_losses(tmp_path)


def reuse_gradient_buffer(cfg):
    """A CPU cannot train with this flag, so it is only shown to the plugin."""
    from mx_plugins.megatron import model

    real = model.fresh_ranges

    def fresh_ranges(optimizer):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(optimizer.chained_optimizers[0].ddp_config, "reuse_grad_buf_for_mxfp8_param_ag", True)
            return real(optimizer)

    model.fresh_ranges = fresh_ranges


def allow_few_boxes(cfg):
    from mx_plugins.megatron import model

    model.MOST_BOXES = 10


@pytest.mark.parametrize("prepare", [reuse_gradient_buffer, allow_few_boxes])
def test_where_the_owned_ranges_may_be_stale_or_are_too_many_the_sync_is_forced(megatron, url, tmp_path, prepare):
    TinyJob(changes=OVERLAP, steps=3, mx=on_policy(url), export_steps=[3]).write(tmp_path)
    job = megatron.start(2, train_megatron, tmp_path, prepare)
    assert_exported(follow_job(job, url), tmp_path, [3])
    assert job.result() == [SYNC] * 2


def test_the_launcher_runs_a_peft_recipe_through_finetune(megatron, url, tmp_path):
    TinyJob(pretrained=pretrained(tmp_path), lora=True).write(tmp_path)
    megatron.run(1, launch, tmp_path, "mx.model_name=m", f"mx.server_url={url}", "mx.verify=true")
    assert published_steps(url) == [0, 1, 2]


def test_the_launcher_runs_a_stock_recipe_by_name(megatron, url, tmp_path):
    model = "meta-llama/Llama-3.2-1B"  # A folder of that name stands in for the hub.
    TinyJob(hf_config={"tie_word_embeddings": True}).write(tmp_path)
    shutil.copytree(tmp_path / "assets", tmp_path / model)
    fusions = (
        "apply_rope",
        "bias_activation",
        "bias_dropout",
        "cross_entropy_loss",
        "gradient_accumulation",
        "masked_softmax",
    )
    on_cpu = """model.transformer_impl=local model.persist_layer_norm=false model.seq_length=32 dataset.seq_length=32
        dataset.num_workers=0 dataset.pin_memory=false dataset.persistent_workers=false tokenizer.vocab_size=256
        train.train_iters=2 train.global_batch_size=2 scheduler.lr_warmup_iters=0 validation.eval_iters=0
        checkpoint.save=null checkpoint.load=null checkpoint.async_save=false dist.distributed_backend=gloo
        ddp.average_in_collective=false""".split()  # noqa: SIM905
    overrides = [*on_cpu, *(f"model.{name}_fusion=false" for name in fusions), f"mx.server_url={url}", "mx.verify=true"]
    megatron.run(2, launch, tmp_path, "--recipe=llama32_1b_pretrain_config", *overrides)
    assert published_steps(url, model) == [0, 1, 2]
