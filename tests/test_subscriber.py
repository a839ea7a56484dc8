import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, control, leased, publisher

from mx_plugins import LayoutError, PullError, Subscriber, WaitTimeout
from mx_plugins.protocol import manifest
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import CONTROL, MANIFESTS, MAX_MESSAGE_BYTES, Server
from mx_plugins.protocol.server import RefitService
from mx_plugins.subscribe.catalog import Catalog, SlotTable

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def state():
    return {"big": torch.randn(3000, 1000), "small": torch.randn(5, 3), "scalar": torch.tensor(4.0)}


@pytest.fixture
def trainer(url, state):
    with publisher(url) as trainer:
        trainer.bind(state)
        trainer.publish(0).wait()
        yield trainer


@pytest.fixture
def reader(url):
    with Subscriber("m", url, timeout=30) as reader:
        yield reader


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_targets_of_any_float_dtype_and_strides(trainer, reader, state, device, direct, dtype):
    options = {"dtype": dtype, "device": device}
    target = {
        "big": torch.zeros(3000, 2000, **options)[:, :1000],
        "small": torch.zeros(3, 5, **options).t(),
        "scalar": torch.nn.Parameter(torch.zeros((), **options)),
    }
    reader.pull(into=target, direct=direct)
    assert_same(target, {name: tensor.to(dtype) for name, tensor in state.items()})


def test_only_the_named_tensors_are_read(trainer, reader, state):
    weights = reader.pull(into={"small": torch.zeros(5, 3)})
    assert weights.bytes_read == 60 and torch.equal(weights.tensors["small"], state["small"])


def test_inference_mode_on_either_side_of_a_pull(trainer, reader, state):
    with torch.inference_mode():
        target = {"small": torch.zeros(5, 3)}
        reader.pull(into=target)
        target["small"].zero_()
    assert torch.equal(reader.pull(into=target).tensors["small"], state["small"])


def test_one_plan_serves_every_version_and_buffer(url, trainer, reader, state):
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    for step in range(1, 5):
        with leased(url, reader.pull(into=target).version_id):  # Forces the other buffer.
            state["big"] += 1
            trainer.publish(step).wait()
            assert_same(reader.pull(into=dict(target)).tensors, state)
    assert reader.plans_made == 1


def test_returned_tensors_outlive_later_pulls(trainer, reader, state):
    kept = []
    for step in range(1, 6):
        state["small"].fill_(step)
        trainer.publish(step).wait()
        kept.append(reader.pull().tensors["small"][0])
    reader.close()
    assert [row.tolist() for row in kept] == [[step] * 3 for step in range(1, 6)]


def test_dropped_tensors_give_their_memory_to_the_next_pull(trainer, reader):
    assert len({reader.pull().tensors["big"].data_ptr() for _ in range(4)}) == 1


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda: {"bigg": torch.zeros(3000, 1000)}, "no tensor bigg; did you mean 'big'"),
        (
            lambda: {"big": torch.zeros(1000, 3000)},
            r"big has the shape \(3000, 1000\) in the version but \(1000, 3000\)",
        ),
        (lambda: {"big": torch.zeros(3000, 1000, device="meta")}, "big is a meta tensor"),
        (lambda: {"big": torch.zeros(1).expand(3000, 1000)}, "big is an expanded view"),
    ],
)
def test_a_bad_target_is_named_and_nothing_changes(trainer, reader, extra, message):
    target = {"small": torch.zeros(5, 3)} | extra()
    with pytest.raises(LayoutError, match=message):
        reader.pull(into=target, direct=True)
    assert not target["small"].any()


def test_a_tied_target_cannot_take_untied_weights(url, reader):
    with publisher(url) as trainer:
        trainer.bind({"embed": torch.ones(4), "head": torch.zeros(4)})
        trainer.publish(1)
        with pytest.raises(LayoutError, match="head and embed are tied here"):
            reader.pull(into=dict.fromkeys(["embed", "head"], torch.zeros(4)))


def test_waits_that_run_out_say_for_what(url, trainer, reader):
    with pytest.raises(WaitTimeout, match="step 5 or later of 'm': its trainer"):
        reader.pull(min_step=5, timeout=0.1)
    with Subscriber("other", url) as lost, pytest.raises(WaitTimeout, match=f"no running trainer .* at {url}"):
        lost.pull(timeout=0.1)
    with pytest.raises(PullError, match="no version 'm/x/1'"):
        reader.pull(version_id="m/x/1")


def test_a_follower_moves_to_a_new_run_with_earlier_steps_and_another_layout(url, reader):
    versions, seen = reader.follow(timeout=20), []
    for step, size in ((100, 4), (7, 6)):
        trainer = publisher(url)
        trainer.bind({"w": torch.ones(size)})
        trainer.publish(step)
        seen.append(next(versions))
        trainer.abort()
    assert [(weights.step, len(weights.tensors["w"])) for weights in seen] == [(100, 4), (7, 6)]
    assert seen[0].run_id != seen[1].run_id


@pytest.mark.parametrize("direct", [False, True])
def test_a_lease_that_runs_out_during_the_read_is_an_error(direct):
    class Expiring(RefitService):
        def DeleteVersionLease(self, request):
            super().DeleteVersionLease(request)
            self.DeleteWeightVersion(pb.VersionRequest(uid=request.version_id))
            return pb.DeleteReply(deleted=False)

    with (
        closing(Server("127.0.0.1", 0, {CONTROL: Expiring()})) as server,
        publisher(server.address) as trainer,
        Subscriber("m", server.address) as reader,
    ):
        trainer.bind({"w": torch.ones(4)})
        trainer.publish(1)
        target = {"w": torch.zeros(4)}
        with pytest.raises(PullError, match="ran out during the read") as error:
            reader.pull(into=target, direct=direct)
        assert ("mixed" in str(error.value)) == bool(target["w"].any()) == direct


