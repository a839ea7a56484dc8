"""The peer of `verl_sync`: verl's gathered stream, which the trainer's rank 0 broadcasts over gloo.

It is verl's NCCL engine in outline, and spares gloo what it can: nothing is packed, the names are sent only once, each
broadcast overlaps the next gather, and the rollout worker receives into two buffers that it keeps.
"""

import pickle
from datetime import timedelta

import torch
import torch.distributed as dist
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry


@CheckpointEngineRegistry.register("gloo")
class Gloo(CheckpointEngine):
    """For one rollout worker."""

    def __init__(self, bucket_size, folder, is_master=None):
        self.store = dist.FileStore(f"{folder}/gloo-store")
        self.rank = {True: 0, None: 1, False: None}[is_master]
        self.group = None
        self.specs = None

    def prepare(self):
        pass

    @classmethod
    def build_topology(cls, actor_wg_world_size, rollout_world_size, metadata):
        return {}, {}

    def init_process_group(self):
        if self.group is None and self.rank is not None:
            self.group = dist.ProcessGroupGloo(self.store, self.rank, 2, timedelta(minutes=5))

    def finalize(self):
        pass

    async def send_weights(self, weights, global_steps=None):
        if self.specs is None:
            weights = list(weights)
            self.specs = [(name, tensor.shape, tensor.dtype) for name, tensor in weights]
            if self.group:
                self.store.set("specs", pickle.dumps(self.specs))
        sending = None
        for _, tensor in weights:
            if self.group:
                if sending:
                    sending.wait()
                sending = self.group.broadcast(tensor.contiguous(), 0)
        if sending:
            sending.wait()

    async def receive_weights(self, global_steps=None):
        if self.specs is None:
            self.specs = pickle.loads(self.store.get("specs"))
            largest = max(shape.numel() * dtype.itemsize for _, shape, dtype in self.specs)
            self.buffers = torch.zeros(2, largest, dtype=torch.uint8)
        arrived = None
        for number, (name, shape, dtype) in enumerate(self.specs):
            tensor = self.buffers[number % 2].view(dtype)[: shape.numel()].view(shape)
            receiving = self.group.broadcast(tensor, 0)
            if arrived:
                yield arrived
            receiving.wait()
            arrived = (name, tensor)
        yield arrived
