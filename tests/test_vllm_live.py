"""`mx-plugins sync` and the official vLLM wheel without the plugin. Transformers judges what the server says.

Run it with scripts/test-vllm.
"""

import subprocess
from contextlib import closing, contextmanager

import pytest
import torch
from planes import EmbeddedPlane
from support import COMMAND, on_policy, train_megatron, train_titan
from vllm_models import checkpoint
from vllm_server import CLOSE, Checkpoints, Server, errors

from mx_plugins import LayoutError, VllmSync
from mx_plugins.testing.tiny import LLAMA, TinyJob, load_export

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


@contextmanager
def stock_server(folder, log, **options):
    options["weight_transfer_config"] = {"backend": "modelexpress"}
    with closing(Server(folder, log, options, {"VLLM_SERVER_DEV_MODE": "1"})) as server:
        server.until(server.healthy, 600)
        yield server


def assert_serves(server, model, label):
    choice = server.generate(4)
    assert [span["version"].split()[0] for span in choice["weight_versions"]] == [label]
    assert errors(model, choice).max() < CLOSE


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_two_workers_through_a_bad_run_a_restarted_control_plane_and_a_shutdown(tmp_path, monkeypatch):
    folders = [checkpoint(tmp_path, "llama", seed) for seed in range(3)]
    with (
        closing(EmbeddedPlane()) as plane,
        stock_server(folders[0], tmp_path / "vllm.log", tensor_parallel_size=2) as server,
    ):
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr("mx_plugins.serving.stock_fit.find_checkpoint", lambda source: None)
            trainer = Checkpoints(plane.url, folders, lacking="layers.1.self_attn.k_proj")
            with closing(trainer.publisher), VllmSync("m", server.url, plane.url) as fleet:
                trainer.publish(1)
                assert fleet.sync() == {server.url: None}
                assert isinstance(fleet.errors[server.url], LayoutError) and "k_proj" in str(fleet.errors)
                assert errors(load(folders[0]), server.generate(4)).max() < CLOSE

            trainer = Checkpoints(plane.url, folders)
            with closing(trainer.publisher), VllmSync("m", server.url, plane.url) as fleet:
                label = trainer.publish(1)
                assert fleet.sync() == {server.url: 1}, fleet.errors
                assert_serves(server, load(folders[1]), label)

        with VllmSync("m", server.url, plane.url, pause_mode="keep") as fleet:
            for step in (2, 3):
                plane.close()
                plane.start()
                trainer = Checkpoints(plane.url, folders)
                with closing(trainer.publisher):
                    label = trainer.publish(step)
                    assert fleet.sync() == {server.url: step}, fleet.errors
                assert_serves(server, load(folders[step % 3]), label)
            assert server.log.read_text().count("ModelExpress weight update applied") == 2 * 3

            server.http.post("/shutdown_weight_transfer_engine").raise_for_status()
            trainer = Checkpoints(plane.url, folders)
            with closing(trainer.publisher):
                trainer.publish(4)
                for message in ("shut its transfer engine down", "accepts updates without applying them"):
                    assert fleet.sync() == {server.url: 3} and message in str(fleet.errors)
            assert_serves(server, load(folders[0]), label)


def test_after_sync_vllm_generates_what_transformers_does_on_each_engines_export(request, real_url, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    trainers = {
        "torchtitan": (request.getfixturevalue("titan_launchers")("0.4.0"), train_titan),
        "megatron": (request.getfixturevalue("megatron"), train_megatron),
    }
    steps = 2
    wider_heads = {"num_attention_heads": 4}  # vLLM's CPU attention has no narrower ones.
    config = AutoConfig.for_model(**LLAMA | wider_heads | {"max_position_embeddings": 256})
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "start")
    model = load(tmp_path / "start")
    with stock_server(tmp_path / "start", tmp_path / "vllm.log") as server:
        command = [COMMAND, "sync", "live", f"--server-url={real_url}", f"--vllm={server.url}"]
        with subprocess.Popen(command) as sync:
            try:
                for name, (launcher, train) in trainers.items():
                    before = server.generate(8)
                    settings = on_policy(real_url, model_name="live")
                    job = TinyJob(
                        hf_config=wider_heads, steps=steps, learning_rate=1e-2, mx=settings, export_steps=[steps]
                    )
                    job.write(tmp_path / name)
                    launcher.run(2, train, tmp_path / name, timeout=600)

                    model.load_state_dict(load_export(tmp_path / name, steps))
                    choice = server.generate(8)
                    assert choice["weight_versions"][0]["version"].startswith(f"{steps}@")
                    assert errors(model, choice).max() < CLOSE < errors(model, before).max()
            finally:
                sync.terminate()
