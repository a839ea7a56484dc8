"""Several processes with real DTensors."""

import os
import socket

import psutil
import pytest
import torch
import torch.distributed as dist
from support import assert_same, control, follow_job, manifests, publisher
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from mx_plugins import MxError, PublishConfig, Publisher, PullError, Subscriber

LAYOUTS = {
    "rows": ((12, 5), [Shard(0), Shard(0)]),
    "grid": ((7, 9), [Shard(0), Shard(1)]),
    "strided": ((16, 3), [_StridedShard(0, split_factor=2), Shard(0)]),
    "stripes": ((16, 3), [_StridedShard(0, split_factor=2), Replicate()]),
    "sparse": ((1, 4), [Shard(0), Shard(0)]),
    "replicated": ((1200, 600), [Replicate(), Replicate()]),
    "columns": ((6000, 64), [Replicate(), Shard(1)]),
}


def model(step=0):
    generator = torch.Generator().manual_seed(step)
    return {name: torch.randn(shape, generator=generator) for name, (shape, _) in LAYOUTS.items()}


def sharded(tensors, mesh, placements):
    return {
        name: distribute_tensor(tensor, mesh, placements(name), src_data_rank=None) for name, tensor in tensors.items()
    }


def start(*shape):
    dist.init_process_group("gloo")
    return init_device_mesh("cpu", shape)


def reshard(url, staging):
    mesh = start(2, 2)
    state = sharded(model(), mesh, lambda name: LAYOUTS[name][1])
    with publisher(url, staging=staging) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        publication = trainer.publish(1)
        publication.wait()
        assert_same(reader.pull().tensors, {name: tensor.full_tensor() for name, tensor in state.items()})
        read = {}
        for label, placements in {"rows": [Shard(0)] * 2, "columns": [Shard(1)] * 2, "own": None}.items():
            for direct in (False, True):
                zeros = {name: torch.zeros_like(tensor) for name, tensor in model().items()}
                target = sharded(zeros, mesh, lambda name, chosen=placements: chosen or LAYOUTS[name][1])
                needed = sum(tensor.to_local().nbytes for tensor in target.values())
                read[label] = reader.pull(into=target, direct=direct).bytes_read / needed
                assert_same({name: tensor.full_tensor() for name, tensor in target.items()}, model())
        tensors = [tensor for each in manifests(url, publication.version_id) for tensor in each["tensors"]]
        sockets = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}
        dist.barrier()
        publication.release()
    return trainer.stats.bytes, read, [len(each["shards"]) for each in tensors if each["name"] == "stripes"], sockets


@pytest.mark.parametrize("staging", ["device", "in_place"])
def test_any_layout_is_read_into_any_other(launcher, url, staging):
    staged, read, stripes, sockets = zip(*launcher.run(4, reshard, url, staging), strict=True)
    assert sum(staged) == sum(tensor.nbytes for tensor in model().values())
    assert all(ratios["rows"] == ratios["own"] == 1 for ratios in read)
    assert sum(stripes[0]) == 4
    # Rank 0 also hosts torch's own store.
    assert {ip.removeprefix("::ffff:") for ips in sockets[1:] for ip in ips} == {"127.0.0.1"}


def two_boxes(url):
    state = sharded({"w": torch.arange(8.0)}, start(2), lambda _: [_StridedShard(0, split_factor=2)])
    with publisher(url) as trainer:
        trainer.bind(state)
        publication = trainer.publish(1)
        publication.wait()
        return manifests(url, publication.version_id)


def test_several_boxes_of_one_name_form_one_manifest_tensor(launcher, url):
    found = [each["tensors"] for each in launcher.run(2, two_boxes, url)[0]]
    assert [len(tensors) for tensors in found] == [1, 1]
    assert sorted([box["shard_offset"] for box in tensors[0]["shards"]] for tensors in found) == [
        [[0], [4]],
        [[2], [6]],
    ]


def mirror(url, hosts):
    mesh = start(2, 2)
    socket.gethostname = lambda: hosts
    state = sharded(model(), mesh, lambda name: [Replicate(), Shard(0) if name != "replicated" else Replicate()])
    with publisher(url, replicas="mirror") as trainer, Subscriber("m", url) as reader, control(url) as client:
        slot_id = trainer.bind(state)
        publication = trainer.publish(1)
        assert_same(reader.pull().tensors, model())
        while len(client.shards(publication.version_id)) < 4:
            pass
        return slot_id, trainer.stats.bytes


def test_mirrored_replicas_share_a_slot_whatever_their_host(launcher, url):
    slots, staged = zip(*launcher.run(4, mirror, url, "alpha"), strict=True)
    assert slots[0] == slots[2] != slots[1] == slots[3]
    assert sum(staged) == 2 * sum(tensor.nbytes for tensor in model().values())
    assert [slot for slot, _ in launcher.run(4, mirror, url, "beta")] == list(slots)


