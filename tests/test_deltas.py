"""Deltas between a real publisher and real readers: when they are used, and that they never give other weights."""

import json
import subprocess
import threading
import time
from contextlib import ExitStack

import pytest
import torch
from delta_runs import Run, blank, model, same_bits
from safetensors.torch import load_file
from support import COMMAND, leased, publisher, until
from typer.testing import CliRunner

from mx_plugins import Subscriber
from mx_plugins.cli import app
from mx_plugins.protocol import run_pb2
from mx_plugins.protocol.rpc import Code, RpcError
from mx_plugins.publish import delta_encoder, delta_server
from mx_plugins.publish.delta_server import DeltaServer
from mx_plugins.subscribe import delta_gauge
from mx_plugins.subscribe.delta_gauge import Gauge
from mx_plugins.subscribe.targets import Slice
from mx_plugins.transport.nixl import Nixl

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def start(url):
    with ExitStack() as stack:

        def start(state=None, row_parallel=(), **settings):
            trainer = stack.enter_context(publisher(url, **{"deltas": "on"} | settings))
            run = Run(trainer, state or model(), row_parallel=row_parallel)
            if trainer.config.deltas == "on":
                run.encoded()
            return run

        yield start


@pytest.fixture
def reader(url):
    with Subscriber("m", url, timeout=30) as reader:
        yield reader


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("settings", "direct"),
    [({}, False), ({}, True), ({"buffers": 1}, False), ({"staging": "in_place"}, True), ({"staging": "host"}, False)],
)
def test_after_one_full_read_only_the_changes_travel(start, reader, settings, direct, device):
    run = start(model(device), **settings)
    target = blank(run.state)
    first = reader.pull(into=target, direct=direct)
    assert (first.bytes_read, first.bytes_saved, first.changed_share) == (run.nbytes, 0, None)
    for _ in range(3):
        run.train()
        weights = reader.pull(into=target, direct=direct)
        assert same_bits(target, run.state)
        assert weights.bytes_read < run.nbytes / 70
        assert weights.bytes_read + weights.bytes_saved == run.nbytes
        assert weights.changed_share == pytest.approx(0.02, rel=0.05)
    run.train()
    assert run.trainer.stats.bytes_saved > 2.9 * run.nbytes
    assert run.trainer.stats.changed_share == pytest.approx(0.02, rel=0.3)
    assert reader.plans_made == 1


def test_every_dtype_odd_sizes_and_tied_names_come_bit_for_bit(start, reader):
    dtypes = [torch.bool, torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float16, torch.int32, torch.int64]
    dtypes += [torch.float32, torch.float64, torch.bfloat16, torch.complex64]
    state = {str(dtype): torch.rand(333, 7).mul(2).int().to(dtype) for dtype in dtypes}
    state |= {"scalar": torch.tensor(1.0), "long": torch.zeros(1_200_001, dtype=torch.uint8)}
    state["tied"] = state["torch.bfloat16"]
    run = start(state)
    reader.pull()
    for _ in range(2):
        run.train()
        weights = reader.pull()
        assert weights.bytes_read < run.nbytes / 20 and same_bits(weights.tensors, state)
        del weights


@pytest.mark.parametrize(("rollout_tp", "direct"), [(1, False), (1, True), (4, False)])
def test_slices_that_cut_frames_overlap_or_need_a_cast_are_patched_and_proved(start, reader, rollout_tp, direct):
    run = start(row_parallel=["o_proj"], rollout_tp=rollout_tp)
    boxes = [
        ("embed", (500, 0), (531, 768), torch.bfloat16),
        ("embed", (1000, 3), (200, 101), torch.bfloat16),
        ("o_proj", (0, 256), (512, 256), torch.bfloat16),
        ("norm", (3,), (500,), torch.float64),
    ]
    slices = [Slice(name, offset, torch.zeros(shape, dtype=dtype)) for name, offset, shape, dtype in boxes]
    full = reader.pull(into=slices, direct=direct).bytes_read
    for _ in range(2):
        run.train()
        weights = reader.pull(into=slices, direct=direct)
        assert weights.bytes_read < full / 20 and weights.bytes_read + weights.bytes_saved == full
        for each in slices:
            region = tuple(slice(at, at + size) for at, size in zip(each.offset, each.tensor.shape, strict=True))
            assert torch.equal(each.tensor, run.state[each.name][region].to(each.tensor.dtype))


