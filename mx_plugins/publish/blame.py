"""Naming ranks in messages: all of them, however many."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

MESSAGES_SHOWN = 8
MESSAGE_LENGTH = 1500


def rank_list(ranks: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0-5, 7"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    noun = "rank" if sum(map(len, runs)) == 1 else "ranks"
    return f"{noun} {', '.join(words)}"


def by_rank(messages: Mapping[int, str]) -> str:
    """Each message once, after the ranks that have it."""
    groups: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(messages):
        groups[messages[rank][:MESSAGE_LENGTH]].append(rank)
    parts = [f"{rank_list(ranks)}: {message}" for message, ranks in groups.items()][:MESSAGES_SHOWN]
    if others := [rank for ranks in list(groups.values())[MESSAGES_SHOWN:] for rank in ranks]:
        parts.append(f"{rank_list(others)}: other errors")
    return "; ".join(parts)
