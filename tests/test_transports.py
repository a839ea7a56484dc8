"""One contract for NIXL and for a transport that a user defines, and the registry."""

import pickle
from contextlib import closing

import numpy as np
import pytest
import torch
from socket_transport import SocketTransport, Unplugged
from support import assert_same, publisher

from mx_plugins import Batch, ConfigError, PublishConfig, Publisher, ReadError, Subscriber, register_transport
from mx_plugins.protocol.timing import Deadline
from mx_plugins.transport import registry
from mx_plugins.transport.nixl import Nixl

SIZE = 12 << 20


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))


@pytest.fixture(params=[Nixl, SocketTransport])
def kind(request):
    return request.param


def content(seed):
    return torch.randint(256, (SIZE,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


class Peer:
    def __init__(self, kind, seed):
        self.memory, self.transport = content(seed), kind("127.0.0.1")
        self.name, self.metadata = self.transport.serve([self.memory])

    def batch(self, local, spans):
        rows = np.array(spans) + np.array([self.memory.data_ptr(), local, 0])
        return Batch(self.name, self.metadata, "DRAM", 0, torch.device("cpu"), rows)

    def fill(self, seed):
        self.memory.copy_(content(seed))


def read(transport, transfer, seconds=20):
    deadline = Deadline(seconds)

    def waiting(peer):
        if not deadline.left():
            raise ReadError(peer, "time is up")

    transport.read(transfer, waiting)


def test_a_transfer_reads_its_spans_from_each_peer_again_and_again(spawn, kind):
    peers, target = [spawn(Peer, kind, seed) for seed in (1, 2)], torch.zeros(SIZE, dtype=torch.uint8)
    spans = [[(7, 0, 5), (100, 9, 9 << 20)], [(SIZE - 1, SIZE - 3, 1)]]
    with closing(kind("127.0.0.1")) as transport:
        registration = transport.register([target])
        batches = [peer.batch(target.data_ptr(), own) for peer, own in zip(peers, spans, strict=True)]
        transfer = transport.prepare(batches)
        for seeds in ((1, 2), (3, 4)):
            expected = torch.zeros_like(target)
            for peer, seed, own in zip(peers, seeds, spans, strict=True):
                peer.fill(seed)
                for remote, local, length in own:
                    expected[local : local + length] = content(seed)[remote : remote + length]
            read(transport, transfer)
            assert torch.equal(target, expected)
        transport.release(transfer)
        transport.deregister(registration)
    assert kind.unavailable() is None and batches[0].peer != batches[1].peer


@pytest.mark.parametrize("fault", ["killed", "frozen", "outside"])
def test_a_read_that_cannot_finish_names_its_peer(spawn, kind, monkeypatch, fault):
    monkeypatch.setenv("UCX_TLS", "tcp")
    peer, target = spawn(Peer, kind, 1), torch.zeros(SIZE, dtype=torch.uint8)
    batch = peer.batch(target.data_ptr(), [(4096 * (fault == "outside"), 0, SIZE)])
    {"killed": peer.kill, "frozen": peer.process.suspend, "outside": bool}[fault]()
    with closing(kind("127.0.0.1")) as transport, pytest.raises(ReadError) as error:
        transport.register([target])
        read(transport, transport.prepare([batch]), 0.5)
    assert pickle.loads(pickle.dumps(error.value)).peer == batch.peer


def test_a_reader_uses_the_transport_that_the_trainer_chose(url):
    register_transport("My-Socket", SocketTransport)
    state = {"a": torch.randn(300, 70), "b": torch.randn(3).bfloat16()}
    with publisher(url, transport="my_socket ") as trainer, Subscriber("m", url) as reader:
        trainer.bind(state)
        trainer.publish(1)
        assert_same(reader.pull().tensors, state)
        del registry._registered["my_socket"]
        with Subscriber("m", url) as stranger, pytest.raises(ConfigError, match=r"'my_socket'.* not registered"):
            next(stranger.follow())


def test_an_installed_package_adds_one_by_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    points = "[mx_plugins.transports]\nsocket = socket_transport:SocketTransport\nbroken = no_such_module:X\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.find_transport("socket") is SocketTransport
    with pytest.raises(ConfigError, match=r"No module named 'no_such_module'\. Available: nixl,.* socket"):
        PublishConfig(transport="broken")


@pytest.mark.parametrize(("name", "reason"), [("nxil", "not registered"), ("unplugged", "the cable is out")])
def test_a_name_that_cannot_work_fails_at_once_and_lists_those_that_can(name, reason):
    register_transport("unplugged", Unplugged)
    with pytest.raises(ConfigError, match=rf"'{name}' cannot be used: .*{reason}.*Available: nixl"):
        PublishConfig(transport=name)
    config = PublishConfig(model_name="m")
    config.transport = name
    with pytest.raises(ConfigError, match=reason):
        Publisher(config)


def test_only_transports_can_be_registered_and_nixl_stays():
    with pytest.raises(ConfigError, match="must be a subclass"):
        register_transport("x", object)
    with pytest.raises(ConfigError, match="built in"):
        register_transport("NIXL", SocketTransport)
