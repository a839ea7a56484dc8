"""Every example runs from the command in its docstring, with a tiny model in place of the real one."""

import ast
import gc
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch
import torch.distributed as dist
from checkpoint_jobs import checkpoint_followers
from support import pretrained, published_steps, publisher, until
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm_models import ENVIRONMENT

from mx_plugins.testing.examples import run_example
from mx_plugins.testing.tiny import TinyJob

ROOT = Path(__file__).parents[1]
RUN_ON_RAY = "grpo_on_ray" + ".py"


def documented(name, ranks=None):
    command = ast.get_docstring(ast.parse((ROOT / "examples" / name).read_text())).splitlines()[-1].strip()
    return re.sub(r"(?<=per_node=)\d+", str(ranks), command) if ranks else command


def test_every_example_is_run_here():
    assert {file.name for file in (ROOT / "examples").glob("*.py")} - {RUN_ON_RAY} == set(
        re.findall(r'"(\w+\.py)"', Path(__file__).read_text())
    )


def run(command, folder, times=1):
    return [run_example(command, root=ROOT, cwd=folder) for _ in range(times)]


@pytest.mark.parametrize(("ranks", "times"), [(1, 2), (2, 1)])
@pytest.mark.slow
def test_train_torchtitan(titan_launchers, url, tmp_path, ranks, times):
    TinyJob(steps=3).write(tmp_path)
    options = f" --recipe mx_plugins.testing.torchtitan.recipe:tiny --server-url {url} --every-n-steps 2"
    (outputs,) = titan_launchers("0.4.0").run(
        1, run, documented("train_torchtitan.py", ranks) + options, tmp_path, times
    )
    assert ranks > 1 or all("Training completed" in output for output in outputs)
    assert published_steps(url, "policy") == [0, 2, 3]


def test_train_megatron(megatron, url, tmp_path):
    TinyJob(steps=3).write(tmp_path)
    options = f" --recipe mx_plugins.testing.megatron.recipe:tiny mx.server_url={url} mx.every_n_steps=2"
    ((first, second),) = megatron.run(1, run, documented("train_megatron.py") + options, tmp_path, 2)
    losses = [re.findall(r"lm loss: \S+", output) for output in (first, second)]
    assert losses[0] == losses[1] and len(losses[0]) == 3
    assert published_steps(url, "policy") == [0, 2, 3]


@pytest.mark.vllm
@pytest.mark.timeout(900)
def test_grpo_with_trl_learns_from_rollouts_of_the_expected_step(tmp_path):
    python, script, option, _ = documented("grpo_with_trl.py").split()
    vllm = shlex.join([f"{os.environ['MX_VLLM_ENV']}/bin/python", str(ROOT / "tests/vllm_forking.py")])
    command = [Path(sys.executable).with_name(python), ROOT / script, option, vllm]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    lines = re.findall(r"step (\d+): reward (\S+) from the weights of steps (.*), log-prob gap (\S+)", done.stdout)
    assert [(int(step), used) for step, _, used, _ in lines] == [(step, f"[{step}]") for step in range(25)]
    assert max(float(gap) for *_, gap in lines) < 1e-4
    rewards = [float(reward) for _, reward, *_ in lines]
    assert mean(rewards[:3]) < 0.35 and mean(rewards[-5:]) > 0.7, rewards


@pytest.mark.slow
def test_evaluate_checkpoints_scores_each_checkpoint_of_a_live_job(launcher, url, tmp_path):
    base = pretrained(tmp_path)
    text = "w1 w2 w3 w4"
    model = AutoModelForCausalLM.from_pretrained(base)
    tokens = AutoTokenizer.from_pretrained(base)(text, return_tensors="pt").input_ids
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    command = documented("evaluate_checkpoints.py") + f" --model {base} --server-url {url} --text '{text}'"
    evaluator = launcher.start(1, run, command, tmp_path)
    expected = {}
    with publisher(url, model_name="policy", on_checkpoint=True) as trainer:
        trainer.bind(model)
        until(lambda: checkpoint_followers(url, "policy") or evaluator.done(), 120)
        for step in range(1, 8):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            saved = step % 2 == 0
            trainer.publish(step, checkpoint=saved)
            if saved or step == 7:
                kind = "checkpoint" if saved else "final weights"
                expected[f"{kind} {step}"] = model(tokens, labels=tokens).loss.item()
    scores = re.findall(r"^(.*): loss (\S+)$", evaluator.result()[0][0], re.MULTILINE)
    assert [name for name, _ in scores] == list(expected) and len(set(expected.values())) == 4
    assert [float(loss) for _, loss in scores] == pytest.approx(list(expected.values()), abs=1e-5)


def test_own_loop_feeds_the_rollout_worker(launcher, url, tmp_path):
    options = f" --model {pretrained(tmp_path)} --server-url {url}"
    trainer = launcher.start(1, run, documented("own_loop.py") + options + " --text 'w1 w2 w3 w4' --steps 3", tmp_path)
    (output,) = run(documented("rollout_worker.py") + options + " --prompt w1", tmp_path)
    assert re.findall(r"step (\d): 'w1", output) == ["1", "2", "3"]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", trainer.result()[0][0])]
    assert len(losses) == 3 and losses[-1] < losses[0]


UNTIDY = """
import gc, logging, os, signal, sys
import torch.distributed as dist

def get_args():
    return sys.argv[1:]

def main(args):
    print("first", os.getpid(), end=" ")
    logging.getLogger("example").warning("second")
    os.write(2, b"third ")
    print("fourth", file=sys.stderr)
    dist.init_process_group("gloo")
    signal.signal(signal.SIGTERM, print), gc.disable(), os.chdir("/")
    os.environ["LEFT_BEHIND"] = "1"
    assert args == ["pass", "two words"]

if __name__ == "__main__":
    main(get_args())
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_runner_captures_in_order_and_tidies_up(tmp_path, ranks):
    def state():
        return os.getcwd(), dict(os.environ), signal.getsignal(signal.SIGTERM), gc.isenabled(), dist.is_initialized()

    (tmp_path / "untidy").with_suffix(".py").write_text(UNTIDY)
    command, before = f"torchrun --nproc_per_node={ranks} untidy.py", state()
    output = run_example(f"{command} pass \\\n 'two words'", root=tmp_path)
    assert output.count("fourth") == ranks
    assert (f"first {os.getpid()} second\nthird fourth\n" in output) == (ranks == 1)
    with pytest.raises(Exception, match="Output of") as failure:
        run_example(f"{command} fail", root=tmp_path)
    assert "fourth" in failure.value.__notes__[0]
    assert state() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python plain.py", "expected `torchrun"),
        ("torchrun --nproc_per_node=1 -m plain", "expected `torchrun"),
        ("torchrun --nproc_per_node=2 plain.py", "must define get_args"),
    ],
)
def test_a_command_outside_the_convention_fails(tmp_path, command, message):
    (tmp_path / "plain").with_suffix(".py").write_text("open('ran', 'w')")
    with pytest.raises(ValueError, match=message):
        run_example(command, root=tmp_path, cwd=tmp_path)
    assert not (tmp_path / "ran").exists()
