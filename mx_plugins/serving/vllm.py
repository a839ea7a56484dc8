"""One stock vLLM server, driven through its weight-update routes.

vLLM answers 200 to an update that did nothing: before init, after a restart, and after its transfer engine is shut
down. With several workers, each failed call also leaves the later workers' replies one call behind for good. This
class exists to tell those answers from real ones.
"""

import re
import socket
import uuid
from collections import Counter
from contextlib import suppress
from math import prod
from typing import Any
from urllib.parse import urlsplit

import httpx

from mx_plugins.errors import ConfigError, MxError, describe
from mx_plugins.protocol.address import is_loopback, join_address, local_host
from mx_plugins.protocol.manifest import Manifest, digest
from mx_plugins.protocol.timing import Deadline

_RESUME_SECONDS = 10.0
_CHECKPOINT_FORMATS = (
    "awq",
    "gptq",
    "compressed-tensors",
    "modelopt",
    "quark",
    "wna16",
    "fbgemm",
    "gpt_oss",
    "deepseek",
)


class VllmError(MxError):
    """A call to a vLLM server failed, or did not do what it said."""


class _Refused(VllmError):
    """It answered with an error."""


def clean_url(text: str) -> str:
    """A server's base URL, from `host:port`, or from the `/v1` URL that OpenAI clients take."""
    try:
        url = httpx.URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.query or not 0 < (url.port or 80) < 65536:
        raise ConfigError(f"a vLLM server must be given as http://host:port, not {text!r:.200}")
    return str(url).rstrip("/").removesuffix("/v1")