def test_a_tensor_parallel_reader_fetches_only_its_share(start, url, reader):
    run = start(row_parallel=["o_proj"], rollout_tp=4)
    quarter = [
        Slice("embed", (512, 0), torch.zeros(512, 768).bfloat16()),
        Slice("o_proj", (0, 256), torch.zeros(512, 256).bfloat16()),
    ]
    with Subscriber("m", url) as other:
        for _ in range(2):
            run.train()
            part = reader.pull(into=quarter).bytes_read
            everything = other.pull().bytes_read
    assert part < everything / 4 * 1.1 < run.nbytes / 100


def test_skipped_versions_come_as_a_chain_until_the_ring_has_dropped_the_base(start, reader):
    run = start()
    target = blank(run.state)
    reader.pull(into=target)
    for _ in range(4):
        run.train()
        run.encoded()
    assert reader.pull(into=target).changed_share == pytest.approx(0.08, rel=0.05)
    assert same_bits(target, run.state)
    assert reader.pull(into=target).bytes_read < 1000
    run.deltas._encoder.ring.limit = 200_000
    for _ in range(5):
        run.train()
        run.encoded()
    assert 0 < run.deltas._encoder.ring.nbytes <= 200_000
    assert reader.pull(into=target).bytes_saved == 0 and same_bits(target, run.state)


def test_the_chain_goes_on_while_a_slow_reader_holds_the_other_buffer(start, url, reader):
    run = start()
    target = blank(run.state)
    reader.pull(into=target)
    with leased(url, run.last.version_id):
        for _ in range(3):
            run.train()
            assert reader.pull(into=target).bytes_read < run.nbytes / 70 and same_bits(target, run.state)


def test_no_step_waits_for_the_encoder_and_a_snapshot_overwritten_under_it_breaks_no_chain(start, reader, monkeypatch):
    run = start()
    target = blank(run.state)
    reader.pull(into=target)
    entered = threading.Event()
    go_on = threading.Event()
    catch_up = delta_encoder.catch_up

    def stalled(old, new):
        entered.set()
        go_on.wait(30)
        return catch_up(old, new)

    monkeypatch.setattr(delta_encoder, "catch_up", stalled)
    run.train()
    assert entered.wait(30)
    for _ in range(3):
        run.train()
    go_on.set()
    assert reader.pull(into=target).bytes_read < run.nbytes / 10 and same_bits(target, run.state)
    assert [link.number for link in run.deltas._encoder.ring.chain(1, 5)] == [None, 4, 5]


def test_a_step_that_changes_most_values_is_read_in_full_and_deltas_then_resume(start, reader):
    run = start()
    target = blank(run.state)
    reader.pull(into=target)
    saved = []
    for share in (1.0, 0.5, 0.01, 0.01):
        run.train(share)
        saved.append(reader.pull(into=target).bytes_saved > 0)
        assert same_bits(target, run.state)
    assert saved == [False, False, False, True]


@pytest.mark.parametrize("how", ["into", "direct", "new", "direct slice"])
def test_a_target_that_the_user_changed_still_gets_the_trainers_weights(start, reader, how):
    run = start()
    target = blank(run.state)
    into = {"new": None, "direct slice": [Slice("embed", (0, 0), target["embed"][:100])]}.get(how, target)
    tensors = reader.pull(into=into, direct="direct" in how).tensors
    words = (tensors if how == "new" else target)["embed"].view(torch.int16)
    words[3, 0] += 1
    words[3, 1] -= 1
    del tensors, words
    run.train()
    weights = reader.pull(into=into, direct="direct" in how)
    assert (weights.bytes_saved > 0) == (how == "into")
    rows = 100 if how == "direct slice" else None
    assert torch.equal((weights.tensors if how == "new" else target)["embed"][:rows], run.state["embed"][:rows])


