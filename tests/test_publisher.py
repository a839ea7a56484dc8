"""One rank, with real gRPC and real NIXL."""

import ctypes
import gc
import hashlib
import json
import math
import socket
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch
from support import assert_same, control, leased, manifests, publish_unpaced, publisher, raw_manifest, until
from torch.multiprocessing.reductions import StorageWeakRef

from mx_plugins import ConfigError, LayoutError, MxError, PublishError, PullError, Subscriber, WaitTimeout
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import WORKER_TTL
from mx_plugins.protocol.rpc import CONTROL, Server
from mx_plugins.protocol.server import ControlServer, RefitService
from mx_plugins.publish import staging as staging_module
from mx_plugins.publish.versions import Reason, Request
from mx_plugins.testing.launch import free_port
from mx_plugins.transport.nixl import Agent

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def served(shard, dtype=torch.float32):
    """The bytes at a manifest's address, which is in this process."""
    count = torch.Size(shard["shape"]).numel()
    data = bytearray(ctypes.string_at(shard["addr"], count * dtype.itemsize))
    return torch.frombuffer(data, dtype=dtype).view(shard["shape"])


def boxes(url, publication):
    publication.wait()
    (manifest,) = manifests(url, publication.version_id)
    return {tensor["name"]: tensor["shards"] for tensor in manifest["tensors"]}


class Recorder:
    def __init__(self):
        self.calls, self.service = [], RefitService()

    def __getattr__(self, method):
        def call(request):
            self.calls.append((method, type(request).FromString(request.SerializeToString())))
            return getattr(self.service, method)(request)

        return call


def test_the_worker_and_its_memory_are_registered_first_and_once(monkeypatch):
    registrations, register = [], Agent.register
    monkeypatch.setattr(Agent, "register", lambda *args: registrations.append(1) or register(*args))
    recorder = Recorder()
    with closing(Server("127.0.0.1", 0, {CONTROL: recorder})) as server, publisher(server.address) as trainer:
        trainer.bind({"w": torch.ones(4)})
        for step in range(5):
            trainer.publish(step).wait()
    method, request = recorder.calls[0]
    assert (method, request.ttl_seconds, request.worker.role) == ("RegisterWorker", WORKER_TTL, pb.TRAINER)
    shards = [call.shard for method, call in recorder.calls if method == "CreateWeightVersionShard"]
    assert [shard.worker_id for shard in shards] == [request.worker.worker_id] * 5
    assert len({shard.manifest_digest for shard in shards}) == 2  # One for each buffer.
    assert len(registrations) == 1


def test_the_registration_is_renewed_while_idle():
    recorder = Recorder()
    with (
        closing(Server("127.0.0.1", 0, {CONTROL: recorder})) as server,
        publisher(server.address, timeout=1) as trainer,
    ):
        trainer.bind({"w": torch.ones(4)})
        while [method for method, _ in recorder.calls].count("RegisterWorker") < 3:
            time.sleep(0.05)
    assert len({call.worker.worker_id for method, call in recorder.calls if method == "RegisterWorker"}) == 1


def test_the_shard_record_and_manifest_describe_the_staged_bytes(url):
    state = {"a": torch.randn(3, 5), "b": torch.randn(7).bfloat16(), "scalar": torch.tensor(2.5)}
    with publisher(url) as trainer, control(url) as client:
        slot_id = trainer.bind(state)
        publication = trainer.publish(10)
        publication.wait()
        version, (shard,) = client.version(publication.version_id), client.shards(publication.version_id)
        assert (version.state, version.expected_source_slots) == (pb.READY, [slot_id])
        assert slot_id.startswith("torch:partition:") and len(slot_id.rpartition(":")[2]) == 64
        assert (shard.version_id, shard.source_slot_id) == (publication.version_id, slot_id)
        assert (shard.tensor_count, shard.total_bytes) == (3, 60 + 14 + 4)
        assert shard.manifest_endpoint.startswith("127.0.0.1:")
        data = raw_manifest(shard)
        assert hashlib.sha256(data).hexdigest() == shard.manifest_digest
        tensors = {tensor["name"]: tensor for tensor in json.loads(data)["tensors"]}
        for name, tensor in state.items():
            (box,) = tensors[name]["shards"]
            assert tensors[name]["full_shape"] == box["shape"] == list(tensor.shape)
            assert box["shard_offset"] == [0] * tensor.ndim
            assert torch.equal(served(box, tensor.dtype), tensor)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("staging", ["device", "host", "in_place"])
