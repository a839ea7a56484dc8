"""A real `vllm serve` that follows a trainer, and transformers as the judge of what it says."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import torch
from support import publisher, until
from vllm_models import ENVIRONMENT, OPTIONS, flags, weights_of

from mx_plugins.testing.launch import free_port

PROMPT = [3 + 7 * index % 60 for index in range(140)]
"""Longer than a block of the KV cache, so that a prefix from older weights would show."""
CLOSE = 0.06
"""The most by which bfloat16 moves a log-probability here. Another step's weights move it by much more."""


class Checkpoints:
    """A trainer whose step n holds checkpoint n % 3."""

    def __init__(self, url, folders, lacking=None, **settings):
        self.steps = [weights_of(folder) for folder in folders]
        self.state = {name: each.clone() for name, each in self.steps[0].items() if not lacking or lacking not in name}
        self.publisher = publisher(url, **settings)
        self.publisher.bind(self.state)

    def publish(self, step):
        for name, tensor in self.state.items():
            tensor.copy_(self.steps[step % 3][name])
        publication = self.publisher.publish(step)
        publication.wait()
        return f"{step}@{publication.version_id.split('/')[1]}"


class Server:
    """Starts at once. `options` are as for `vllm.LLM`. Forking its processes saves most of the time that takes."""

    def __init__(self, folder, log, options, variables=None, *, forking=True):
        self.log = Path(log)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        tools = Path(os.environ["MX_VLLM_ENV"], "bin")
        command = [tools / "python", Path(__file__).with_name("vllm_forking.py")] if forking else [tools / "vllm"]
        command += ["serve", folder, "--host=127.0.0.1", f"--port={port}"]
        with open(log, "w") as output:
            self.process = subprocess.Popen(
                [*command, "--disable-uvicorn-access-log", *flags(OPTIONS | options)],
                env={**os.environ, **ENVIRONMENT, **(variables or {})},
                stdout=output,
                stderr=output,
            )
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    def until(self, condition, seconds=60):
        """The condition's first true value, or an error with the end of the log."""

        def check():
            assert self.process.poll() is None
            return condition()

        try:
            return until(check, seconds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log.read_text()[-8000:]}") from None

    def healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health", headers={"Connection": "close"}).is_success
        return False

    def has_logged(self, text, times=1):
        return self.log.read_text().count(text) >= times

    def generate(self, tokens=1, prompt=PROMPT, engine=None):
        """One choice, with its tokens, their log-probabilities and their weights' labels."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body |= dict.fromkeys(["return_tokens_as_token_ids", "return_token_ids", "return_weight_versions"], True)
        headers = {} if engine is None else {"X-data-parallel-rank": str(engine)}
        return self.http.post("/v1/completions", json=body, headers=headers).raise_for_status().json()["choices"][0]

    def label(self, engine=None):
        return self.generate(prompt=PROMPT[:2], engine=engine)["weight_versions"][0]["version"]

    def close(self):
        self.http.close()
        if self.process.poll() is None:
            own = psutil.Process(self.process.pid)
            family = [own, *own.children(recursive=True)]
            own.terminate()
            for process in psutil.wait_procs(family, 30)[1]:
                process.kill()
        self.process.wait()


@torch.no_grad()
def errors(model, choice, prompt=PROMPT):
    """How far each token's log-probability is from what a transformers model gives it."""
    tokens = choice["token_ids"]
    scores = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    return (scores[range(len(tokens)), tokens] - torch.tensor(choice["logprobs"]["token_logprobs"])).abs()
