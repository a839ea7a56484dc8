"""The shared serving code, between a real trainer and a toy engine whose weights the test can see."""

import json
import logging
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, publisher, until

from mx_plugins import ConfigError, LayoutError, PullError
from mx_plugins.layout.box import Box
from mx_plugins.serving import batches, fp8
from mx_plugins.serving.coverage import Contract, Weight, head_of, mark_unfilled, prove_filled, reach
from mx_plugins.serving.lockstep import load_first_version
from mx_plugins.serving.model import BlockFormat, Model, Placement, TensorSpec, Write
from mx_plugins.serving.replica import Replica
from mx_plugins.serving.server import Server, State
from mx_plugins.serving.settings import ServerSettings
from mx_plugins.serving.updater import Updater
from mx_plugins.subscribe import peers

CPU = torch.device("cpu")
BLOCKS = BlockFormat(4, 8, torch.bfloat16)
SHAPES = {"rows": (40, 24), "columns": (16, 64), "split": (24, 10), "narrow": (2, 22, 20), "odd": (7,), "scalar": ()}


def version_at(step):
    generator = torch.Generator().manual_seed(step)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in SHAPES.items()}


def block_by_block(weights, blocks):
    """The definition, one block at a time."""
    values = torch.empty(weights.shape, dtype=fp8.FP8)
    scales = torch.empty(-(-weights.shape[0] // blocks.rows), -(-weights.shape[1] // blocks.columns))
    for row, column in torch.ones_like(scales).nonzero().tolist():
        where = (
            slice(row * blocks.rows, (row + 1) * blocks.rows),
            slice(column * blocks.columns, (column + 1) * blocks.columns),
        )
        scales[row, column] = weights[where].float().abs().max().clamp(min=1e-4) / 448
        values[where] = (weights[where].float() * (1 / scales[row, column])).to(fp8.FP8)
    return values, scales


class Toy(Model, Server):
    """A server with one worker, which takes each tensor in another way."""

    name = "toy"

    def __init__(self, url, **chosen):
        self.settings = ServerSettings.parse({"server_url": url} | chosen, "m")
        self.rows = torch.zeros(20, 24)
        self.columns = torch.zeros(32, 16, dtype=torch.bfloat16)
        self.split = torch.zeros(4, 6, 10, dtype=torch.bfloat16)
        self.values = torch.zeros(2, 14, 20, dtype=fp8.FP8)
        self.scales = torch.zeros(2, 4, 3)
        self.scalar = torch.zeros((), dtype=torch.bfloat16)
        self.loaded = {}
        self.asleep = False
        self.paused = False
        self.pauses = 0
        self.while_pausing = lambda: None
        self.replica = Replica(self, self.settings)
        load_first_version("toy, loading", self.replica, self.settings, lambda value: [value], leads=True)

    def place(self, specs):
        writes = [
            Write("rows", Box((20, 0), (20, 24)), self.rows),
            Write("columns", Box((0, 32), (16, 32)), self.columns.T),
            Write("split", Box.whole((24, 10)), self.split.transpose(0, 1)),
            Write("scalar", Box.whole(()), self.scalar),
        ]
        narrow = Write("narrow", Box((0, 8, 0), (2, 14, 20)), self.values)
        scales = Write("narrow_scale", Box((0, 2, 0), (2, 4, 3)), self.scales)
        return Placement(CPU, writes, [fp8.with_scales(narrow, SHAPES["narrow"], [scales], BLOCKS)], BLOCKS, ["odd"])

    @contextmanager
    def reloading(self):
        yield

    def load(self, tensors):
        self.loaded = dict(tensors)

    def assert_holds(self, step):
        version = version_at(step)
        assert torch.equal(self.rows, version["rows"][20:].float())
        assert torch.equal(self.columns.T, version["columns"][:, 32:])
        assert torch.equal(self.split.transpose(0, 1).reshape(24, 10), version["split"])
        assert torch.equal(self.scalar, version["scalar"]) and torch.equal(self.loaded["odd"], version["odd"])
        for matrix, own_values, own_scales in zip(version["narrow"], self.values, self.scales, strict=True):
            values, scales = block_by_block(matrix, BLOCKS)
            assert torch.equal(own_values.float(), values[8:].float()) and torch.equal(own_scales, scales[2:])

    def state(self):
        return State(self.replica.version, whole=self.replica.version is not None, asleep=self.asleep)

    def prefetch(self, version):
        self.replica.prefetch(version)

    def poll(self):
        return [self.replica.poll()]

    def pause(self, mode):
        self.paused = True
        self.pauses += 1
        self.while_pausing()
        return True

    def install(self, version):
        assert self.paused
        return [self.replica.install(version)]

    def resume(self):
        self.paused = False


class Run:
    def __init__(self, url, step, more=None, **chosen):
        self.state = version_at(step) | (more or {})
        self.publisher = publisher(url, **chosen)
        self.publisher.bind(self.state)
        self.publish(step)

    def publish(self, step):
        for name, tensor in version_at(step).items():
            self.state[name].copy_(tensor)
        self.publisher.publish(step).wait()

    def close(self):
        self.publisher.close()


@pytest.fixture
def serve(url):
    """Gives a run at step 0, a toy that has loaded it, and that toy's updater."""
    with ExitStack() as stack:

        def serve(*, counted=False, patience=30, **chosen):
            run = stack.enter_context(closing(Run(url, 0, timeout=patience)))
            toy = Toy(url, **chosen)
            stack.callback(toy.replica.close)
            return run, toy, stack.enter_context(closing(Updater(toy, toy.settings, counted=counted)))

        yield serve


def shown(url):
    return next(each for each in json.loads(cli("status", "m", "--json", url=url))["readers"] if "toy@" in each["id"])


@pytest.mark.parametrize("prefetch", ["host", "device", "off"])
@pytest.mark.parametrize("batch_bytes", [64, 400, 1 << 20])
def test_every_way_of_taking_a_tensor_is_exact_in_batches_of_any_size(serve, url, monkeypatch, prefetch, batch_bytes):
    monkeypatch.setattr(batches, "BATCH_BYTES", batch_bytes)
    run, toy, updater = serve(prefetch=prefetch)
    toy.assert_holds(0)
    run.publish(1)
    assert updater.update().bytes_read == 2 * (20 * 24 + 16 * 32 + 240 + 2 * 14 * 20 + 7 + 1)
    toy.assert_holds(1)
    run.close()

    # A new run needs new read plans, and none of them may be made in the pause.
    toy.while_pausing = lambda: monkeypatch.setattr(peers, "Landing", None)
    with closing(Run(url, 2)):
        assert updater.update().step == 2
    toy.assert_holds(2)


def test_the_weights_are_untouched_until_the_pause(serve):
    run, toy, updater = serve()
    run.publish(1)
    toy.while_pausing = lambda: (toy.assert_holds(0), run.close())
    updater.update()
    toy.assert_holds(1)


def test_without_prefetch_a_trainer_that_dies_while_requests_drain_leaves_the_old_step(serve):
    run, toy, updater = serve(prefetch="off", patience=2)  # Its close waits that long for our hold.
    run.publish(1)
    toy.while_pausing = run.close
    with pytest.raises(PullError):
        updater.update(timeout=0.3)
    toy.assert_holds(0)
    assert not toy.paused and not updater.mixed


def test_without_prefetch_a_long_drain_ends_on_the_newest_version(serve):
    run, toy, updater = serve(prefetch="off")
    run.publish(1)
    toy.while_pausing = lambda: run.publish(2)
    assert (updater.update().step, toy.pauses) == (2, 1)
    toy.assert_holds(2)


def test_a_follower_paces_the_trainer_and_shows_in_status_unless_it_sleeps_or_refuses(serve, url, caplog):
    first, toy, updater = serve(counted=True)
    threading.Thread(target=updater.follow).start()
    first.close()
    toy.while_pausing = lambda: time.sleep(0.1)
    head = {"value_head.weight": torch.ones(1, 4)}
    with closing(Run(url, 1, head, max_lag_steps=0)) as run:
        for step in (2, 3, 4):
            run.publish(step)
        until(lambda: shown(url)["step"] == 4)
        assert toy.pauses == 4 and shown(url)["following"] and 0.1 <= shown(url)["pause_seconds"] < 30
        assert "last pause" in cli("status", "m", url=url)
        toy.asleep = True
        until(lambda: not shown(url)["following"])
    assert caplog.text.count("Skipped value_head.weight") == 1

    with closing(Run(url, 9, {"bias": torch.ones(4)})):
        toy.asleep = False
        until(lambda: "no place for bias" in cli("status", "m", url=url))
        assert not shown(url)["following"] and toy.pauses == 4
    toy.assert_holds(4)
    assert any(each.levelno == logging.WARNING and "Staying at step 4" in each.message for each in caplog.records)

    with closing(Run(url, 1)):
        until(lambda: toy.pauses == 5 and not toy.paused and shown(url)["error"] == "")
    toy.assert_holds(1)


@settings(max_examples=40)
@given(st.integers(1, 20), st.integers(1, 30), st.sampled_from([0.0, 1e-6, 1.0, 1e30]))
def test_quantising_follows_the_definition_at_any_edge_and_size(height, width, size):
    weights = (torch.randn(height, width, generator=torch.Generator().manual_seed(height)) * size).bfloat16()
    values, scales = fp8.quantise(weights, BLOCKS)
    expected_values, expected_scales = block_by_block(weights, BLOCKS)
    assert torch.equal(values.float(), expected_values.float()) and torch.equal(scales, expected_scales)


def test_a_slice_that_cuts_through_a_block_is_refused():
    write = Write("w", Box((2, 0), (4, 8)), torch.zeros(4, 8, dtype=fp8.FP8))
    with pytest.raises(LayoutError, match="cuts through"):
        fp8.with_scales(write, (8, 8), [], BLOCKS)


@pytest.mark.parametrize(
    ("first", "view", "later"),
    [
        (torch.bfloat16, fp8.FP8, torch.bfloat16),
        (fp8.FP8, torch.bfloat16, fp8.FP8),
        (torch.bfloat16, torch.uint8, torch.bfloat16),
        (fp8.FP8, fp8.FP8, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, fp8.FP8),
    ],
)
def test_quantised_and_plain_values_never_stand_in_for_each_other(first, view, later):
    placement = Placement(CPU, [Write("w", Box.whole((4,)), torch.zeros(4, dtype=view))])
    specs = {"w": TensorSpec((4,), first)}
    with pytest.raises(LayoutError, match="w is torch"):
        Contract(specs, placement, [reach(placement, specs)]).check({"w": TensorSpec((4,), later)})


def test_only_what_is_named_like_a_head_outside_the_layers_counts_as_one():
    heads = ["v_head.summary.weight", "score.weight", "model.value_head.0.bias", "critic.layers.0.weight"]
    others = ["lm_head.bias", "model.layers.0.value.weight", "model.norm.bias", "overhead.weight"]
    assert [head_of(name) for name in heads] == ["v_head", "score", "model.value_head", "critic"]
    assert [head_of(name) for name in others] == [None] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, fp8.FP8])
def test_what_no_loader_wrote_is_counted_and_padding_ends_as_zeros(dtype):
    padded = Weight("padded", torch.zeros(3, 4, dtype=dtype), needed=8)
    mark_unfilled([padded])
    padded.tensor[:1] = torch.ones(1, 4).to(dtype)
    with pytest.raises(LayoutError, match=r"padded \(4 of 8 values\)"):
        prove_filled([(padded, 0)])
    mark_unfilled([padded])
    padded.tensor[:2] = torch.ones(2, 4).to(dtype)
    prove_filled([(padded, 4)])
    assert padded.tensor.float().sum(1).tolist() == [4, 4, 0]


def test_settings_are_taken_as_people_type_them():
    parsed = ServerSettings.parse({"prefetch": False, "pause_mode": "WAIT", "follow": "no", "timeout": "5"}, "policy")
    assert parsed == ServerSettings("policy", parsed.server_url, "wait", "off", False, 5.0)
    with pytest.raises(ConfigError, match="one of keep, wait"):
        ServerSettings.parse({"pause_mode": "abort"}, "policy")