def flip_a_bit(reply):
    reply.frames[-1] = reply.frames[-1][:-9] + bytes([reply.frames[-1][-9] ^ 128]) + reply.frames[-1][-8:]


def fail(reply):
    raise RpcError(Code.INTERNAL, "broken")


DAMAGES = [
    flip_a_bit,
    fail,
    lambda reply: reply.frames.reverse(),
    lambda reply: reply.frames.pop(),
    lambda reply: reply.digests.extend([b""] * 1000),
    lambda reply: setattr(reply, "links", 1 << 31),
    lambda reply: (reply.ClearField("frames"), reply.ClearField("links")),
]


def test_a_damaged_delta_leads_to_a_full_read(start, reader, monkeypatch):
    run = start()
    target = blank(run.state)
    reader.pull(into=target)
    answer = DeltaServer.answer
    for damage in DAMAGES:

        def damaged(*args, damage=damage):
            reply = answer(*args)
            damage(reply)
            return reply

        monkeypatch.setattr(DeltaServer, "answer", damaged)
        run.train()
        run.encoded()
        weights = reader.pull(into=target)
        assert weights.bytes_read >= run.nbytes and weights.bytes_saved == 0 and same_bits(target, run.state)
    monkeypatch.undo()
    run.train()
    assert reader.pull(into=target).bytes_saved > 0 and same_bits(target, run.state)


def test_a_rank_that_never_has_the_delta_ready_is_read_in_full_in_time(start, reader, monkeypatch):
    run = start()
    reader.pull()
    run.train()
    monkeypatch.setattr(DeltaServer, "answer", lambda *_: run_pb2.DeltaReply(retry_seconds=1e9))
    assert same_bits(reader.pull(timeout=2).tensors, run.state)


def test_a_read_that_fails_halfway_leaves_no_base(start, reader, monkeypatch):
    run = start()
    target = blank(run.state)
    reader.pull(into=target)
    run.train()
    with monkeypatch.context() as patched:
        patched.setattr(type(run.trainer._running.parts.shards), "_served", served_once(run))
        with pytest.raises(Exception, match="does not vouch"):
            reader.pull(into=target)
    run.train()
    assert reader.pull(into=target).bytes_saved == 0 and same_bits(target, run.state)


def served_once(run):
    """The rank sends its delta, and then no longer vouches for the version."""
    run.encoded()
    served = type(run.trainer._running.parts.shards)._served
    before = run.deltas.bytes_saved

    def until_sent(self, version_id):
        if run.deltas.bytes_saved > before:
            raise RpcError(Code.NOT_FOUND, "gone")
        return served(self, version_id)

    return until_sent


def test_a_restarted_run_with_the_same_numbers_is_read_in_full(start, reader):
    old = start()
    target = blank(old.state)
    reader.pull(into=target)
    old.trainer.close()
    new = start({name: tensor + 1 for name, tensor in model().items()})
    new.train()
    assert reader.pull(into=target).bytes_saved == 0 and same_bits(target, new.state)
    new.train()
    assert reader.pull(into=target).bytes_saved > 0 and same_bits(target, new.state)


@pytest.mark.parametrize(
    "fields",
    [
        {"boxes": [3], "parts": [0], "ranges": [b""]},
        {"boxes": [1], "parts": [1], "ranges": [b""]},
        {"boxes": [0, 1], "parts": [0], "ranges": [b""]},
        {"boxes": [0], "parts": [0]},
        {"boxes": [0], "parts": [0], "ranges": [bytes(4) + b"\xff" * 4]},
        {"boxes": [0], "parts": [0], "ranges": [b"\1\2\3"]},
    ],
)
def test_frames_and_ranges_that_do_not_exist_are_refused(start, fields):
    run = start()
    request = run_pb2.DeltaRequest(most_changed=0.2, base_run_id=run.deltas._run_id, base=1, **fields)
    with pytest.raises(RpcError) as error:
        run.deltas.answer(request, 1, 0)
    assert error.value.code is Code.INVALID_ARGUMENT