@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_each_staging_mode_serves_each_step(url, device, staging, dtype):
    state = {"w": torch.randn(300, 70), "turned": torch.randn(5, 9).t(), "scalar": torch.tensor(1.0)}
    state = {name: tensor.to(device) for name, tensor in state.items()}
    with publisher(url, staging=staging, dtype=dtype) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        for step in range(3):
            expected = {
                name: tensor.to(torch.bfloat16 if dtype else tensor.dtype, copy=True) for name, tensor in state.items()
            }
            publication = trainer.publish(step)
            if staging != "in_place":
                torch._foreach_add_(list(state.values()), 1)
            weights = reader.pull(min_step=step)
            assert (weights.step, weights.version_id) == (step, publication.version_id)
            assert_same(weights.tensors, expected)
            publication.release()
            torch._foreach_mul_(list(state.values()), 2)


@pytest.mark.gpu
def test_background_work_does_not_break_a_graph_capture(url):
    weight, graph, target = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph(), torch.zeros(1 << 20).cuda()
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind({"w": weight})
        torch.cuda._sleep(1 << 30)  # So that the background thread is still waiting for the copy.
        publication = trainer.publish(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            weight += 1
            publication.wait()
            graph.capture_end()
        graph.replay()
        reader.prefetch(into={"w": target}).install()
    assert target.unique().tolist() == [1] and weight.unique().tolist() == [2]


def test_in_place_serves_live_storage_but_stages_what_is_not_contiguous(url):
    state = {"plain": torch.randn(4, 6), "turned": torch.randn(4, 6).t()}
    with publisher(url, staging="in_place") as trainer:
        trainer.bind(state)
        found = boxes(url, trainer.publish(1))
        assert found["plain"][0]["addr"] == state["plain"].data_ptr()
        assert found["turned"][0]["addr"] != state["turned"].data_ptr()
        assert torch.equal(served(found["turned"][0]), state["turned"])
        with pytest.raises(MxError, match="call release"):
            trainer.publish(2)


def test_release_waits_for_the_reader_of_live_storage(url):
    with publisher(url, staging="in_place", timeout=0.3) as trainer:
        trainer.bind({"w": torch.ones(4)})
        publication = trainer.publish(1)
        publication.wait(10)
        with leased(url, publication.version_id), pytest.raises(WaitTimeout, match="a reader's lease on m/"):
            publication.release()
        publication.release()


def test_entries_that_are_not_tensors_are_logged_and_left_alone(url, caplog):
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind({"w": torch.ones(2), "count": torch.tensor([5]), "extra_state": None})
        trainer.publish(1)
        assert "not tensors: extra_state" in caplog.text
        assert reader.pull().tensors.keys() == {"w", "count"}
        target = {"w": torch.zeros(2), "count": torch.tensor([9]), "extra_state": None}
        reader.pull(into=target)
        assert (target["w"].tolist(), target["count"].tolist()) == ([1, 1], [5])


def test_a_tied_name_adds_no_bytes_and_is_read_once(url):
    weight = torch.randn(50, 4)
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind({"embed": weight, "head": weight.detach()})
        found = boxes(url, trainer.publish(1))
        assert found["head"] == found["embed"] and trainer.stats.bytes == weight.nbytes
        for into in (None, {"embed": torch.zeros(50, 4), "head": torch.zeros(50, 4)}):
            weights = reader.pull(into=into)
            assert_same(weights.tensors, {"embed": weight, "head": weight})
            assert weights.bytes_read == weight.nbytes


def test_tensors_that_the_model_keeps_in_fp32_are_not_rounded(url):
    bias = 7 + torch.arange(4) / 1000
    mixed = {"w": torch.ones(9, dtype=torch.float16), "bias": bias}
    for state, options in ((mixed, {}), ({"w": torch.ones(9), "bias": bias}, {"keep_fp32": ["*ias"]})):
        with publisher(url, dtype="bfloat16") as trainer, Subscriber("m", url) as reader:
            trainer.bind(state, **options)
            trainer.publish(1)
            assert_same(reader.pull().tensors, {"w": torch.ones(9, dtype=torch.bfloat16), "bias": bias})


def test_a_module_is_followed_when_its_storage_is_replaced(url):
    model = torch.nn.Linear(3, 3)
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind(model)
        model.weight.data = torch.randn(3, 3)
        trainer.publish(1)
        assert_same(reader.pull().tensors, model.state_dict())


def freed():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: {"bad": torch.ones(2, device="meta")}, "bad is a meta tensor"),
        (lambda: {"bad": freed()}, "storage of bad has been freed"),
        (lambda: {"note": "text", "empty": torch.ones(0)}, "nothing to publish"),
        (lambda: [torch.ones(2)], "expected a state dict or a module"),
    ],
)
def test_bind_refuses_what_has_no_values(url, state, message):
    with publisher(url) as trainer, pytest.raises(LayoutError, match=message):
        trainer.bind(state())


