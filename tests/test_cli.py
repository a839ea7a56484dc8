import json
import re
import signal
import subprocess
import sys
from concurrent.futures import wait

import pytest
import torch
from support import COMMAND, Job, cli, leased, publisher, until

from mx_plugins import LayoutError, MxError, Subscriber
from mx_plugins.testing.launch import free_port


def test_serve_is_a_control_plane_and_names_a_taken_port():
    with subprocess.Popen([COMMAND, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with publisher(url) as trainer, Subscriber("m", url) as reader:
                trainer.bind({"w": torch.ones(2)})
                trainer.publish(4)
                assert reader.pull().step == 4
            second = subprocess.run(
                [COMMAND, "serve", "--port", url.rpartition(":")[2]], capture_output=True, text=True
            )
            assert second.returncode == 1 and second.stderr.startswith(f"mx-plugins: cannot listen on {url}")
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


@pytest.mark.parametrize("engine", ["torchtitan", "megatron"])
@pytest.mark.slow
def test_the_demo_prints_only_its_table_and_proof(tmp_path, engine):
    done = subprocess.run([COMMAND, "demo", "--engine", engine], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    heading, _, *rows, proof = [line for line in done.stdout.splitlines() if line.strip()]
    assert re.search("step +bytes +pull.* trainer blocked.* loss", heading)
    assert [int(row.split()[0]) for row in rows] == list(range(13))
    assert float(rows[-1].split()[-1]) < float(rows[0].split()[-1]) - 2
    assert proof.startswith(f"Step 12 is bit-equal to {engine}'s own export")
    assert "loss" in (tmp_path / "outputs/demo.log").read_text()


@pytest.mark.parametrize("command", ["demo", "serve", "status", "pull", "sync", "doctor"])
def test_help_loads_no_torch(command):
    script = f"from mx_plugins.cli import app; import sys; app([{command!r}, '--help'], standalone_mode=False)"
    done = subprocess.run([sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], capture_output=True)
    assert done.returncode == 0 and b"Usage" in done.stdout


def delay_the_nan_check(trainer, signal_file):
    from mx_plugins.publish.staging import Staging

    check = Staging._check_finite
    Staging._check_finite = lambda *args: until(signal_file.exists) and check(*args)


def test_status_shows_versions_skips_failures_holders_and_readers(url, spawn):
    job = Job(spawn, url)
    with Subscriber("m", url, follower=True) as good, Subscriber("m", url) as bad:
        with leased(url, good.pull().version_id):
            job.train()
            with pytest.raises(LayoutError):
                bad.pull(min_step=1, into={"[bold]typo": torch.zeros(1)})
            with leased(url, good.pull().version_id):
                job.train()
                held = json.loads(cli("status", "m", "--json", url=url))
        job.ranks[1].apply(delay_the_nan_check, spawn.folder / "go")
        wait([job.ranks[0].start("train"), job.ranks[1].start("train", poisoned=True)])
        until(lambda: "of ranks 1 " in cli("status", "m", url=url))
        (spawn.folder / "go").touch()
        until(lambda: "Failed 1" in cli("status", "m", url=url))
        text = cli("status", "m", "--max-age", "600", url=url)
    assert held["newest"]["step"] == 1 and 0 < held["newest"]["age_seconds"] < 60
    assert [version["held_by"] for version in held["versions"][:2]] == [["a reader's lease"]] * 2
    assert held["skips"] == 1 and held["last_skip"].startswith("step 2: every buffer is busy")
    assert [(each["following"], each["step"], each["error"][:25]) for each in held["readers"]] == [
        (True, 1, ""),
        (False, None, "the version has no tensor"),
    ]
    assert "the last at step 3: rank 1: NaN or Inf in" in text and "[bold]typo" in text
    assert "no version from the last 0 s" in cli("status", "m", "--max-age", "0", url=url, code=3)
    job.finish()
    with pytest.raises(MxError, match="has ended"):
        cli("status", "m", url=url)


def test_status_watches_a_job_come(url):
    command = [COMMAND, "status", "m", "--watch", "--json", "--server-url", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch, publisher(url) as trainer:
        try:
            assert "no running trainer publishes 'm'" in json.loads(watch.stdout.readline())["error"]
            trainer.bind({"w": torch.ones(2)})
            trainer.publish(4)
            assert until(lambda: json.loads(watch.stdout.readline()).get("newest"))["step"] == 4
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 0


def test_doctor_makes_a_real_transfer_and_gives_each_failure_its_fix():
    lines = cli("doctor", url=f"127.0.0.1:{free_port()}", code=1).splitlines()
    assert re.match(r"ok   read 268.4 MB at [\d.]+ GB/s over shared memory, through NIXL with UCX on lo", lines[-1])
    assert lines[-3].startswith("FAIL") and "mx-plugins serve" in lines[-2]
    assert "ok   torchtitan 0.4.0" in lines


def test_doctor_shows_a_running_jobs_fall_back_to_tcp(url, spawn):
    Job(spawn, url, env={"UCX_TLS": "tcp"}).stats()
    assert re.search(r"warn read 1.6 MB at [\d.]+ GB/s over TCP.*\n +fix: unset UCX_TLS", cli("doctor", "m", url=url))
    assert "fix: check MODEL" in cli("doctor", "absent", "--timeout", "1", url=url, code=1)
