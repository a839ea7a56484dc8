"""The ways to move weights from trainer ranks to readers that `side_by_side` times.

Every process constructs each method. Then trainers call `send` and readers `receive` once a round; a method's own
signalling between the two counts towards its time.
"""

import shutil
from math import prod

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from mx_plugins import PublishConfig, Publisher, Subscriber
from mx_plugins.layout.box import Box
from mx_plugins.protocol import refit_pb2
from mx_plugins.protocol.control import Control

BF16 = torch.bfloat16


class Method:
    exact = True
    """Whether it really delivers the weights, which are then checked."""

    def __init__(self, job):
        self.job = job

    def signal(self):
        """Trainers, after `send`: tell the readers."""
        dist.barrier()

    def close(self):
        pass


class Ours(Method):
    title = "mx_plugins"

    def __init__(self, job):
        super().__init__(job)
        if job.trains:
            config = PublishConfig(model_name="ours", server_url=job.url, dtype="bfloat16", rollout_tp=job.tiles)
            self.end = Publisher(config, job.trainers)
            self.end.bind(job.state, row_parallel=["*o_proj.weight", "*down_proj.weight"])
        else:
            self.end = Subscriber("ours", job.url)

    def send(self, step):
        self.end.publish(step)

    def signal(self):
        pass

    def receive(self, step):
        self.job.bytes_read = self.end.pull(into=self.job.target, min_step=step, direct=self.direct).bytes_read

    direct = False

    def close(self):
        self.end.close()


class OursDirect(Ours):
    title, direct = "mx_plugins, `direct=True`", True


class ModelExpress(Method):
    title = "ModelExpress 0.7.0"

    def __init__(self, job):
        from mx_plugins.testing.modelexpress import StockReader, stock_trainer

        super().__init__(job)
        slots = [None] * dist.get_world_size()
        if job.trains:
            self.trainer = stock_trainer("stock", job.url)
        else:
            self.reader = StockReader("stock", job.url, {name: (box, BF16) for name, box in job.boxes.items()})
            self.reader.tensors = job.local
        dist.all_gather_object(slots, self.trainer.bind_tensors(job.state) if job.trains else None)
        if dist.get_rank() == 0:  # An orchestrator's work, done ahead so that it is not timed.
            control = Control(job.url, "stock", refit_pb2.TRAINER, "orchestrator")
            for step in range(job.rounds):
                control.create_version(f"{job.nonce}-{step}", f"{job.nonce}-{step}", sorted(set(slots) - {None}))

    def send(self, step):
        from modelexpress_rl import WeightVersionRef

        self.trainer.publish_version(version=WeightVersionRef(f"{self.job.nonce}-{step}"))

    def receive(self, step):
        dist.barrier()
        self.reader.pull(f"{self.job.nonce}-{step}")

    def close(self):
        (self.trainer if self.job.trains else self.reader.client).close()


class Checkpoint(Method):
    title = "DCP save and load (tmpfs)"

    def send(self, step):
        state = {name: tensor.to(BF16) for name, tensor in self.job.state.items()}
        dcp.save(state, checkpoint_id=self.job.scratch / "dcp", process_group=self.job.trainers)

    def receive(self, step):
        dist.barrier()
        dcp.load(dict(self.job.target), checkpoint_id=self.job.scratch / "dcp", no_dist=True)

    def close(self):
        shutil.rmtree(self.job.scratch / "dcp", ignore_errors=True)


class Broadcast(Method):
    title = "Gather and broadcast"

    def send(self, step):
        for tensor in self.job.state.values():
            whole = tensor.to(BF16).full_tensor()
            if dist.get_rank() == 0:
                dist.broadcast(whole, 0, self.job.link)

    def signal(self):
        pass

    def receive(self, step):
        for name, local in self.job.local.items():
            shape = self.job.shapes[name]
            whole = local if local.shape == shape else torch.empty(shape, dtype=BF16)
            dist.broadcast(whole, 0, self.job.link)
            if whole is not local:
                local.copy_(whole[self.job.boxes[name].within(Box.whole(shape))])


class Limit(Method):
    """No protocol: a cast of each rank's share, then two copies of what each reader needs, on every core."""

    title, exact = "Limit: flat cast, read and install", False

    def __init__(self, job):
        from mx_plugins.transport.memory import CPU, allocate

        super().__init__(job)
        count = sum(map(prod, job.shapes.values())) // 2 if job.trains else sum(map(torch.numel, job.local.values()))
        self.source = torch.rand(count) if job.trains else allocate(2 * count, CPU).fill_(1).view(BF16)[:count]
        self.buffers = [allocate(2 * count, CPU).view(BF16)[:count] for _ in range(1 if job.trains else 2)]

    def send(self, step):
        self.buffers[0].copy_(self.source)

    def receive(self, step):
        dist.barrier()
        torch.set_num_threads(max(self.job.cores // self.job.readers, 1))
        self.buffers[1].copy_(self.buffers[0].copy_(self.source))
        torch.set_num_threads(1)


METHODS = [Ours, OursDirect, ModelExpress, Checkpoint, Broadcast, Limit]