@pytest.mark.parametrize(
    ("staging", "change", "message"),
    [
        ("device", lambda state: state["w"].untyped_storage().resize_(0), "storage of w has been freed"),
        ("device", lambda state: state["w"].resize_(3, 2), "w changed after bind"),
        ("device", lambda state: state.update(w=state["w"].double()), "w changed after bind"),
        ("device", lambda state: state.update(v=state.pop("w")), "added or removed after bind: v, w"),
        ("in_place", lambda state: state["w"].set_(torch.ones(2, 3)), "storage of w moved"),
    ],
)
def test_publish_refuses_tensors_that_changed_and_keeps_the_last_version(url, staging, change, message):
    state = {"w": torch.ones(2, 3)}
    with publisher(url, staging=staging) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        if staging == "device":
            trainer.publish(1).wait()
        change(state)
        with pytest.raises(LayoutError, match=message):
            trainer.publish(2)
        assert staging != "device" or reader.pull().step == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2])
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf, torch.inf])
def test_a_version_with_nan_or_inf_never_turns_ready(url, dtype, poison):
    largest = torch.finfo(dtype).max
    state = {"fine": torch.full((99,), largest).to(dtype), "w": torch.ones(2).to(dtype)}
    with publisher(url) as trainer, control(url) as client:
        trainer.bind(state)
        state["w"].copy_(torch.tensor([1, poison]))
        publication = trainer.publish(1)
        with pytest.raises(PublishError, match=r"NaN or Inf in w$"):
            publication.wait()
        assert client.version(publication.version_id).state != pb.READY
        state["w"].copy_(torch.ones(2))
        trainer.publish(2).wait()


def test_one_reader_holds_a_version_while_others_get_new_ones(url):
    state = {"w": torch.zeros(1000)}
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        first = trainer.publish(0)
        (held,) = boxes(url, first)["w"]
        with leased(url, first.version_id):
            for step in range(1, 6):
                state["w"].fill_(step)
                trainer.publish(step)
                assert_same(reader.pull(min_step=step).tensors, state)
                assert not served(held).any()
        assert boxes(url, trainer.publish(6))["w"] == [held]
        with pytest.raises(PullError, match="has been retired"):
            reader.pull(version_id=first.version_id)


def test_with_every_buffer_held_a_step_is_skipped_and_a_direct_publish_waits(url):
    with publisher(url, buffers=1) as trainer, ThreadPoolExecutor() as pool:
        trainer.bind({"w": torch.zeros(4)})
        first = trainer.publish(0)
        first.wait()
        with leased(url, first.version_id):
            attempt = trainer.attempt(Request(1, Reason.STEP))
            assert attempt.publication is None
            assert trainer.stats.skips == 1 and first.version_id in attempt.skipped
            waiting = pool.submit(trainer.publish, 2)
            with pytest.raises(TimeoutError):
                waiting.result(0.3)
        waiting.result().wait()


