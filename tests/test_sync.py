"""`VllmSync` against stand-in servers. `test_vllm_live.py` has the real one."""

import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import torch
from fake_vllm import FakeVllm
from support import COMMAND, cli, control, publisher

from mx_plugins import ConfigError, Sync, VllmSync
from mx_plugins.publish.versions import Reason, Request
from mx_plugins.testing.launch import free_port


@pytest.fixture
def vllm():
    with ExitStack() as stack:
        yield lambda *args, **config: stack.enter_context(closing(FakeVllm(*args, **config)))


@pytest.fixture
def publish(url):
    """Publishes weights whose value is their step."""
    state = {"w": torch.zeros(8)}

    def publish(step, wait=True):
        state["w"].fill_(step)
        if publication := trainer.attempt(Request(step, Reason.FINAL if wait else Reason.STEP)).publication:
            publication.wait()
        return publication

    with closing(publisher(url)) as trainer:
        trainer.bind(state)
        publish(0)
        yield publish


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def following(url, vllm=(), **options):
    stop = threading.Event()
    with Sync("m", url, vllm=vllm, **options) as fleet, ThreadPoolExecutor() as pool:
        job = pool.submit(fleet.follow, stop)
        try:
            yield fleet
        finally:
            stop.set()
            job.result()


def test_sync_initialises_once_and_returns_each_step(url, publish, vllm):
    one, two, down = vllm(), vllm(2), f"http://127.0.0.1:{free_port()}"
    with VllmSync("m", [one.url + "/v1/", two.url.removeprefix("http://"), down], url, pause_mode="keep") as fleet:
        for step in (1, 2, 3):
            publish(step)
            assert fleet.sync(min_step=step) == {one.url: step, two.url: step, down: None}
            assert one.values + two.values == [step] * 3 and not one.paused and not two.paused
        assert list(fleet.errors) == [down]
        fleet.sync()
    assert (one.calls.count("init_weight_transfer_engine"), one.calls.count("pause")) == (1, 3)
    assert one.pause_query["mode"] == ["keep"]


def test_a_pause_longer_than_a_step_holds_nothing_and_ends_on_the_newest(url, publish, vllm):
    server, steps = vllm(), []
    server.before["pause"] = lambda: steps.extend(publish(step, wait=False) for step in (1, 2, 3))
    with VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: 3}
    assert all(steps) and server.values == [3]


def test_the_trainer_moving_on_between_two_workers_does_not_split_them(url, publish, vllm):
    server = vllm(2)
    server.between = lambda: [publish(step) for step in (1, 2, 3)]
    with VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: 0}
    assert server.values == [0, 0] and server.calls.count("update_weights") == 1


@pytest.mark.parametrize("workers", [2, 3])
def test_a_server_left_mixed_stays_paused_until_a_retry_succeeds(url, publish, vllm, workers):
    server, newest = vllm(workers), [publish(1)]

    def retire_it_anyway():
        with control(url) as client:
            client.retire(newest[-1].version_id)
        server.before["pause"] = lambda: newest.append(publish(len(newest) + 1))

    server.between = retire_it_anyway
    with VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: None}
        assert server.paused and len(set(server.values)) > 1 and "is not READY" in str(fleet.errors[server.url])
        server.between = lambda: None
        (step,) = fleet.sync().values()
        assert server.values == [step] * workers and not server.paused and not fleet.errors
    assert not server.served_mixed


def test_any_workers_failure_keeps_the_server_paused(url, publish, vllm):
    server = vllm(2)
    with VllmSync("m", server.url, url) as fleet:
        fleet.sync()
        for step, broken in enumerate([server.workers[0], None, server.workers[1], None], 1):
            publish(step)
            for worker in server.workers:
                worker.broken = worker is broken
            assert fleet.sync() == {server.url: None if broken else step}
            assert server.paused == bool(broken)
    assert server.values == [4, 4] and not server.served_mixed


def test_a_failure_before_the_update_resumes_the_server(url, publish, vllm):
    server = vllm()
    server.before["pause"] = lambda: server.before.update(start_weight_update=lambda: 1 / 0)
    with VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: None}
    assert "pause" in server.calls and not server.paused and server.values == [-1]


def test_an_update_that_hangs_runs_out_its_deadline(url, publish, vllm):
    server, release = vllm(), threading.Event()
    server.before["update_weights"] = release.wait
    with VllmSync("m", server.url, url, timeout=1) as fleet:
        assert fleet.sync() == {server.url: None}
        assert "Timeout" in str(fleet.errors[server.url]) and server.paused
    server.before["update_weights"], server.paused = None, False
    release.set()


def test_a_restart_during_the_update_is_not_taken_for_success(url, publish, vllm):
    server = vllm()

    def restart_once():
        del server.before["start_weight_update"]
        server.restart()
        server.paused = True  # Even so, its workers have not been initialised.

    def arm():
        server.before = {"start_weight_update": restart_once}

    server.before["pause"] = arm
    with VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: 0}
    assert server.values == [0] and not server.paused and server.calls.count("get_world_size") == 2


def test_a_shut_down_transfer_engine_is_found_out(url, publish, vllm):
    server = vllm()
    server.workers[0].shut_down = True
    with VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: None}
        assert "accepts updates without applying them" in str(fleet.errors[server.url]) and not server.paused


