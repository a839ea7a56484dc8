"""ModelExpress 0.7.0's own clients, as peers. On a CPU only their CUDA calls are replaced."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import modelexpress_rl as mx
import torch
from modelexpress import nixl_transfer
from modelexpress.accelerators import CudaAcceleratorBackend
from modelexpress.refit.reshard import capture_geometry
from modelexpress_rl.inference import engines, nixl_staged_transfer, plan, runtime
from modelexpress_rl.train.engines.fsdp import adapter

from mx_plugins.layout.box import Box, Shape
from mx_plugins.testing.launch import free_port


class HostBackend(CudaAcceleratorBackend):
    name = torch_device_type = "cpu"
    nixl_mem_type = "DRAM"

    def set_device(self, index: int) -> None:
        pass

    def synchronize(self, index: int | None = None) -> None:
        pass


def prepare() -> None:
    """Default the clients to loopback and, without a GPU, to host memory. This changes the process for good."""
    local = {"MX_WORKER_HOST": "127.0.0.1", "UCX_NET_DEVICES": "lo", "MX_AUTH_TOKEN_PATH": os.devnull}
    os.environ.update(local | dict(os.environ))
    if not torch.cuda.is_available():
        nixl_transfer.CudaAcceleratorBackend = HostBackend
        nixl_staged_transfer.classic_cuda_alloc = adapter.classic_cuda_alloc = nullcontext
        torch.cuda.synchronize = lambda device=None: None


class SlicedModel(torch.nn.Module):
    """One rank of an inference engine, which loads one box of each checkpoint tensor, as vLLM's loaders do."""

    def __init__(self, boxes: Mapping[str, tuple[Box, torch.dtype]]) -> None:
        super().__init__()
        self.boxes, self.captures = boxes, 0
        self.names = {f"p{index}": name for index, name in enumerate(boxes)}
        for key, name in self.names.items():
            box, dtype = boxes[name]
            parameter = torch.nn.Parameter(torch.empty(box.shape, dtype=dtype, device="meta"), requires_grad=False)
            vars(parameter)["weight_loader"] = _load_box
            self.register_parameter(key, parameter)

    def load_weights(self, weights: Any) -> None:
        given = dict(weights)
        for key, parameter in self.named_parameters():
            vars(parameter)["weight_loader"](parameter, given[self.names[key]], self.boxes[self.names[key]][0])

    def capture(self, manifest: Any) -> tuple[Any, dict[str, tuple[Shape, torch.dtype]]]:
        self.captures += 1
        return capture_geometry(self, manifest), {key: (tuple(p.shape), p.dtype) for key, p in self.named_parameters()}


def _load_box(parameter: torch.Tensor, weight: torch.Tensor, box: Box) -> None:
    for dim, (start, size) in enumerate(zip(*box, strict=True)):
        weight = weight if size == weight.shape[dim] else weight.narrow(dim, start, size)
    parameter.data.copy_(weight)


class StockReader(plan.EngineInstaller):
    """`ModelExpressGeneratorClient`, installing into `tensors`."""

    capabilities = plan.EngineCapabilities(frozenset({plan.PreparedEngineTensors}))

    def __init__(self, model_name: str, server_url: str, boxes: Mapping[str, tuple[Box, torch.dtype]]) -> None:
        prepare()
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        self.model = SlicedModel(boxes)
        self.tensors = {
            name: torch.zeros(box.shape, dtype=dtype, device=device) for name, (box, dtype) in boxes.items()
        }
        capability = runtime.FullTensorEngineCapability(0, device, 0, self.model.capture, *[None] * 5)
        engines._create_engine_runtime = lambda _: runtime.EngineRuntime(model_name, self, capability)
        config = mx.ModelExpressGeneratorConfig(engine_context=self.model, model_name=model_name, server_url=server_url)
        self.client = mx.ModelExpressGeneratorClient.initialize(config)

    def install(self, prepared: Any) -> None:
        for key, tensor in prepared.staged.tensors.items():
            self.tensors[self.model.names[key]].copy_(tensor)

    def pull(self, version_id: str) -> dict[str, Any]:
        """Returns the client's metrics."""
        staged = self.client.stage_weight(version=mx.WeightVersionRef(version_id))
        try:
            self.client.apply_weight(staged)
            return dict(staged.metrics)
        finally:
            staged.release()


def stock_trainer(model_name: str, server_url: str) -> Any:
    """`ModelExpressTrainerClient` for FSDP, in copy mode."""
    prepare()
    os.environ.update(MX_METADATA_PORT=str(free_port()), MX_WORKER_GRPC_PORT=str(free_port()))
    return mx.ModelExpressTrainerClient.initialize(
        mx.ModelExpressTrainerConfig(
            device_id=0,
            model_name=model_name,
            server_url=server_url,
            engine_context=mx.FSDPTrainerContext(),
            staging_mode=mx.TrainerStagingMode.COPY_TO_DEVICE,
        )
    )
