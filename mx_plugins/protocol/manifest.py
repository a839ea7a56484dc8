"""A slot's manifest: where each of its boxes lies in the rank's memory, in the JSON that ModelExpress readers take."""

import hashlib
from contextlib import closing
from typing import Annotated, Any, Literal

import msgspec
import torch

from mx_plugins.errors import PullError
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.rpc import MANIFESTS, SLOT, Client, Code, RpcError

_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]
_Shape = Annotated[tuple[_Size, ...], msgspec.Meta(max_length=8)]
_Address = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Shard(msgspec.Struct, omit_defaults=True, gc=False):
    """A box, stored contiguously in row-major order."""

    agent_name: str
    device_id: _Size
    addr: _Address
    shard_offset: _Shape
    shape: _Shape
    digest: str | None = None


class Tensor(msgspec.Struct, gc=False):
    name: str
    dtype: str
    elsize: int
    full_shape: _Shape
    shards: list[Shard]


class Manifest(msgspec.Struct):
    schema: Literal["mx.reshard.shard_table.v1"]
    agent_name: str
    metadata_endpoint: str
    agent_metadata: bytes = msgspec.field(name="agent_meta_b64")
    tensors: list[Tensor]
    # The rest is ours; ModelExpress's reader ignores it.
    memory: Literal["DRAM", "VRAM"] | None = None
    arena: tuple[_Address, _Address] = (0, 0)
    """A range that is registered as a whole, so that one descriptor may span several boxes in it."""
    transport: str = "nixl"
    live: bool = False
    """Some boxes are the trainer's own weights, not a copy."""
    deltas: str = "off"
    """The trainer's setting."""


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encode(manifest: Manifest) -> bytes:
    return msgspec.json.encode(manifest)


def download(shard: pb.Shard, timeout: float) -> bytes:
    """Get a shard's manifest from its rank, which may be one of ModelExpress's own trainers."""
    fields: dict[str, Any] = {"version_id": shard.version_id, "source_slot_id": shard.source_slot_id}
    try:
        with closing(Client(SLOT, shard.manifest_endpoint)) as client:
            return bytes(client.call("Manifest", timeout, **fields).manifest)
    except RpcError as error:
        if error.code is not Code.UNIMPLEMENTED:
            raise
    with closing(Client(MANIFESTS, shard.manifest_endpoint)) as client:
        return bytes(client.call("GetWeightVersionShardManifest", timeout, **fields).manifest)


def decode(data: bytes, expected_digest: str, endpoint: str) -> Manifest:
    if digest(data) != expected_digest:
        raise PullError(f"the manifest from {endpoint} does not match the digest in its shard record")
    try:
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PullError(f"the manifest from {endpoint} is not valid: {error}") from None
