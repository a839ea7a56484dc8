from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class NextReply(_message.Message):
    __slots__ = ["ended", "number", "trainer_seconds"]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TRAINER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ended: bool
    number: int
    trainer_seconds: float
    def __init__(self, number: _Optional[int] = ..., trainer_seconds: _Optional[float] = ..., ended: bool = ...) -> None: ...

class NextRequest(_message.Message):
    __slots__ = ["after", "hold_seconds", "min_step", "reader", "run_id", "wait_seconds"]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    HOLD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MIN_STEP_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    after: int
    hold_seconds: float
    min_step: int
    reader: Reader
    run_id: str
    wait_seconds: float
    def __init__(self, run_id: _Optional[str] = ..., reader: _Optional[_Union[Reader, _Mapping]] = ..., after: _Optional[int] = ..., min_step: _Optional[int] = ..., wait_seconds: _Optional[float] = ..., hold_seconds: _Optional[float] = ...) -> None: ...

class OutcomeReply(_message.Message):
    __slots__ = ["error", "reached"]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    REACHED_FIELD_NUMBER: _ClassVar[int]
    error: str
    reached: bool
    def __init__(self, reached: bool = ..., error: _Optional[str] = ...) -> None: ...

class OutcomeRequest(_message.Message):
    __slots__ = ["freed", "number", "run_id", "wait_seconds"]
    FREED_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    freed: bool
    number: int
    run_id: str
    wait_seconds: float
    def __init__(self, run_id: _Optional[str] = ..., number: _Optional[int] = ..., freed: bool = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class Reader(_message.Message):
    __slots__ = ["following", "id", "installed"]
    FOLLOWING_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    INSTALLED_FIELD_NUMBER: _ClassVar[int]
    following: bool
    id: str
    installed: int
    def __init__(self, id: _Optional[str] = ..., following: bool = ..., installed: _Optional[int] = ...) -> None: ...

class ReportReply(_message.Message):
    __slots__ = ["ended"]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    ended: bool
    def __init__(self, ended: bool = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ["reader", "release_hold", "run_id"]
    READER_FIELD_NUMBER: _ClassVar[int]
    RELEASE_HOLD_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    reader: Reader
    release_hold: bool
    run_id: str
    def __init__(self, run_id: _Optional[str] = ..., reader: _Optional[_Union[Reader, _Mapping]] = ..., release_hold: bool = ...) -> None: ...

class SettleRequest(_message.Message):
    __slots__ = ["error", "number", "run_id"]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    error: str
    number: int
    run_id: str
    def __init__(self, run_id: _Optional[str] = ..., number: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...
