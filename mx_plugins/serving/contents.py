"""What a run's versions hold, for a process that reads none of them."""

import threading
from collections import Counter
from dataclasses import dataclass

from mx_plugins.protocol import manifest
from mx_plugins.protocol.control import CALL_TIMEOUT
from mx_plugins.serving.model import Specs
from mx_plugins.serving.server import Version
from mx_plugins.serving.settings import ServerSettings
from mx_plugins.subscribe.receiver import Receiver, Request
from mx_plugins.subscribe.run_client import Offer
from mx_plugins.subscribe.session import Session


@dataclass(frozen=True)
class Contents:
    """What each version of a run holds, and where."""

    run_id: str
    specs: Specs
    transport: str
    memory: str | None

    @property
    def dtype(self) -> str:
        """Of most of its bytes."""
        sizes = Counter[str]()
        for spec in self.specs.values():
            sizes[str(spec.dtype)] += spec.nbytes
        return sizes.most_common(1)[0][0].removeprefix("torch.")


class RunContents:
    """Fetches a run's `Contents` once, for any number of threads."""

    def __init__(self, settings: ServerSettings) -> None:
        self._receiver = Receiver(settings.model_name, settings.server_url, settings.timeout)
        self._timeout = settings.timeout
        self._lock = threading.Lock()
        self._last: Contents | None = None

    def of(self, version: Version) -> Contents:
        def read(session: Session) -> Contents:
            specs = session.catalog().specs
            shard = min(session.shards, key=lambda shard: shard.total_bytes)
            data = manifest.download(shard, CALL_TIMEOUT)
            header = manifest.decode(data, shard.manifest_digest, shard.manifest_endpoint)
            return Contents(version.run_id, specs, header.transport, header.memory)

        with self._lock:
            if self._last is None or self._last.run_id != version.run_id:
                offer = Offer(version.version_id, version.run_id, version.step)
                self._last = self._receiver.peek(Request(self._timeout, self._timeout, offer=offer), read)
            return self._last

    def close(self) -> None:
        self._receiver.close()
