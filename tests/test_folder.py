"""`mx-plugins pull`, with `from_pretrained` as the judge."""

import ctypes
import errno
import json
import signal
import subprocess
from types import SimpleNamespace

import pytest
import torch
from folders import step_of, stored
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from support import COMMAND, assert_same, cli, publisher, until
from test_rollouts import new_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from mx_plugins import ConfigError, MxError
from mx_plugins.checkpoint import disk
from mx_plugins.checkpoint import folder as folder_module
from mx_plugins.checkpoint.folder import Folder
from mx_plugins.checkpoint.folder_index import INDEX
from mx_plugins.testing.tiny import TinyJob


@pytest.fixture
def state():
    return {"../a": torch.randn(300, 10), "b c": torch.randn(7).bfloat16(), "层": torch.tensor(1.0)}


@pytest.fixture
def trainer(url, state):
    with publisher(url) as trainer:
        trainer.bind(state)
        trainer.publish(1)
        yield trainer


@pytest.fixture
def out(tmp_path):
    return tmp_path / "served models" / "m"


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("llama", False), ("qwen3_moe", True)])
def test_the_folder_loads_as_a_checkpoint(url, tmp_path, out, kind, tied):
    model = new_model(kind)
    TinyJob().write(tmp_path)
    model.save_pretrained(assets := tmp_path / "assets", max_shard_size="50KB")
    config = json.loads((assets / "config.json").read_text())
    config |= {"tie_word_embeddings": tied, "quantization_config": {"quant_method": "fp8"}}
    (assets / "config.json").write_text("\ufeff" + json.dumps(config))
    with publisher(url) as trainer:
        trainer.bind(model)
        torch._foreach_add_([parameter.data for parameter in model.parameters()], 1)
        trainer.publish(3)
        assert "is at step 3" in cli("pull", "m", out, "--assets", assets, "--max-file-gb", "2e-5", url=url)
    assert_same(AutoModelForCausalLM.from_pretrained(out).state_dict(), model.state_dict())
    assert (out / "tokenizer.json").read_bytes() == (assets / "tokenizer.json").read_bytes()
    assert ("lm_head.weight" in stored(out)) != tied and len(list(out.glob("*.safetensors"))) > 3
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1


def test_a_published_checkpoint_comes_back_with_its_assets_from_the_hub(url, smollm2, out):
    model = AutoModelForCausalLM.from_pretrained(smollm2)
    with publisher(url) as trainer:
        trainer.bind(model)
        trainer.publish(0)
        cli("pull", "m", out, "--assets", "HuggingFaceTB/SmolLM2-135M-Instruct", url=url)
    assert_same(stored(out), load_file(f"{smollm2}/model.safetensors"))
    assert AutoTokenizer.from_pretrained(out).chat_template


@pytest.mark.parametrize("exchange", [True, False])
def test_a_later_pull_replaces_the_weights_and_keeps_the_rest(url, trainer, state, out, monkeypatch, exchange):
    if not exchange:
        nfs = SimpleNamespace(renameat2=lambda *_: ctypes.set_errno(errno.EINVAL) * 0 - 1)
        monkeypatch.setattr(disk, "ctypes", SimpleNamespace(CDLL=lambda *_, **__: nfs, get_errno=ctypes.get_errno))
    out.mkdir(parents=True)
    cli("pull", "m", f"{out}/", url=url)
    (out / "notes").mkdir()
    (out / "notes" / INDEX).write_text("mine")
    (link := out.with_name("link")).symlink_to(out)
    state["../a"] += 1
    trainer.publish(2)
    with open(out / "scores", "w") as scores, open(out / "notes" / "log", "w") as log:
        cli("pull", "m", link, "--min-step", "2", url=url)
        scores.write("late"), log.write("late")
    assert (out / "scores").read_text() == (out / "notes" / "log").read_text() == "late"
    assert_same(stored(out), state)
    assert (out / "notes" / INDEX).read_text() == "mine" and step_of(link) == 2
    assert {file.name for file in out.parent.iterdir()} - {".m.lock"} == {"m", "link"}


@pytest.mark.parametrize("name", ["thesis.txt", INDEX, "model.safetensors"])
def test_a_folder_with_someone_elses_files_is_left_alone(url, trainer, out, name):
    cli("pull", "m", out, url=url) if name == "model.safetensors" else out.mkdir(parents=True)
    (out / name).write_text('{"metadata": {}, "weight_map": {}}')
    before = sorted(out.iterdir())
    with pytest.raises(ConfigError, match=r"not written by mx-plugins|did not write: model\.safetensors"):
        cli("pull", "m", out, url=url)
    assert sorted(out.iterdir()) == before


def test_what_cannot_work_is_named(url, trainer, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    TinyJob().write(tmp_path / "job")
    with Folder(out, None, 1):
        refusals = {
            "another pull is writing": [out],
            "working or mounted folder": ["."],
            "Not a directory": ["file"],
            "cannot read the config.json": ["new", "--assets", tmp_path],
            "is not a folder": ["new", "--assets", "./no/such/assets"],
            "another model's: their hidden_size is 128": ["new", "--assets", "job/assets"],
            "cannot go with": ["new", "--follow", "--min-step", "1"],
        }
        for message, arguments in refusals.items():
            with pytest.raises(MxError, match=message):
                cli("pull", "m", *arguments, url=url)
    assert not (tmp_path / "new").exists()


def test_a_full_disk_leaves_the_old_folder(url, trainer, state, out, monkeypatch):
    def full(*_):
        raise SafetensorError("No space left on device")

    cli("pull", "m", out, url=url)
    monkeypatch.setattr(folder_module, "save_file", full)
    with pytest.raises(MxError, match=r"cannot write .*No space left"):
        cli("pull", "m", out, url=url)
    assert_same(stored(out), state)
    assert not list(out.parent.glob("*.partial"))


def test_follow_keeps_the_folder_current_and_stops_cleanly(url, trainer, state, out):
    with subprocess.Popen([COMMAND, "pull", "m", out, "--follow", "--server-url", url], stdout=subprocess.PIPE) as pull:
        try:
            until(out.exists, 60)
            for step in (2, 3):
                state["b c"] += 1
                trainer.publish(step)
                until(lambda: step_of(out) == step)  # noqa: B023
                assert_same(stored(out), state)
        finally:
            pull.send_signal(signal.SIGTERM)
    assert pull.returncode == 0


def test_a_folder_that_someone_else_fills_during_the_pull_is_left_alone(url, trainer, tmp_path, out, monkeypatch):
    def save(*args):
        out.mkdir(exist_ok=True)
        (out / "thesis.txt").touch()
        save_file(*args)

    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(folder_module, "save_file", save)
    with pytest.raises(ConfigError, match="not written by mx-plugins"):
        cli("pull", "m", out, "--assets", tmp_path, url=url)
    assert [file.name for file in out.iterdir()] == ["thesis.txt"]
