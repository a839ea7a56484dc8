"""`vllm serve --load-format mx_plugins`, live. Transformers judges every token, at the step that its label names.

Run it with scripts/test-vllm.
"""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import torch
from planes import EmbeddedPlane
from support import cli, on_policy, publisher, train_megatron, train_titan
from vllm_models import checkpoint, without_weights
from vllm_server import CLOSE, PROMPT, Checkpoints, Server, errors

from mx_plugins.testing.tiny import LLAMA, TinyJob, load_export

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:

        def serve(folder, url, options=None, variables=None, forking=True, **settings):
            options = {
                "load_format": "mx_plugins",
                "served_model_name": "m",
                "model_loader_extra_config": {"server_url": url} | settings,
            } | (options or {})
            server = Server(folder, tmp_path / "vllm.log", options, variables, forking=forking)
            return stack.enter_context(closing(server))

        yield serve


@contextmanager
def steady_requests(server, lengths, engines=(None,), prompt=PROMPT):
    """Back to back, in one thread for each length and engine. Yields the choices so far; any failure is raised."""
    stop = threading.Event()
    choices = []

    def ask(tokens, engine):
        while not stop.is_set():
            choices.append(server.generate(tokens, prompt, engine))

    with ThreadPoolExecutor(len(lengths) * len(engines)) as pool:
        calls = [pool.submit(ask, *each) for each in itertools.product(lengths, engines)]
        try:
            yield choices
        finally:
            stop.set()
    for call in calls:
        call.result()


def spans_of(choice):
    """The label and the tokens of each. Together they are all of its tokens."""
    spans = choice["weight_versions"]
    assert [0, *(span["end"] for span in spans)] == [*(span["start"] for span in spans), len(choice["token_ids"])]
    return [(span["version"], slice(span["start"], span["end"])) for span in spans]


def step_of(label):
    return int(label.partition("@")[0])


def assert_true_to_labels(choices, model_of, prompt=PROMPT):
    for choice in choices:
        for label, tokens in spans_of(choice):
            assert errors(model_of(label), choice, prompt)[tokens].max() < CLOSE, label


@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "data_parallel_size"])
def test_a_server_follows_both_trainers_in_turn(request, serve, url, tmp_path, parallel):
    from transformers import AutoConfig, AutoModelForCausalLM

    changes = {"num_attention_heads": 4}
    (folder := tmp_path / "config").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA | changes | {"max_position_embeddings": 256}))
    server = serve(folder, url, {parallel: 2, "api_server_count": 1})
    engines = (0, 1) if parallel == "data_parallel_size" else (None,)

    def model_with(weights=None):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        model.load_state_dict(weights or model.state_dict())
        return model

    server.until(lambda: server.has_logged("Waiting for a version of 'm': "), 600)
    assert not server.healthy()
    with publisher(url) as trainer:
        trainer.bind(model_with().state_dict())
        trainer.publish(100).wait()
        server.until(server.healthy, 300)
        assert step_of(server.label()) == 100

    steps = 6
    trainers = {
        "torchtitan": (request.getfixturevalue("titan_launchers")("0.4.0"), train_titan),
        "megatron": (request.getfixturevalue("megatron"), train_megatron),
    }
    for name, (launcher, train) in trainers.items():
        exports = list(range(steps + 1))
        job = TinyJob(hf_config=changes, steps=steps, learning_rate=1e-2, mx=on_policy(url), export_steps=exports)
        job.write(tmp_path / name)
        launcher.run(1, time.time)  # So that no request is spent on its imports.
        earlier = server.label()
        with steady_requests(server, [24], engines) as choices:
            launcher.run(1, train, tmp_path / name, timeout=600)
        last = server.generate(4)
        run = last["weight_versions"][0]["version"].partition("@")[2]
        assert {server.label(engine) for engine in engines} == {f"{steps}@{run}"} != {earlier}

        models = {f"{step}@{run}": model_with(load_export(tmp_path / name, step)) for step in exports}
        choices = [each for each in choices if spans_of(each)[0][0] != earlier]
        assert_true_to_labels([*choices, last], models.__getitem__)
        spanning = [each for each in choices if len(spans_of(each)) > 1]
        assert any(errors(models[spans_of(each)[0][0]], each).max() > 2 * CLOSE for each in spanning)


