from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DeltaReply(_message.Message):
    __slots__ = ["digests", "frames", "links", "refusal", "retry_seconds"]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    RETRY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.RepeatedScalarFieldContainer[bytes]
    frames: _containers.RepeatedScalarFieldContainer[bytes]
    links: int
    refusal: str
    retry_seconds: float
    def __init__(self, refusal: _Optional[str] = ..., retry_seconds: _Optional[float] = ..., links: _Optional[int] = ..., frames: _Optional[_Iterable[bytes]] = ..., digests: _Optional[_Iterable[bytes]] = ...) -> None: ...

class DeltaRequest(_message.Message):
    __slots__ = ["base", "base_run_id", "boxes", "most_changed", "parts", "ranges", "version_id"]
    BASE_FIELD_NUMBER: _ClassVar[int]
    BASE_RUN_ID_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    MOST_CHANGED_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    base: int
    base_run_id: str
    boxes: _containers.RepeatedScalarFieldContainer[int]
    most_changed: float
    parts: _containers.RepeatedScalarFieldContainer[int]
    ranges: _containers.RepeatedScalarFieldContainer[bytes]
    version_id: str
    def __init__(self, version_id: _Optional[str] = ..., most_changed: _Optional[float] = ..., base_run_id: _Optional[str] = ..., base: _Optional[int] = ..., boxes: _Optional[_Iterable[int]] = ..., parts: _Optional[_Iterable[int]] = ..., ranges: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class LastRead(_message.Message):
    __slots__ = ["bytes_read", "bytes_saved", "changed_share"]
    BYTES_READ_FIELD_NUMBER: _ClassVar[int]
    BYTES_SAVED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_SHARE_FIELD_NUMBER: _ClassVar[int]
    bytes_read: int
    bytes_saved: int
    changed_share: float
    def __init__(self, bytes_read: _Optional[int] = ..., bytes_saved: _Optional[int] = ..., changed_share: _Optional[float] = ...) -> None: ...

class MissedCheckpoint(_message.Message):
    __slots__ = ["index", "reason", "step"]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    index: int
    reason: str
    step: int
    def __init__(self, index: _Optional[int] = ..., step: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class NextReply(_message.Message):
    __slots__ = ["checkpoint", "ended", "missed", "refusal", "shards", "slots", "step", "trainer_seconds", "version_id"]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TRAINER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    checkpoint: int
    ended: bool
    missed: _containers.RepeatedCompositeFieldContainer[MissedCheckpoint]
    refusal: str
    shards: bytes
    slots: _containers.RepeatedScalarFieldContainer[str]
    step: int
    trainer_seconds: float
    version_id: str
    def __init__(self, trainer_seconds: _Optional[float] = ..., ended: bool = ..., version_id: _Optional[str] = ..., step: _Optional[int] = ..., shards: _Optional[bytes] = ..., slots: _Optional[_Iterable[str]] = ..., checkpoint: _Optional[int] = ..., missed: _Optional[_Iterable[_Union[MissedCheckpoint, _Mapping]]] = ..., refusal: _Optional[str] = ...) -> None: ...

class NextRequest(_message.Message):
    __slots__ = ["hold_seconds", "min_step", "newer", "reader", "run_id", "wait_seconds"]
    HOLD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MIN_STEP_FIELD_NUMBER: _ClassVar[int]
    NEWER_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    hold_seconds: float
    min_step: int
    newer: bool
    reader: Reader
    run_id: str
    wait_seconds: float
    def __init__(self, run_id: _Optional[str] = ..., reader: _Optional[_Union[Reader, _Mapping]] = ..., min_step: _Optional[int] = ..., wait_seconds: _Optional[float] = ..., hold_seconds: _Optional[float] = ..., newer: bool = ...) -> None: ...

class OfferRequest(_message.Message):
    __slots__ = ["buffer", "number", "secret", "version_id"]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    number: int
    secret: str
    version_id: str
    def __init__(self, secret: _Optional[str] = ..., number: _Optional[int] = ..., version_id: _Optional[str] = ..., buffer: _Optional[int] = ...) -> None: ...

class OutcomeReply(_message.Message):
    __slots__ = ["error", "reached", "version_id", "waiting_for"]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    REACHED_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    error: str
    reached: bool
    version_id: str
    waiting_for: str
    def __init__(self, reached: bool = ..., error: _Optional[str] = ..., version_id: _Optional[str] = ..., waiting_for: _Optional[str] = ...) -> None: ...

class OutcomeRequest(_message.Message):
    __slots__ = ["freed", "number", "secret", "wait_seconds"]
    FREED_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    freed: bool
    number: int
    secret: str
    wait_seconds: float
    def __init__(self, secret: _Optional[str] = ..., number: _Optional[int] = ..., freed: bool = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ["buffer", "secret", "version_id"]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    secret: str
    version_id: str
    def __init__(self, secret: _Optional[str] = ..., buffer: _Optional[int] = ..., version_id: _Optional[str] = ...) -> None: ...

class RankReply(_message.Message):
    __slots__ = ["done", "error", "lost"]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    done: bool
    error: str
    lost: bool
    def __init__(self, done: bool = ..., error: _Optional[str] = ..., lost: bool = ...) -> None: ...

class Reader(_message.Message):
    __slots__ = ["checkpoints", "checkpoints_done", "error", "following", "id", "installed", "last_read", "pause_seconds"]
    CHECKPOINTS_DONE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FOLLOWING_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    INSTALLED_FIELD_NUMBER: _ClassVar[int]
    LAST_READ_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    checkpoints: bool
    checkpoints_done: int
    error: str
    following: bool
    id: str
    installed: str
    last_read: LastRead
    pause_seconds: float
    def __init__(self, id: _Optional[str] = ..., following: bool = ..., installed: _Optional[str] = ..., error: _Optional[str] = ..., pause_seconds: _Optional[float] = ..., last_read: _Optional[_Union[LastRead, _Mapping]] = ..., checkpoints: bool = ..., checkpoints_done: _Optional[int] = ...) -> None: ...

class ReaderStatus(_message.Message):
    __slots__ = ["checkpoints", "error", "following", "id", "last_read", "pause_seconds", "silent_seconds", "step"]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FOLLOWING_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LAST_READ_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    checkpoints: bool
    error: str
    following: bool
    id: str
    last_read: LastRead
    pause_seconds: float
    silent_seconds: float
    step: int
    def __init__(self, id: _Optional[str] = ..., following: bool = ..., step: _Optional[int] = ..., silent_seconds: _Optional[float] = ..., error: _Optional[str] = ..., pause_seconds: _Optional[float] = ..., last_read: _Optional[_Union[LastRead, _Mapping]] = ..., checkpoints: bool = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ["number", "secret"]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    number: int
    secret: str
    def __init__(self, secret: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class ReportReply(_message.Message):
    __slots__ = ["ended", "step"]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ended: bool
    step: int
    def __init__(self, ended: bool = ..., step: _Optional[int] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ["reader", "release_hold", "run_id"]
    READER_FIELD_NUMBER: _ClassVar[int]
    RELEASE_HOLD_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    reader: Reader
    release_hold: bool
    run_id: str
    def __init__(self, run_id: _Optional[str] = ..., reader: _Optional[_Union[Reader, _Mapping]] = ..., release_hold: bool = ...) -> None: ...

class RestartedRequest(_message.Message):
    __slots__ = ["secret"]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    secret: str
    def __init__(self, secret: _Optional[str] = ...) -> None: ...

class SavedReply(_message.Message):
    __slots__ = ["closing", "last_step", "steps"]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    closing: bool
    last_step: int
    steps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, steps: _Optional[_Iterable[int]] = ..., closing: bool = ..., last_step: _Optional[int] = ...) -> None: ...

class SavedRequest(_message.Message):
    __slots__ = ["known", "knows_closing", "run_id", "wait_seconds"]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    KNOWS_CLOSING_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    known: int
    knows_closing: bool
    run_id: str
    wait_seconds: float
    def __init__(self, run_id: _Optional[str] = ..., known: _Optional[int] = ..., knows_closing: bool = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class ServesReply(_message.Message):
    __slots__ = ["number", "run_id", "step"]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    number: int
    run_id: str
    step: int
    def __init__(self, run_id: _Optional[str] = ..., step: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class ServesRequest(_message.Message):
    __slots__ = ["manifest_digest", "version_id"]
    MANIFEST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    manifest_digest: str
    version_id: str
    def __init__(self, version_id: _Optional[str] = ..., manifest_digest: _Optional[str] = ...) -> None: ...

class SettleRequest(_message.Message):
    __slots__ = ["error", "lost", "rank", "secret", "version_id"]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    error: str
    lost: bool
    rank: int
    secret: str
    version_id: str
    def __init__(self, secret: _Optional[str] = ..., version_id: _Optional[str] = ..., rank: _Optional[int] = ..., error: _Optional[str] = ..., lost: bool = ...) -> None: ...

class SlotManifestReply(_message.Message):
    __slots__ = ["manifest"]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    manifest: bytes
    def __init__(self, manifest: _Optional[bytes] = ...) -> None: ...

class SlotManifestRequest(_message.Message):
    __slots__ = ["source_slot_id", "version_id"]
    SOURCE_SLOT_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_ID_FIELD_NUMBER: _ClassVar[int]
    source_slot_id: str
    version_id: str
    def __init__(self, version_id: _Optional[str] = ..., source_slot_id: _Optional[str] = ...) -> None: ...

class StagedRequest(_message.Message):
    __slots__ = ["number", "secret", "wait_seconds"]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    number: int
    secret: str
    wait_seconds: float
    def __init__(self, secret: _Optional[str] = ..., number: _Optional[int] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ["failures", "last_failure", "last_skip", "newest", "readers", "skips", "slots", "versions", "waiting_for"]
    class SlotsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    LAST_FAILURE_FIELD_NUMBER: _ClassVar[int]
    LAST_SKIP_FIELD_NUMBER: _ClassVar[int]
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    SKIPS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    failures: int
    last_failure: str
    last_skip: str
    newest: VersionStatus
    readers: _containers.RepeatedCompositeFieldContainer[ReaderStatus]
    skips: int
    slots: _containers.ScalarMap[str, int]
    versions: _containers.RepeatedCompositeFieldContainer[VersionStatus]
    waiting_for: str
    def __init__(self, newest: _Optional[_Union[VersionStatus, _Mapping]] = ..., versions: _Optional[_Iterable[_Union[VersionStatus, _Mapping]]] = ..., readers: _Optional[_Iterable[_Union[ReaderStatus, _Mapping]]] = ..., slots: _Optional[_Mapping[str, int]] = ..., skips: _Optional[int] = ..., last_skip: _Optional[str] = ..., failures: _Optional[int] = ..., last_failure: _Optional[str] = ..., waiting_for: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ["run_id"]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    def __init__(self, run_id: _Optional[str] = ...) -> None: ...

class VersionStatus(_message.Message):
    __slots__ = ["age_seconds", "error", "held_by", "id", "state", "step"]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    HELD_BY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    age_seconds: float
    error: str
    held_by: _containers.RepeatedScalarFieldContainer[str]
    id: str
    state: str
    step: int
    def __init__(self, id: _Optional[str] = ..., step: _Optional[int] = ..., age_seconds: _Optional[float] = ..., state: _Optional[str] = ..., error: _Optional[str] = ..., held_by: _Optional[_Iterable[str]] = ...) -> None: ...