def test_max_lag_steps_waits_for_a_reader_and_then_for_every_follower(url):
    with (
        publisher(url, max_lag_steps=1, timeout=1) as trainer,
        Subscriber("m", url) as slow,
        Subscriber("m", url) as fast,
    ):
        trainer.bind({"w": torch.zeros(4)})
        with pytest.raises(WaitTimeout, match="a first reader"):
            trainer.publish(0)
        versions = slow.follow()
        assert next(versions).step == 0
        trainer.publish(1)
        assert fast.pull(min_step=1).step == 1
        with pytest.raises(WaitTimeout, match=r"for reader@\S+ to install step 1"):
            trainer.publish(2)
        assert next(versions).step == 2
        trainer.publish(3)
        versions.close()


def test_close_lets_a_follower_get_the_last_version_and_leaves_nothing(url):
    threads, ports = set(threading.enumerate()), listening()
    with Subscriber("m", url) as reader, ThreadPoolExecutor() as pool:
        with publisher(url) as trainer:
            trainer.bind({"w": torch.zeros(4)})
            trainer.publish(0)
            versions = reader.follow(until_end=True)
            assert next(versions).step == 0
            last = trainer.publish(1)
            rest = pool.submit(lambda: time.sleep(0.3) or [weights.step for weights in versions])
        assert rest.result() == [1]
    with control(url) as client:
        assert client.version(last.version_id).state == pb.RELEASING and not client.shards(last.version_id)
    assert not [
        thread
        for thread in set(threading.enumerate()) - threads
        if thread.name.startswith(("mx-pub", "mx-hea", "mx-kee"))
    ]
    assert listening() == ports


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_with_no_server_named_rank_0_hosts_one_and_everything_is_on_loopback():
    with publisher(None) as trainer, Subscriber("m") as reader:
        trainer.bind({"w": torch.ones(4)})
        trainer.publish(3)
        assert reader.pull().step == 3
        assert 8001 in {address.port for address in listening()}
        assert {address.ip.removeprefix("::ffff:") for address in listening()} == {"127.0.0.1"}


def test_a_taken_port_stops_bind_with_the_fix():
    with socket.create_server(("127.0.0.1", 8001)), pytest.raises(ConfigError, match=r"8001.*mx-plugins serve"):
        publisher(None).bind({"w": torch.ones(4)})


def test_a_live_jobs_name_is_refused(url):
    with publisher(url) as first:
        first.bind({"w": torch.ones(4)})
        with pytest.raises(ConfigError, match="'m' is in use by a live job"):
            publisher(url).bind({"w": torch.ones(4)})


def test_an_absent_control_plane_is_named():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(WaitTimeout, match=address):
        publisher(address, timeout=0.3).bind({"w": torch.ones(4)})


def test_steps_are_skipped_while_the_control_plane_is_down_and_resume_after():
    server = ControlServer(port=free_port())
    with publisher(server.address) as trainer, Subscriber("m", server.address) as reader:
        trainer.bind({"w": torch.ones(4)})
        trainer.publish(0).wait()
        server.close()
        with pytest.raises(PublishError, match="does not answer"):  # Its version was created ahead.
            trainer.publish(1, wait=False).wait()
        assert until(lambda: trainer.publish(1, wait=False).version_id is None)
        with ControlServer(port=int(server.address.rpartition(":")[2])):
            while trainer.publish(2, wait=False).version_id is None:
                time.sleep(0.05)
            assert reader.pull(min_step=2, timeout=20).step == 2
            trainer.close()


@pytest.mark.parametrize("staging", ["device", "in_place"])
def test_a_state_dict_whose_model_took_new_storage_is_refused(url, staging):
    model = torch.nn.Linear(3, 3)
    with publisher(url, staging=staging) as trainer:
        trainer.bind(model.state_dict())
        model(torch.ones(3)).sum().backward()
        trainer.publish(1).release()
        model.weight.data = model.weight.data + 1
        with pytest.raises(LayoutError, match="storage of weight moved after bind"):
            trainer.publish(2)