def test_weights_that_the_server_already_has_are_no_failure(url, publish, vllm):
    server = vllm()
    server.workers[0].value = 0.0
    with VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: 0}
        publish(1)
        assert fleet.sync() == {server.url: 1}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"weight_transfer_config": None}, "--weight-transfer-config"),
        ({"device_config": {"device": "cuda"}}, "staging=device"),
        ({"model_config": {"dtype": "torch.bfloat16", "quantization": None}}, "but the weights are float32"),
        ({"model_config": {"dtype": "torch.float32", "quantization": "awq_marlin"}}, "quantised with awq_marlin"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_paused(url, publish, vllm, config, message):
    good, bad = vllm(), vllm(**config)
    with VllmSync("m", [good.url, bad.url], url) as fleet, pytest.raises(ConfigError, match=message):
        fleet.sync()
    assert "pause" not in good.calls + bad.calls


def test_a_restarted_server_is_initialised_again_and_caught_up(url, publish, vllm):
    server = vllm()
    publish(5)
    with following(url, server.url):
        eventually(lambda: server.values == [5] and not server.paused)
        server.restart()
        eventually(lambda: server.values == [5] and not server.paused)
    assert server.calls.count("init_weight_transfer_engine") == 2


@pytest.mark.slow
def test_one_straggler_and_one_dead_server_do_not_hold_back_fourteen_others(url, publish, vllm):
    straggler, *others = [vllm() for _ in range(15)]
    stuck, release = threading.Event(), threading.Event()
    straggler.before["update_weights"] = lambda: (stuck.set(), release.wait())
    urls = [server.url for server in (straggler, *others)] + [f"http://127.0.0.1:{free_port()}"]
    with following(url, urls) as fleet:
        try:
            stuck.wait()
            for step in range(1, 11):
                eventually(lambda step=step: publish(step, wait=False))
                eventually(lambda step=step: all(fleet.steps[server.url] == step for server in others))
                assert all(server.values == [step] for server in others)
            assert straggler.values == [-1] and list(fleet.errors) == urls[-1:]
        finally:
            release.set()
        eventually(lambda: straggler.values == [10])


def test_the_command(url, publish, vllm):
    one, two = vllm(), vllm()
    command = [COMMAND, "sync", "m", "--server-url", url, "--vllm"]
    done = subprocess.run([*command, f"{one.url}, 127.0.0.1:{free_port()}", "--once"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout.startswith(f"{one.url} is at step 0\n")
    assert done.stderr.endswith("mx-plugins: 1 of 2 servers were not updated\n")
    with subprocess.Popen([*command, one.url, "--vllm", two.url]) as process:
        try:
            publish(4)
            eventually(lambda: one.values + two.values == [4, 4])
        finally:
            process.terminate()
    assert process.returncode == 0 and not one.paused and not two.paused


def test_a_later_sync_mends_what_an_earlier_one_left_mixed(url, publish, vllm):
    server = vllm(2)
    for step, broken in enumerate([None, server.workers[0], None, server.workers[1], None], 1):
        publish(step)
        for worker in server.workers if step > 1 else ():
            worker.broken = worker is broken
        with VllmSync("m", server.url, url) as fleet:
            assert fleet.sync() == {server.url: None if broken else step}
        assert server.paused == bool(broken)
    assert server.values == [5, 5] and not server.served_mixed


def test_a_server_found_paused_stays_so_if_its_engine_is_shut_down(url, publish, vllm):
    server = vllm(2)
    server.paused = True
    for worker in server.workers:
        worker.shut_down = True
    with VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: None}
    assert server.paused


def test_a_server_initialised_for_another_name_is_refused(url, publish, vllm):
    server = vllm()
    with VllmSync("m", server.url, url) as fleet:
        fleet.sync()
    with publisher(url, model_name="other") as trainer, VllmSync("other", server.url, url) as fleet:
        trainer.bind({"w": torch.ones(2)})
        trainer.publish(1)
        with pytest.raises(ConfigError, match="ignores a second init"):
            fleet.sync()
    assert not server.paused


def test_a_start_whose_answer_was_lost_and_a_failed_resume_are_made_good(url, publish, vllm):
    server = vllm()
    server.before["start_weight_update"] = lambda: (server.workers[0].start_weight_update(), 1 / 0)
    with VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: None}
        server.before = {"resume": lambda: server.before.clear() or 1 / 0}
        fleet.sync()
        assert server.values == [0] and server.paused
    assert not server.paused


def test_status_shows_each_servers_step_and_last_error(url, publish, vllm):
    healthy, broken = vllm(), vllm()
    with VllmSync("m", [healthy.url, broken.url], url) as fleet:
        fleet.sync()
        publish(1)
        broken.workers[0].broken = True
        fleet.sync()
        readers = json.loads(cli("status", "m", "--json", url=url))["readers"]
    found = {each["id"].partition("@")[0]: (each["step"], "the read failed" in each["error"]) for each in readers}
    assert found[f"vllm {healthy.url}"] == (1, False) and found[f"vllm {broken.url}"] == (0, True)


@pytest.mark.parametrize("trainer", ["idle", "absent"])
@pytest.mark.parametrize("how", ["stop", "close"])
def test_following_ends_when_it_is_stopped_or_closed(request, url, vllm, how, trainer):
    server, stop = vllm(), threading.Event()
    if trainer == "idle":
        request.getfixturevalue("publish")
    with ThreadPoolExecutor() as pool, VllmSync("m", server.url, url) as fleet:
        job = pool.submit(fleet.follow, stop)
        eventually(lambda: job.running() and (trainer == "absent" or fleet.steps[server.url] == 0))
        time.sleep(0.05)
        stop.set() if how == "stop" else fleet.close()
        assert job.result(10) is None and not server.paused
