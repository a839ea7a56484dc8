"""Every error that the package raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class MxError(RuntimeError):
    """The base of the errors below."""

    def __reduce__(self) -> tuple[object, ...]:
        """Ray pickles errors, which by default fails if the constructor takes more than a message."""
        return _rebuilt, (type(self), self.args), vars(self)


def _rebuilt(kind: type[MxError], args: tuple[object, ...]) -> MxError:
    error = kind() if issubclass(kind, TimeoutError) else kind.__new__(kind)  # An OSError cannot skip its own set-up.
    error.args = args
    return error


class ConfigError(MxError, ValueError):
    """A setting, address or model name cannot be used."""


class LayoutError(MxError, ValueError):
    """A tensor cannot be published or filled exactly."""


class PublishError(MxError):
    """One version could not be published. Later ones may succeed."""


class MismatchError(MxError):
    """The replica audit or `verify` found weights that are not what they should be."""


class PullError(MxError):
    """One version could not be read."""


class WaitTimeout(MxError, TimeoutError):
    """A wait ran out. The message names who was waited for."""


def describe(error: BaseException) -> str:
    """The message of an error, with its type if it is not one of ours."""
    return str(error) if isinstance(error, MxError) else f"{type(error).__name__}: {error}"


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A hint at the nearest valid name, to end a message with."""
    return "".join(f"; did you mean {match!r}?" for match in get_close_matches(word, list(choices), n=1, cutoff=0.3))