def test_a_tie_that_is_undone_after_bind_is_refused(url):
    state = dict.fromkeys(["embed", "head"], torch.ones(3))
    with publisher(url) as trainer:
        trainer.bind(state)
        state["head"] = torch.zeros(3)
        with pytest.raises(LayoutError, match="head was tied to embed"):
            trainer.publish(1)


def test_failures_that_nobody_waits_for_are_logged(url, caplog):
    with publisher(url) as trainer:
        trainer.bind({"mask": torch.tensor([torch.inf])})
        trainer.publish(1), trainer.publish(2)
    assert caplog.messages == [f"step {step} was not published: rank 0: NaN or Inf in mask" for step in (1, 2)]


def test_max_lag_steps_does_not_wait_for_weights_that_nobody_can_get(url):
    state = {"w": torch.ones(3)}
    with publisher(url, max_lag_steps=1) as trainer:
        trainer.bind(state)
        publish_unpaced(trainer, 1)
        state["w"].fill_(torch.nan)
        publish_unpaced(trainer, 2)
        with pytest.raises(PublishError, match="NaN or Inf in w"):
            trainer.publish(3)


def test_max_lag_steps_holds_when_a_step_repeats(url):
    with publisher(url, max_lag_steps=0, timeout=0.5) as trainer, Subscriber("m", url) as reader:
        trainer.bind({"w": torch.ones(3)})
        publish_unpaced(trainer, 1)
        reader.pull(timeout=math.inf)
        with pytest.raises(WaitTimeout, match="to install step 1"):
            trainer.publish(1)


def test_final_weights_are_published_again_if_the_control_plane_lost_them():
    with ControlServer(port=free_port()) as server:
        trainer = publisher(server.address)
        trainer.bind({"w": torch.ones(4)})
        trainer.publish(7).wait()
        assert publish_unpaced(trainer, 7) is None
    with ControlServer(port=int(server.address.rpartition(":")[2])), trainer, Subscriber("m", server.address) as reader:
        publish_unpaced(trainer, 7)
        assert reader.pull(timeout=0.5).step == 7


def test_a_publication_that_outlives_its_publisher_holds_no_arena(url, monkeypatch):
    arenas, allocate = [], staging_module.allocate
    monkeypatch.setattr(
        staging_module, "allocate", lambda *args, **options: arenas.append(allocate(*args, **options)) or arenas[-1]
    )
    with publisher(url) as trainer:
        trainer.bind({"w": torch.ones(4)})
        publication = trainer.publish(1)
    arenas[:] = map(weakref.ref, arenas)
    gc.collect()
    assert [arena() for arena in arenas] == [None, None]
    with pytest.raises(MxError, match="closed"):
        publication.wait()


def test_storage_is_not_pinned_and_is_followed_when_it_comes_back(url):
    weight = torch.nn.Parameter(torch.ones(1000))
    with publisher(url) as trainer, Subscriber("m", url) as reader:
        trainer.bind({"w": weight})
        trainer.publish(1)
        old, weight.data = StorageWeakRef(weight.untyped_storage()), torch.full((1000,), 2.0)
        assert old.expired()
        trainer.publish(2)
        assert reader.pull(min_step=2).tensors["w"].unique().tolist() == [2]
        weight.untyped_storage().resize_(0)
        with pytest.raises(LayoutError, match="storage of w has been freed"):
            trainer.publish(3)
        weight.untyped_storage().resize_(4000)
        weight.data.fill_(4)
        trainer.publish(4)
        assert reader.pull(min_step=4).tensors["w"].unique().tolist() == [4]


def test_a_process_that_dies_without_closing_leaves_nothing_ready(url):
    script = f"""
import torch
from mx_plugins import PublishConfig, Publisher
publisher = Publisher(PublishConfig(model_name="m", server_url="{url}"))
publisher.bind({{"w": torch.ones(2)}})
publication = publisher.publish(1)
publication.wait()
raise SystemExit(publication.version_id)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    with control(url) as client:
        assert done.returncode == 1 and client.version(done.stderr.strip()).state == pb.RELEASING
