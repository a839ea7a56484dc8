"""verl's FSDP trainers and its rollout worker, driven by its own manager and compared with its own gathered stream."""

import os
import re
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch
from tiny_models import tiny
from verl_job import Job, WorkerError, assert_synced, change_engine, drive_with, follow_training

from mx_plugins import ConfigError, ControlServer, Subscriber
from mx_plugins.testing.launch import RankLauncher

FSDP = "actor_rollout_ref.actor.fsdp_config"
FSDP2 = "actor_rollout_ref.actor.strategy=fsdp2"
LORA = ["actor_rollout_ref.model.lora_rank=4", "actor_rollout_ref.model.lora_alpha=8"]
MERGE = "actor_rollout_ref.model.lora.merge=true"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """Runs `function(model_folder, *args)` as a job's driver."""
    with RankLauncher("verl_workers", __name__) as launcher:
        yield partial(drive_with, launcher, tmp_path_factory)


def train(folder, overrides, options, dtype):
    with Job(folder, *overrides, **options) as job:
        follow_training(job, dtype)
        return job.actors.apply(staging)[0]


def staging(actor):
    return actor.checkpoint_engine._publisher.config.staging


@pytest.mark.parametrize(
    ("family", "tied", "overrides", "options", "dtype"),
    [
        pytest.param("Llama", True, [], {"rollouts": 2}, torch.bfloat16, id="fsdp1-tied"),
        pytest.param("Qwen3Moe", False, [FSDP2], {}, torch.bfloat16, id="fsdp2-experts"),
        pytest.param(
            "Qwen3Moe",
            False,
            [f"{FSDP}.use_orig_params=true", f"{FSDP}.param_offload=true"],
            {"dtype": "float32", "ranks": 3},
            torch.float32,
            id="fsdp1-offloaded-fp32",
            marks=slow,
        ),
        pytest.param(
            "Mixtral", False, [FSDP2, f"{FSDP}.fsdp_size=2"], {"ranks": 4}, torch.bfloat16, id="hsdp", marks=slow
        ),
        pytest.param(
            "GptOss",
            False,
            [FSDP2, f"{FSDP}.param_offload=true", f"+{FSDP}.mixed_precision.param_dtype=fp32"],
            {},
            torch.float32,
            id="packed-experts",
            marks=slow,
        ),
        pytest.param("Llava", False, [], {"ranks": 1}, torch.bfloat16, id="vision-one-rank", marks=slow),
    ],
)
def test_the_rollout_gets_verls_own_stream_and_nothing_is_gathered(drive, family, tied, overrides, options, dtype):
    staged_in = drive(train, tiny(family, tie_word_embeddings=tied), overrides, options, dtype)
    assert staged_in == ("host" if f"{FSDP}.param_offload=true" in overrides else "device")


def train_adapters(folder, overrides):
    with Job(folder, *LORA, MERGE, *overrides, verify=True) as job:
        job.sync(0)
        start = job.rollouts.all("received")[0]
        job.actors.all("train")
        job.sync(1)
        return start, job.rollouts.all("received")[0], job.actors.all("gathered")[0][0]


@slow
@pytest.mark.parametrize("overrides", [[], [FSDP2]], ids=["fsdp1", "fsdp2"])
def test_lora_is_merged_as_verl_merges_it(drive, overrides):
    start, received, gathered = drive(train_adapters, tiny(), overrides)
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(start[name], received[name])
    torch.testing.assert_close(received, {name: each.bfloat16() for name, each in gathered.items()}, rtol=2**-7, atol=0)


def gradient_norms(folder):
    norms = []
    for syncs in (False, True):
        with Job(folder) as job:
            for step in range(3):
                if syncs:
                    job.sync(step)
                norms.append(job.actors.all("train"))
    return norms


@slow
def test_training_is_the_same_with_and_without_syncs(drive):
    norms = drive(gradient_norms, tiny())
    assert norms[:3] == norms[3:] and norms[0] != norms[1]


def delay_publishing(actor):
    """So that the rollouts always ask while the version before is the newest."""
    actor.delay = 0.2


def repeat_steps(folder, buffers):
    with Job(folder, FSDP2, ranks=1, buffers=buffers) as job:
        job.actors.apply(delay_publishing)
        for number, step in enumerate([None, 5, 5, None, 2, 2]):
            if number == 4:
                job.add_rollout()
            job.actors.all("train")
            assert job.sync(step)["mx/version"] == number + 1
            assert_synced(job)


