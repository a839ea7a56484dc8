"""What `sync` asks of a plugin in a server's workers, and what they answer. Both travel as JSON."""

import json
from typing import Literal

import msgspec

from mx_plugins.protocol.manifest import DTYPES
from mx_plugins.serving.model import Specs, TensorSpec
from mx_plugins.serving.server import Answer, State, Version
from mx_plugins.serving.settings import PauseMode, ServerSettings

Action = Literal["state", "place", "prefetch", "poll", "install"]


class Call(msgspec.Struct, frozen=True):
    """It says everything each time, so that neither side has to know whether the other has restarted."""

    action: Action
    settings: ServerSettings
    leaves_sleepers: bool
    """False if a server that someone else has paused may be updated. It then stays paused."""
    pause_mode: PauseMode
    version: Version | None = None
    tensors: dict[str, tuple[list[int], str]] = {}
    """For "place": the version's shapes and dtypes."""
    front_end_paused: bool = False
    """The server's front end fills this in."""

    def specs(self) -> Specs:
        return {name: TensorSpec(tuple(shape), DTYPES[dtype]) for name, (shape, dtype) in self.tensors.items()}


class Reply(msgspec.Struct, frozen=True):
    """From the workers that hold one copy of the model."""

    state: State
    placed: bool = False
    """They know where a version's tensors go. Until then, "prefetch", "poll" and "install" do nothing."""
    answers: list[Answer] = []
    refusal: str = ""
    """Why this server can never be updated."""


def encode_reply(reply: Reply) -> str:
    """Without a bar, since SGLang joins the messages of its data-parallel replicas with one."""
    return json.dumps(msgspec.to_builtins(reply)).replace("|", r"\u007c")


def decode_replies(message: str) -> list[Reply]:
    return [msgspec.json.decode(part, type=Reply) for part in message.split("|")]
