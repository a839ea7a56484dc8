"""verl's Megatron-Bridge trainer, driven by its own manager and compared with its own gathered stream."""

import pytest
import torch
from tiny_models import tiny
from verl_job import MEGATRON, Job, WorkerError, follow_training

from mx_plugins.testing.launch import RankLauncher

pytestmark = pytest.mark.slow

ENGINE = "actor_rollout_ref.actor.megatron"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 256}


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    with RankLauncher("verl_megatron", __name__) as launcher:

        def drive(function, model, *args):
            folder = tmp_path_factory.mktemp("model")
            model.bfloat16().save_pretrained(folder)
            return launcher.run(1, function, str(folder), *args)[0]

        yield drive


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


def change_engine(actor, name, value):
    setattr(actor.engine, name, value)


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
