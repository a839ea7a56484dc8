"""`mx-plugins sync`."""

import logging
from enum import StrEnum
from typing import Annotated

import typer

from mx_plugins.cli.options import Model, ServerUrl
from mx_plugins.cli.signals import stop_event
from mx_plugins.errors import MxError


class Pause(StrEnum):
    wait = "wait"
    abort = "abort"
    keep = "keep"


def sync(
    model: Model,
    vllm: Annotated[list[str], typer.Option(metavar="URL", help="A vLLM server. Repeat it, or separate with commas.")],
    server_url: ServerUrl = None,
    pause_mode: Annotated[
        Pause, typer.Option(case_sensitive=False, help="What becomes of requests that are under way.")
    ] = Pause.wait,
    timeout: Annotated[float, typer.Option(help="Seconds for a server's pause, and then for its update.")] = 300.0,
    once: Annotated[bool, typer.Option("--once", help="Install the newest version and exit; 1 if any failed.")] = False,
) -> None:
    """Keep stock vLLM servers on a model's newest version, until interrupted."""
    from mx_plugins.serving.sync import VllmSync

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("mx_plugins").setLevel(logging.INFO)
    urls = [url for given in vllm for url in given.replace(",", " ").split()]
    with VllmSync(model, urls, server_url, pause_mode=pause_mode.value, timeout=timeout) as fleet:
        if not once:
            return fleet.follow(stop_event())
        for url, step in fleet.sync().items():
            print(url, "failed" if url in fleet.errors else f"is at step {step}")
        if fleet.errors:
            raise MxError(f"{len(fleet.errors)} of {len(fleet.steps)} servers were not updated")
