"""verl's Megatron-Bridge trainer, driven by its own manager and compared with its own gathered stream."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from tiny_models import tiny
from verl_job import MEGATRON, Job, WorkerError, assert_synced, change_engine, drive_with, follow_training

from mx_plugins.testing.launch import RankLauncher

pytestmark = pytest.mark.slow

ENGINE = "actor_rollout_ref.actor.megatron"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 256}


@pytest.fixture(scope="module", params=["verl-pins", None], ids=["bridge-0.5", "bridge-0.8"])
def drive(request, tmp_path_factory):
    """Runs `function(model_folder, *args)` as a job's driver, with the Megatron that verl is made for, or with ours."""
    overlays = [Path(sys.prefix, request.param)] if request.param else []
    if not all(overlay.is_dir() for overlay in overlays):
        pytest.skip("Megatron-Bridge 0.5 is not installed; scripts/test installs it")
    with RankLauncher("verl_megatron", __name__, path=list(map(str, overlays))) as launcher:
        yield partial(drive_with, launcher, tmp_path_factory)


def freed(actor):
    return [not each.untyped_storage().nbytes() for chunk in actor.engine.module for each in chunk.parameters()]


def train(folder, overrides):
    with Job(folder, *MEGATRON, *overrides) as job:
        follow_training(job, dtype=None, bind_bytes=4000)  # Bridge exchanges the names of the parameters.
        job.sync(3)
        return job.actors.apply(freed)[0]


@pytest.mark.parametrize(
    ("family", "changes", "overrides"),
    [
        ("Llama", {}, [f"{ENGINE}.tensor_model_parallel_size=2", f"{ENGINE}.param_offload=true"]),
        ("Qwen3", {"tie_word_embeddings": True, "head_dim": 8}, [f"{ENGINE}.pipeline_model_parallel_size=2"]),
        ("Qwen3Moe", {"num_experts": 4, "head_dim": 8}, [f"{ENGINE}.expert_model_parallel_size=2"]),
    ],
    ids=["tp-offloaded", "pp-tied", "ep"],
)
def test_the_rollout_gets_verls_own_stream_and_nothing_is_gathered(drive, family, changes, overrides):
    assert set(drive(train, tiny(family, **SIZES | changes), overrides)) == {"param_offload" in overrides[-1]}


def gather_parameters(actor):
    """As the next forward pass would. Until then, verl's own stream is partly a step old."""
    for chunk in actor.engine.module:
        chunk.start_param_sync(force_sync=True)


def train_with_a_late_gather(folder):
    late = [f"+{ENGINE}.override_ddp_config.{name}=true" for name in ("overlap_param_gather", "overlap_grad_reduce")]
    with Job(folder, *MEGATRON, *late, audit=False) as job:
        job.sync(0)
        job.actors.all("count_collectives")
        job.actors.all("train")
        job.sync(1)
        assert not any(job.actors.all("count_collectives"))
        with pytest.raises(AssertionError, match="weight"):
            assert_synced(job, dtype=None)
        job.actors.apply(gather_parameters)
        assert_synced(job, dtype=None)


def test_under_overlap_param_gather_each_rank_serves_what_it_has_just_updated(drive):
    drive(train_with_a_late_gather, tiny(**SIZES))


def set_merge(actor):
    actor.engine.model_config.lora["merge"] = True


def train_adapters(folder):
    lora = ["actor_rollout_ref.model.lora.rank=4", f"{ENGINE}.tensor_model_parallel_size=2"]
    with Job(folder, *MEGATRON, *lora, rollouts=0) as job:
        with pytest.raises(WorkerError, match=r"lora\.merge=true"):
            job.sync(0)
        job.actors.apply(set_merge)
        job.actors.apply(change_engine, "vanilla_bridge", True)
        with pytest.raises(WorkerError, match="vanilla_mbridge=false"):
            job.sync(0)
        job.actors.apply(change_engine, "vanilla_bridge", False)
        job.add_rollout()
        job.sync(0)
        start = job.rollouts.all("received")[0]
        job.actors.all("train")
        job.sync(1)
        received = job.rollouts.all("received")[0]
        name = "model.layers.0.mlp.up_proj.weight"
        assert not torch.equal(start[name], received[name])
        torch.testing.assert_close(received, job.actors.all("gathered")[0][0], rtol=2**-7, atol=0)


def test_lora_is_merged_as_bridge_merges_it_or_refused(drive):
    drive(train_adapters, tiny(**SIZES))
