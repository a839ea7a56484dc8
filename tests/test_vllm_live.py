"""The official vLLM wheel serves SmolLM2 while each engine fine-tunes it. Run it with scripts/test-vllm."""

import os
import subprocess
from pathlib import Path

import httpx
import pytest
import torch
from support import COMMAND, on_policy, train_megatron, train_titan, wait_for_port

from mx_plugins.testing.launch import free_port
from mx_plugins.testing.tiny import TinyJob, counting, load_export

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]


@pytest.fixture
def vllm(tmp_path, smollm2):
    port, log = free_port(), tmp_path / "vllm.log"
    command = [
        *(Path(os.environ["MX_VLLM_ENV"], "bin/vllm"), "serve", smollm2, "--host=127.0.0.1", f"--port={port}"),
        *("--enforce-eager", "--max-model-len=256", "--kv-cache-memory-bytes=268435456"),
        '--weight-transfer-config={"backend": "modelexpress"}',
    ]
    environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if not torch.cuda.is_available():
        command += ["--worker-cls=mx_plugins.testing.vllm.Worker", '--compilation-config={"custom_ops": ["none"]}']
        environment |= {"VLLM_TARGET_DEVICE": "cpu", "PYTHONPATH": str(Path(__file__).parents[1])}
    with (
        open(log, "w") as output,
        subprocess.Popen(command, cwd=tmp_path, env=os.environ | environment, stdout=output, stderr=output) as server,
    ):
        try:
            wait_for_port(port, server, log)
            httpx.get(f"http://127.0.0.1:{port}/health", timeout=600, trust_env=False).raise_for_status()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def generate(vllm, prompt):
    request = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    reply = httpx.post(f"{vllm}/v1/completions", json=request, timeout=300, trust_env=False)
    return reply.raise_for_status().json()["choices"][0]["token_ids"]


@pytest.mark.parametrize("engine", ["torchtitan", "megatron"])
def test_after_sync_vllm_generates_what_transformers_does_on_the_export(
    request, engine, vllm, real_url, tmp_path, smollm2
):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    steps = 8
    if engine == "torchtitan":
        launcher, train = request.getfixturevalue("titan_launchers")("0.4.0"), train_titan
        prompt = AutoTokenizer.from_pretrained(smollm2)("w11").input_ids
    else:
        launcher, train = request.getfixturevalue("megatron"), train_megatron
        prompt = counting(5, 8)
    before = generate(vllm, prompt)
    settings = on_policy(real_url, model_name=engine, every_n_steps=4, max_lag_steps=3, timeout=600)
    TinyJob(pretrained=smollm2, steps=steps, learning_rate=5e-4, mx=settings, export_steps=[steps]).write(tmp_path)
    command = [
        COMMAND,
        "sync",
        engine,
        f"--server-url={real_url}",
        f"--vllm={vllm}",
    ]
    with subprocess.Popen(command) as sync:
        try:
            launcher.run(2, train, tmp_path, timeout=1200)
        finally:
            sync.terminate()

    model = AutoModelForCausalLM.from_pretrained(smollm2)
    assert set(model.load_state_dict(load_export(tmp_path, steps), strict=False).missing_keys) <= {"lm_head.weight"}
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert generate(vllm, prompt) == tokens[0, len(prompt) :].tolist() != before
