"""Running an example script from its documented command, inside a test."""

import ast
import gc
import io
import logging
import os
import re
import runpy
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import run as torchrun

from mx_plugins.testing.launch import LOCAL_ENVIRONMENT, free_port, rank_environment, torchrun_arguments


def run_example(command: str, *, root: Path = Path(), cwd: Path = Path()) -> str:
    """Run `torchrun --nproc_per_node=N script.py ...` in `cwd`, with the script found under `root`.

    The script must define `get_args()` and `main(args)`. One rank runs in this process; more run under torchrun's
    entry point. Returns all that was printed and logged, in order; a failure carries it as a note.
    """
    words = shlex.split(command.replace("\\\n", " "))
    match = re.fullmatch(r"torchrun --nproc[_-]per[_-]node=([1-9]\d*) (\S+\.py)", " ".join(words[:3]))
    if not match:
        raise ValueError(f"expected `torchrun --nproc_per_node=N script.py ...`, not `{command}`")
    ranks, script, arguments = int(match[1]), (root / match[2]).resolve(), words[3:]
    defined = {node.name for node in ast.parse(script.read_bytes()).body if isinstance(node, ast.FunctionDef)}
    if not defined >= {"get_args", "main"}:
        raise ValueError(f"{match[2]} must define get_args() and main(args)")
    with tempfile.NamedTemporaryFile("a", buffering=1) as file:
        try:
            with _restored(), _captured(file), chdir(cwd):
                os.environ.update(LOCAL_ENVIRONMENT)
                if ranks > 1:
                    torchrun.main(torchrun_arguments(ranks, str(script), *arguments))
                else:
                    _run_here(script, arguments)
        except BaseException as error:
            error.add_note(f"Output of `{command}`:\n{Path(file.name).read_text(errors='replace')}")
            raise
        return Path(file.name).read_text(errors="replace")


def _run_here(script: Path, arguments: list[str]) -> None:
    os.environ.update(rank_environment(0, 1, free_port()))
    with (
        patch.object(sys, "argv", [str(script), *arguments]),
        patch.object(sys, "path", [str(script.parent), *sys.path]),
    ):
        example = runpy.run_path(str(script), run_name=script.stem)
        try:
            example["main"](example["get_args"]())
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"{script.name} exited with {stop.code!r}") from stop


@contextmanager
def _captured(file: Any) -> Iterator[None]:
    """Python's streams, log records and both file descriptors all go to one file, unbuffered."""
    stream, root = (
        io.TextIOWrapper(io.FileIO(file.fileno(), "a", closefd=False), write_through=True),
        logging.getLogger(),
    )
    with ExitStack() as stack:
        for descriptor, python in ((1, sys.stdout), (2, sys.stderr)):
            python.flush()
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.enter_context(redirect_stdout(stream))
        stack.enter_context(redirect_stderr(stream))
        stack.enter_context(patch.object(root, "handlers", [logging.StreamHandler(stream)]))
        stack.callback(root.setLevel, root.level)
        root.setLevel(logging.INFO)
        yield


@contextmanager
def _restored() -> Iterator[None]:
    """Undo what a training script does to its process."""
    had_group = dist.is_initialized()
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        stack.callback(gc.enable if gc.isenabled() else gc.disable)  # Both engines collect by hand.
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            if (handler := signal.getsignal(number)) is not None:
                stack.callback(_reset_handler, number, handler)
        try:
            yield
        finally:
            if bridge := sys.modules.get("megatron.bridge.training.initialize"):
                bridge.destroy_global_state()
            if dist.is_initialized() and not had_group:
                dist.destroy_process_group()


def _reset_handler(number: int, handler: Any) -> None:
    if signal.getsignal(number) != handler:
        signal.signal(number, handler)
