"""`sync` and live SGLang servers. Transformers judges every token, at the step that its label names.

Run it with scripts/test-sglang.
"""

import json
import logging
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest
import torch
from planes import EmbeddedPlane
from sglang_server import KEY, Sglang, start_plainly
from support import COMMAND, cli, on_policy, publisher, train_megatron, train_titan
from test_sync import following
from test_vllm_server import assert_true_to_labels, spans_of, steady_requests, step_of, three_steps
from vllm_models import checkpoint, weights_of
from vllm_server import CLOSE, PROMPT, Checkpoints, Server, errors

from mx_plugins import ConfigError, LayoutError, Sync
from mx_plugins.testing.tiny import LLAMA, TinyJob, load_export

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

SHORT = PROMPT[:4]
BLOCKS = {"quant_method": "blockwise_int8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT8 = {"load_format": "dummy", "json_model_override_args": {"quantization_config": BLOCKS}}
"""One of the few quantisations that SGLang starts with on any CPU."""


@pytest.fixture
def serve(forker, tmp_path):
    with ExitStack() as stack:

        def serve(folder, variables=None, start=forker.start, **options):
            log = tmp_path / f"sglang-{time.monotonic_ns()}.log"
            return stack.enter_context(closing(Sglang(start, folder, log, variables, **options)))

        yield serve


def assert_serves(server, label, model_of, prompt=SHORT):
    choice = server.generate(3, prompt)
    assert [each for each, _ in spans_of(choice)] == [label]
    assert_true_to_labels([choice], model_of, prompt)


def readers(url):
    return json.loads(cli("status", "m", "--json", url=url))["readers"]


@pytest.mark.vllm
def test_sglang_and_vllm_follow_both_trainers_together(request, serve, url, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    changes = {"num_attention_heads": 4}
    (folder := tmp_path / "config").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA | changes | {"max_position_embeddings": 256}))
    sglang = serve(folder, start=start_plainly, load_format="dummy")
    options = {"load_format": "mx_plugins", "model_loader_extra_config": {"server_url": url, "model_name": "m"}}

    def model_with(weights=None):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        model.load_state_dict(weights or model.state_dict())
        return model

    with ExitStack() as stack:
        vllm = stack.enter_context(closing(Server(folder, tmp_path / "vllm.log", options)))
        sync = stack.enter_context(
            subprocess.Popen([COMMAND, "sync", "m", "--server-url", url, "--sglang", sglang.url])
        )
        stack.callback(sync.terminate)
        with publisher(url) as trainer:
            trainer.bind(model_with().state_dict())
            trainer.publish(100).wait()
            vllm.until(vllm.healthy, 600)
            sglang.started().until(lambda: sglang.label().startswith("100@"))

        steps = 4
        trainers = {
            "torchtitan": (request.getfixturevalue("titan_launchers")("0.4.0"), train_titan),
            "megatron": (request.getfixturevalue("megatron"), train_megatron),
        }
        for name, (launcher, train) in trainers.items():
            exports = list(range(steps + 1))
            job = TinyJob(hf_config=changes, steps=steps, learning_rate=1e-2, mx=on_policy(url), export_steps=exports)
            job.write(tmp_path / name)
            launcher.run(1, time.time)  # So that no request is spent on its imports.
            earlier = sglang.label()
            with steady_requests(sglang, [24]) as choices:
                launcher.run(1, train, tmp_path / name, timeout=600)
            run = sglang.label().partition("@")[2]
            assert sglang.label() == vllm.label() == f"{steps}@{run}" != earlier

            models = {f"{step}@{run}": model_with(load_export(tmp_path / name, step)) for step in exports}
            choices = [each for each in choices if spans_of(each)[0][0] != earlier]
            last = [sglang.generate(4), vllm.generate(4)]
            assert_true_to_labels([*choices, *last], models.__getitem__)
            assert all(errors(models[f"0@{run}"], each).max() > 2 * CLOSE for each in last)


