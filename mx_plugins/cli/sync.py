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


class Prefetch(StrEnum):
    host = "host"
    device = "device"
    off = "off"


def sync(
    model: Model,
    vllm: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A stock vLLM server. Repeat it, or separate with commas.")
    ] = None,
    sglang: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An SGLang server, likewise. Set SGLANG_ADMIN_API_KEY.")
    ] = None,
    server_url: ServerUrl = None,
    pause_mode: Annotated[
        Pause | None,
        typer.Option(
            case_sensitive=False,
            help="What becomes of requests that are under way.",
            show_default="keep for SGLang, wait for vLLM",
        ),
    ] = None,
    max_paused: Annotated[
        int | None, typer.Option(metavar="N", help="Pause no more servers than this at once.", show_default="all")
    ] = None,
    prefetch: Annotated[
        Prefetch, typer.Option(case_sensitive=False, help="Where the next version waits in SGLang's workers.")
    ] = Prefetch.host,
    timeout: Annotated[float, typer.Option(help="Seconds for a server's pause, and then for its update.")] = 300.0,
    once: Annotated[bool, typer.Option("--once", help="Install the newest version and exit; 1 if any failed.")] = False,
) -> None:
    """Keep SGLang and stock vLLM servers on a model's newest version, until interrupted."""
    from mx_plugins.serving.sync import Sync

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("mx_plugins").setLevel(logging.INFO)
    fleet = Sync(
        model,
        server_url,
        vllm=_urls(vllm),
        sglang=_urls(sglang),
        pause_mode=pause_mode.value if pause_mode else None,
        max_paused=max_paused,
        prefetch=prefetch.value,
        timeout=timeout,
    )
    with fleet:
        if not once:
            return fleet.follow(stop_event())
        for url, step in fleet.sync().items():
            print(url, "failed" if url in fleet.errors else f"is at step {step}")
        if fleet.errors:
            raise MxError(f"{len(fleet.errors)} of {len(fleet.steps)} servers were not updated")


def _urls(options: list[str] | None) -> list[str]:
    return [url for given in options or () for url in given.replace(",", " ").split()]
