"""When a delta pays. The figures are one core's, to encode and then patch a byte of the weights."""

MOST_CHANGED = 0.25
"""No delta is made of a step that changes a larger share of the words."""
_FEWEST_CHANGED = 0.002
"""Hardly any step changes less, so a reader that would gain only below this gains nothing."""
_SCAN_SECONDS = 0.33e-9
"""To compare it and to hash it twice."""
_CHANGE_SECONDS = 8e-9
"""More, if every word changes."""
_MARGIN = 1.3


def paying_share(seconds_per_byte: float) -> float:
    """The largest share of changed words at which a delta clearly beats a full read at this speed, or 0."""
    share = (seconds_per_byte / _MARGIN - _SCAN_SECONDS) / _CHANGE_SECONDS
    return min(share, MOST_CHANGED) if share >= _FEWEST_CHANGED else 0.0
