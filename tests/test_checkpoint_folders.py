"""`mx-plugins pull --follow --checkpoints`, and the folders that it writes and removes."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from checkpoint_jobs import SavingJob, checkpoint_followers
from folders import files_in, step_of, stored, texts, write
from support import COMMAND, assert_same, cli, until
from test_rollouts import new_model
from transformers import AutoModelForCausalLM

from mx_plugins import MxError
from mx_plugins.checkpoint.assets import Assets
from mx_plugins.checkpoint.contents import Contents
from mx_plugins.checkpoint.folder_index import read_index
from mx_plugins.checkpoint.folder_steps import StepFolders
from mx_plugins.testing.actors import holds

LOCK = ".incoming-checkpoint.lock"


def weights(step):
    return {name: torch.full([4], float(step)) for name in "ab"}


def add(folders, step, run="one", state=None):
    state = state or weights(step)
    contents = Contents(
        {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in state.items()},
        {name: tensor.data_ptr() for name, tensor in state.items()},
    )
    written = folders.write(contents, lambda names: {name: state[name] for name in names}, lambda *_: None)
    return folders.commit(written, f"{run}/{step}", run, step, checkpoint=True)


def opened(path, model_name="m"):
    return StepFolders(path, model_name, None, 1)


def names(path):
    return set(os.listdir(path)) - {LOCK}


@pytest.mark.slow
def test_the_command_writes_each_checkpoint_of_a_job_and_of_its_resumption(url, tmp_path):
    out = tmp_path / "out"
    command = [COMMAND, "pull", "m", out, "--follow", "--checkpoints", "--keep", "6", "--server-url", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as pull:
        try:
            with SavingJob(url, deltas="on") as job:
                until(lambda: checkpoint_followers(url), 120)
                job.save(2, 4, 6, 8, 10)
                job.finish(11)
            assert names(out) == {f"step-{step}" for step in (2, 4, 6, 8, 10, 11)}
            assert all(holds(stored(out / name), step_of(out / name), sparse=True) for name in names(out))
            assert [read_index(out / f"step-{step}").mark.series.checkpoint for step in (10, 11)] == [True, False]
            with SavingJob(url, 8, shift=100) as job:
                until(lambda: checkpoint_followers(url))
                job.save(10)
                job.finish(10)
            until(lambda: "step-2" not in names(out))
        finally:
            pull.send_signal(signal.SIGTERM)
        output = pull.communicate()[0]
    assert pull.returncode == 0, output
    assert names(out) == {"replaced-step-10", *(f"step-{step}" for step in (4, 6, 8, 10, 11))}
    assert holds(stored(out / "step-10"), 110) and holds(stored(out / "replaced-step-10"), 10, sparse=True)
    assert "Step 10 has come again" in output and "with deltas" in output and "Missed" not in output


def test_what_cannot_work_is_named(url, tmp_path):
    write(tmp_path / "single", weights(0))
    (tmp_path / "file").touch()
    both = ["--follow", "--checkpoints"]
    with SavingJob(url, on_checkpoint=False), opened(tmp_path / "busy"):
        refusals = {
            "it needs --follow$": ["new", "--checkpoints"],
            "it needs --follow --checkpoints": ["new", "--follow", "--keep", "2"],
            "holds a single version": ["single", *both],
            "another pull is writing": ["busy", *both],
            "Not a directory": ["file", *both],
            "publishes no checkpoints: set on_checkpoint=True": ["new", *both],
        }
        for message, (folder, *options) in refusals.items():
            with pytest.raises(MxError, match=message):
                cli("pull", "m", tmp_path / folder, *options, url=url)
    assert "--keep" in cli("pull", "m", tmp_path / "new", *both, "--keep", "0", url=url, code=2)
    assert not names(tmp_path / "new")


def test_each_folder_loads_with_its_assets_and_is_removed_with_them(tmp_path):
    model = new_model("llama")
    model.save_pretrained(tmp_path / "assets")
    out = tmp_path / "out"
    with StepFolders(out, "m", Assets(str(tmp_path / "assets")), 1 << 30) as folders:
        for step in (1, 2):
            torch._foreach_add_([parameter.data for parameter in model.parameters()], 1)
            folder = add(folders, step, state=model.state_dict())
            assert_same(AutoModelForCausalLM.from_pretrained(folder).state_dict(), model.state_dict())
        assert folders.keep_newest(1) == [f"Removed {out / 'step-1'}"]
    assert names(out) == {"step-2"}


def test_keep_removes_only_what_it_wrote(tmp_path):
    with opened(tmp_path, "other") as folders:
        add(folders, 1)
    write(tmp_path / "step-2", weights(2), 2)
    files_in(tmp_path / "step-3", {"model.safetensors": "mine"})
    with opened(tmp_path) as folders:
        for step in (4, 5, 6):
            add(folders, step)
    shutil.copytree(tmp_path / "step-4", tmp_path / "step-40")
    (tmp_path / "step-5").rename(tmp_path / "best")
    (tmp_path / "step-5").symlink_to("best")
    files_in(tmp_path / "step-6", {"scores.json": "1"})
    before = names(tmp_path)
    with opened(tmp_path) as folders:
        add(folders, 7)
        assert folders.keep_newest(1) == [
            f"Removed {tmp_path / 'step-4'}",
            f"Removed {tmp_path / 'step-6'}, except for your scores.json",
        ]
        assert folders.keep_newest(1) == []
    assert names(tmp_path) == before - {"step-4"} | {"step-7"}
    assert os.listdir(tmp_path / "step-6") == ["scores.json"] and os.listdir(tmp_path / "step-3")
    for name, step in {"step-1": 1, "step-2": 2, "step-40": 4, "best": 5, "step-7": 7}.items():
        assert_same(stored(tmp_path / name), weights(step))


def test_a_repeated_step_loses_nothing_and_keep_goes_by_the_order_of_writing(tmp_path, caplog):
    files_in(tmp_path / "step-3", {"trainer.distcp": "mine"})
    with opened(tmp_path) as folders:
        add(folders, 2)
        add(folders, 9)
        files_in(tmp_path / "step-2", {"scores.json": "1"})
        add(folders, 2, "two", weights(20))
        add(folders, 2, "three", weights(30))
        assert add(folders, 3, "three") == tmp_path / "pulled-step-3"
        for name, value in {"replaced-step-2": 2, "replaced-step-2.2": 20, "step-2": 30, "pulled-step-3": 3}.items():
            assert_same(stored(tmp_path / name), weights(value))
        assert len(caplog.messages) == 3 and "the run one's" in caplog.messages[0]
        assert folders.find("three/2", "three") == tmp_path / "step-2" and not folders.find("three/2", "four")
        folders.keep_newest(2)
    assert names(tmp_path) == {"step-2", "step-3", "pulled-step-3", "replaced-step-2"}
    assert texts(tmp_path / "replaced-step-2") == {"scores.json": "1"}
    assert texts(tmp_path / "step-3") == {"trainer.distcp": "mine"}


def test_a_kill_at_any_point_leaves_whole_folders_and_the_next_pull_tidies_up(tmp_path, monkeypatch):
    out = tmp_path / "out"
    states = []
    """Copies of the directory, as a kill before each change of a name would have left it."""

    def copying_first(real):
        def change(*args, **options):
            states.append(shutil.copytree(out, tmp_path / str(len(states))))
            return real(*args, **options)

        return change

    with opened(out) as folders, monkeypatch.context() as patches:
        add(folders, 1)
        add(folders, 2)
        for name in ("rename", "unlink", "rmdir"):
            patches.setattr(Path, name, copying_first(getattr(Path, name)))
        add(folders, 2, "two")
        folders.keep_newest(1)
    assert len(states) > 10
    for state in states:
        visible = {name for name in names(state) if not name.startswith(".")}
        assert {"step-2", "replaced-step-2"} & visible
        for name in visible:
            assert_same(stored(state / name), weights(int(name[-1])))
        with opened(state) as folders:
            add(folders, 3)
            folders.keep_newest(1)
        assert names(state) == {"step-3"}
