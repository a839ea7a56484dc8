"""However a real engine's job ends, it ends promptly and leaves nothing behind."""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from support import control, ready_versions, train_megatron, train_titan, until

from mx_plugins import Subscriber
from mx_plugins.protocol import runs
from mx_plugins.publish.schedule import Schedule
from mx_plugins.testing.tiny import TinyJob


def train_until(train, folder, ending):
    """Runs the job in a child, which is ended once a reader has step 2. Returns its exit code and its own children."""

    def after_step(schedule, step):
        hook(schedule, step)
        if step == 2:
            until((folder / "read").exists)
            children.put([child.pid for child in psutil.Process().children()])
            if ending == "exception":
                raise ArithmeticError("the loss exploded")
            os.kill(os.getpid(), getattr(signal, ending))

    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit it ignored.
        try:
            train(folder)
        finally:  # A forked child would skip what an interpreter does at its exit.
            threading._shutdown()
            atexit._run_exitfuncs()

    atexit._clear()
    context = multiprocessing.get_context("fork")
    hook, Schedule.after_step, children = Schedule.after_step, after_step, context.SimpleQueue()
    (child := context.Process(target=job)).start()
    pids = children.get()
    child.join(20)
    code = child.exitcode
    child.kill()
    return code, pids


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGINT", "exception"])
@pytest.mark.parametrize("engine", ["torchtitan", "megatron"])
@pytest.mark.slow
def test_an_ended_job_leaves_no_process_and_nothing_ready(titan_launchers, megatron, url, tmp_path, engine, ending):
    launcher, train = (megatron, train_megatron) if engine == "megatron" else (titan_launchers("0.4.0"), train_titan)
    TinyJob(steps=100_000, mx={"model_name": "m", "server_url": url}).write(tmp_path)
    job = launcher.start(1, train_until, train, tmp_path, ending)
    with Subscriber("m", url) as reader, control(url) as client:
        versions = reader.follow(timeout=120)  # A follower, which a job that fails does not wait for.
        run_id = next(weights for weights in versions if weights.step == 2).run_id
        (tmp_path / "read").touch()
        ((code, children),) = job.result()
        until(lambda: runs.newest_run(client).closed)
    assert code == {"SIGTERM": -signal.SIGTERM}.get(ending, 1) and ready_versions(url, run_id) == []
    assert children
    until(lambda: all(not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie" for pid in children))


def test_neither_a_prefetch_nor_a_late_close_holds_up_the_interpreters_exit(url):
    script = f"""
import atexit, torch
from mx_plugins import PublishConfig, Publisher, Subscriber
publisher = Publisher(PublishConfig(model_name="m", server_url="{url}"))
atexit.register(publisher.close)
publisher.bind({{"w": torch.ones(2)}})
Subscriber("other", "{url}").prefetch(timeout=600)
raise SystemExit("the end")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, "the end\n")
