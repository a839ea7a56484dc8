"""A trainer whose steps change few values, for the tests of deltas."""

import torch
from support import until


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def same_bits(actual, expected):
    return all(torch.equal(raw(actual[name]).cpu(), raw(tensor).cpu()) for name, tensor in expected.items())


def model(device="cpu"):
    torch.manual_seed(0)
    return {
        "embed": torch.randn(2048, 768, device=device).bfloat16(),
        "o_proj": torch.randn(512, 1024, device=device).bfloat16(),
        "norm": torch.randn(1001, device=device),
    }


class Run:
    """A trainer whose steps flip the lowest bit of some values."""

    def __init__(self, trainer, state, **bind):
        self.trainer = trainer
        self.state = state
        self.nbytes = sum(tensor.nbytes for tensor in state.values())
        self.step = 0
        trainer.bind(state, **bind)
        self.publish()

    @property
    def deltas(self):
        return self.trainer._running.parts.shards.deltas

    def publish(self):
        self.step += 1
        self.last = self.trainer.publish(self.step)
        self.last.wait()

    def encoded(self):
        until(lambda: self.deltas._encoder and self.deltas._encoder.passed == self.trainer.stats.version)

    def train(self, share=0.02):
        if self.trainer.config.staging == "in_place":
            self.last.release()
        for tensor in {tensor.data_ptr(): tensor for tensor in self.state.values()}.values():
            lowest = raw(tensor)[:: tensor.itemsize]
            lowest ^= (torch.rand(len(lowest), device=tensor.device) < share).to(torch.uint8)
        self.publish()


def blank(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}