@pytest.mark.parametrize("buffers", [2, pytest.param(1, marks=slow)])
def test_a_sync_gets_its_own_weights_whatever_its_step_and_in_a_new_replica_too(drive, buffers):
    drive(repeat_steps, tiny(), buffers)


@torch.no_grad()
def set_first_value(actor, value):
    next(actor.engine.module.parameters()).to_local().view(-1)[0] = value


def fail_at(rollout, name_part):
    def keep(name, tensor):
        if name_part and name_part in name:
            raise RuntimeError("the server is gone")
        return tensor

    rollout.server_adapter.keep = keep


def kill_at(rollout, name_part, pid):
    def keep(name, tensor):
        if name_part in name:
            os.kill(pid, 9)
        return tensor

    rollout.server_adapter.keep = keep


def server_url(actor):
    return actor.checkpoint_engine._publisher.config.server_url


def meet_faults(folder):
    tensor_by_tensor = "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=0"
    with Job(folder, FSDP2, tensor_by_tensor, timeout=4) as job:
        job.sync(0)
        good = job.rollouts.all("received")[0]
        job.actors.apply(set_first_value, torch.nan)
        with pytest.raises(WorkerError, match=r"NaN or Inf in model\.embed_tokens"):
            job.sync(1)
        with Subscriber("policy", job.actors.apply(server_url)[0]) as outsider:
            torch.testing.assert_close(dict(outsider.pull().tensors), good, rtol=0, atol=0)
        assert job.rollouts.all("received") == [{}]

        job.actors.apply(set_first_value, 1.0)
        job.rollouts.apply(fail_at, "layers.1")
        with pytest.raises(WorkerError, match="the server is gone"):
            job.sync(2)
        job.rollouts.apply(fail_at, None)
        for step in (3, 4, 5):  # They need both buffers, so the broken stream has let go of its own.
            job.actors.all("train")
            job.sync(step)
            assert_synced(job)

        gathered = job.actors.all("gathered")[0][0]
        job.rollouts.apply(kill_at, "layers.0.mlp.up_proj", job.actors.workers[1].process.pid)
        with pytest.raises(WorkerError, match=r"SourceError: .*rank1"):
            job.rollouts.all("update_weights", 5)
        part = job.rollouts.all("received")[0]
        assert 0 < len(part) < len(gathered)
        assert all(torch.equal(tensor, gathered[name].bfloat16()) for name, tensor in part.items())


@slow
def test_nan_a_failing_server_and_a_dying_rank_are_errors_and_give_no_wrong_tensor(drive):
    drive(meet_faults, tiny())


def override_export(actor):
    class Custom(type(actor.engine)):
        def get_per_tensor_param(self):
            stream, peft_config = super().get_per_tensor_param()
            return ((name, tensor * 2) for name, tensor in stream), peft_config

    actor.engine.__class__ = Custom


def be_refused(folder):
    from verl.checkpoint_engine import CheckpointEngineRegistry

    for settings, message in [
        ({"every_n_steps": 2}, "verl decides when .* remove every_n_steps"),
        ({"staging": "in_place"}, "staging must be device or host"),
        ({"server_ulr": "host:1"}, "unknown setting 'server_ulr'.*server_url"),
    ]:
        with pytest.raises(ConfigError, match=message):
            CheckpointEngineRegistry.new("mx_plugins", bucket_size=1, **settings)
    with Job(folder, FSDP2, *LORA, ranks=1, rollouts=0) as job:
        with pytest.raises(WorkerError, match=r"set actor_rollout_ref\.model\.lora\.merge=true"):
            job.sync(0)
        job.actors.apply(change_engine, "_qat_enabled", True)
        with pytest.raises(WorkerError, match=r"under qat\.enable"):
            job.sync(0)
        job.actors.apply(change_engine, "_qat_enabled", False)
        job.actors.apply(override_export)
        with pytest.raises(WorkerError, match="needs the actor strategy fsdp, fsdp2 or megatron"):
            job.sync(0)


def test_what_cannot_be_synced_exactly_is_refused_with_the_fix(drive):
    drive(be_refused, tiny())


