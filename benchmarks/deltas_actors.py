"""The delta benchmark's weights, trainer and readers."""

import json
import time
from math import prod

import numpy as np
import torch
import xxhash

from mx_plugins import ControlServer, PublishConfig, Publisher, Subscriber
from mx_plugins.subscribe.targets import Slice

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES = [1e-6, 1e-5, 1e-4]
WARM_UP_STEPS = 9
ROW_PARALLEL = ("o_proj.weight", "down_proj.weight")
_PATTERN = 1 << 22


def make_steps(folder, small):
    """Save SmolLM2's bf16 weights before and after an AdamW step at each rate, on fp32 masters and real text.

    Masters from a bf16 checkpoint sit in the middle of their rounding intervals, which hides changes for many steps.
    So they are first spread over those intervals, as they are in a long run.
    """
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    torch.set_num_threads(2)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if small:
        model.model.layers = model.model.layers[:2]
    text = AutoTokenizer.from_pretrained(MODEL)(" ".join(" ".join(topics.values()).split())[:30_000]).input_ids
    weights = dict(model.named_parameters())
    (folder / "shapes.json").write_text(json.dumps({name: each.shape for name, each in weights.items()}))
    for each in weights.values():
        bits = each.data.view(torch.int32)
        bits += torch.randint_like(bits, -0x7FFF, 0x8000) * (bits << 1 != 0)
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=0.01, fused=True)
    warm_up = 1 if small else WARM_UP_STEPS
    for number, rate in enumerate([1e-5] * warm_up + RATES, 1 - warm_up):
        tokens = torch.tensor([text[start : start + 64] for start in torch.randint(len(text) - 64, (2,)).tolist()])
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        if number >= 0:
            flat = torch.cat([each.detach().bfloat16().view(-1) for each in weights.values()])
            np.save(folder / f"{number}.npy", flat.view(torch.int16).numpy())


def around_step(folder, rate):
    """The flat weights before and after the step at this rate."""
    number = RATES.index(rate)
    return [np.load(folder / f"{each}.npy", mmap_mode="r") for each in (number, number + 1)]


def shapes_in(folder):
    return json.loads((folder / "shapes.json").read_text())


def region(name, shape, rank, tp):
    """A tensor-parallel rank's part of a tensor."""
    parts = [slice(0, size) for size in shape]
    if len(shape) == 2:
        dim = int(name.endswith(ROW_PARALLEL))
        parts[dim] = slice(rank * shape[dim] // tp, (rank + 1) * shape[dim] // tp)
    return tuple(parts)


def hash_of(tensors):
    state = xxhash.xxh3_128()
    for tensor in tensors:
        state.update(tensor.contiguous().view(torch.int16).numpy())
    return state.digest()


class Trainer:
    """It replays a real step forwards and backwards, so that each version differs from the last by that step."""

    def __init__(self, host):
        torch.set_num_threads(1)
        self.plane = ControlServer(host, 0, no_auth=True)

    def begin(self, folder, shapes, settings):
        self.folder = folder
        self.step = 0
        rng = np.random.default_rng(0)
        self.pattern = (rng.choice([-1, 1], _PATTERN) * (rng.random(_PATTERN) < 0.017)).astype(np.int16)
        if shapes:
            self.flat = np.resize(rng.integers(0x3800, 0x3E00, _PATTERN, np.int16), sum(map(prod, shapes.values())))
        else:
            shapes = shapes_in(folder)
            self.flat = np.array(around_step(folder, RATES[1])[0])
        parts = torch.from_numpy(self.flat).view(torch.bfloat16).split([prod(shape) for shape in shapes.values()])
        self.state = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
        self.publisher = Publisher(PublishConfig(model_name="m", server_url=self.plane.address, **settings))
        self.publisher.bind(self.state, row_parallel=[f"*{name}" for name in ROW_PARALLEL])
        return self.plane.address, shapes, self.flat.nbytes

    def train(self, change):
        self.step += 1
        if change == "everything":
            self.flat ^= 1
        elif change == "synthetic":
            for start in range(0, len(self.flat), _PATTERN):
                part = self.flat[start : start + _PATTERN]
                part += self.pattern[: len(part)]
        elif change:
            self.flat[:] = around_step(self.folder, change)[(self.step + 1) % 2]
        return self.step

    def publish(self):
        ended = time.monotonic()
        self.publisher.publish(self.step)
        return ended, self.publisher.stats.blocked_seconds

    def hashes(self, tp):
        return [
            hash_of(tensor[region(name, tensor.shape, rank, tp)] for name, tensor in self.state.items())
            for rank in range(tp)
        ]

    def end(self):
        self.publisher.close()
        del self.publisher, self.state, self.flat


class Reader:
    """An ordinary `Subscriber`, which fills its own tensors."""

    def __init__(self):
        torch.set_num_threads(1)

    def begin(self, url, shapes, rank, tp):
        self.subscriber = Subscriber("m", url)
        self.slices = []
        for name, shape in shapes.items():
            parts = region(name, shape, rank, tp)
            tensor = torch.zeros([part.stop - part.start for part in parts], dtype=torch.bfloat16)
            self.slices.append(Slice(name, tuple(part.start for part in parts), tensor))

    def pull(self, step):
        weights = self.subscriber.pull(into=self.slices, min_step=step)
        return time.monotonic(), weights.changed_share or 0.0

    def hash(self):
        return hash_of(each.tensor for each in self.slices)

    def end(self):
        self.subscriber.close()
        del self.subscriber, self.slices
