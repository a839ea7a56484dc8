"""The driver's side of driver-managed publishing."""

import uuid
from collections.abc import Iterable
from typing import Self

from mx_plugins.arguments import clean
from mx_plugins.config import clean_model_name
from mx_plugins.errors import ConfigError
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.address import server_address
from mx_plugins.protocol.control import Control


class Orchestrator:
    """Creates the versions that trainer ranks publish into, and releases them once its readers are done.

    Args:
        model_name: The trainer's `model_name`.
        server_url: The control plane, as `host:port`. The default is as for the trainer.
    """

    def __init__(self, model_name: str, server_url: str | None = None) -> None:
        self._control = Control(server_address(server_url), clean_model_name(model_name), pb.TRAINER, "driver")

    def create_version(self, slot_ids: Iterable[str | None]) -> str:
        """A new version's id. `slot_ids` holds what `Publisher.bind` returned on every rank."""
        slots = sorted(set(filter(None, [slot_ids] if isinstance(slot_ids, str) else slot_ids)))
        if not slots:
            raise ConfigError("a version needs the slot ids that Publisher.bind returned, but none was given")
        uid = f"{self._control.model_name}/{uuid.uuid4().hex}"
        self._control.create_version(uid, uid, slots)
        return uid

    def release(self, version_id: str) -> None:
        """Let the trainer reuse the version's buffer, once the readers that have begun are done."""
        self._control.retire(clean("version_id", version_id, str))

    def close(self) -> None:
        self._control.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
