"""Stopping a long-running command cleanly."""

import signal
import threading


def stop_event() -> threading.Event:
    """Set by the first Ctrl-C or SIGTERM. A second one ends the process at once."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return stop