def test_no_request_fails_through_kills_bad_versions_and_a_restarted_control_plane(serve, spawn, tmp_path):
    folders, model_of = three_steps(tmp_path, "llama")
    server = serve(folders[0], tp_size=2)
    with closing(EmbeddedPlane()) as plane, following(plane.url, sglang=server.url) as fleet:
        trainer = spawn(Checkpoints, plane.url, folders)
        label = trainer.publish(0)
        server.started().until(lambda: server.label() == label)
        with steady_requests(server, [1, 12], prompt=SHORT) as choices:
            for step in range(1, 21):
                if step % 5 == 0:
                    trainer.publish(999 + step)  # It dies about when the server reads this.
                    time.sleep(step / 1000)
                    trainer.kill()
                if step == 10:
                    bad = spawn(Checkpoints, plane.url, folders, "k_proj")
                    bad.publish(2000)
                    server.until(lambda: "lacks model.layers.0.self_attn.k_proj" in cli("status", "m", url=plane.url))
                    assert step_of(server.label()) in (step - 1, 999 + step) and server.is_ready()
                    assert isinstance(fleet.errors[server.url], LayoutError)
                    bad.kill()
                if step == 15:
                    plane.close()
                    plane.start()
                if step % 5 == 0:
                    trainer = spawn(Checkpoints, plane.url, folders)
                label = trainer.publish(step)
                server.until(lambda label=label: choices and spans_of(choices[-1])[-1][0] == label)
        (reader,) = server.until(lambda: [each for each in readers(plane.url) if each["step"] == 20])
    size = sum(each.nbytes for each in weights_of(folders[0]).values())
    assert reader["following"] and reader["pause_seconds"] > 0 and server.url in reader["id"]
    assert size <= reader["bytes_read"] < 1.5 * size, "two workers that read everything would take twice the size"
    assert any(len(spans_of(each)) > 1 for each in choices)
    assert_true_to_labels(list({str(each["weight_versions"]): each for each in choices}.values()), model_of, SHORT)


def test_a_first_version_that_sglang_would_take_in_silence_is_refused(serve, url, tmp_path):
    folder = checkpoint(tmp_path, "qwen3_moe", 0)
    server = serve(folder)
    good = weights_of(checkpoint(tmp_path, "qwen3_moe", 1))
    expert = "model.layers.1.mlp.experts.3.up_proj.weight"
    query = "model.layers.0.self_attn.q_proj.weight"
    unfused = {name: each for name, each in good.items() if ".experts." not in name}
    misfits = {
        "does not fill model.layers.1.mlp.experts.w13_weight": {k: v for k, v in good.items() if k != expert},
        "does not fill model.layers.0.mlp.experts.w13_weight": unfused
        | {f"model.layers.{layer}.mlp.experts.gate_up_proj": torch.ones(4, 512, 256) for layer in (0, 1)},
        "no place for model.layers.2.self_attn.q_proj.weight": good | {query.replace("0", "2"): good[query]},
        "no place for model.layers.0.self_attn.q_proj.bias": good | {query[:-6] + "bias": torch.ones(512)},
        r"q_proj.weight is \(640, 256\), not \(512, 256\)": good | {query: torch.ones(640, 256)},
        r"cannot load lm_head.weight, of shape \(310, 256\)": good | {"lm_head.weight": torch.ones(310, 256)},
    }
    cold = server.started().checksums()
    with Sync("m", url, sglang=server.url) as fleet:
        for message, tensors in misfits.items():
            with publisher(url) as trainer:
                trainer.bind(tensors)
                trainer.publish(1).wait()
                assert fleet.sync() == {server.url: None}
                with pytest.raises(LayoutError, match=message):
                    raise fleet.errors[server.url]
        assert server.checksums() == cold and server.label() == "default"

        with publisher(url) as trainer:
            trainer.bind({name: each.float() for name, each in good.items()} | {"v_head.weight": torch.ones(1, 256)})
            trainer.publish(1).wait()
            assert fleet.sync() == {server.url: 1}, fleet.errors
    updated = server.checksums()
    server.post("/update_weights_from_disk", model_path=str(checkpoint(tmp_path, "qwen3_moe", 1)))
    assert server.checksums() == updated != cold


def test_a_server_drains_sleeps_recovers_from_a_broken_swap_and_is_caught_up_after_a_restart(serve, url, tmp_path):
    folders, model_of = three_steps(tmp_path, "llama")
    server = serve(folders[0], tp_size=2)
    trainer = Checkpoints(url, folders, timeout=3)
    pool = ThreadPoolExecutor()

    def publish_and_wait(step):
        label = trainer.publish(step)
        server.until(lambda: server.label() == label)
        return label

    with following(url, sglang=server.started().url, pause_mode="wait") as fleet, trainer.publisher:
        publish_and_wait(0)
        server.generate()
        assert server.generate()["cached_tokens"] > 100
        assert_serves(server, publish_and_wait(1), model_of, PROMPT)

        with steady_requests(server, [5, 12], prompt=SHORT) as choices:
            for step in (2, 3):
                label = trainer.publish(step)
                server.until(lambda label=label: choices and spans_of(choices[-1])[0][0] == label)
        assert {len(spans_of(each)) for each in choices} == {1}

        for mode in ("abort", "in_place"):
            server.post("/pause_generation", mode=mode)
            newer = trainer.publish(step_of(label) + 1)
            server.until(lambda: not readers(url)[0]["following"])
            assert server.label() == label
            server.post("/continue_generation", torch_empty_cache=False)
            server.until(lambda newer=newer: server.label() == newer)
            label = newer

        server.post("/update_weights_from_disk", model_path=str(folders[0]), weight_version="theirs")
        server.until(lambda: server.label() == label)
        assert_serves(server, label, model_of)

        broken = server.log.with_name(f"{server.log.name}.break")
        broken.touch()
        label = trainer.publish(6)
        server.until(lambda: not server.is_ready())
        waiting = pool.submit(assert_serves, server, label, model_of)
        server.post("/continue_generation", torch_empty_cache=False)
        server.until(lambda: "the test broke this swap" in cli("status", "m", url=url))
        time.sleep(1)
        assert not waiting.done() and server.http.get("/health").status_code == 503
        assert fleet.steps == {server.url: None}
        broken.unlink()
        waiting.result()
        server.until(server.is_ready)

        server.close()
        server = serve(folders[1], port=server.port).started()
        server.until(lambda: server.label() == label)
        assert_serves(server, label, model_of)


