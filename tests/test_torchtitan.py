"""The real torchtitan Trainer, on both supported versions."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import (
    TITAN_RECIPE,
    assert_exported,
    assert_same,
    control,
    follow_job,
    on_policy,
    published_steps,
    torchrun,
    train_titan,
)

from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol import runs
from mx_plugins.testing.tiny import TinyJob, load_losses


def override(**settings):
    return "--override", f"mx_plugins.torchtitan.publish={json.dumps(settings)}"


@pytest.mark.slow
def test_eight_ranks_under_torchrun_are_exact_and_train_the_same(titan_launchers, url, tmp_path):
    degrees = {
        f"parallelism.{name}_degree": 2 for name in ("data_parallel_shard", "tensor_parallel", "pipeline_parallel")
    }
    on, off = tmp_path / "on", tmp_path / "off"
    TinyJob(changes=degrees, steps=3, mx=on_policy(url), export_steps=[1, 2]).write(on)
    TinyJob(changes=degrees, steps=3).write(off)
    versions = torchrun(8, on, url, "-m", "mx_plugins.testing.torchtitan", *TITAN_RECIPE)
    assert_exported(versions, on, [1, 2])
    assert {tensor.dtype for tensor in versions[2].tensors.values()} == {torch.bfloat16}
    titan_launchers("0.4.0").run(8, train_titan, off)
    assert load_losses(on) == load_losses(off)
    assert len(set(load_losses(on)["losses-7.txt"])) == 3


@pytest.mark.parametrize("titan", ["0.5.0"], indirect=True)  # The recipe tests cover 0.4.0.
@pytest.mark.slow
def test_smollm2_comes_back_bit_equal_to_its_file(titan, url, tmp_path, smollm2):
    TinyJob(pretrained=smollm2, steps=1, mx=on_policy(url, every_n_steps=1)).write(tmp_path)
    weights = follow_job(titan.start(2, train_titan, tmp_path), url)[0]
    expected = load_file(Path(smollm2, "model.safetensors"))
    assert weights.bytes_read == sum(tensor.nbytes for tensor in expected.values())
    assert_same(weights.tensors, expected | {"lm_head.weight": expected["model.embed_tokens.weight"]})


def test_the_override_alone_publishes_start_steps_and_end_without_a_checkpointer(titan, url, tmp_path, request):
    TinyJob(steps=3, export_steps=[0, 2, 3]).write(tmp_path)
    job = titan.start(2, train_titan, tmp_path, *override(**on_policy(url, every_n_steps=2, max_lag_steps=1)))
    versions = follow_job(job, url)
    assert job.result() == [request.node.callspec.params["titan"]] * 2
    assert published_steps(url) == [0, 2, 3]
    assert_exported(versions, tmp_path, [0, 2, 3])


@pytest.mark.parametrize("route", ["recipe", "override"])
@pytest.mark.slow
def test_checkpoints_and_resumed_weights_are_published_under_their_steps(titan, url, tmp_path, route):
    def start(steps, **settings):
        job = TinyJob(steps=steps, checkpoint_every=2, export_steps=[5], mx=settings if route == "recipe" else None)
        job.write(tmp_path)
        return titan.start(2, train_titan, tmp_path, *(override(**settings) if route == "override" else ()))

    start(5, server_url=url, every_n_steps=0, on_checkpoint=True).result()
    assert published_steps(url, "assets") == [0, 2, 4, 5]  # The name is that of the recipe's assets folder.
    versions = follow_job(start(6, **on_policy(url, staging="in_place", dtype="float32")), url)
    assert published_steps(url) == [5, 6]
    assert_exported(versions, tmp_path, [5])


def test_the_override_changes_the_settings_of_an_enabled_recipe(titan_launchers, url, tmp_path):
    TinyJob(steps=3, mx={"model_name": "m", "server_url": url}).write(tmp_path)
    titan_launchers("0.4.0").run(1, train_titan, tmp_path, *override(every_n_steps=2))
    assert published_steps(url) == [0, 2, 3]


def crash_at_step_2(folder, *arguments):
    from mx_plugins.testing.torchtitan.recipe import RecordingEngine

    step = RecordingEngine.optim_step
    RecordingEngine.optim_step = lambda engine: step(engine) if engine.num_completed_steps < 1 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        train_titan(folder, *arguments)


@pytest.mark.parametrize("route", ["recipe", "override"])
def test_a_crash_publishes_no_final_weights_and_leaves_nothing_ready(titan, url, tmp_path, route):
    settings = {"model_name": "m", "server_url": url, "every_n_steps": 0}
    TinyJob(mx=settings if route == "recipe" else None).write(tmp_path)
    titan.run(1, crash_at_step_2, tmp_path, *(override(**settings) if route == "override" else ()))
    assert published_steps(url) == [0]
    with control(url) as client:
        run = runs.newest_run(client)
        assert run.closed and client.version(runs.version_id("m", run.run_id, 1)).state == pb.RELEASING


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"every_n_step": 2}, "did you mean 'every_n_steps'"), ({"staging": "in_place"}, "set max_lag_steps=0")],
)
def test_a_bad_setting_stops_the_job_before_it_trains(titan_launchers, tmp_path, settings, message):
    TinyJob().write(tmp_path)
    with pytest.raises(RuntimeError, match=message):
        titan_launchers("0.4.0").run(1, train_titan, tmp_path, *override(**settings))
    assert not load_losses(tmp_path)
