"""TRL's GRPOTrainer, on-policy against a live vLLM that follows it by itself.

A tiny Llama is given a digit from 0 to 4, and is rewarded for counting on, round and round. It learns that on a CPU.
This script starts the server too, so name the vllm command of an environment that has vLLM and mx_plugins.

python examples/grpo_with_trl.py --vllm ~/.cache/mx-plugins/vllm-0.36.0/bin/vllm
"""

import argparse
import json
import os
import shlex
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise

os.environ.update(HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", TRL_EXPERIMENTAL_SILENCE="1")

import httpx
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from mx_plugins import ControlServer
from mx_plugins.testing.launch import LOCAL_ENVIRONMENT, free_port
from mx_plugins.transformers import PublishCallback

DIGITS = 5
ANSWER_TOKENS = 2
GROUP = 6

# The official wheel has no CPU kernels, so mx_plugins.testing stands in for them. A GPU needs neither of these.
CPU_FLAGS = [
    "--worker-cls=mx_plugins.testing.vllm.Worker",
    "--enforce-eager",
    "--dtype=float32",
    "--kv-cache-memory-bytes=64M",
    '--compilation-config={"custom_ops": ["none"]}',
    '--kernel-config={"enable_jit_warmup": false}',
]
CPU_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_TARGET_DEVICE": "cpu",
}


def save_tiny_model(folder):
    set_seed(0)
    vocabulary = {str(digit): digit for digit in range(DIGITS)} | {"<end>": DIGITS}
    words = Tokenizer(models.WordLevel(vocabulary))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(vocabulary), "bos_token_id": None, "eos_token_id": DIGITS, "pad_token_id": DIGITS}
    LlamaForCausalLM(LlamaConfig(**sizes, **tokens, max_position_embeddings=16)).save_pretrained(folder)


@contextmanager
def serve(vllm, folder, server_url):
    """Starts vLLM, which takes only the config from the folder. Yields a function that asks it for completions."""
    port = free_port()
    command = [*shlex.split(vllm), "serve", folder, "--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init"]
    command += ["--served-model-name=policy", "--load-format=mx_plugins", "--uvicorn-log-level=warning", *CPU_FLAGS]
    command += ["--model-loader-extra-config", json.dumps({"server_url": server_url})]
    quiet = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    with (
        subprocess.Popen(command, env=os.environ | LOCAL_ENVIRONMENT | CPU_ENVIRONMENT | quiet) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):

        def complete(**request):
            while server.poll() is None:
                with suppress(httpx.ConnectError):  # It opens its port once it has the trainer's first weights.
                    return http.post("/v1/completions", json=request).raise_for_status().json()["choices"]
                time.sleep(0.2)
            raise RuntimeError(f"vLLM exited with code {server.returncode}")

        try:
            yield complete
        finally:
            server.terminate()


def rollout(complete, prompts, trainer):
    """TRL repeats each prompt for its group, and hands whatever else this returns to the reward function."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    returns = {"return_token_ids": True, "return_tokens_as_token_ids": True, "return_weight_versions": True}
    choices = complete(prompt=prompt_ids, max_tokens=ANSWER_TOKENS, temperature=1.0, logprobs=0, **returns)
    completion_ids = [choice["token_ids"] for choice in choices]
    logprobs = [choice["logprobs"]["token_logprobs"] for choice in choices]
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": completion_ids,
        "logprobs": logprobs,
        "labels": [[span["version"] for span in choice["weight_versions"]] for choice in choices],
        "gaps": logprob_gaps(trainer.model, prompt_ids, completion_ids, logprobs),
    }


@torch.no_grad()
def logprob_gaps(model, prompt_ids, completion_ids, logprobs):
    """How far vLLM's log-probabilities are from the trainer's, which shows whether they have the same weights."""
    texts = [torch.tensor(prompt + completion) for prompt, completion in zip(prompt_ids, completion_ids, strict=True)]
    tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    own = model(tokens[:, :-1]).logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    return [
        (row[: len(served)] - torch.tensor(served)).abs().max().item()
        for row, served in zip(own, logprobs, strict=True)
    ]


def counting_reward(prompts, completions, labels, gaps, trainer_state, **_):
    rewards = []
    for prompt, completion in zip(prompts, completions, strict=True):
        digits = [int(word) for word in f"{prompt} {completion}".split()]
        rewards.append(sum(after == (before + 1) % DIGITS for before, after in pairwise(digits)) / ANSWER_TOKENS)
    steps = sorted({int(label.partition("@")[0]) for spans in labels for label in spans})
    print(
        f"step {trainer_state.global_step}: reward {sum(rewards) / len(rewards):.2f} "
        f"from the weights of steps {steps}, log-prob gap {max(gaps):.0e}",
        flush=True,
    )
    return rewards


def get_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default="vllm", help="the command that starts vLLM")
    parser.add_argument("--steps", type=int, default=25)
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, ControlServer(port=0) as control_plane:
        save_tiny_model(folder)
        config = GRPOConfig(
            output_dir=folder,
            max_steps=args.steps,
            learning_rate=4e-3,
            lr_scheduler_type="constant",
            per_device_train_batch_size=DIGITS * GROUP,
            num_generations=GROUP,
            max_completion_length=ANSWER_TOKENS,
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        # With max_lag_steps=0, each step ends only once vLLM has its weights.
        publish = PublishCallback(model_name="policy", server_url=control_plane.address, max_lag_steps=0)
        with serve(args.vllm, folder, control_plane.address) as complete:
            trainer = GRPOTrainer(
                folder,
                reward_funcs=counting_reward,
                args=config,
                train_dataset=Dataset.from_dict({"prompt": [str(digit) for digit in range(DIGITS)]}),
                rollout_func=partial(rollout, complete),
                callbacks=[publish],
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()


if __name__ == "__main__":
    main(get_args())
