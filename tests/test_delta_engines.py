"""Deltas from the shards of both real engines, against the engines' own exports."""

from dataclasses import replace

import pytest
import torch
from support import assert_exported, on_policy, train_megatron, train_titan

from mx_plugins import Subscriber
from mx_plugins.testing.tiny import TinyJob

STEPS = [3, 4]


def check_deltas(start, url, folder, changes):
    settings = on_policy(url, deltas="on", rollout_tp=2)
    TinyJob(steps=STEPS[-1], learning_rate=3e-6, changes=changes, mx=settings, export_steps=STEPS).write(folder)
    job = start()
    versions = {}
    with Subscriber("m", url, timeout=120) as reader:
        target = {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in reader.describe().items()}
        for weights in reader.follow(into=target, timeout=120, until_end=True):
            versions[weights.step] = replace(weights, tensors={name: each.clone() for name, each in target.items()})
    job.result()
    assert_exported(versions, folder, STEPS)
    for step in STEPS:
        assert versions[step].bytes_read < versions[0].bytes_read / 8


@pytest.mark.slow
def test_torchtitan(titan_launchers, url, tmp_path):
    check_deltas(lambda: titan_launchers("0.4.0").start(2, train_titan, tmp_path), url, tmp_path, {})


@pytest.mark.slow
def test_megatron(megatron, url, tmp_path):
    changes = {"model.tensor_model_parallel_size": 2, "optimizer.min_lr": 0.0}
    check_deltas(lambda: megatron.start(2, train_megatron, tmp_path), url, tmp_path, changes)
