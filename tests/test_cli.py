import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import publisher

from mx_plugins import Subscriber

COMMAND = str(Path(sys.executable).with_name("mx-plugins"))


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
def test_the_demo_prints_only_its_table_and_proof(tmp_path, engine):
    done = subprocess.run([COMMAND, "demo", "--engine", engine], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    heading, _, *rows, proof = [line for line in done.stdout.splitlines() if line.strip()]
    assert re.search("step +bytes +pull.* trainer blocked.* loss", heading)
    assert [int(row.split()[0]) for row in rows] == list(range(13))
    assert float(rows[-1].split()[-1]) < float(rows[0].split()[-1]) - 2
    assert proof.startswith(f"Step 12 is bit-equal to {engine}'s own export")
    assert "loss" in (tmp_path / "outputs/demo.log").read_text()
