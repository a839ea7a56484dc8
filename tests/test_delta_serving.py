"""What a server reads and writes when its versions come as deltas."""

from contextlib import ExitStack, closing, contextmanager

import pytest
import torch
from delta_runs import Run, model
from support import publisher

from mx_plugins.layout.box import Box
from mx_plugins.serving import changes
from mx_plugins.serving.lockstep import load_first_version
from mx_plugins.serving.model import Model, Placement, Write
from mx_plugins.serving.replica import Replica
from mx_plugins.serving.server import Server, State
from mx_plugins.serving.settings import ServerSettings
from mx_plugins.serving.updater import Updater

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Toy(Model, Server):
    """Half of one tensor inside a larger weight, another transposed and cast, and a third that each reload clears."""

    name = "toy"

    def __init__(self, url, device, prefetch):
        self.settings = ServerSettings.parse({"server_url": url, "prefetch": prefetch}, "m")
        self.embed = torch.zeros(1100, 768, dtype=torch.bfloat16, device=device)[76:]
        self.o_proj = torch.zeros(1024, 512, device=device)
        self.norm = torch.zeros(1001, device=device)
        self.while_pausing = lambda: None
        self.replica = Replica(self, self.settings)
        load_first_version("toy, loading", self.replica, self.settings, lambda value: [value], leads=True)

    def place(self, specs):
        writes = [
            Write("embed", Box((1024, 0), (1024, 768)), self.embed),
            Write("o_proj", Box.whole((512, 1024)), self.o_proj.T),
            Write("norm", Box.whole((1001,)), self.norm),
        ]
        return Placement(self.embed.device, writes)

    def keeps(self, view):
        return view.data_ptr() != self.norm.data_ptr()

    @contextmanager
    def reloading(self):
        self.norm.zero_()
        yield

    def load(self, tensors):
        raise AssertionError("everything is a plain copy")

    def holds(self, state):
        wanted = [state["embed"][1024:], state["o_proj"].T.float(), state["norm"]]
        return all(map(torch.equal, [self.embed.cpu(), self.o_proj.cpu(), self.norm.cpu()], wanted))

    def state(self):
        return State(self.replica.version, whole=self.replica.version is not None, asleep=False)

    def prefetch(self, version):
        self.replica.prefetch(version, compare=True)

    def poll(self):
        return [self.replica.poll()]

    def pause(self, mode):
        self.while_pausing()
        return True

    def install(self, version):
        return [self.replica.install(version)]

    def resume(self):
        pass


@pytest.fixture
def serve(url):
    with ExitStack() as stack:

        def serve(device="cpu", prefetch="host"):
            run = Run(stack.enter_context(publisher(url, deltas="on")), model())
            run.encoded()
            toy = Toy(url, device, prefetch)
            stack.callback(toy.replica.close)
            return run, toy, stack.enter_context(closing(Updater(toy, toy.settings, counted=False)))

        yield serve


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("prefetch", ["host", "device", "off"])
def test_a_server_reads_only_a_delta(serve, device, prefetch):
    run, toy, updater = serve(device, prefetch)
    # With no prefetched copy, only a weight that needs no cast is a base.
    without_base = run.state["o_proj"].nbytes + run.state["norm"].nbytes if prefetch == "off" else 0
    for _ in range(2):
        run.train()
        assert 0 < updater.update().bytes_read - without_base < run.nbytes / 100
        assert toy.holds(run.state)


@pytest.mark.parametrize("device", DEVICES)
def test_the_pause_writes_only_the_values_that_changed(serve, device):
    run, toy, updater = serve(device)
    before = run.state["embed"][1024:].clone()
    run.train()
    toy.while_pausing = lambda: toy.embed.fill_(torch.nan)  # Behind the replica's back, to see what it writes.
    updater.update()
    assert torch.equal(~toy.embed.isnan().cpu(), before != run.state["embed"][1024:])


@pytest.mark.parametrize("prefetch", ["host", "off"])
@pytest.mark.parametrize("rows", [1, 1024])
def test_weights_that_someone_changed_become_the_trainers_again(serve, prefetch, rows):
    run, toy, updater = serve(prefetch=prefetch)
    toy.embed[:rows] = 7
    toy.o_proj[:rows] = 7
    run.train()
    updater.update()
    assert toy.holds(run.state)


@pytest.mark.parametrize("when", ["before", "after"])
def test_everything_is_written_if_the_weights_may_have_changed_since_the_comparison(serve, monkeypatch, when):
    run, toy, updater = serve()

    def sleep():
        toy.replica.stop_comparing()
        toy.embed.zero_()

    if when == "after":
        toy.while_pausing = sleep
    else:
        find = changes.ChangedValues.find
        monkeypatch.setattr(changes, "_compare", None)  # The memory may be unmapped, so it must not be looked at.
        monkeypatch.setattr(changes.ChangedValues, "find", lambda *args: (sleep(), find(*args)))
    run.train()
    updater.update()
    assert toy.holds(run.state)
