"""Every error that the package raises on purpose."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

_NEGATIONS = {"no", "non", "not", "never", "off", "without", "skip", "ignore", "disable", "disabled", "inv"}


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
    """A hint at the valid name that `word` misspells or abbreviates, to end a message with. It may be empty.

    Opposites look alike (`disabled` and `enabled`, `no_verify` and `verify`, `encoder` and `decoder`), and so do
    siblings (`q_proj` and `k_proj`, `8b` and `70b`). Looking alike is therefore not enough: no word or number that
    was typed may be dropped or replaced.
    """
    typed = _words(word)
    meant = {choice.lower(): choice for choice in choices if _spells(typed, _words(choice)) or _prefixes(word, choice)}
    nearest = get_close_matches(word.lower(), meant, n=1, cutoff=0.5)
    return f"; did you mean {meant[nearest[0]]!r}?" if nearest else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.lower())


def _prefixes(word: str, choice: str) -> bool:
    """Whether `word` is `choice` inside a wrapper or a section, as `module.norm.weight` is."""
    return word.endswith(f".{choice}") and _NEGATIONS.isdisjoint(_words(word.removesuffix(choice)))


def _spells(typed: list[str], choice: list[str]) -> bool:
    """Whether `choice` has all the typed words, in their order, and adds none that reverses them."""
    if "".join(typed) == "".join(choice):
        return True
    if _NEGATIONS.intersection(choice) != _NEGATIONS.intersection(typed):
        return False
    remaining = iter(choice)
    return all(any(_is_slip(word, other) for other in remaining) for word in typed)


def _is_slip(typed: str, word: str) -> bool:
    """Whether two words are the same but for a slip of the finger. A prefix such as `un` or `a` is no slip."""
    if typed == word:
        return True
    if typed[0] != word[0] or typed.isdigit() or min(len(typed), len(word)) < 3:
        return False
    return SequenceMatcher(None, typed, word).ratio() >= 0.75