def three_steps(root, kind):
    """Their folders, and the transformers model for a label."""
    from transformers import AutoModelForCausalLM

    folders = [checkpoint(root, kind, seed) for seed in range(3)]
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    models = [AutoModelForCausalLM.from_pretrained(folder, **options) for folder in folders]
    return folders, lambda label: models[step_of(label) % 3]


def test_no_request_fails_over_100_updates_with_kills_and_bad_versions(serve, spawn, tmp_path):
    folders, model_of = three_steps(tmp_path, "llama")
    prompt = PROMPT[:4]
    with closing(EmbeddedPlane()) as plane:
        server = serve(without_weights(folders[0]), plane.url, forking=False)
        trainer = spawn(Checkpoints, plane.url, folders)
        label = trainer.publish(0)
        server.until(server.healthy, 600)
        with steady_requests(server, [1, 6], prompt=prompt) as choices:
            for step in range(1, 101):
                if step % 10 == 0:
                    trainer.publish(1000 + step)  # It dies about when the server reads this.
                    time.sleep(step / 5000)
                    trainer.kill()
                if step % 30 == 0:
                    bad = spawn(Checkpoints, plane.url, folders, "k_proj")
                    bad.publish(2000)
                    server.until(lambda: "lacks model.layers.0.self_attn.k_proj" in cli("status", "m", url=plane.url))
                    assert step_of(server.label()) in (step - 1, 1000 + step) and server.healthy()
                    bad.kill()
                if step == 50:
                    plane.close()
                    server.until(lambda: server.has_logged(f"control plane at {plane.url}"))
                    plane.start()
                if step % 10 == 0:
                    trainer = spawn(Checkpoints, plane.url, folders)
                label = trainer.publish(step)
                server.until(lambda label=label: choices and spans_of(choices[-1])[-1][0] == label)
        status = cli("status", "m", url=plane.url)
    assert status.count("vllm@") == 1 and "k_proj" not in status
    assert server.has_logged("lacks model.layers.0.self_attn.k_proj", 3)
    assert_true_to_labels(list({str(each["weight_versions"]): each for each in choices}.values()), model_of, prompt)


def test_engines_that_share_experts_drain_sleep_and_recover_together(serve, url, tmp_path):
    folders, model_of = three_steps(tmp_path, "qwen3_moe")
    fire = tmp_path / "fire"
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "worker_cls": "vllm_faults.Worker"}
    variables = {"FAIL_SWAPS": str(fire), "VLLM_SERVER_DEV_MODE": "1"}
    server = serve(without_weights(folders[0]), url, options, variables, pause_mode="wait")
    trainer = Checkpoints(url, folders, timeout=3)
    prompt = PROMPT[:4]

    def post(route):
        return server.http.post(route).raise_for_status()

    def installed():
        return server.http.get("/weight_info").json()["weight_version"]

    def assert_serves(label):
        choices = [server.generate(2, prompt, engine) for engine in (0, 1)]
        assert [spans_of(each)[0][0] for each in choices] == [label, label]
        assert_true_to_labels(choices, model_of, prompt)

    pool = ThreadPoolExecutor()
    with trainer.publisher:
        label = trainer.publish(0)
        server.until(server.healthy, 600)
        assert_serves(label)

        with steady_requests(server, [5], (0, 1), prompt) as choices:
            for step in (1, 2):
                label = trainer.publish(step)
                server.until(lambda label=label: choices and spans_of(choices[-1])[0][0] == label)
        assert {len(spans_of(each)) for each in choices} == {1}

        post("/sleep?level=1")
        newer = trainer.publish(3)
        time.sleep(1)
        assert installed() == label and server.http.get("/is_sleeping").json()["is_sleeping"]
        post("/wake_up")
        server.until(lambda: installed() == newer)
        assert_serves(newer)

        fire.touch()
        label = trainer.publish(4)
        server.until(lambda: not server.healthy())
        waiting = pool.submit(assert_serves, label)
        post("/resume")
        time.sleep(1)
        assert not waiting.done() and "on fire" in cli("status", "m", url=url)

    # With no trainer left, both recoveries come from the prefetched copy.
    server.until(lambda: not any(server.healthy() for _ in range(10)))  # From either front end.
    fire.unlink()
    waiting.result()
    server.until(server.healthy)
    post("/sleep?level=2")
    post("/wake_up")
    assert_serves(label)
