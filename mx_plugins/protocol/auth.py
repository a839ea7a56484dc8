"""The bearer token, in the file where ModelExpress's clients look for it. It is no setting, so no config has it."""

import errno
import os
import re
import time
from pathlib import Path

from mx_plugins.errors import ConfigError

VARIABLE = "MX_AUTH_TOKEN_PATH"
DEFAULT_PATH = "/var/run/secrets/tokens/modelexpress"
MAX_LENGTH = 7000
"""gRPC refuses headers beyond 8 KiB."""


class Token:
    """Follows its file, which Kubernetes rotates. If the file goes missing or bad, the last good token stays."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or os.environ.get(VARIABLE, "").strip() or DEFAULT_PATH).expanduser()
        self._header: str | None = None
        self._read_at = float("-inf")
        self.header()

    def header(self) -> str | None:
        """The value of the `authorization` header, if there is a token."""
        if time.monotonic() - self._read_at > 1:
            try:
                self._header = self._read() or self._header
            except ConfigError:
                if self._header is None:
                    raise
            self._read_at = time.monotonic()
        return self._header

    def _read(self) -> str | None:
        try:
            with self.path.open(encoding="utf-8-sig", errors="replace") as file:
                token = file.read(2 * MAX_LENGTH).strip()
        except FileNotFoundError:
            return None
        except OSError as error:  # Its text has the path, which may be the token itself by mistake.
            if error.errno in (errno.EMFILE, errno.ENFILE):  # No fault of the file's, which is read again soon.
                return None
            raise ConfigError(
                f"cannot read the token file that {VARIABLE} or --token-file names: {error.strerror}"
            ) from None
        if len(token) > MAX_LENGTH or not re.fullmatch("[ -~]*", token):
            raise ConfigError(f"{self.path} must hold just the token: one line of up to {MAX_LENGTH} ASCII characters")
        return f"Bearer {token}" if token else None

    def advice(self) -> str:
        """For a call that was refused. A variable that names no file may hold the token itself, so it is not shown."""
        if self._header:
            return f"It does not accept the token in {self.path}"
        if os.environ.get(VARIABLE, "").strip():
            return f"No token was sent: {VARIABLE} is set, but is not the path of a file that holds one"
        return f"No token was sent: set {VARIABLE} to the path of a file that holds it"