def test_readers_of_a_trainer_in_a_tight_loop_get_whole_versions(url):
    state = {f"w{i}": torch.zeros(100_000) for i in range(8)}

    def read():
        with Subscriber("m", url) as reader:
            for _, weights in zip(range(25), reader.follow(timeout=20), strict=False):
                assert all((tensor == weights.step).all() for tensor in weights.tensors.values())

    with publisher(url) as trainer, ThreadPoolExecutor() as pool:
        trainer.bind(state)
        readers, step = [pool.submit(read) for _ in range(3)], 0
        while not all(reader.done() for reader in readers):
            step += 1
            for tensor in state.values():
                tensor.fill_(step)
            trainer.publish(step, wait=step % 2 == 0)
        for reader in readers:
            reader.result()


def catalog_of(data):
    return Catalog([SlotTable(manifest.decode(data, manifest.digest(data), "peer"))])


def manifest_with(**changes):
    shard = {"agent_name": "a", "device_id": 0, "addr": 4096, "shard_offset": [0, 0], "shape": [2, 3]}
    tensor = {"name": "w", "dtype": "torch.float32", "elsize": 4, "full_shape": [2, 3], "shards": [shard]}
    for key, value in changes.items():
        (shard if key in shard else tensor)[key] = value
    head = {"schema": "mx.reshard.shard_table.v1", "agent_name": "a", "metadata_endpoint": "", "agent_meta_b64": ""}
    return json.dumps(head | {"tensors": [tensor]}).encode()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [1, 3]}, r"no rank holds element \(1, 0\)"),
        ({"shard_offset": [1, 0]}, "not inside"),
        ({"shape": [6]}, "not inside"),
        ({"shards": []}, "no rank holds"),
        ({"addr": -1}, "not valid"),
        ({"dtype": "torch.load"}, "bad dtype"),
        ({"elsize": 2}, "bad dtype"),
        ({"full_shape": [1 << 30, 1 << 30]}, "more than 16 TiB"),
    ],
)
def test_a_faulty_manifest_is_refused(changes, message):
    assert catalog_of(manifest_with()).specs["w"].shape == (2, 3)
    with pytest.raises(PullError, match=message):
        catalog_of(manifest_with(**changes))


@given(st.integers(0, len(manifest_with()) - 1), st.binary(max_size=3))
def test_a_damaged_manifest_is_whole_or_refused(position, junk):
    data = manifest_with()
    with suppress(PullError):
        catalog = catalog_of(data[:position] + junk + data[position + 1 :])
        assert catalog.boxes.shape.prod(1).sum() == sum(
            torch.Size(shape).numel() for shape, _ in catalog.specs.values()
        )


def test_a_module_whose_state_dict_holds_copies_is_refused(trainer, reader):
    module = torch.nn.ParameterDict({"small": torch.zeros(5, 3)})
    module.register_state_dict_post_hook(lambda _, state, *__: state.update(small=state["small"].clone()))
    with pytest.raises(LayoutError, match="gives a copy of small"):
        reader.pull(into=module)


def many_corners():
    """Each box lies inside a tensor of eight dimensions, and so has 256 corners."""
    box = {"agent_name": "a", "device_id": 0, "addr": 0, "shape": [1] * 8}
    boxes = [box | {"shard_offset": offset} for offset in itertools.product(range(5), repeat=8)]
    return manifest_with(full_shape=[6] * 8, shards=boxes[:140_000])


HOSTILE = {
    "corrupt": (lambda: manifest_with()[:-9], "not valid"),
    "altered": (manifest_with, "does not match the digest"),
    "nested": (lambda: b'{"x":' + b"[" * 100_000, "not valid"),
    "oversized": (lambda: bytes(MAX_MESSAGE_BYTES + 1), "larger than max"),
    "empty": (lambda: json.dumps(json.loads(manifest_with()) | {"tensors": []}).encode(), "no tensor"),
    "gap": (lambda: manifest_with(shape=[2, 2]), r"no rank holds element \(0, 2\)"),
    "outside": (lambda: manifest_with(shard_offset=[0, (1 << 40) - 1]), "not inside"),
    "huge": (lambda: manifest_with(full_shape=[1 << 21] * 2, shape=[1 << 21] * 2), "more than this host has"),
    "corners": (many_corners, "more than 33,554,432 corners"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_bad_manifest_from_a_rank_is_refused_before_any_allocation_or_read(url, reader, monkeypatch, kind):
    data, message = HOSTILE[kind][0](), HOSTILE[kind][1]
    rank = SimpleNamespace(GetWeightVersionShardManifest=lambda _: pb.ManifestReply(manifest=data))
    for target in ("subscribe.host_tensors.allocate", "subscribe.landing.allocate", "transport.nixl.Agent"):
        monkeypatch.setattr(f"mx_plugins.{target}", lambda *_, **__: pytest.fail("too late"))
    with closing(Server("127.0.0.1", 0, {MANIFESTS: rank})) as server, control(url) as client:
        client.create_version("v", "v", ["slot"])
        fields = {"manifest_digest": manifest.digest(data + b" " * (kind == "altered")), "worker_id": client.worker_id}
        client.create_shard(pb.Shard(version_id="v", source_slot_id="slot", manifest_endpoint=server.address, **fields))
        with pytest.raises(PullError, match=message):
            reader.pull(version_id="v")


def test_tensor_names_are_only_text(url, reader):
    state = {name: torch.randn(2) for name in ("../a/b.c", " two words ", "层.вес", 'q"\\\n', "")}
    with publisher(url) as trainer:
        trainer.bind(state)
        trainer.publish(1)
        assert_same(reader.pull().tensors, state)
