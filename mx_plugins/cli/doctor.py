"""`mx-plugins doctor`."""

import multiprocessing
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

from mx_plugins import engines
from mx_plugins.cli.options import ServerUrl
from mx_plugins.errors import MxError, describe
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.address import local_host, named_server, server_address
from mx_plugins.protocol.auth import VARIABLE
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.rpc import RpcError
from mx_plugins.protocol.server import ControlServer
from mx_plugins.transport.registry import DEFAULT, availability

if TYPE_CHECKING:
    from mx_plugins import Publisher
    from mx_plugins.cli.probe import Probe

_COLOURS = {"ok": "green", "--": "dim", "warn": "yellow", "FAIL": "red"}
_TEST_ELEMENTS = 1 << 26
_publishers: list["Publisher"] = []


class Finding(NamedTuple):
    verdict: Literal["ok", "--", "warn", "FAIL"]
    text: str
    fix: str = ""


def doctor(
    model: Annotated[
        str | None, typer.Argument(help="Read from this running job, in place of a loopback test.")
    ] = None,
    server_url: ServerUrl = None,
    transport: Annotated[str, typer.Option(help="For the loopback test.")] = DEFAULT,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for a version, and then to read it.")] = 20.0,
) -> None:
    """Check this machine, the control plane and a real transfer. Exits with 1 if anything fails."""
    passed = _run(_software, "install mx_plugins again, as docs/install.md says")
    passed &= _run(
        lambda: _devices(server_url), "install the nixl wheel that matches torch's CUDA, and check --server-url"
    )
    passed &= _run(
        lambda: _control_plane(server_url), f"check --server-url, and set {VARIABLE} to a file with the server's token"
    )
    if not model:
        passed &= _run(
            lambda: _judge(_on_loopback(transport, timeout)),
            "unset UCX_TLS and UCX_NET_DEVICES, or run again with UCX_LOG_LEVEL=info to see what UCX lacks",
        )
    elif passed:  # Otherwise the read would only fail for the same reason.
        passed = _run(
            lambda: _judge(_from_job(model, server_url, timeout)),
            "check MODEL against the trainer's model_name; "
            "if it is right, open every TCP port of its hosts to this one",
        )
    raise typer.Exit(int(not passed))


def _run(check: Callable[[], Iterator[Finding]], fix: str) -> bool:
    """Print a check's findings, and return whether none failed. `fix` is for an error that it raises."""
    console, passed = Console(highlight=False, soft_wrap=True), True
    for finding in _guarded(check, fix):
        console.print(Text.assemble((f"{finding.verdict:5}", _COLOURS[finding.verdict]), finding.text))
        if finding.fix:
            console.print(Text(f"     fix: {finding.fix}"))
        passed &= finding.verdict != "FAIL"
    return passed


def _guarded(check: Callable[[], Iterator[Finding]], fix: str) -> Iterator[Finding]:
    try:
        yield from check()
    except Exception as error:
        yield Finding("FAIL", describe(error), fix)


def _software() -> Iterator[Finding]:
    versions = (f"{name} {engines.installed_version(name)}" for name in ("mx-plugins", "torch", "nixl", "grpcio"))
    yield Finding("ok", f"Python {platform.python_version()}, {', '.join(versions)}")
    for engine, packages in engines.TESTED.items():
        if find_spec(engine) is None:
            yield Finding("--", f"{engine} is not installed, and only its trainers need it")
        elif problem := engines.untested(engine):
            yield Finding("warn", problem, f"run once with verify=true, or {engines.install_command(engine)}")
        else:
            yield Finding("ok", ", ".join(f"{name} {engines.installed_version(name)}" for name in packages))


def _devices(server_url: str | None) -> Iterator[Finding]:
    import torch

    from mx_plugins.transport.nixl import network_devices, rdma_ports

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    yield (
        Finding("ok", f"GPUs: {len(gpus)} x {gpus[0]}")
        if gpus
        else Finding("--", "no GPU: weights stay in host memory")
    )
    for name, problem in availability().items():
        yield Finding("--", f"transport {name}: {problem}") if problem else Finding("ok", f"transport {name}")
    host = local_host(server_address(server_url))
    yield Finding("ok", f"this host's address is {host}, and UCX may use {network_devices(host)}")
    yield Finding("ok", f"RDMA ports: {', '.join(rdma_ports())}") if rdma_ports() else Finding("--", "no RDMA port")


def _control_plane(server_url: str | None) -> Iterator[Finding]:
    with closing(Control(server_address(server_url), "doctor", pb.GENERATOR, "doctor")) as control:
        try:
            control.version("mx-plugins-doctor", 3.0)
            yield Finding("ok", f"the control plane at {control.address} answers")
        except RpcError as error:
            if named_server(server_url):
                yield Finding("FAIL", str(error), "start one there with `mx-plugins serve`, and open its port")
            else:
                yield Finding(
                    "--", f"no control plane at {control.address}; a trainer with no server_url hosts its own"
                )


def _from_job(model: str, server_url: str | None, timeout: float) -> "Probe":
    from mx_plugins.cli.probe import probe

    return probe(model, server_url, timeout)


def _on_loopback(transport: str, timeout: float) -> "Probe":
    import torch

    with ControlServer(port=0) as server, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
        trainer.submit(_publish, server.address, transport).result()
        try:
            found = _from_job("doctor", server.address, timeout)
        finally:
            trainer.submit(_close).result()
    if not torch.equal(found.tensors["w"].cpu(), torch.arange(_TEST_ELEMENTS, dtype=torch.float32)):
        raise MxError("the loopback transfer delivered wrong bytes")
    return found


def _publish(server_url: str, transport: str) -> None:
    import torch

    from mx_plugins import PublishConfig, Publisher

    values = torch.arange(_TEST_ELEMENTS, dtype=torch.float32).to("cuda" if torch.cuda.is_available() else "cpu")
    _publishers.append(Publisher(PublishConfig(model_name="doctor", server_url=server_url, transport=transport)))
    _publishers[0].bind({"w": values})
    _publishers[0].publish(0).wait()


def _close() -> None:
    _publishers.pop().close()


def _judge(found: "Probe") -> Iterator[Finding]:
    from mx_plugins.transport.nixl import rdma_ports

    speed = f"{found.nbytes / found.seconds / 1e9:.1f} GB/s"
    text = f"read {decimal(found.nbytes)} at {speed} over {found.link}, through {found.transport}"
    if found.link != "TCP":
        yield Finding("ok", text)
    elif found.same_host:
        yield Finding(
            "warn", text, "unset UCX_TLS; containers must share their IPC and PID namespaces, and allow ptrace"
        )
    elif rdma_ports():
        fix = "give both ends /dev/infiniband, IPC_LOCK and the same fabric, and check UCX_TLS and UCX_NET_DEVICES"
        yield Finding("FAIL", f"{text}, though this host has RDMA", fix)
    else:
        yield Finding("warn", text, "for more speed, use hosts with RDMA")