@pytest.fixture
def slow_reads(monkeypatch):
    read = Nixl.read
    monkeypatch.setattr(Nixl, "read", lambda *args: (time.sleep(0.1), read(*args)))
    monkeypatch.setattr(delta_gauge, "FIRST_READ_SECONDS", 0.0)


def as_if_remote(monkeypatch):
    most_changed = Gauge.most_changed
    monkeypatch.setattr(Gauge, "most_changed", lambda self, mode, same_host: most_changed(self, mode, same_host=False))


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_nothing_is_made_or_asked_for_on_one_host_or_when_off(start, reader, slow_reads, monkeypatch, mode):
    asked = []
    monkeypatch.setattr(DeltaServer, "answer", lambda *args: asked.append(args))
    if mode == "off":
        as_if_remote(monkeypatch)
    run = start(deltas=mode)
    for _ in range(3):
        run.train()
        assert reader.pull().bytes_read == run.nbytes
    assert not asked and run.deltas._worker is None


def test_auto_makes_deltas_for_a_slow_reader_and_stops_when_it_has_gone(start, reader, slow_reads, monkeypatch):
    as_if_remote(monkeypatch)
    monkeypatch.setattr(delta_server, "WISH_SECONDS", 0.0)
    run = start(deltas="auto")
    target = blank(run.state)
    reader.pull(into=target)
    run.encoded()
    run.train()
    assert reader.pull(into=target).bytes_read < run.nbytes / 70 and same_bits(target, run.state)
    for _ in range(delta_server.WISH_SNAPSHOTS + 1):
        run.train(0.001)
    until(lambda: not run.deltas._encoder._base and not run.deltas._encoder.ring.nbytes)


def test_the_gauge_follows_the_link_and_gives_up_deltas_that_lose():
    def share(gbits, first=False):
        gauge.note_read(size, size * 8 / gbits / 1e9 + 0.4 * first, first=first)
        return gauge.most_changed("auto", same_host=False)

    gauge = Gauge()
    size = 1 << 30
    assert share(400, first=True) == share(25) == 0
    assert share(10) < 0.11 < share(1)
    gauge.note_read(1000, 0.001, first=False)
    for _ in range(3):
        assert gauge.most_changed("auto", same_host=False) > 0.11
        gauge.note_patch(size, 100.0)
    assert [share(1) > 0 for _ in range(40)] == [False] * 31 + [True] * 9


def test_status_shows_the_share_changed_and_the_bytes_saved(start, url, reader):
    run = start()
    reader.pull()
    run.train()
    weights = reader.pull()
    command = ["status", "m", "--server-url", url]
    (shown,) = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["readers"]
    for name in ("bytes_read", "bytes_saved", "changed_share"):
        assert shown[name] == getattr(weights, name) > 0
    assert f"{weights.changed_share:.2%} changed" in CliRunner().invoke(app, command).stdout


def test_a_followed_folder_of_several_files_is_patched_from_its_own_files(start, url, tmp_path):
    run = start(row_parallel=["o_proj"], rollout_tp=4)
    folder = tmp_path / "out"
    command = [COMMAND, "pull", "m", folder, "--follow", "--server-url", url, "--max-file-gb", "0.002"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert "deltas" not in follower.stdout.readline()
            for damaged in (False, True, False):
                files = sorted(folder.glob("*.safetensors"), key=lambda file: file.stat().st_size)
                assert len(files) > 1
                if damaged:
                    with files[-1].open("r+b") as file:
                        file.seek(-4, 2)
                        file.write(b"oops")
                run.train()
                line = follower.stdout.readline()
                assert ("MB with deltas" if damaged else "kB with deltas") in line
                stored = [load_file(file) for file in folder.glob("*.safetensors")]
                assert same_bits({name: each[name] for each in stored for name in each}, run.state)
        finally:
            follower.terminate()
