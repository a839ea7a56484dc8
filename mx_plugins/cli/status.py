"""`mx-plugins status`."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated

import msgspec
import typer
from rich import box
from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.table import Column, Table

from mx_plugins.cli.job_status import Status, read_status
from mx_plugins.cli.options import Model, ServerUrl
from mx_plugins.cli.signals import stop_event
from mx_plugins.config import clean_model_name
from mx_plugins.errors import ConfigError, MxError, listing
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.address import server_address
from mx_plugins.protocol.control import Control

STALE = 3


def status(
    model: Model,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat every second, until interrupted.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON each time.")] = False,
    max_age: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Exit with 3 if no version is this recent.")
    ] = None,
    server_url: ServerUrl = None,
) -> None:
    """Show a job's versions, why it skipped any, and where its readers are. Exits with 1 if no job answers."""
    console, stop = Console(markup=False, emoji=False, highlight=False), stop_event() if watch else None
    with closing(Control(server_address(server_url), clean_model_name(model), pb.GENERATOR, "status")) as control:
        while True:
            found: Status | MxError
            try:
                found = read_status(control)
            except MxError as error:
                if not watch or max_age is not None or isinstance(error, ConfigError):
                    raise
                found = error
            if as_json:
                data = found if isinstance(found, Status) else {"error": str(found)}
                print(msgspec.json.encode(data).decode(), flush=True)
            else:
                if watch:
                    console.clear()
                    console.print(time.strftime("%X"))
                for part in _described(found) if isinstance(found, Status) else [str(found)]:
                    console.print(part, soft_wrap=isinstance(part, str))
            if (
                max_age is not None
                and isinstance(found, Status)
                and not (found.newest and found.newest.age_seconds <= max_age)
            ):
                print(f"mx-plugins: {model!r} has no version from the last {max_age:g} s", file=sys.stderr)
                raise typer.Exit(STALE)
            if stop is None or stop.wait(1.0):
                return


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)


def _described(found: Status) -> Iterator[RenderableType]:
    yield f"{found.model_name}: run {found.run_id}, {found.slots} slots, rank 0 at {found.endpoint}"
    newest = found.newest
    yield f"Newest: step {newest.step}, {newest.age_seconds:.1f} s old, {newest.id}" if newest else "No version yet"
    if found.waiting_for:
        yield f"The trainer waits for {found.waiting_for}"
    if found.skips:
        yield f"Skipped {found.skips}, the last at {found.last_skip}"
    if found.failures:
        yield f"Failed {found.failures}, the last at {found.last_failure}"
    versions = _table("step", "state", "age (s)", "held by", "missing slots")
    for version in found.versions:
        missing = version.missing_slots and f"of ranks {listing(version.missing_slots.values())}"
        versions.add_row(
            str(version.step), version.state, f"{version.age_seconds:.1f}", listing(version.held_by), missing or ""
        )
    yield versions
    readers = _table("reader", "follows", "step", "silent (s)", "last pause (ms)", "last error")
    for reader in found.readers:
        step = "" if reader.step is None else str(reader.step)
        pause = "" if reader.pause_seconds is None else f"{reader.pause_seconds * 1e3:.0f}"
        follows = "no"
        if reader.following:
            follows = "checkpoints" if reader.checkpoints else "yes"
        readers.add_row(reader.id, follows, step, f"{reader.silent_seconds:.0f}", pause, reader.error)
    yield readers if found.readers else "No readers"
    for reader in found.readers:
        if reader.changed_share is not None:
            sizes = f"read {decimal(reader.bytes_read)} and saved {decimal(max(reader.bytes_saved, 0))}"
            yield f"{reader.id} took a delta: {reader.changed_share:.2%} changed, so it {sizes}"