def stream_for_another_backend(actor):
    return dict(actor.engine.get_per_tensor_param()[0])


def two_jobs(folder):
    with Job(folder, FSDP2, ranks=1) as first, Job(folder, FSDP2, ranks=1) as second:
        second.actors.all("train")
        for job in (first, second):
            job.sync(0)
            assert_synced(job)
        torch.testing.assert_close(first.actors.apply(stream_for_another_backend), [first.actors.all("gathered")[0][0]])


@slow
def test_two_jobs_on_one_host_keep_apart_and_other_backends_still_get_their_stream(drive):
    drive(two_jobs, tiny())


@torch.no_grad()
def change_a_few(actor, step):
    for parameter in actor.engine.module.parameters():
        parameter.to_local().view(-1)[step::100] += 0.01


def digest(tensor):
    return tensor.shape, tensor.dtype, zlib.crc32(tensor.view(torch.uint8).numpy())


def digests(actor):
    return {name: digest(tensor.bfloat16()) for name, tensor in actor.gathered()[0].items()}


def anonymous_bytes(_=None):
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def keep_digest_and_memory(rollout):
    rollout.server_adapter.keep = lambda name, tensor: (digest(tensor), anonymous_bytes())


def patch_in_small_buckets(folder):
    buckets = "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=2"
    with Job(folder, FSDP2, buckets, deltas="on", delta_dir=folder) as job:
        before = job.rollouts.apply(anonymous_bytes)[0]
        job.rollouts.apply(keep_digest_and_memory)
        peak = 0
        for step in range(4):
            job.actors.apply(change_a_few, step)
            metrics = job.sync(step)
            kept = job.rollouts.all("received")[0]
            assert {name: each for name, (each, _) in kept.items()} == job.actors.apply(digests)[0]
            peak = max(peak, *(nbytes for _, nbytes in kept.values()))
        return metrics, peak - before


@slow
def test_the_rollout_gains_from_deltas_without_holding_the_model(drive):
    model = tiny(hidden_size=512, intermediate_size=2048, num_hidden_layers=24)
    metrics, growth = drive(patch_in_small_buckets, model)
    assert metrics["mx/bytes_saved"] > 1.9 * metrics["mx/bytes"]  # Of the two deltas before the last sync.
    assert growth < model.num_parameters()  # Half of its bytes.


def cross_hosts(folder, hosts, url):
    os.environ.update(UCX_TLS="tcp", NIXL_UCX_TLS="tcp", UCX_NET_DEVICES="eth0")  # Shared memory would pass the cap.
    with Job(folder, FSDP2, ranks=1, hosts=hosts) as job, pytest.raises(ConfigError, match=r"2 hosts.*server_url="):
        job.sync(0)
    with Job(folder, FSDP2, ranks=1, hosts=hosts, server_url=url) as job:
        for step in range(4):
            job.actors.apply(change_a_few, step)
            metrics = job.sync(step)
            assert_synced(job)
        return metrics


@slow
def test_across_hosts_it_needs_a_named_control_plane_and_takes_deltas_by_itself(drive, network, spawn):
    trainer, rollout = network.add_host(), network.add_host()
    cap = f"tc -n {trainer.namespace} qdisc add dev eth0 root tbf rate 100mbit burst 128kb limit 64mb"
    subprocess.run(cap.split(), check=True)
    spawn(partial(ControlServer, trainer.address, 8001, no_auth=True), namespace=trainer.namespace).made.result()
    model = tiny(hidden_size=256, intermediate_size=1024)
    metrics = drive(cross_hosts, model, (trainer.namespace, rollout.namespace), f"{trainer.address}:8001")
    assert metrics["mx/bytes_saved"] > 0.9 * metrics["mx/bytes"]


@slow
def test_the_entry_point_costs_nothing_until_verl_needs_a_checkpoint_engine():
    script = (
        "import sys, verl\n"
        "assert 'mx_plugins.verl.plugin' in sys.modules\n"
        "assert not {'verl.checkpoint_engine', 'mx_plugins.verl.engine'} & sys.modules.keys()\n"
        "from verl.checkpoint_engine import CheckpointEngineRegistry\n"
        "print(CheckpointEngineRegistry.get('mx_plugins').__name__)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "MxCheckpointEngine", done.stderr
