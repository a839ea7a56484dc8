from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

AZURE: StorageType
DESCRIPTOR: _descriptor.FileDescriptor
FULL_HF_CHECKPOINT: Payload
FULL_TENSOR: Payload
GCS: StorageType
GENERATOR: Role
NO_PAYLOAD: Payload
NO_ROLE: Role
NO_STATE: State
NO_STORAGE: StorageType
READY: State
RELEASING: State
S3: StorageType
STAGING: State
TRAINER: Role
XOR_DELTA: Payload

class CreateShardReply(_message.Message):
    __slots__ = ["shard", "version"]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    shard: Shard
    version: Version
    def __init__(self, shard: _Optional[_Union[Shard, _Mapping]] = ..., version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class CreateShardRequest(_message.Message):
    __slots__ = ["shard"]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    shard: Shard
    def __init__(self, shard: _Optional[_Union[Shard, _Mapping]] = ...) -> None: ...

class CreateVersionRequest(_message.Message):
    __slots__ = ["base_version_id", "expected_source_slots", "idempotency_key", "model_name", "object_storage", "payload_format", "state", "uid"]
    BASE_VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_SOURCE_SLOTS_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    OBJECT_STORAGE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FORMAT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    base_version_id: str
    expected_source_slots: _containers.RepeatedScalarFieldContainer[str]
    idempotency_key: str
    model_name: str
    object_storage: Storage
    payload_format: Payload
    state: State
    uid: str
    def __init__(self, model_name: _Optional[str] = ..., idempotency_key: _Optional[str] = ..., payload_format: _Optional[_Union[Payload, str]] = ..., base_version_id: _Optional[str] = ..., expected_source_slots: _Optional[_Iterable[str]] = ..., object_storage: _Optional[_Union[Storage, _Mapping]] = ..., state: _Optional[_Union[State, str]] = ..., uid: _Optional[str] = ...) -> None: ...

class DeleteLeaseRequest(_message.Message):
    __slots__ = ["lease_id", "version_id", "worker_id"]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    lease_id: str
    version_id: str
    worker_id: str
    def __init__(self, version_id: _Optional[str] = ..., lease_id: _Optional[str] = ..., worker_id: _Optional[str] = ...) -> None: ...

class DeleteReply(_message.Message):
    __slots__ = ["deleted"]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: bool
    def __init__(self, deleted: bool = ...) -> None: ...

class DeleteShardRequest(_message.Message):
    __slots__ = ["source_slot_id", "version_id", "worker_id"]
    SOURCE_SLOT_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    source_slot_id: str
    version_id: str
    worker_id: str
    def __init__(self, version_id: _Optional[str] = ..., source_slot_id: _Optional[str] = ..., worker_id: _Optional[str] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ["expires_at_unix_ms", "lease_id", "version_id", "worker_id"]
    EXPIRES_AT_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    expires_at_unix_ms: int
    lease_id: str
    version_id: str
    worker_id: str
    def __init__(self, lease_id: _Optional[str] = ..., version_id: _Optional[str] = ..., worker_id: _Optional[str] = ..., expires_at_unix_ms: _Optional[int] = ...) -> None: ...

class LeaseReply(_message.Message):
    __slots__ = ["lease"]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ...) -> None: ...

class LeaseRequest(_message.Message):
    __slots__ = ["ttl_seconds", "version_id", "worker_id"]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    ttl_seconds: int
    version_id: str
    worker_id: str
    def __init__(self, version_id: _Optional[str] = ..., worker_id: _Optional[str] = ..., ttl_seconds: _Optional[int] = ...) -> None: ...

class ListShardsReply(_message.Message):
    __slots__ = ["shards"]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    def __init__(self, shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ...) -> None: ...

class ListShardsRequest(_message.Message):
    __slots__ = ["version_id"]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    version_id: str
    def __init__(self, version_id: _Optional[str] = ...) -> None: ...

class ManifestReply(_message.Message):
    __slots__ = ["manifest", "manifest_digest"]
    MANIFEST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    manifest: bytes
    manifest_digest: str
    def __init__(self, manifest: _Optional[bytes] = ..., manifest_digest: _Optional[str] = ...) -> None: ...

class ManifestRequest(_message.Message):
    __slots__ = ["source_slot_id", "version_id"]
    SOURCE_SLOT_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    source_slot_id: str
    version_id: str
    def __init__(self, version_id: _Optional[str] = ..., source_slot_id: _Optional[str] = ...) -> None: ...

class RegisterWorkerRequest(_message.Message):
    __slots__ = ["ttl_seconds", "worker"]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ttl_seconds: int
    worker: Worker
    def __init__(self, worker: _Optional[_Union[Worker, _Mapping]] = ..., ttl_seconds: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ["manifest_digest", "manifest_endpoint", "source_slot_id", "tensor_count", "total_bytes", "version_id", "worker_id"]
    MANIFEST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_SLOT_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    manifest_digest: str
    manifest_endpoint: str
    source_slot_id: str
    tensor_count: int
    total_bytes: int
    version_id: str
    worker_id: str
    def __init__(self, version_id: _Optional[str] = ..., source_slot_id: _Optional[str] = ..., worker_id: _Optional[str] = ..., tensor_count: _Optional[int] = ..., total_bytes: _Optional[int] = ..., manifest_digest: _Optional[str] = ..., manifest_endpoint: _Optional[str] = ...) -> None: ...

class Storage(_message.Message):
    __slots__ = ["storage_type", "uri"]
    STORAGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    URI_FIELD_NUMBER: _ClassVar[int]
    storage_type: StorageType
    uri: str
    def __init__(self, uri: _Optional[str] = ..., storage_type: _Optional[_Union[StorageType, str]] = ...) -> None: ...

class UpdateStateRequest(_message.Message):
    __slots__ = ["state", "uid"]
    STATE_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    state: State
    uid: str
    def __init__(self, uid: _Optional[str] = ..., state: _Optional[_Union[State, str]] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ["base_version_id", "created_at_unix_ms", "expected_source_slots", "idempotency_key", "layout_signature", "model_name", "object_storage", "payload_format", "state", "uid"]
    BASE_VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_SOURCE_SLOTS_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    OBJECT_STORAGE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FORMAT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    base_version_id: str
    created_at_unix_ms: int
    expected_source_slots: _containers.RepeatedScalarFieldContainer[str]
    idempotency_key: str
    layout_signature: str
    model_name: str
    object_storage: Storage
    payload_format: Payload
    state: State
    uid: str
    def __init__(self, uid: _Optional[str] = ..., model_name: _Optional[str] = ..., idempotency_key: _Optional[str] = ..., payload_format: _Optional[_Union[Payload, str]] = ..., base_version_id: _Optional[str] = ..., expected_source_slots: _Optional[_Iterable[str]] = ..., layout_signature: _Optional[str] = ..., state: _Optional[_Union[State, str]] = ..., created_at_unix_ms: _Optional[int] = ..., object_storage: _Optional[_Union[Storage, _Mapping]] = ...) -> None: ...

class VersionReply(_message.Message):
    __slots__ = ["version"]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: Version
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class VersionRequest(_message.Message):
    __slots__ = ["uid"]
    UID_FIELD_NUMBER: _ClassVar[int]
    uid: str
    def __init__(self, uid: _Optional[str] = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ["expires_at_unix_ms", "model_name", "role", "worker_id"]
    EXPIRES_AT_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    expires_at_unix_ms: int
    model_name: str
    role: Role
    worker_id: str
    def __init__(self, worker_id: _Optional[str] = ..., role: _Optional[_Union[Role, str]] = ..., model_name: _Optional[str] = ..., expires_at_unix_ms: _Optional[int] = ...) -> None: ...

class WorkerReply(_message.Message):
    __slots__ = ["worker"]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    worker: Worker
    def __init__(self, worker: _Optional[_Union[Worker, _Mapping]] = ...) -> None: ...

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Payload(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class StorageType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
