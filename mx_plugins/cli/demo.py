"""`mx-plugins demo`: a real engine trains a tiny Llama while this process follows its weights."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table

from mx_plugins.engines import install_command
from mx_plugins.errors import MxError, WaitTimeout, listing
from mx_plugins.protocol.server import ControlServer

if TYPE_CHECKING:
    import torch

    from mx_plugins import Subscriber, Weights


class Engine(StrEnum):
    torchtitan = "torchtitan"
    megatron = "megatron"


_LAUNCH = {
    Engine.torchtitan: "-m mx_plugins.testing.torchtitan --module mx_plugins.testing.torchtitan.recipe --config tiny",
    Engine.megatron: "-m mx_plugins.testing.megatron.recipe",
}


def demo(
    engine: Annotated[Engine, typer.Option(help="The engine that trains.")] = Engine.torchtitan,
    ranks: Annotated[int, typer.Option(min=1, max=8, help="Trainer ranks: on GPUs if there are enough.")] = 2,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Optimizer steps.")] = 12,
    log: Annotated[Path, typer.Option(dir_okay=False, help="The engine's logs go here.")] = Path("outputs/demo.log"),
) -> None:
    """Train a tiny Llama offline, follow its weights from another process, and prove the last version exact."""
    if not (find_spec(engine) and find_spec("transformers")):
        raise MxError(f"the demo needs {engine} and transformers; {install_command(engine)}")
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from mx_plugins import Subscriber
    from mx_plugins.testing import tiny

    console = Console(highlight=False)
    if console.is_terminal:
        console.print(f"Starting {engine} on {ranks} ranks, which takes about 20 s.")
    headings = ("step", "bytes", "pull (ms)", "trainer blocked (ms)", "reader's loss")
    table = Table(*(Column(heading, justify="right") for heading in headings), box=box.SIMPLE_HEAD)
    with tempfile.TemporaryDirectory() as scratch, ControlServer(port=0) as server:
        folder = Path(scratch)
        # On-policy, so that the table has every step however fast the trainer is.
        settings = {"model_name": "demo", "server_url": server.address, "max_lag_steps": 0}
        tiny.TinyJob(steps=steps, mx=settings, export_steps=[steps]).write(folder)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "assets")).eval()
        text = torch.tensor([tiny.counting(start, 24) for start in range(0, tiny.WORDS, 8)])
        with (
            _training(engine, ranks, folder, log) as trainer,
            Subscriber("demo", server.address) as subscriber,
            Live(table, console=console, vertical_overflow="visible"),
        ):
            for weights in _every_step(subscriber, model, steps, trainer):
                with torch.no_grad():
                    loss = model(text, labels=text).loss
                times = (f"{seconds * 1e3:.1f}" for seconds in (weights.pull_seconds, weights.trainer_seconds or 0))
                table.add_row(str(weights.step), f"{weights.bytes_read:,}", *times, f"{loss:.3f}")
        export = tiny.load_export(folder, steps)
    if wrong := tiny.differences(model.state_dict(), export):
        raise MxError(f"step {steps} differs from {engine}'s own export in {listing(wrong)}")
    console.print(
        f"\nStep {steps} is bit-equal to {engine}'s own export: {len(export)} tensors. Engine logs: {log}",
        markup=False,
        soft_wrap=True,
    )


@contextmanager
def _training(engine: Engine, ranks: int, folder: Path, log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    import torch

    from mx_plugins.testing.launch import LOCAL_ENVIRONMENT, torchrun_command

    environment = os.environ | LOCAL_ENVIRONMENT | {"HF_HUB_OFFLINE": "1"}
    if torch.cuda.device_count() < ranks:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("wb")
    except OSError as error:
        raise MxError(f"cannot write the log: {error}") from None
    command = torchrun_command(ranks, *_LAUNCH[engine].split())
    with output, subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as trainer:
        try:
            yield trainer
            if trainer.wait():
                raise MxError(f"the trainer failed with exit code {trainer.returncode}; see {log}")
        finally:
            trainer.terminate()


def _every_step(
    subscriber: "Subscriber", model: "torch.nn.Module", steps: int, trainer: "subprocess.Popen[bytes]"
) -> Iterator["Weights"]:
    step = 0
    while step <= steps and trainer.poll() is None:
        with suppress(WaitTimeout):
            yield subscriber.pull(into=model, min_step=step, timeout=5)
            step += 1