def test_requests_that_queue_behind_a_drain_go_on_when_it_gives_up(serve, url, tmp_path):
    folder = checkpoint(tmp_path, "llama", 0)
    server = serve(folder).started()
    trainer = Checkpoints(url, [folder] * 3)
    with trainer.publisher, ThreadPoolExecutor() as pool:
        trainer.publish(0)
        with Sync("m", url, sglang=server.url) as fleet:
            assert fleet.sync() == {server.url: 0}
        server.post("/slow_down", forward_sleep_time=0.2)
        endless = pool.submit(server.generate, 240, SHORT)
        server.until(lambda: "Prefill batch" in server.log.read_text())
        trainer.publish(1)
        with Sync("m", url, sglang=server.url, pause_mode="wait", timeout=5) as fleet:
            syncing = pool.submit(fleet.sync)
            while not syncing.done():
                assert step_of(spans_of(server.generate(1, SHORT))[0][0]) == 0
            assert "its requests did not end within 5 s" in str(fleet.errors) and not endless.done()
        server.post("/slow_down", forward_sleep_time=None)
        assert len(spans_of(endless.result())) == 1


@pytest.mark.parametrize(("prefetch", "options"), [("host", {"dp_size": 2}), ("off", {})])
def test_deltas_reach_the_weights_and_a_paused_server_stays_paused(serve, url, tmp_path, prefetch, options):
    from safetensors.torch import save_file

    folder = checkpoint(tmp_path, "llama", 0)
    server = serve(folder, **options)
    state = weights_of(folder)
    with publisher(url, deltas="on") as trainer, Sync("m", url, sglang=server.url, prefetch=prefetch) as fleet:
        trainer.bind(state)
        server.started().post("/pause_generation", mode="retract")
        for step in range(4):
            for tensor in state.values():
                tensor.view(-1)[step::60].view(torch.int16).add_(1)
            trainer.publish(step).wait()
            assert fleet.sync() == {server.url: step}, fleet.errors
        assert not server.is_ready()
        (reader,) = server.until(lambda: [each for each in readers(url) if each["step"] == 3])
    assert reader["changed_share"] == pytest.approx(1 / 60, rel=0.1)
    assert reader["bytes_read"] < sum(each.nbytes for each in state.values()) / 10

    server.post("/continue_generation", torch_empty_cache=False)
    updated = server.checksums()
    save_file(state, folder / "model.safetensors")
    server.post("/update_weights_from_disk", model_path=str(folder))
    assert server.checksums() == updated


def test_wrong_set_ups_are_refused_by_name_and_the_key_reaches_no_log(serve, url, tmp_path, monkeypatch, caplog):
    folder = checkpoint(tmp_path, "llama", 0)
    servers = {
        "it has not loaded the plugin": serve(folder, {"SGLANG_PLUGINS": "another"}),
        "does not support --pp-size": serve(folder, pp_size=2),
        r"does not support quantisation \(blockwise_int8\)": serve(folder, **INT8),
    }
    for server in servers.values():
        server.started()
    caplog.set_level(logging.DEBUG)
    trainer = Checkpoints(url, [folder] * 3)
    with trainer.publisher:
        trainer.publish(0)
        for message, server in servers.items():
            with Sync("m", url, sglang=server.url) as fleet, pytest.raises(ConfigError, match=message):
                fleet.sync()
            assert server.label() == "default"
        monkeypatch.setitem(os.environ, "SGLANG_ADMIN_API_KEY", f"not-the-{KEY}")
        with Sync("m", url, sglang=server.url) as fleet, pytest.raises(ConfigError, match="refused the admin key"):
            fleet.sync()
    assert KEY not in caplog.text
    assert httpx.post(f"{server.url}/plugin_weight_update", json={"handler": "mx_plugins"}).status_code == 401