def faulty_bind(url, fault):
    mesh, rank, settings = start(2), int(os.environ["RANK"]), {}
    state = {"w": DTensor.from_local(torch.ones(2), mesh, [Partial() if fault == "partial" else Shard(0)])}
    if fault == "meta" and rank == 1:
        state["late"] = torch.ones(2, device="meta")
    if fault == "uneven":
        state["w"] = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=torch.Size([4]), stride=(1,))
    if fault == "settings":
        settings["buffers"] = 1 + rank
    if fault == "hosts":
        socket.gethostname = lambda: f"node{rank}"
    if fault == "no group":
        dist.destroy_process_group()
    group = [dist.new_group([0]), dist.new_group([1])][rank] if fault == "gap" else None
    if fault == "absent" and rank == 1:
        return dist.barrier()
    try:
        Publisher(PublishConfig(model_name="m", server_url=url, timeout=2, **settings), group).bind(state)
    except MxError as error:
        if fault == "absent":
            dist.barrier()
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("partial", "LayoutError: w has the placement Partial"),
        ("meta", "LayoutError: on rank 1: late is a meta tensor"),
        ("uneven", "LayoutError: w: its placements"),
        ("gap", "LayoutError: w: no rank holds element"),
        ("no group", "LayoutError: w is a DTensor, but there is no process group"),
        ("settings", "ConfigError: rank 1 and rank 0 have different settings for buffers"),
        ("hosts", "ConfigError: this job runs on several hosts (node0, node1)"),
    ],
)
@pytest.mark.slow
def test_a_fault_in_bind_stops_every_rank(launcher, url, fault, message):
    assert [error[: len(message)] for error in launcher.run(2, faulty_bind, url, fault)] == [message] * 2


def test_a_rank_that_never_binds_is_named(launcher, url):
    assert launcher.run(2, faulty_bind, url, "absent")[0].endswith("these ranks to call bind: 1")


def one_rank_fails(url):
    state = sharded({"w": torch.ones(4)}, start(2), lambda _: [Shard(0)])
    with publisher(url) as trainer:
        trainer.bind(state)
        state["w"].to_local().fill_(torch.inf if dist.get_rank() else 1)
        with pytest.raises(MxError, match="rank 1: NaN or Inf in w"):
            trainer.publish(1).wait()
        state["w"].to_local().fill_(2)
        trainer.publish(2).wait()
    return trainer.stats.failures


def test_one_ranks_failure_abandons_that_version_only(launcher, url):
    assert launcher.run(2, one_rank_fails, url) == [1, 1]


def small_model(url):
    start(4)
    state = {"only": torch.zeros(3)} if dist.get_rank() == 2 else {}
    with publisher(url, max_lag_steps=0) as trainer:
        slot_id = trainer.bind(state)
        for step in range(3):
            torch._foreach_add_([*state.values(), torch.zeros(1)], 1)
            trainer.publish(step)
    return slot_id


def test_ranks_with_no_boxes_have_no_slot_and_rank_0_still_leads(launcher, url):
    job = launcher.start(4, small_model, url)
    versions = follow_job(job, url)
    assert [slot is None for slot in job.result()] == [True, True, False, True]
    assert {step: weights.tensors["only"][0].item() for step, weights in versions.items()} == {0: 1, 1: 2, 2: 3}


def lose_a_rank(url, replicas):
    start(3)
    rank, trainers = dist.get_rank(), dist.new_group([0, 1])
    if rank < 2:
        trainer = Publisher(PublishConfig(model_name="m", server_url=url, replicas=replicas), trainers)
        trainer.bind({"w": torch.ones(1 << 20)})
        trainer.publish(1).wait()
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    store = dist.group.WORLD.get_group_store()
    if rank < 2:
        store.wait(["leave" if rank else "done"])
        return None
    readers = [Subscriber("m", url, timeout=10) for _ in range(6)]
    targets, outcomes = [{"w": torch.zeros(1 << 20)} for _ in readers], []
    for reader, target in zip(readers, targets, strict=True):
        reader.pull(into=target)
        target["w"].zero_()
    store.set("leave", "")
    while psutil.Process(pids[1]).status() != psutil.STATUS_ZOMBIE or psutil.Process(pids[1]).num_threads() > 1:
        pass
    for reader, target in zip(readers, targets, strict=True):
        try:
            outcomes.append(reader.pull(into=target).step)
        except PullError as error:
            outcomes.append("rank1@" in str(error) and "error")
    store.set("done", "")
    return set(outcomes), {value for target in targets for value in target["w"].unique().tolist()}


def test_a_dead_rank_is_an_error_that_changes_nothing_unless_it_has_a_mirror(launcher, url):
    assert launcher.run(3, lose_a_rank, url, "split")[2] == ({"error"}, {0})
    assert launcher.run(3, lose_a_rank, url, "mirror")[2] == ({1}, {1})
