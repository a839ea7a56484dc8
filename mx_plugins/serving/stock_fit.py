"""Whether a stock vLLM server can take a run's versions, judged before it is paused.

No route is sure to describe the server: `/server_info` fails where neither pip nor uv can be found, and the checkpoint
may be on another host. So each check uses whichever source answers.
"""

import re
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from mx_plugins.errors import ConfigError, LayoutError
from mx_plugins.protocol.address import is_loopback, join_address, local_host
from mx_plugins.protocol.timing import Deadline
from mx_plugins.serving.contents import Contents
from mx_plugins.serving.routes import Routes
from mx_plugins.serving.stock_model import ExpectedTensors, check_against_outline, find_checkpoint
from mx_plugins.serving.vllm import Refused

NEEDS_BACKEND = """it must be started with --weight-transfer-config '{"backend": "modelexpress"}'"""
_STORED_FORMATS = re.compile(
    r"awq|gptq|compressed.?tensors|modelopt|quark|wna16|fbgemm|gpt.?oss|deepseek|^Fp8(Linear|MoE)Method", re.I
)
"""Among the names of vLLM's quantisation methods, and of their classes."""


class StockFit:
    """What one server process has shown of itself."""

    def __init__(self, routes: Routes, control_address: str, deadline: Deadline) -> None:
        self._url = routes.url
        self._control_address = control_address
        self._config: dict[str, Any] | None = None
        self._outline = ""
        """The first worker's modules, as vLLM prints them."""
        self._expected: ExpectedTensors | None = None
        self._passed_run: str | None = None
        self._refusals: dict[str, str] = {}
        """By run: why the server's own reader would not take it."""
        with suppress(Refused, ConfigError):
            self._config = routes.get("/server_info", deadline, config_format="json")["vllm_config"]
        with suppress(Refused, ConfigError):
            self._outline = routes.post("/collective_rpc", deadline, method="get_model_inspection")["results"][0]
        source = self._config["model_config"].get("model") if self._config else None
        if source is None:
            with suppress(Refused, ConfigError):  # It may want an API key.
                source = routes.get("/v1/models", deadline)["data"][0]["root"]
        self._checkpoint = find_checkpoint(source) if source else None

    def check(self, contents: Contents) -> None:
        """Raise `ConfigError` for a wrong set-up, and `LayoutError` for tensors that are not the model's."""
        if contents.run_id in self._refusals:
            raise LayoutError(self._refusals[contents.run_id])
        if contents.run_id == self._passed_run:
            return
        if (
            problem := self._quantisation_problem(contents)
            or self._config_problem(contents)
            or self._path_problem(contents)
        ):
            raise ConfigError(f"the vLLM server at {self._url} cannot be updated: {problem}")
        if self._expected is None and self._checkpoint and self._checkpoint.specs:
            self._expected = ExpectedTensors(self._checkpoint.specs, self._checkpoint.config)
        if self._expected:
            self._expected.check(contents.specs)
        else:
            check_against_outline(contents.specs, self._outline)
        self._passed_run = contents.run_id

    def took(self, contents: Contents) -> None:
        """The server has installed these tensors. Unless its checkpoint says better, later runs must have the same."""
        if self._expected is None:
            self._expected = ExpectedTensors(contents.specs, {})

    def refused(self, run_id: str, reason: str) -> None:
        """Spare the server a pause for each further version of this run."""
        self._refusals[run_id] = reason

    def _quantisation_problem(self, contents: Contents) -> str | None:
        model = self._config["model_config"] if self._config else {}
        methods = sorted(set(re.findall(r"\bquant=(\w+)", self._outline)))
        if model.get("quantization"):
            methods.insert(0, model["quantization"])
        stored = next(filter(_STORED_FORMATS.search, methods), None)
        if self._checkpoint:
            stored = self._checkpoint.quantisation or stored
        if stored:
            return (
                f"its checkpoint is quantised with {stored}; only quantisation at load time can take plain weights. "
                "Start it from the unquantised checkpoint, or with --load-format mx_plugins"
            )
        if methods and any("kv_b_proj" in name for name in contents.specs):
            return "ModelExpress cannot update a quantised model that has latent attention"
        return None

    def _config_problem(self, contents: Contents) -> str | None:
        config = self._config
        if config is None:
            return None
        dtype = config["model_config"]["dtype"]
        if (config["weight_transfer_config"] or {}).get("backend") != "modelexpress":
            return NEEDS_BACKEND
        if str(dtype).removeprefix("torch.") != contents.dtype:
            return f"it runs in {dtype}, but the weights are {contents.dtype}; set its --dtype or the trainer's dtype"
        if (config["device_config"]["device"] != "cpu") != (contents.memory == "VRAM"):
            return (
                "it reads only from its own kind of memory; use staging=device, on the kind of device that it runs on"
            )
        return None

    def _path_problem(self, contents: Contents) -> str | None:
        """Why the bytes could not get there."""
        if not contents.transport.startswith("nixl"):
            return f"it reads only through NIXL, not through the transport {contents.transport}"
        if is_loopback(local_host(self._control_address)) and not _is_this_host(self._url):
            return f"it is on another host, so it cannot reach the control plane at {self._control_address}"
        return None


def _is_this_host(url: str) -> bool:
    parts = urlsplit(url)
    own = local_host(join_address(str(parts.hostname), parts.port or 80))
    return is_loopback(own) or own in {info[4][0] for info in socket.getaddrinfo(parts.hostname, None)}