class VllmServer:
    """The calls to one server, and what they have shown of its state."""

    def __init__(self, url: str, model_name: str, control_address: str) -> None:
        self.url = url
        self.mixed = False
        """Its workers may hold different versions, or parts of two, so it must stay paused."""
        self._init_info = {"model_name": model_name, "server_url": control_address}
        # vLLM drops a connection after an error, which would fail the resume that follows on it.
        self._http = httpx.Client(base_url=url, trust_env=False, headers={"Connection": "close"})
        self._tag = digest(repr(self._init_info).encode())[:8]
        self._label = ""
        self._open = False
        """Some worker may be between the start and the finish of an update."""
        self._marker: str | None = None
        """The weight version that we last gave it. It answers with another once it has restarted."""
        self._workers = 1
        self._failed_calls = 0
        self._unchanged: int | None = 0
        """Updates since init that left its checksums as they were; None once one has changed them."""

    def close(self) -> None:
        self._http.close()

    def _call(self, method: str, path: str, deadline: Deadline, **options: Any) -> Any:
        try:
            response = self._http.request(method, path, timeout=max(deadline.left(), 0.05), **options)
            if response.is_success:
                return response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise VllmError(f"{self.url}{path} failed: {describe(error)}") from None
        if response.status_code == httpx.codes.NOT_FOUND:
            raise ConfigError(f"{self.url} has no {path}; is it vLLM, started with VLLM_SERVER_DEV_MODE=1?")
        raise _Refused(f"{self.url}{path} answered {response.status_code}: {response.text[:300]}")

    def _on_workers(self, path: str, deadline: Deadline, **body: object) -> Any:
        try:
            return self._call("POST", path, deadline, json=body)
        except VllmError:
            if self._workers > 1:
                self._failed_calls += 1
                with suppress(VllmError):
                    if self.is_as_we_left_it(Deadline(1.0)):
                        self._mark(Deadline(1.0))
            raise

    def _mark(self, deadline: Deadline, label: str | None = None) -> None:
        """Leave what a later sync must know in the server's weight version, which a restart resets."""
        self._label = label or self._label
        marker = f"{self._label} mx-plugins:{self._tag}:{self._failed_calls}"
        self._call("POST", "/update_weight_version", deadline, json={"new_version": marker})
        self._marker = marker

    def _init(self, deadline: Deadline) -> None:
        """Does nothing to a worker that has been initialised, which also makes it a way to collect late replies."""
        self._on_workers("/init_weight_transfer_engine", deadline, init_info=self._init_info)

    def check(self, sample: Manifest, deadline: Deadline) -> None:
        """Refuse a server that cannot take versions like the one that `sample` is a slot of."""
        config = self._call("GET", "/server_info", deadline, params={"config_format": "json"})["vllm_config"]
        if problem := self._problem(config, sample):
            raise ConfigError(f"the vLLM server at {self.url} cannot be updated: {problem}")

    def _problem(self, config: dict[str, Any], sample: Manifest) -> str | None:
        model = config["model_config"]
        sizes = Counter[str]()
        for tensor in sample.tensors:
            sizes[tensor.dtype] += sum(prod(shard.shape) for shard in tensor.shards)
        dtype = sizes.most_common(1)[0][0].removeprefix("torch.")
        method = model["quantization"]
        control_address = self._init_info["server_url"]
        if (config["weight_transfer_config"] or {}).get("backend") != "modelexpress":
            return """it must be started with --weight-transfer-config '{"backend": "modelexpress"}'"""
        if str(model["dtype"]).removeprefix("torch.") != dtype:
            return f"it runs in {model['dtype']}, but the weights are {dtype}; set its --dtype or the trainer's dtype"
        if not sample.transport.startswith("nixl"):
            return f"it reads only through NIXL, not through the transport {sample.transport}"
        if (config["device_config"]["device"] != "cpu") != (sample.memory == "VRAM"):
            return (
                "it reads only from its own kind of memory; use staging=device, on the kind of device that it runs on"
            )
        if method and any(word in method for word in _CHECKPOINT_FORMATS):
            return f"its checkpoint is quantised with {method}; only quantisation at load time can take plain weights"
        if method and any("kv_b_proj" in tensor.name for tensor in sample.tensors):
            return "ModelExpress cannot update a quantised model that has latent attention"
        if is_loopback(local_host(control_address)) and not _is_this_host(urlsplit(self.url).netloc):
            return f"it is on another host, so it cannot reach the control plane at {control_address}"
        return None

    def is_as_we_left_it(self, deadline: Deadline) -> bool:
        return self._call("GET", "/weight_info", deadline)["weight_version"] == self._marker

    def initialise(self, deadline: Deadline) -> None:
        """For a server that is new to us, or has restarted."""
        found = self._call("GET", "/weight_info", deadline)["weight_version"]
        earlier = re.search(r" mx-plugins:(\w+):(\d+)$", found)
        if earlier and earlier[1] != self._tag:
            raise ConfigError(
                f"the vLLM server at {self.url} was initialised for another model name or control plane, "
                "and ignores a second init; restart it"
            )
        # Whoever paused it may have left it half updated, and may not have lived to count a failed call.
        self.mixed = self._call("GET", "/is_paused", deadline)["is_paused"]
        self._open = self.mixed
        self._workers = self._call("GET", "/get_world_size", deadline)["world_size"]
        self._unchanged = 0
        self._failed_calls = int(earlier[2]) if earlier else 0
        if self.mixed and self._workers > 1:
            self._failed_calls += 1
        # First, so that finding the marker later proves that the init reached the same process.
        self._mark(deadline, f"initialised-{uuid.uuid4().hex[:8]}")
        try:
            self._recover(deadline)
            self._init(deadline)
        except VllmError:
            self._marker = None
            raise

    def pause(self, mode: str, deadline: Deadline) -> None:
        self._call("POST", "/pause", deadline, params={"mode": mode, "clear_cache": True})

    def resume(self) -> None:
        self._call("POST", "/resume", Deadline(_RESUME_SECONDS))

    def prepare(self, deadline: Deadline) -> object:
        """The slow part of an update that needs no version yet. Returns what `update` takes."""
        self._recover(deadline)
        return self._checksums(deadline) if self._unchanged is not None else None

    def update(self, version_id: str, before: object, deadline: Deadline) -> None:
        """Install a READY version in a paused server. On return every worker has it."""
        was_mixed = self.mixed
        self._open = True
        self._on_workers("/start_weight_update", deadline)
        self.mixed = True
        self._on_workers("/update_weights", deadline, update_info={"version_id": version_id})
        if not self.is_as_we_left_it(deadline):
            raise VllmError(f"{self.url} restarted, or someone else updated it, during the update")
        self._on_workers("/finish_weight_update", deadline)
        for _ in range(self._failed_calls):
            self._init(deadline)
        self._open = False
        if self._unchanged is not None:
            self._unchanged = self._unchanged + 1 if before is None or self._checksums(deadline) == before else None
        # The first version may be the checkpoint that it loaded, and the proof puts several workers a call behind.
        if self._unchanged and (was_mixed or self._workers == 1 or self._unchanged > 1):
            if not self._engine_is_live(deadline):
                self.mixed = was_mixed
                raise VllmError(f"{self.url} accepts updates without applying them: its transfer engine is shut down")
            self._unchanged = None
        self.mixed = False
        self._mark(deadline, version_id)

    def _checksums(self, deadline: Deadline) -> object:
        """None if late replies would garble them."""
        return None if self._failed_calls else self._on_workers("/weight_checker", deadline, action="checksum")

    def _engine_is_live(self, deadline: Deadline) -> bool:
        """A live transfer engine refuses a version that does not exist, and touches nothing."""
        self._on_workers("/start_weight_update", deadline)
        try:
            self._on_workers("/update_weights", deadline, update_info={"version_id": "mx-plugins:no-such-version"})
        except _Refused:
            return True
        self._on_workers("/finish_weight_update", deadline)
        return False

    def _recover(self, deadline: Deadline) -> None:
        """End an update that some worker may still have open, and use up the failures that are still queued."""
        if self._open:
            with suppress(_Refused):
                self._on_workers("/finish_weight_update", deadline)
            self._open = False
        clean = 0
        queued = self._failed_calls * self._workers
        while clean < self._failed_calls:
            try:
                self._init(deadline)
                clean += 1
            except _Refused:
                queued -= 1
                if queued < 0:
                    raise
                clean = 0


def _is_this_host(netloc: str) -> bool:
    url = urlsplit("//" + netloc)
    own = local_host(join_address(str(url.hostname), url.port or 80))
    return is_loopback(own) or own in {info[4][0] for info in socket.getaddrinfo(url.hostname, None)}
